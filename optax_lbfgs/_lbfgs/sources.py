"""Pair sources: where a pair (s, y) comes from."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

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
