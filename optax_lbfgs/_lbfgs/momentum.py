"""Momentum, ahead of H or behind it."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._lbfgs.interfaces import Point
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree


class _Decaying(NamedTuple):
    momentum: ArrayLike = 0.9

    def check(self) -> None:
        checks.decay("momentum", self.momentum)


class Average(_Decaying):
    """H times the average of eq. 5.5, which starts at the first gradient and is not corrected."""

    def apply(
        self, buffer: Tree, updates: Tree, multiply: Callable[[Tree], Tree], point: Point
    ) -> tuple[Tree, Tree]:
        beta = jnp.where(point.first, 0, algebra.setting_for(self.momentum, buffer))
        buffer = optax.tree.where(point.usable, algebra.blend(beta, buffer, updates), buffer)
        return multiply(buffer), buffer


class Nesterov(_Decaying):
    """As `Average`, but H multiplies the average as it would be after this gradient once more."""

    def apply(
        self, buffer: Tree, updates: Tree, multiply: Callable[[Tree], Tree], point: Point
    ) -> tuple[Tree, Tree]:
        def ahead(average: Tree) -> Tree:
            beta = algebra.setting_for(self.momentum, buffer)
            return multiply(algebra.blend(beta, average, updates))

        return Average(self.momentum).apply(buffer, updates, ahead, point)


class HeavyBall(_Decaying):
    """The decayed sum of H times the gradients, as `optax.trace` would make behind H."""

    def apply(
        self, buffer: Tree, updates: Tree, multiply: Callable[[Tree], Tree], point: Point
    ) -> tuple[Tree, Tree]:
        beta = algebra.setting_for(self.momentum, buffer)
        buffer = optax.tree.where(
            point.usable, algebra.add_scaled(multiply(updates), beta, buffer), buffer
        )
        return buffer, buffer
