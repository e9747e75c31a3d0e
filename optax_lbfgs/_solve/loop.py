"""The compiled loop of `minimize`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs._engine import algebra
from optax_lbfgs._engine.algebra import Tree
from optax_lbfgs._search.transformation import LineSearchState, new_objective
from optax_lbfgs._solve.chunks import in_chunks
from optax_lbfgs._solve.result import Result, Status

_LONGEST_HISTORY = 1_000_000
_SLOW_STEPS = 10


class Plan(NamedTuple):
    """The arguments of `minimize` that shape the program. Equal plans compile once."""

    fun: Callable[..., Any]
    optimizer: optax.GradientTransformationExtraArgs
    max_steps: int
    has_aux: bool
    chunk_size: int | None
    sample: Callable[..., Tree] | None
    sample_sees_params: bool
    validation_fn: Callable[[Tree], jax.Array] | None
    callback: Callable[..., None] | None


class Limits(NamedTuple):
    """The arguments of `minimize` that are only numbers."""

    gradient_rtol: Any
    value_rtol: Any
    steps_per_sample: Any
    callback_every: Any


class Candidate(NamedTuple):
    """A point that the solve could return."""

    params: Tree
    value: jax.Array
    aux: Tree


class SolveState(NamedTuple):
    """All that a solve needs to go on.

    Attributes:
        params: The last iterate.
        optimizer: Its search holds the loss, the gradient and the extras at `params`.
        batch: The batch being held, with a sampler.
        best: The best point under `validation_fn`, if there is one.
        first_gradient: The largest entry of the gradient when this loss was first evaluated.
        samples: The losses so far: the batches drawn, or the calls made on a fixed loss.
        held: The steps taken on this loss.
        slow_steps: The steps in a row that met `value_rtol`.
    """

    params: Tree
    optimizer: LineSearchState
    batch: Tree
    best: Candidate | None
    first_gradient: jax.Array
    samples: jax.Array
    held: jax.Array
    slow_steps: jax.Array


@functools.partial(jax.jit, static_argnames="plan")
def solve(plan: Plan, limits: Limits, params: Tree, data: Tree, state: SolveState | None) -> Result:
    """Takes up to `plan.max_steps` steps from `state`, or from `params` without one."""
    solver = _Solver(plan, limits, data)
    state = solver.start(params) if state is None else state
    began, value = state.optimizer.count, state.optimizer.search.value
    history = jnp.full(min(plan.max_steps, _LONGEST_HISTORY) + 1, jnp.nan, value.dtype)

    def unfinished(carry: tuple[SolveState, jax.Array]) -> jax.Array:
        running = solver.status(carry[0]) == Status.RUNNING.value
        return running & (carry[0].optimizer.count - began < plan.max_steps)

    def advance(carry: tuple[SolveState, jax.Array]) -> tuple[SolveState, jax.Array]:
        state = solver.step(carry[0])
        index, value = state.optimizer.count - began, state.optimizer.search.value
        return state, carry[1].at[index].set(value, mode="drop")

    state, history = jax.lax.while_loop(unfinished, advance, (state, history.at[0].set(value)))
    status = solver.status(state)
    return Result(
        *solver.best(state),
        status=jnp.where(status == Status.RUNNING.value, Status.MAX_STEPS.value, status),
        steps=state.optimizer.count,
        evaluations=state.optimizer.evaluations,
        history=history,
        state=state,
    )


class _Solver:
    def __init__(self, plan: Plan, limits: Limits, data: Tree) -> None:
        self.plan, self.limits, self.data = plan, limits, data
        loss = self._checked_loss
        # The search calls the loss in several places, and `jit` traces it once.
        self._loss = jax.jit(loss if plan.chunk_size is None else in_chunks(loss, plan.chunk_size))

    def _checked_loss(self, params: Tree, batch: Tree) -> tuple[jax.Array, Tree]:
        """The loss, and its extras in a tuple: empty without `has_aux`."""
        output = self.plan.fun(params) if batch is None else self.plan.fun(params, batch)
        is_pair = isinstance(output, tuple | list) and len(output) == 2
        if self.plan.has_aux != is_pair:
            raise ValueError(
                f"has_aux is {self.plan.has_aux}, but fun returns {'a' if is_pair else 'no'} "
                "pair (loss, extras)."
            )
        value, extras = (output[0], (output[1],)) if is_pair else (output, ())
        value = jnp.asarray(value)
        if value.shape != () or not jnp.issubdtype(value.dtype, jnp.floating):
            raise ValueError(
                f"fun must return a real floating-point scalar, got {jax.typeof(value)}."
            )
        return algebra.widen(value), jax.tree.map(jnp.asarray, extras)

    def loss(self, params: Tree, state: SolveState) -> tuple[jax.Array, Tree]:
        return self._loss(params, self.data if self.plan.sample is None else state.batch)

    def start(self, params: Tree) -> SolveState:
        params = jax.tree.map(lambda x: jnp.asarray(x, jax.typeof(x).dtype), params)
        optimizer: Any = self.plan.optimizer.init(params)
        if (
            not isinstance(optimizer, LineSearchState)
            or getattr(optimizer.search, "grad", None) is None
        ):
            raise ValueError(
                "optimizer must be optax_lbfgs's lbfgs(...) or bfgs(...), with a line search that "
                "keeps its gradient: the default, or backtracking with store_grad=True."
            )
        zero = jnp.zeros((), jnp.int32)
        state = SolveState(params, optimizer, None, None, optimizer.promised, zero, zero, zero)
        state = self.new_loss(state)
        return state._replace(best=self.plan.validation_fn and self.best(state))

    def new_loss(self, state: SolveState) -> SolveState:
        """Draws the next batch, if there is a sampler, and evaluates the loss afresh."""
        if self.plan.sample is not None:
            seen = (state.params,) if self.plan.sample_sees_params else ()
            batch = self.plan.sample(state.samples, *seen)
            state = state._replace(batch=jax.tree.map(jnp.asarray, batch))
        (value, extras), gradient = jax.value_and_grad(self.loss, has_aux=True)(state.params, state)
        optimizer: Any = new_objective(state.optimizer)
        value = value.astype(optimizer.promised.dtype)
        optimizer = optimizer._replace(
            search=optimizer.search._replace(value=value, grad=gradient),
            extras=extras,
            evaluations=optimizer.evaluations + 1,
        )
        return state._replace(
            optimizer=optimizer,
            first_gradient=_largest(gradient, value),
            samples=state.samples + 1,
            held=jnp.zeros_like(state.held),
            slow_steps=jnp.zeros_like(state.slow_steps),
        )

    def step(self, state: SolveState) -> SolveState:
        if self.plan.sample is not None:
            spent = state.held >= self.limits.steps_per_sample
            state = algebra.when(
                spent | (self.verdict(state) != Status.RUNNING.value), self.redraw, state
            )
        before, gradient = (
            state.optimizer.search.value,
            optax.tree.conj(state.optimizer.search.grad),
        )
        optimizer: Any
        updates, optimizer = self.plan.optimizer.update(
            gradient,
            state.optimizer,
            state.params,
            value=before,
            grad=gradient,
            value_fn=lambda params: self.loss(params, state),
        )
        updates = jax.tree.map(
            lambda x: jnp.where(optimizer.direction.skips.diverged, 0, x), updates
        )
        value = optimizer.search.value
        slow = before - value <= algebra.setting(self.limits.value_rtol, value) * jnp.abs(value)
        state = state._replace(
            params=optax.apply_updates(state.params, updates),
            optimizer=optimizer,
            held=state.held + 1,
            slow_steps=jnp.where(slow, state.slow_steps + 1, 0),
        )
        if (callback := self.plan.callback) is not None:
            algebra.when(
                optimizer.count % self.limits.callback_every == 0,
                lambda _: jax.debug.callback(callback, optimizer.count, value, state.params),
                None,
            )
        return state

    def redraw(self, state: SolveState) -> SolveState:
        return self.new_loss(state._replace(best=state.best and self.best(state)))

    def best(self, state: SolveState) -> Candidate:
        """The point to return now. On a fixed loss no step raises it, so that is the last."""
        value, extras = state.optimizer.search.value, state.optimizer.extras
        last = Candidate(state.params, value, extras[0] if extras else None)
        if self.plan.validation_fn is None:
            return last
        last = last._replace(value=jnp.asarray(self.plan.validation_fn(state.params), value.dtype))
        if state.best is None:
            return last
        return optax.tree.where(
            (last.value < state.best.value) | jnp.isnan(state.best.value), last, state.best
        )

    def verdict(self, state: SolveState) -> jax.Array:
        """Whether and why there is no more to gain on the present loss."""
        optimizer = state.optimizer
        value, gradient = optimizer.search.value, optimizer.search.grad
        size, eps = _largest(gradient, value), float(jnp.finfo(value.dtype).eps)
        rtol = eps if self.limits.gradient_rtol is None else self.limits.gradient_rtol
        flat = size <= algebra.setting(rtol, value) * state.first_gradient
        finite = jnp.isfinite(value + size) & (optimizer.direction.skips.consecutive == 0)

        def why_stuck(_: jax.Array) -> jax.Array:
            # Rounding the parameters moves the loss by up to eps |g|.|x|.
            moduli = jax.tree.map(jnp.abs, (gradient, state.params))
            sensitivity = algebra.dot(moduli[0], moduli[1], value)
            coarsest = max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(state.params))
            hidden = optimizer.promised <= coarsest**0.5 * (jnp.abs(value) + sensitivity)
            # Overflow, where a loss with no lower bound ends, and underflow are no such floor.
            squares = value**2 + algebra.dot(state.params, state.params, value)
            floor = hidden & jnp.isfinite(squares) & (size**2 > 0)
            return _code(floor, Status.ROUNDING_FLOOR, jnp.int32(Status.SEARCH_FAILED.value))

        verdict = algebra.when(optimizer.failed, why_stuck, jnp.int32(Status.RUNNING.value))
        verdict = _code(flat | (state.slow_steps >= _SLOW_STEPS), Status.CONVERGED, verdict)
        return _code(~finite, Status.NOT_FINITE, verdict)

    def status(self, state: SolveState) -> jax.Array:
        """With a sampler, a verdict on one batch only causes a redraw."""
        if self.plan.sample is None:
            return self.verdict(state)
        diverged = state.optimizer.direction.skips.diverged
        return _code(diverged, Status.NOT_FINITE, jnp.int32(Status.RUNNING.value))


def _code(flag: jax.Array, status: Status, otherwise: jax.Array) -> jax.Array:
    return jnp.where(flag, status.value, otherwise)


def _largest(tree: Tree, like: jax.Array) -> jax.Array:
    """The largest modulus, which unlike a Euclidean norm neither overflows nor underflows."""
    leaves = (jnp.max(jnp.abs(x), initial=0).astype(like.dtype) for x in jax.tree.leaves(tree))
    return functools.reduce(jnp.maximum, leaves, jnp.zeros_like(like))
