"""A step of `minimize` for a line-search optimizer, on a fixed loss or on held batches."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs._engine import algebra
from optax_lbfgs._engine.algebra import Tree
from optax_lbfgs._search.transformation import LineSearchState, new_objective
from optax_lbfgs._solve import stopping
from optax_lbfgs._solve.chunks import in_chunks
from optax_lbfgs._solve.plan import Limits, Plan
from optax_lbfgs._solve.result import Status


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
        samples: The batches drawn, or 1 on a fixed loss.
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


class Searcher:
    """Holds the loss still for the optimizer, and redraws its batch if there is a sampler."""

    def __init__(self, plan: Plan, limits: Limits, data: Tree) -> None:
        self.plan, self.limits, self.data = plan, limits, data
        loss = plan.loss if plan.chunk_size is None else in_chunks(plan.loss, plan.chunk_size)
        # The search calls the loss in several places, and `jit` traces it once.
        self._loss = jax.jit(lambda params, batch: loss(params, batch))

    def loss(self, params: Tree, state: SolveState) -> tuple[jax.Array, Tree]:
        return self._loss(params, self.data if self.plan.sample is None else state.batch)

    def start(self, params: Tree) -> SolveState:
        optimizer: Any = self.plan.optimizer.init(params)
        if (
            not isinstance(optimizer, LineSearchState)
            or getattr(optimizer.search, "grad", None) is None
        ):
            raise ValueError(
                "optimizer must be optax_lbfgs's lbfgs(...), bfgs(...) or nonlinear_cg(...), with "
                "a line search that keeps its gradient (the default, or backtracking with "
                "store_grad=True), or one of its methods that choose their own samples."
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
            first_gradient=stopping.largest(gradient, value),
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
        after = optimizer.search.value
        return state._replace(
            params=optax.apply_updates(state.params, updates),
            optimizer=optimizer,
            held=state.held + 1,
            slow_steps=stopping.count_slow(self.limits, state.slow_steps, before, after),
        )

    def progress(self, state: SolveState) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The steps, the evaluations, and the loss."""
        return state.optimizer.count, state.optimizer.evaluations, state.optimizer.search.value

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
        reading = stopping.Reading(
            state.params,
            optimizer.search.value,
            optimizer.search.grad,
            state.first_gradient,
            state.slow_steps,
            optimizer.promised,
            optimizer.failed,
        )
        skipped = optimizer.direction.skips.consecutive > 0
        return stopping.code(skipped, Status.NOT_FINITE, stopping.verdict(self.limits, reading))

    def status(self, state: SolveState) -> jax.Array:
        """With a sampler, a verdict on one batch only causes a redraw."""
        if self.plan.sample is None:
            return self.verdict(state)
        return stopping.code(state.optimizer.direction.skips.diverged, Status.NOT_FINITE)
