"""Pair sources that average the noise away over many steps."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._lbfgs.interfaces import Point
from optax_lbfgs._lbfgs.sources import Iterate
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.call import Call


class Parameters(NamedTuple):
    """An iterate without its gradient."""

    x: Tree


class AverageState(NamedTuple):
    """An average of iterates, kept as its change since the last window closed.

    That change is the next pair, and it loses no digits to the size of the parameters.

    Attributes:
        base: The average when the last window closed, or the first iterate.
        change: The average now, less `base`.
        position: The steps in the open window.
        has_base: Whether a window has closed.
    """

    base: Tree
    change: Tree
    position: jax.Array
    has_base: jax.Array

    @classmethod
    def empty(cls, like: Tree) -> "AverageState":
        """The state before the first step."""
        wide = jax.tree.map(algebra.widen, like)
        position, has_base = jnp.zeros((), jnp.int32), jnp.zeros((), bool)
        return cls(algebra.zeros(wide), algebra.zeros(wide), position, has_base)

    def moved(self, here: Tree, first: jax.Array, kept: jax.Array, weight: jax.Array) -> Tree:
        """kept * change + weight * (here - base)."""
        weight = jnp.where(first, 0, weight)
        offset = algebra.difference(here, self.base)
        return algebra.add_scaled(algebra.scale(kept, self.change), weight, offset)

    def observe(
        self, here: Tree, point: Point, kept: jax.Array, weight: jax.Array, length: ArrayLike
    ) -> tuple["AverageState", jax.Array]:
        """Takes in a usable step, and says whether it closes a window after the first."""
        change = self.moved(here, point.first, kept, weight)
        state = self._replace(
            change=optax.tree.where(point.usable, change, self.change),
            position=self.position + point.usable.astype(jnp.int32),
        )
        return state, state.is_full(length) & self.has_base

    def is_full(self, length: ArrayLike) -> jax.Array:
        return self.position >= jnp.asarray(length).astype(jnp.int32)

    def advance(self, closes: jax.Array) -> "AverageState":
        """Opens a new window if this one closes."""

        def close(state: AverageState) -> AverageState:
            base = jax.tree.map(jnp.add, state.base, state.change)
            change, position = algebra.zeros((state.change, state.position))
            return AverageState(base, change, position, jnp.ones_like(state.has_base))

        return algebra.when(closes, close, self)


class WindowMeans(NamedTuple):
    """Differences of the mean iterate and mean gradient of successive windows.

    With `smoothing` the means are running averages of that decay, as in mL-BFGS, and a pair is
    how far they moved in a window.
    """

    update_frequency: int
    smoothing: ArrayLike | None = None

    @property
    def same_loss(self) -> bool:
        return False

    def check(self) -> None:
        checks.update_frequency(self.update_frequency)
        if self.smoothing is not None:
            checks.decay("smoothing", self.smoothing)

    def init(self, params: Tree) -> AverageState:
        return AverageState.empty(Iterate(params, params))

    def measure(self, state: AverageState, call: Call) -> Tree:
        return call.updates

    def observe(self, state: AverageState, point: Point) -> tuple[AverageState, jax.Array]:
        weights = self._weights(point.params)
        return state.observe(self._averaged(point), point, *weights, self.update_frequency)

    def is_due(self, state: AverageState, point: Point) -> jax.Array:
        return point.first | state.is_full(self.update_frequency)

    def prepare(self, state: AverageState, point: Point) -> AverageState:
        return state._replace(
            base=algebra.replace_if(point.first, state.base, self._averaged(point))
        )

    def pair(self, state: AverageState, point: Point) -> tuple[Tree, Tree]:
        return state.change

    def advance(self, state: AverageState, point: Point, taken: jax.Array) -> AverageState:
        return state.advance(taken | state.is_full(self.update_frequency))

    def _weights(self, like: Tree) -> tuple[jax.Array, jax.Array]:
        if self.smoothing is not None:
            kept = algebra.setting_for(self.smoothing, like)
            return kept, 1 - kept
        return algebra.setting_for(1, like), 1 / algebra.setting_for(self.update_frequency, like)

    def _averaged(self, point: Point) -> Tree:
        return Iterate.at(point)


class HessianProduct(WindowMeans):
    """SQN: s from the mean iterates of successive windows, and y the Hessian times s."""

    @property
    def same_loss(self) -> bool:
        return True

    def init(self, params: Tree) -> AverageState:
        return AverageState.empty(Parameters(params))

    def measure(self, state: AverageState, call: Call) -> Tree:
        if not jax.tree.leaves(call.params):
            return call.params
        product = call.hessian_product()

        def multiply(_: Tree) -> Tree:
            here = Parameters(call.params)
            s = state.moved(here, jnp.asarray(False), *self._weights(call.params)).x
            return product(jax.tree.map(jnp.add, state.base.x, s), s)

        due = state.has_base & state.is_full(self.update_frequency - 1)
        return algebra.when(due, multiply, algebra.zeros(call.params))

    def pair(self, state: AverageState, point: Point) -> tuple[Tree, Tree]:
        return state.change.x, point.measured

    def _averaged(self, point: Point) -> Tree:
        return Parameters(point.params)
