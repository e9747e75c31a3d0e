"""A step of `minimize` for a method that chooses its own samples."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs._engine import algebra
from optax_lbfgs._engine.algebra import Tree
from optax_lbfgs._engine.memory import Memory, PairReport
from optax_lbfgs._engine.skips import Skips
from optax_lbfgs._sampling.finite_sum import FiniteSum
from optax_lbfgs._solve import stopping
from optax_lbfgs._solve.chunks import count_examples
from optax_lbfgs._solve.plan import Limits, Plan
from optax_lbfgs._solve.result import Status

_CHUNK_SIZE = 256
_MOST_SKIPS = 10


class SamplingState(NamedTuple):
    """All that such a solve needs to go on.

    Attributes:
        params: The last iterate.
        method: The method's own state.
        order: The examples' places in the ring from which samples are cut.
        cursor: Where the next sample starts.
        batch_size: The size of the last batch.
        value: The loss on it, and NaN before the first step.
        steps: The steps so far, skipped ones included.
        accessed: The examples evaluated, as whole passes and a remainder.
        first_gradient: The largest entry of the first batch's gradient.
        slow_steps: The steps in a row, on all the data, that met `value_rtol`.
        verdict: A `Status`. Only a batch of all the data can end a solve.
    """

    params: Tree
    method: Any
    order: jax.Array
    cursor: jax.Array
    batch_size: jax.Array
    value: jax.Array
    steps: jax.Array
    accessed: jax.Array
    first_gradient: jax.Array
    slow_steps: jax.Array
    verdict: jax.Array
    failed: jax.Array
    skips: Skips

    def pair_report(self) -> PairReport:
        """What has become of the pairs, if the method keeps any."""
        nodes = jax.tree.leaves(self.method, lambda node: isinstance(node, Memory))
        reports = (node.pair_report() for node in nodes if isinstance(node, Memory))
        return next(reports, PairReport.none(self.value))


class Sampler:
    """Hands the method a finite sum, keeps its counts, and skips steps that are not finite."""

    def __init__(self, plan: Plan, limits: Limits, data: Tree) -> None:
        self.plan, self.limits, self.data, self.length = plan, limits, data, count_examples(data)

    def _loss(self, order: jax.Array) -> FiniteSum:
        if len(order) != self.length:
            raise ValueError(f"state was made for {len(order):,} examples, not {self.length:,}.")
        fun = jax.jit(lambda params, batch: self.plan.loss(params, batch)[0])
        return FiniteSum(fun, self.data, order, self.plan.chunk_size or _CHUNK_SIZE)

    def start(self, params: Tree) -> SamplingState:
        order = jax.random.permutation(jax.random.key(self.limits.seed), self.length)
        order, zero = order.astype(jnp.int32), jnp.zeros((), jnp.int32)
        unknown = jnp.full((), jnp.nan, algebra.scalar_dtype(params))
        return SamplingState(
            params=params,
            method=self.plan.optimizer.start(self._loss(order), params),
            order=order,
            cursor=zero,
            batch_size=zero,
            value=unknown,
            steps=zero,
            accessed=jnp.zeros(2, jnp.int32),
            first_gradient=unknown,
            slow_steps=zero,
            verdict=jnp.int32(Status.RUNNING.value),
            failed=jnp.zeros((), bool),
            skips=Skips.none(),
        )

    def step(self, state: SamplingState) -> SamplingState:
        loss = self._loss(state.order)
        step = self.plan.optimizer.step(loss, state.params, state.method, state.cursor)
        (start, size), value, gradient = step.batch
        squares = algebra.dot((gradient, step.params), (gradient, step.params), value)
        usable, is_whole = jnp.isfinite(value + squares), size == self.length
        params = optax.tree.where(usable, step.params, state.params)

        is_first = ~jnp.isfinite(state.first_gradient)
        first = jnp.where(is_first, stopping.largest(gradient, value), state.first_gradient)
        # A method that does not search knows only the loss at which each step began.
        before = jnp.where(step.promised == 0, state.value, value)
        slow = stopping.count_slow(self.limits, state.slow_steps, before, step.value)
        slow = jnp.where(is_whole & (step.value <= before), slow, 0)
        failed, promised = jnp.asarray(step.failed), jnp.asarray(step.promised, value.dtype)
        reading = stopping.Reading(params, value, gradient, first, slow, promised, failed)
        verdict = jnp.where(is_whole, stopping.verdict(self.limits, reading), Status.RUNNING.value)
        skips = state.skips.after(usable, _MOST_SKIPS)
        passes, rest = jnp.divmod(state.accessed[1] + jnp.int32(step.accessed), self.length)
        return state._replace(
            params=params,
            method=step.state,
            cursor=(start + size) % self.length,
            batch_size=size,
            value=step.value,
            steps=state.steps + 1,
            accessed=jnp.stack([state.accessed[0] + passes, rest]),
            first_gradient=first,
            slow_steps=slow,
            verdict=stopping.code(skips.diverged, Status.NOT_FINITE, verdict),
            failed=failed,
            skips=skips,
        )

    def progress(self, state: SamplingState) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The steps, the passes over the data, and the loss."""
        whole, rest = state.accessed.astype(state.value.dtype)
        return state.steps, whole + rest / self.length, state.value

    def status(self, state: SamplingState) -> jax.Array:
        return state.verdict

    def best(self, state: SamplingState) -> tuple[Tree, jax.Array, None]:
        """Losses on different batches do not compare, so this is the last point."""
        return state.params, state.value, None
