"""Momentum, ahead of H or behind it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._engine import algebra
from optax_lbfgs._engine.algebra import Tree
from optax_lbfgs._engine.interfaces import Point


def _if_usable(point: Point, new: Tree, old: Tree) -> Tree:
    return jax.tree.map(lambda a, b: jnp.where(point.usable, a, b), new, old)


class Average(NamedTuple):
    """H times the average of eq. 5.5, which starts at the first gradient and is not corrected."""

    momentum: ArrayLike = 0.9

    def check(self) -> None:
        checks.decay("momentum", self.momentum)

    def apply(
        self, buffer: Tree, updates: Tree, multiply: Callable[[Tree], Tree], point: Point
    ) -> tuple[Tree, Tree]:
        beta = jnp.where(point.first, 0, algebra.setting_for(self.momentum, buffer))
        buffer = _if_usable(point, algebra.blend(beta, buffer, updates), buffer)
        return multiply(buffer), buffer


class Nesterov(NamedTuple):
    """As `Average`, but H multiplies the average as it would be after this gradient once more."""

    momentum: ArrayLike = 0.9

    def check(self) -> None:
        checks.decay("momentum", self.momentum)

    def apply(
        self, buffer: Tree, updates: Tree, multiply: Callable[[Tree], Tree], point: Point
    ) -> tuple[Tree, Tree]:
        def ahead(average: Tree) -> Tree:
            beta = algebra.setting_for(self.momentum, buffer)
            return multiply(algebra.blend(beta, average, updates))

        return Average(self.momentum).apply(buffer, updates, ahead, point)


class HeavyBall(NamedTuple):
    """The decayed sum of H times the gradients, as `optax.trace` would make behind H."""

    momentum: ArrayLike = 0.9

    def check(self) -> None:
        checks.decay("momentum", self.momentum)

    def apply(
        self, buffer: Tree, updates: Tree, multiply: Callable[[Tree], Tree], point: Point
    ) -> tuple[Tree, Tree]:
        beta = algebra.setting_for(self.momentum, buffer)
        buffer = _if_usable(point, algebra.add_scaled(multiply(updates), beta, buffer), buffer)
        return buffer, buffer
