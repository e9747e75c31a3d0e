"""The solvers, each with a budget of evaluations. All are scored on their record of losses."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import scipy.optimize

import optax_lbfgs
from experiments.cutest.problems import Problem
from experiments.fits.contestants import search_step

BUDGET = 3000


class Record(NamedTuple):
    """One solve.

    Attributes:
        evaluations: How many had been made when each of the `losses` was reached.
        claimed: The point at which `minimize` reported success, if it did.
    """

    evaluations: np.ndarray
    losses: np.ndarray
    claimed: np.ndarray | None = None

    def within_budget(self) -> tuple[np.ndarray, np.ndarray]:
        kept = (self.evaluations <= BUDGET) & np.isfinite(self.losses)
        return self.evaluations[kept], self.losses[kept]


def ours(problem: Problem) -> Record:
    """`minimize`, with default settings. What it spends on testing a minimum is counted."""
    rows: list[tuple[int, float]] = []

    def note(step: Any, value: Any, params: Any, state: Any) -> None:
        rows.append((int(state.evaluations), float(value)))

    result = optax_lbfgs.minimize(
        problem.loss,
        problem.start,
        bounds=problem.bounds,
        max_steps=BUDGET,
        max_passes=BUDGET,
        callback=note,
        callback_every=1,
    )
    evaluations, losses = np.array([(1, result.history[0]), *rows]).T
    return Record(evaluations, losses, np.asarray(result.params) if result.success else None)


def l_bfgs_b(problem: Problem, pairs: int = 10) -> Record:
    """SciPy's, with its tolerances at zero. Every trial point counts as reached."""
    losses, both = [], problem.compiled()

    def evaluate(x: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = both(x)
        losses.append(float(value))
        return losses[-1], np.asarray(gradient)

    options = {"maxfun": BUDGET, "maxiter": BUDGET, "ftol": 0, "gtol": 0, "maxcor": pairs}
    bounds = problem.bounds and scipy.optimize.Bounds(*problem.bounds)
    scipy.optimize.minimize(
        evaluate, problem.start, jac=True, method="L-BFGS-B", bounds=bounds, options=options
    )
    return Record(1 + np.arange(len(losses)), np.array(losses))


def _recorded(step: Callable[[Any], tuple[Any, Any, Any]], carry: Any) -> Record:
    """Runs `step`, which returns a carry, the evaluations that it made and the loss."""

    def body(loop: Any) -> Any:
        carry, spent, losses = loop
        carry, made, loss = step(carry)
        spent += jnp.maximum(made, 1).astype(int)
        return carry, spent, losses.at[spent].set(loss, mode="drop")

    def run(carry: Any) -> jax.Array:
        start = carry, jnp.zeros((), int), jnp.full(BUDGET + 1, jnp.nan)
        return jax.lax.while_loop(lambda loop: loop[1] < BUDGET, body, start)[2]

    return Record(np.arange(BUDGET + 1), np.asarray(jax.jit(run)(carry)))


def optax_lbfgs_(problem: Problem, pairs: int) -> Record:
    """optax's documented loop."""
    tx = optax.lbfgs(memory_size=pairs)

    def step(carry: Any) -> tuple[Any, Any, Any]:
        params, state = search_step(tx, problem.loss, *carry)
        made = optax.tree.get(state, "num_linesearch_steps") + (optax.tree.get(state, "count") == 1)
        return (params, state), made, optax.tree.get(state, "value")

    start = jnp.asarray(problem.start)
    return _recorded(step, (start, tx.init(start)))


def optimistix_lbfgs(problem: Problem, pairs: int) -> Record:
    """Each of its steps is one trial point."""
    solver: Any = optimistix.LBFGS(rtol=0, atol=0, history_length=pairs)

    def fun(x: jax.Array, _: None) -> tuple[jax.Array, None]:
        return problem.loss(x), None

    start = jnp.asarray(problem.start)
    value = jax.eval_shape(problem.loss, start)
    state = solver.init(fun, start, None, {}, value, None, frozenset())
    arrays, static = eqx.partition(state, eqx.is_array)

    def step(carry: Any) -> tuple[Any, Any, Any]:
        x, state, _ = solver.step(
            fun, carry[0], None, {}, eqx.combine(carry[1], static), frozenset()
        )
        return (x, eqx.filter(state, eqx.is_array)), 1, state.f_info.f

    return _recorded(step, (start, arrays))


def solvers(is_bounded: bool) -> dict[str, Callable[[Problem], Record]]:
    """Ours first. Each peer gets our longest history, and SciPy its default one too."""
    table: dict[str, Callable[[Problem], Record]] = {
        "minimize": ours,
        "scipy": l_bfgs_b,
        "scipy-30": lambda problem: l_bfgs_b(problem, 30),
    }
    if not is_bounded:
        table["optax-30"] = lambda problem: optax_lbfgs_(problem, 30)
        table["optimistix-30"] = lambda problem: optimistix_lbfgs(problem, 30)
    return table
