"""The estimate H of the inverse Hessian: a history, its initial matrix and its counts."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_lbfgs._engine import algebra
from optax_lbfgs._engine.algebra import Tree
from optax_lbfgs._engine.history import History, Pair
from optax_lbfgs._engine.interfaces import InitialMatrix, Safeguard


class Memory(NamedTuple):
    """All that defines H, and what `diagnostics` reports of it."""

    history: History
    initial: Any
    pairs_accepted: jax.Array
    pairs_rejected: jax.Array
    last_curvature: jax.Array

    @classmethod
    def empty(cls, params: Tree, history: History, matrix: InitialMatrix) -> "Memory":
        """A memory that has seen no pair."""
        return cls(
            history=history,
            initial=matrix.init(params, history),
            pairs_accepted=jnp.zeros((), jnp.int32),
            pairs_rejected=jnp.zeros((), jnp.int32),
            last_curvature=jnp.zeros((), history.sy.dtype),
        )

    def offer(self, s: Tree, y: Tree, safeguard: Safeguard, matrix: InitialMatrix) -> "Memory":
        """Stores a pair if it passes the safeguard, and counts it either way."""
        # The pair is judged as it will be stored, so that the cached products are its own.
        s, y = (algebra.cast_like(tree, self.history.pairs) for tree in (s, y))
        offered = Pair.of(s, y, self.last_curvature)
        pair, accepted = safeguard.review(offered)
        accepted &= pair.is_sound()

        sy, yy = self.history.products(pair.y)

        def store(carry: tuple[History, Any]) -> tuple[History, Any]:
            history = carry[0].push(pair, sy)
            return history, matrix.absorb(carry[1], pair, history.newest, yy)

        history, initial = algebra.when(accepted, store, (self.history, self.initial))
        return Memory(
            history=history,
            initial=initial,
            pairs_accepted=count_if(accepted, self.pairs_accepted),
            pairs_rejected=count_if(~accepted, self.pairs_rejected),
            last_curvature=jnp.nan_to_num(offered.sy),
        )

    def multiply(self, vector: Tree, matrix: InitialMatrix) -> Tree:
        """H v."""
        initial = functools.partial(matrix.apply, self.initial, self.history)
        return self.history.multiply(vector, initial)


def count_if(flag: jax.Array, counter: jax.Array) -> jax.Array:
    """Adds one if `flag` is set, and never overflows."""
    return counter + (flag & (counter < jnp.iinfo(counter.dtype).max)).astype(counter.dtype)
