"""Skipping non-finite gradients, and failing visibly after a run of them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_lbfgs._tree.algebra import Tree


def count_if(flag: jax.Array, counter: jax.Array) -> jax.Array:
    """Adds one if `flag` is set, and never overflows."""
    return counter + (flag & (counter < jnp.iinfo(counter.dtype).max)).astype(counter.dtype)


class Skips(NamedTuple):
    """Steps skipped in all and in a row, and whether that row is too long."""

    total: jax.Array
    consecutive: jax.Array
    diverged: jax.Array

    @classmethod
    def none(cls) -> "Skips":
        """The counts before the first step."""
        return cls(jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32), jnp.zeros((), bool))

    def after(self, usable: jax.Array, limit: ArrayLike) -> "Skips":
        """The counts after one more step."""
        consecutive = jnp.where(usable, 0, count_if(~usable, self.consecutive))
        diverged = consecutive > jnp.asarray(limit).astype(jnp.int32)
        return Skips(count_if(~usable, self.total), consecutive, diverged)

    def mask(self, direction: Tree) -> Tree:
        """`direction`, or zero if the last step was skipped, or NaN if the run has diverged."""
        instead = jnp.where(self.diverged, jnp.nan, 0.0)
        return jax.tree.map(lambda x: jnp.where(self.consecutive == 0, x, instead), direction)
