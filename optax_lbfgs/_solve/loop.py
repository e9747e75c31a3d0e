"""The compiled loop of `minimize`, for every kind of optimizer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from optax_lbfgs._engine import algebra
from optax_lbfgs._engine.algebra import Tree
from optax_lbfgs._sampling.interface import SamplingMethod
from optax_lbfgs._solve.plan import Limits, Plan
from optax_lbfgs._solve.result import Result, Status
from optax_lbfgs._solve.sampling import Sampler
from optax_lbfgs._solve.searching import Searcher
from optax_lbfgs._solve.stopping import code

_LONGEST_HISTORY = 1_000_000


@functools.partial(jax.jit, static_argnames="plan")
def solve(plan: Plan, limits: Limits, params: Tree, data: Tree, state: Any) -> Result:
    """Takes up to `plan.max_steps` steps from `state`, or from `params` without one."""
    kind: Any = Sampler if isinstance(plan.optimizer, SamplingMethod) else Searcher
    solver = kind(plan, limits, data)
    if state is None:
        state = solver.start(jax.tree.map(lambda x: jnp.asarray(x, jax.typeof(x).dtype), params))
    began, _, value = solver.progress(state)
    history = jnp.full(min(plan.max_steps, _LONGEST_HISTORY) + 1, jnp.nan, value.dtype)

    def unfinished(carry: tuple[Any, jax.Array]) -> jax.Array:
        steps, passes, _ = solver.progress(carry[0])
        running = (solver.status(carry[0]) == Status.RUNNING.value) & (
            steps - began < plan.max_steps
        )
        if limits.max_passes is None:
            return running
        return running & (passes.astype(value.dtype) < algebra.setting(limits.max_passes, value))

    def advance(carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        state = solver.step(carry[0])
        steps, _, value = solver.progress(state)
        if (callback := plan.callback) is not None:
            due = steps % limits.callback_every == 0
            algebra.when(
                due, lambda _: jax.debug.callback(callback, steps, value, state.params), None
            )
        return state, carry[1].at[steps - began].set(value, mode="drop")

    state, history = jax.lax.while_loop(unfinished, advance, (state, history.at[0].set(value)))
    status, (steps, passes, _) = solver.status(state), solver.progress(state)
    params, value, aux = solver.best(state)
    return Result(
        params=params,
        value=value,
        aux=aux,
        status=code(status == Status.RUNNING.value, Status.MAX_STEPS, status),
        steps=steps,
        evaluations=passes,
        history=history,
        state=state,
    )
