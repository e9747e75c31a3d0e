"""A diagonal D with D y close to s, which learns the unit of each variable from the pairs."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_lbfgs._lbfgs.history import Pair
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree

DECAY = 0.97
# Each log D_i moves this far towards their mean. Where all variables have one scale, as on a
# grid, D then stays close to a multiple of the identity. Among many, more stray by chance.
SHRINKAGE, SHRINKAGE_OF_MANY, MANY = 0.3, 0.7, 1000
# Chance alone gives the first log D a variance of up to 2.5. Under twice that, they move further,
# by half as much at each pair. `FEW` variables are too few to tell.
FIRST_SHRINKAGE, CHANCE, FEW = 10, 5, 100


def shrunk(x: jax.Array, centre: jax.Array, factor: ArrayLike) -> jax.Array:
    """Each positive entry, moved towards `centre` by up to this factor."""
    factor = algebra.setting(factor, x)
    return jnp.clip(centre.astype(x.dtype), x / factor, x * factor)


class Diagonal(NamedTuple):
    """Running squares A of s and B of y, and D from sqrt(A / B). Each has an array per leaf."""

    s_squares: list[jax.Array]
    y_squares: list[jax.Array]
    entries: list[jax.Array]

    @classmethod
    def identity(cls, params: Tree) -> "Diagonal":
        """Before any pair."""
        real = [algebra.widen(x).real for x in jax.tree.leaves(params)]
        return cls(algebra.zeros(real), algebra.zeros(real), [x + 1 for x in algebra.zeros(real)])

    @classmethod
    def guessed(cls, entries: list[jax.Array]) -> "Diagonal":
        """As if two pairs had shown these entries."""
        weight = 2 / sum(x.size for x in entries)
        return cls([weight * d for d in entries], [weight / d for d in entries], entries)

    def times(self, vector: Tree) -> Tree:
        """D v."""
        return algebra.map_leaves(lambda x, d: x * d.astype(x.dtype), vector, self.entries)

    def absorb(self, pair: Pair, earlier: jax.Array) -> "Diagonal":
        """Learns from a pair, scaled so that s.y = 1 and y.Dy = s.s/D. `earlier` counts the others.

        So every pair teaches as much, whatever its length and the loss's size where it was taken.
        """
        like = pair.sy
        s, y = (
            list(map(algebra.squares, jax.tree.leaves(algebra.scale(jax.lax.rsqrt(like), tree))))
            for tree in (pair.s, pair.y)
        )
        inverse = [1 / d for d in jax.tree.leaves(self.entries)]
        balance = jnp.sqrt(algebra.dot(y, self.entries, like)) / jnp.sqrt(
            algebra.dot(s, inverse, like)
        )
        # A variable that did not move, as one held at a bound, has shown nothing of its scale.
        y = [jnp.where(a > 0, b, 0) for a, b in zip(s, y, strict=True)]
        a, b = (
            algebra.add_scaled([DECAY * x for x in jax.tree.leaves(old)], weight, new)
            for old, weight, new in ((self.s_squares, balance, s), (self.y_squares, 1 / balance, y))
        )
        fitted = list(map(algebra.root_of_ratio, a, b))
        known = [(x > 0) & (x < jnp.inf) for x in fitted]
        count = algebra.total([k.astype(like.dtype) for k in known], like)
        logs = [jnp.log(jnp.where(k, x, 1)) for k, x in zip(known, fitted, strict=True)]
        mean = jnp.nan_to_num(algebra.total(logs, like) / count)
        size = sum(x.size for x in logs)
        most: Any = SHRINKAGE_OF_MANY if size > MANY else SHRINKAGE
        if size > FEW:
            is_chance = algebra.dot(logs, logs, like) / count - mean**2 < CHANCE
            most += jnp.where(is_chance, FIRST_SHRINKAGE * 0.5 ** earlier.astype(like.dtype), 0)

        def entry(x: jax.Array, is_known: jax.Array) -> jax.Array:
            centre = jnp.exp(mean).astype(x.dtype)
            return jnp.where(is_known, shrunk(x, centre, jnp.exp(most)), centre)

        new = Diagonal(a, b, list(map(entry, fitted, known)))
        is_sound = (balance > 0) & (balance < jnp.inf)
        return algebra.map_leaves(
            lambda old, x: jnp.where(is_sound & jnp.isfinite(x), x, old), self, new
        )
