"""Pair sources: where a pair (s, y) comes from."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_lbfgs import _checks as checks
from optax_lbfgs._lbfgs.interfaces import Point
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.call import Call


class Iterate(NamedTuple):
    """Parameters x and the gradient g that was measured at them."""

    x: Tree
    g: Tree

    @classmethod
    def zeros(cls, params: Tree) -> "Iterate":
        """A place for an iterate to come."""
        return cls(algebra.zeros(params), algebra.zeros(params))

    @classmethod
    def at(cls, point: Point) -> "Iterate":
        """The iterate of this step."""
        return cls(point.params, point.measured)


class ConsecutiveSteps(NamedTuple):
    """Differences between one step and the next, whatever their batches (Algorithm 3)."""

    @property
    def same_loss(self) -> bool:
        return False

    def init(self, params: Tree) -> Iterate:
        return Iterate.zeros(params)

    def measure(self, state: Iterate, call: Call) -> Tree:
        return call.updates

    def observe(self, state: Iterate, point: Point) -> tuple[Iterate, jax.Array]:
        return state, point.usable & ~point.first

    def pair(self, state: Iterate, point: Point) -> tuple[Tree, Tree]:
        return algebra.difference(Iterate.at(point), state)

    def advance(self, state: Iterate, point: Point, taken: jax.Array) -> Iterate:
        return algebra.replace_if(taken | point.first, state, Iterate.at(point))


class RawGradients(ConsecutiveSteps):
    """Consecutive steps on one loss, with y from the keyword `grad` (Algorithm 2)."""

    @property
    def same_loss(self) -> bool:
        return True

    def measure(self, state: Iterate, call: Call) -> Tree:
        return call.narrow(call.required("grad")) if jax.tree.leaves(call.params) else call.params


class SameBatchState(NamedTuple):
    """The parameters of the last usable step."""

    previous: Tree


class SameBatch(NamedTuple):
    """The last step, with this step's batch evaluated at both of its ends (Algorithm 7)."""

    @property
    def same_loss(self) -> bool:
        return True

    def init(self, params: Tree) -> SameBatchState:
        # The first step evaluates the loss here, and zeros might lie outside its domain.
        return SameBatchState(jax.tree.map(lambda x: jnp.array(x, x.dtype), params))

    def measure(self, state: SameBatchState, call: Call) -> Tree:
        if not jax.tree.leaves(call.params):
            return call.params
        earlier = call.gradient_at(state.previous)
        return algebra.difference(call.gradient(), earlier)

    def observe(self, state: SameBatchState, point: Point) -> tuple[SameBatchState, jax.Array]:
        return state, point.usable & ~point.first

    def pair(self, state: SameBatchState, point: Point) -> tuple[Tree, Tree]:
        return algebra.difference(point.params, state.previous), point.measured

    def advance(self, state: SameBatchState, point: Point, taken: jax.Array) -> SameBatchState:
        return algebra.replace_if(taken | point.first, state, SameBatchState(point.params))


class WindowState(NamedTuple):
    """An open window.

    Attributes:
        anchor: (x_A, g_A), fixed while the window is open.
        best: The candidate of highest curvature so far.
        curvatures: A ring with (x_j - x_A) . (g_j - g_A) for each candidate j.
        highest: The curvature of `best`, or the lowest float before a window has one.
        position: Where the next candidate goes.
    """

    anchor: Iterate
    best: Iterate
    curvatures: jax.Array
    highest: jax.Array
    position: jax.Array


class HighestCurvature(NamedTuple):
    """The candidate of highest curvature in each window of steps (Algorithm 4).

    The anchor is fixed while a window is open, so a candidate's curvature is known when
    it arrives, and only the best one has to be kept. The earliest wins a tie.
    """

    update_frequency: int

    @property
    def same_loss(self) -> bool:
        return False

    def check(self) -> None:
        checks.update_frequency(self.update_frequency)

    def init(self, params: Tree) -> WindowState:
        length = checks.static("update_frequency", self.update_frequency)
        dtype = algebra.scalar_dtype(params)
        return WindowState(
            anchor=Iterate.zeros(params),
            best=Iterate.zeros(params),
            curvatures=jnp.zeros(length, dtype),
            highest=jnp.full((), jnp.finfo(dtype).min, dtype),
            position=jnp.zeros((), jnp.int32),
        )

    def measure(self, state: WindowState, call: Call) -> Tree:
        checks.same_size("update_frequency", self.update_frequency, len(state.curvatures))
        return call.updates

    def observe(self, state: WindowState, point: Point) -> tuple[WindowState, jax.Array]:
        here, ring, position = Iterate.at(point), state.curvatures, state.position
        anchor = algebra.replace_if(point.first, state.anchor, here)

        lowest = jnp.finfo(ring.dtype).min
        s, y = algebra.difference(here, anchor)
        curvature = algebra.dot(s, y, ring)
        curvature = jnp.where(jnp.isfinite(curvature), curvature, lowest)
        wins = point.usable & (curvature > state.highest)
        closes = point.usable & (position == len(ring) - 1)

        state = WindowState(
            anchor=anchor,
            best=algebra.replace_if(wins, state.best, here),
            curvatures=jax.lax.dynamic_update_index_in_dim(
                ring, jnp.where(point.usable, curvature, ring[position]), position, 0
            ),
            highest=jnp.where(closes, lowest, jnp.where(wins, curvature, state.highest)),
            position=jnp.where(closes, 0, position + point.usable.astype(position.dtype)),
        )
        return state, closes

    def pair(self, state: WindowState, point: Point) -> tuple[Tree, Tree]:
        return algebra.difference(state.best, state.anchor)

    def advance(self, state: WindowState, point: Point, taken: jax.Array) -> WindowState:
        return state._replace(anchor=algebra.replace_if(taken, state.anchor, state.best))
