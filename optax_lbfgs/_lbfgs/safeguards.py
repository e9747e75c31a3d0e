"""Safeguards: which pairs may enter the history, and in what form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._lbfgs.history import Pair
from optax_lbfgs._lbfgs.interfaces import Estimate
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree


class CautiousTest(NamedTuple):
    """Keeps a pair if s.y > cautious_threshold s.s (eq. 4.10) and s.y > cosine_threshold |s| |y|.

    The first bound has the units of the loss. The second does not depend on its scale.
    """

    cautious_threshold: ArrayLike = 0.0
    cosine_threshold: ArrayLike = 1e-10

    def check(self) -> None:
        checks.interval("cautious_threshold", self.cautious_threshold)
        checks.interval("cosine_threshold", self.cosine_threshold, 1)

    def review(self, pair: Pair, estimate: Estimate) -> tuple[Pair, jax.Array]:
        threshold, cosine = (algebra.setting(value, pair.sy) for value in self)
        relative = cosine * jnp.sqrt(pair.ss) * jnp.sqrt(pair.yy)
        return pair, pair.sy > jnp.maximum(threshold * pair.ss, relative)


class ScaledTest(CautiousTest):
    """The cautious test, with a threshold that is lower if the loss is merely small.

        threshold = cautious_threshold min(1, 2 G),    G the largest norm of any gradient so far

    The curvatures themselves cannot tell: a short step's is noise, and a late one may vanish.
    """

    def raised(self, threshold: jax.Array, gradient: Tree) -> jax.Array:
        """The threshold after this gradient."""
        norm = jnp.nan_to_num(jnp.sqrt(algebra.dot(gradient, gradient, threshold)), posinf=0)
        most = algebra.setting(self.cautious_threshold, threshold)
        return jnp.maximum(threshold, most * jnp.minimum(1, 2 * norm))

    def at(self, threshold: jax.Array) -> CautiousTest:
        """The test with this threshold."""
        return CautiousTest(threshold, self.cosine_threshold)


def cautious_test(threshold: ArrayLike | None, cosine: ArrayLike) -> CautiousTest:
    """The part that the settings `cautious_threshold` and `cosine_threshold` name."""
    return ScaledTest(0.01, cosine) if threshold is None else CautiousTest(threshold, cosine)


class LimitedGrowth(NamedTuple):
    """Lengthens y until s.y / y.y is at most `most_growth` times the scale of H0.

    So one batch on which the loss is flat cannot throw the iterate away. A pair must first pass
    `test`.
    """

    most_growth: ArrayLike = 100.0
    test: CautiousTest = CautiousTest(0.0, 0.01)

    def check(self) -> None:
        checks.interval("most_growth", self.most_growth, low=1)
        self.test.check()

    def review(self, pair: Pair, estimate: Estimate) -> tuple[Pair, jax.Array]:
        most = algebra.setting(self.most_growth, pair.sy) * estimate.initial.scale
        y = algebra.scale(jnp.fmax(1, pair.sy / pair.yy / most), pair.y)
        return pair.changed(y=y), self.test.review(pair, estimate)[1]


class PowellDamping(NamedTuple):
    """Moves s towards H y until s.y >= damping y.Hy (eq. 4.3). It keeps every pair."""

    damping: ArrayLike = 0.2

    def check(self) -> None:
        checks.positive("damping", self.damping)
        checks.interval("damping", self.damping, 1)

    def review(self, pair: Pair, estimate: Estimate) -> tuple[Pair, jax.Array]:
        hy, damping = estimate.multiply(pair.y), algebra.setting(self.damping, pair.sy)
        yhy = algebra.dot(pair.y, hy, pair.sy)
        theta = jnp.where(pair.sy < damping * yhy, (1 - damping) * yhy / (yhy - pair.sy), 1)
        return pair.changed(s=algebra.blend(theta, pair.s, hy)), jnp.asarray(True)


class HessianModification(NamedTuple):
    """Adds shift * s to y, as if the Hessian had shift * I added (Schraudolph et al.).

    Where the loss is convex, s.y >= shift s.s follows. The shift has the units of the loss.
    """

    shift: ArrayLike

    def check(self) -> None:
        checks.interval("shift", self.shift)

    def review(self, pair: Pair, estimate: Estimate) -> tuple[Pair, jax.Array]:
        y = algebra.add_scaled(pair.y, algebra.setting(self.shift, pair.sy), pair.s)
        return pair.changed(y=y), jnp.asarray(True)


class BoundedCurvature(NamedTuple):
    """mL-BFGS's damping: moves y towards s until s.y / s.s lies between the bounds.

    It always moves it by `least_damping` of the way. It pulls towards a curvature of 1, so it
    depends on the scale of the loss.
    """

    least_curvature: ArrayLike = 0.01
    most_curvature: ArrayLike = 1.5
    least_damping: ArrayLike = 0.01

    def check(self) -> None:
        checks.positive("least_curvature", self.least_curvature)
        checks.interval("least_curvature", self.least_curvature, 1)
        checks.interval("most_curvature", self.most_curvature, low=1)
        checks.interval("least_damping", self.least_damping, 1)

    def review(self, pair: Pair, estimate: Estimate) -> tuple[Pair, jax.Array]:
        low, high, least = (algebra.setting(value, pair.sy) for value in self)
        curvature = pair.sy / pair.ss
        bounded = jnp.clip(curvature, low, high)
        kept = jnp.where(bounded == curvature, 1, (bounded - 1) / (curvature - 1))
        y = algebra.blend(jnp.minimum(kept, 1 - least), pair.y, pair.s)
        return pair.changed(y=y), jnp.asarray(True)


class RelativeDamping(NamedTuple):
    """With y cut to the length of s, stores damping s + trust y, if s.y is positive.

    So H departs from the identity by a bounded factor, whatever the learning rate and the scale
    of the loss. It is for updates that are already preconditioned, with H0 = I.
    """

    damping: ArrayLike = 0.4
    trust: ArrayLike = 0.1

    def check(self) -> None:
        checks.positive("damping", self.damping)
        checks.interval("trust", self.trust)

    def review(self, pair: Pair, estimate: Estimate) -> tuple[Pair, jax.Array]:
        damping, trust = (algebra.setting(value, pair.sy) for value in self)
        cut = jnp.sqrt(pair.ss) / jnp.sqrt(pair.yy)
        y = algebra.add_scaled(algebra.scale(damping, pair.s), trust * cut, pair.y)
        return pair.changed(y=y), pair.sy > 0
