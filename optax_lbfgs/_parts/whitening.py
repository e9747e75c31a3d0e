"""A Kronecker initial matrix that whitens the gradients, and the safeguard that goes with it.

docs/minibatch.md has the formulas.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._engine import algebra, kronecker
from optax_lbfgs._engine.algebra import Tree
from optax_lbfgs._engine.history import History, Pair
from optax_lbfgs._engine.interfaces import Estimate
from optax_lbfgs._engine.matrices import from_layers, layer_factors, to_layers
from optax_lbfgs._engine.skips import count_if

_GRAM_DECAY = 0.95
_GRAM_STEPS = 10  # Only the gradients just ahead of a refresh enter the factors.
_AGE_PER_PERIOD = 8
# A whitened entry is near 1. An old y can be far larger, where the variances have since shifted.
_LARGEST_ENTRY = 10.0


class Whitener(NamedTuple):
    """One layer's factors, and the running squares of its gradient in their eigenbases."""

    factors: kronecker.Axes
    variance: jax.Array


class WhiteningState(NamedTuple):
    """H0 = norm P, whatever the pairs say, and H takes gradients divided by that norm.

    Without pairs the norm cancels. With them, it keeps an old pair in proportion to P as the
    gradients grow or shrink, so that a step stays bounded as Adam's does.

    Attributes:
        scale: Always 1.
        layers: A `Whitener` per layer or, for an empty tree, a lone flag.
        norm: The root of the sum of the variances, plus eps.
        weight: The sum of the weights in the variances, for their bias correction.
        steps: The usable steps so far.
        countdown: Those until the next refresh.
    """

    scale: jax.Array
    layers: Any
    norm: jax.Array
    weight: jax.Array
    steps: jax.Array
    countdown: jax.Array


class WhiteningMatrix(NamedTuple):
    """Per layer, P(G) = U [(U^T G V) / (sqrt(variance) + eps)] V^T, which is SOAP's matrix."""

    b2: ArrayLike = 0.95
    eps: ArrayLike = 1e-8

    @property
    def gathers(self) -> bool:
        return True

    def check(self) -> None:
        checks.decay("b2", self.b2)
        checks.positive("eps", self.eps)

    def init(self, params: Tree, history: History) -> WhiteningState:
        matrices = to_layers(params) if jax.tree.leaves(params) else []
        layers = [Whitener(layer_factors(m), jnp.zeros(m.shape, m.real.dtype)) for m in matrices]
        one, zero = jnp.ones((), history.sy.dtype), jnp.zeros((), history.sy.dtype)
        steps, countdown = jnp.zeros((), jnp.int32), jnp.ones((), jnp.int32)
        return WhiteningState(one, layers or jnp.zeros((), bool), zero + 1, zero, steps, countdown)

    def observe(self, state: WhiteningState, updates: Tree, usable: jax.Array) -> WhiteningState:
        if not jax.tree.leaves(updates):
            return state
        gradients = [jnp.where(usable, g, 0) for g in to_layers(updates)]
        steps, countdown = count_if(usable, state.steps), state.countdown - usable.astype(jnp.int32)

        def learn(factors: list[kronecker.Axes]) -> list[kronecker.Axes]:
            pairs = zip(factors, gradients, strict=True)
            share = (1 - _GRAM_DECAY) ** 0.5
            factors = [kronecker.accumulate(f, share * g, _GRAM_DECAY) for f, g in pairs]
            # Eigenvectors come in order, so each variance stays with its rank. Carrying them over
            # by the change of basis would leak the largest into the smallest.
            return algebra.when(
                countdown == 0,
                lambda factors: [kronecker.rebase(f, kronecker.eigenvectors) for f in factors],
                factors,
            )

        old = [layer.factors for layer in state.layers]
        factors = algebra.when(usable & (countdown < _GRAM_STEPS), learn, old)
        b2 = jnp.where(usable, algebra.setting(self.b2, state.weight), 1)
        layers = [
            Whitener(f, algebra.blend(b2, layer.variance, jnp.abs(kronecker.rotate(f, g)) ** 2))
            for layer, f, g in zip(state.layers, factors, gradients, strict=True)
        ]
        countdown = jnp.where(countdown == 0, _period(factors, steps), countdown)
        weight = b2 * state.weight + (1 - b2)
        total = sum((layer.variance.sum().astype(weight.dtype) for layer in layers), 0 * weight)
        norm = jnp.sqrt(total / weight) + algebra.setting(self.eps, weight)
        norm = jnp.where(usable, norm, state.norm)
        return WhiteningState(state.scale, layers, norm, weight, steps, countdown)

    def absorb(
        self, state: WhiteningState, pair: Pair, slot: jax.Array, yy: jax.Array
    ) -> WhiteningState:
        return state

    def convert(self, state: WhiteningState, vector: Tree) -> Tree:
        return algebra.scale(1 / state.norm, vector)

    def apply(
        self,
        state: WhiteningState,
        history: History,
        vector: Tree,
        yv: jax.Array,
        weights: jax.Array,
    ) -> tuple[Tree, jax.Array]:
        r = self.power(state, history.add_y(vector, -weights), 1, _LARGEST_ENTRY)
        return r, history.products(r)[1]

    def power(
        self, state: WhiteningState, vector: Tree, exponent: int, largest: float = jnp.inf
    ) -> Tree:
        """H0 times the vector or, with an exponent of -1, its inverse times it.

        In the eigenbases, each entry of the result is cut to `largest`.
        """
        if not jax.tree.leaves(vector):
            return vector

        def multiply(layer: Whitener, matrix: jax.Array) -> jax.Array:
            numbers = state.norm, state.weight, self.eps
            norm, weight, eps = (algebra.setting(x, layer.variance) for x in numbers)
            values = (norm / (jnp.sqrt(layer.variance / weight) + eps)) ** exponent
            rotated = kronecker.rotate(layer.factors, matrix)
            values = jnp.minimum(values, largest / jnp.abs(rotated))
            return kronecker.unrotate(layer.factors, rotated * values.astype(matrix.dtype))

        return from_layers(list(map(multiply, state.layers, to_layers(vector))), vector)


def _period(factors: list[kronecker.Axes], steps: jax.Array) -> jax.Array:
    """Bases turn fastest early in a run, and long axes' eigenvectors cost the most."""
    longest = max((len(factor.gram) for axes in factors for factor in axes if factor), default=0)
    return jnp.clip(steps // _AGE_PER_PERIOD, max(2, longest // 32), max(100, longest // 2))


class WhitenedDamping(NamedTuple):
    """Bounds a pair from both sides in the metric of a `WhiteningMatrix`.

    With y cut to the length of s in that metric, it stores damping H0^-1 s + trust y. So H
    departs from H0 by a bounded factor, whatever the learning rate and the scale of the loss.
    A pair whose cosine in that metric is not above `cosine_threshold` is taken for noise.
    """

    matrix: WhiteningMatrix
    damping: ArrayLike = 0.4
    trust: ArrayLike = 0.1
    cosine_threshold: ArrayLike = 0.0

    def check(self) -> None:
        checks.positive("damping", self.damping)
        checks.interval("trust", self.trust)
        checks.interval("cosine_threshold", self.cosine_threshold, 1)

    def review(self, pair: Pair, estimate: Estimate) -> tuple[Pair, jax.Array]:
        damping, trust, cosine = (algebra.setting(value, pair.sy) for value in self[1:])
        bs = self.matrix.power(estimate.initial, pair.s, -1)
        hy = self.matrix.power(estimate.initial, pair.y, 1)
        s_length = jnp.sqrt(algebra.dot(pair.s, bs, pair.sy))
        y_length = jnp.sqrt(algebra.dot(pair.y, hy, pair.sy))
        y = algebra.add_scaled(algebra.scale(damping, bs), trust * s_length / y_length, pair.y)
        return pair.changed(y=y), pair.sy > cosine * s_length * y_length
