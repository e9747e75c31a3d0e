"""L-BFGS on a batch that grows (Bollapragada, Mudigere, Nocedal, Shi and Tang)."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs import _checks as checks
from optax_lbfgs._lbfgs.history import History
from optax_lbfgs._lbfgs.interfaces import InitialMatrix
from optax_lbfgs._lbfgs.memory import Memory
from optax_lbfgs._lbfgs.safeguards import CautiousTest
from optax_lbfgs._methods.lbfgs import initial_matrix_named
from optax_lbfgs._sampling.backtracking import backtrack
from optax_lbfgs._sampling.finite_sum import Batch, FiniteSum, Sample
from optax_lbfgs._sampling.growth import Growth, checked_growth
from optax_lbfgs._sampling.interface import SamplingMethod, Step
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree


def progressive_lbfgs(
    *,
    batch_size: int | None = None,
    test: str = "inner_product",
    theta: float = 0.9,
    variance_size: int = 256,
    least_growth: float = 1.1,
    history_size: int = 10,
    initial_matrix: str = "kronecker",
    layer_axes: Any = None,
    overlap: float = 1.0,
    cosine_threshold: float = 1e-10,
    noise_level: float = 0.0,
) -> SamplingMethod:
    """L-BFGS on a batch that grows (Bollapragada et al.). It has no learning rate.

        x <- x - t H g,    with t first tried at 1 / (1 + Var(g_i) / (|S| g.g))

    Each step tests its batch in the metric of H. Its first trial step is the shorter the
    noisier the gradient is, and backtracks on that batch.

    Args:
        batch_size: The first batch. The default is 512.
        test: As in `progressive_sgd`.
        theta: Likewise.
        variance_size: Likewise.
        least_growth: Likewise. The paper's is 1, and its batch can then stall: a gradient that
            is all noise passes a test that measures noise against that same gradient.
        history_size: The pairs kept, from 1 to 1,000.
        initial_matrix: "kronecker" as in `lbfgs`, or "scalar" as in the paper.
        layer_axes: As in `lbfgs`.
        overlap: With 1, y comes from the whole batch at both ends of the step. With a share
            up to 0.5, it comes from that share, which the next batch keeps (multi-batch
            pairs), and the search takes no gradients.
        cosine_threshold: A pair is kept only if the cosine of s and y exceeds this.
        noise_level: The rise of the loss that the search lets pass, for a loss that is noisy
            even on one batch.

    Examples:
        >>> tx, loss = optax_lbfgs.progressive_lbfgs(), lambda w, y: jnp.mean((w - y) ** 2)
        >>> result = optax_lbfgs.minimize(loss, 0.0, data=jnp.ones(9), optimizer=tx, max_steps=2)
        >>> bool(result.value < 0.1)
        True

    References:
        Bollapragada et al., A Progressive Batching L-BFGS Method, arXiv 1802.05374.
    """
    checks.integer("history_size", history_size, 1, checks.MAX_HISTORY_SIZE)
    checks.interval("noise_level", noise_level)
    checks.positive("overlap", overlap)
    if 0.5 < overlap != 1:
        raise ValueError(f"overlap must be 1, or a share up to 0.5, got {overlap}.")
    safeguard = CautiousTest(0.0, float(cosine_threshold))
    safeguard.check()
    return ProgressiveLbfgs(
        checks.optional_size("batch_size", batch_size, 2),
        checked_growth(test, theta, variance_size, least_growth),
        int(history_size),
        initial_matrix_named(initial_matrix, True, layer_axes),
        safeguard,
        float(overlap),
        float(noise_level),
    )


class ProgressiveState(NamedTuple):
    """H, the batch's size, and what the next step can use of this one.

    Attributes:
        kept: With full overlap, the batch at the point reached, which is the next one if it
            is all the data. With multi-batch pairs, the overlap at the point left.
        s: With multi-batch pairs, the step whose y is still to come. Otherwise None.
        promised: The decrease that the last step with a history predicted.
    """

    memory: Memory
    size: jax.Array
    kept: Batch
    s: Tree
    promised: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ProgressiveLbfgs(SamplingMethod):
    """An `overlap` of 1 takes y on the whole batch. A smaller one, on what the next shares."""

    batch_size: int | None
    growth: Growth
    history_size: int
    matrix: InitialMatrix
    safeguard: CautiousTest
    overlap: float
    noise_level: float

    def start(self, loss: FiniteSum, params: Tree) -> ProgressiveState:
        memory = Memory.empty(params, History.empty(params, self.history_size, None), self.matrix)
        zeros = algebra.zeros(jax.tree.map(algebra.widen, params))
        nothing = Batch(Sample(jnp.int32(0), jnp.int32(0)), memory.last_curvature, zeros)
        size = jnp.int32(self.first_size(loss, 512))
        s, promised = None if self.overlap == 1 else zeros, jnp.full_like(nothing.value, jnp.inf)
        return ProgressiveState(memory, size, nothing, s, promised)

    def refreshed(self, loss: FiniteSum, params: Tree, state: ProgressiveState) -> ProgressiveState:
        if self.overlap != 1:
            return state
        start, size = state.kept.sample
        is_whole = size == len(loss)
        kept = loss.evaluate(params, Sample(start, jnp.where(is_whole, size, 0)))
        return state._replace(kept=algebra.where(is_whole, kept, state.kept))

    def step(
        self, loss: FiniteSum, params: Tree, state: ProgressiveState, start: jax.Array
    ) -> Step:
        draw = self._fresh if self.overlap == 1 else self._overlapping
        batch, accessed, state = draw(loss, params, state, start)

        def multiply(vector: Tree) -> Tree:
            return state.memory.multiply(vector, self.matrix)

        batch, more = self.growth.grown(loss, params, batch, multiply)
        sample, direction = batch.sample, multiply(batch.gradient)
        first = 1 / (1 + jnp.nan_to_num(self.growth.noise(loss, params, batch)) / sample.size)
        bare = state.memory.pair_report().pairs_in_use == 0
        first *= jnp.where(bare, algebra.dot(direction, direction, first) ** -0.5, 1)

        def evaluate(trial: Tree) -> Batch:
            if self.overlap == 1:
                return loss.evaluate(trial, sample)
            return batch._replace(value=loss.value(trial, sample))

        found = backtrack(evaluate, params, batch, direction, first, self.noise_level)
        s = algebra.difference(found.params, params)
        if self.overlap == 1:
            y = algebra.difference(found.batch.gradient, batch.gradient)
            state = state._replace(memory=self._offer(~found.failed, state, s, y), kept=found.batch)
        else:
            state = state._replace(s=s)
        promised = jnp.fmin(found.predicted, jnp.where(bare, state.promised, jnp.inf))
        memory = state.memory.forget_if(found.failed & jnp.isfinite(found.predicted + batch.value))
        state = state._replace(memory=memory, size=sample.size, promised=promised)
        accessed += more + self.growth.subset(loss, batch).size + found.trials * sample.size
        # A search has failed only if it did so along the gradient too.
        failed = found.failed & bare
        return Step(found.params, state, batch, found.batch.value, accessed, promised, failed)

    def _fresh(
        self, loss: FiniteSum, params: Tree, state: ProgressiveState, start: jax.Array
    ) -> tuple[Batch, jax.Array, ProgressiveState]:
        is_known = state.kept.sample.size == len(loss)
        size = jnp.where(is_known, 0, state.size)
        batch = optax.tree.where(is_known, state.kept, loss.evaluate(params, Sample(start, size)))
        return batch, size, state

    def _overlapping(
        self, loss: FiniteSum, params: Tree, state: ProgressiveState, start: jax.Array
    ) -> tuple[Batch, jax.Array, ProgressiveState]:
        """The last batch's overlap, new examples, and the overlap with the next batch."""
        shared, size = state.kept.sample, state.size
        is_whole = size == len(loss)
        last = jnp.where(is_whole, 0, jnp.maximum(1, jnp.int32(self.overlap * size)))
        sizes = jnp.stack([shared.size, size - shared.size - last, last])
        starts = (shared.start + jnp.cumsum(sizes) - sizes) % len(loss)
        parts = jax.lax.map(lambda sample: loss.evaluate(params, sample), Sample(starts, sizes))
        head, middle, tail = (jax.tree.map(lambda x, i=i: x[i], parts) for i in range(3))
        batch, y = (
            head.joined(middle).joined(tail),
            algebra.difference(head.gradient, state.kept.gradient),
        )
        memory = self._offer(algebra.dot(state.s, state.s, batch.value) > 0, state, state.s, y)
        return (
            batch,
            size,
            state._replace(memory=memory, kept=optax.tree.where(is_whole, batch, tail)),
        )

    def _offer(self, flag: jax.Array, state: ProgressiveState, s: Tree, y: Tree) -> Memory:
        def offer(memory: Memory) -> Memory:
            return memory.offer(s, y, self.safeguard, self.matrix, same_loss=True)

        return algebra.when(flag, offer, state.memory)
