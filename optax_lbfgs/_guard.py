"""The one rule for bad gradients: skip them, and fail visibly after a run of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_lbfgs._tree import algebra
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


def guarded(step: Callable[..., tuple[Tree, Any]]) -> Callable[..., tuple[Tree, Any]]:
    """Turns `step(state, updates, usable, ...)` into a function of `(limit, state, updates, ...)`.

    Updates are usable if their squared norm is finite. If not, `step` must leave its state as it
    was. The direction that it returns is masked, and the skip counted in its state's `skips`.
    """

    def with_guard(limit: ArrayLike, state: Any, updates: Tree, *others: Any) -> tuple[Tree, Any]:
        like = jnp.zeros_like(state.skips.total, algebra.scalar_dtype(updates))
        usable = jnp.isfinite(algebra.dot(updates, updates, like))
        direction, state = step(state, updates, usable, *others)
        skips = state.skips.after(usable, limit)
        return skips.mask(direction), state._replace(skips=skips)

    return with_guard
