"""A sampler that draws more points where the residual is large."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._minimize import chunks
from optax_lbfgs._minimize.residuals import residual_leaves
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree


def sample_by_residual(
    fun: Callable[[Tree, Tree], Tree],
    draw: Callable[[jax.Array], Tree],
    count: int,
    *,
    seed: ArrayLike = 0,
) -> Callable[[ArrayLike, Tree], Tree]:
    """A `sample` for `least_squares` or `minimize`, which then pass it the parameters.

    Of the candidates it keeps `count`, none twice, each with a chance in proportion to

        |r| / mean(|r|) + 1

    Args:
        fun: `fun(params, candidates)` gives residuals, as an array or a tree, with a row for each.
        draw: `draw(key)` gives the candidates, about ten times `count`.
        count: The points to keep.
        seed: Of the keys.

    Returns:
        `sample(index, params)`. To add other points, such as a boundary's, call it from a sampler
        of your own, with `sample_sees_params=True`.

    Examples:
        >>> draw = lambda key: jax.random.uniform(key, (5000,))
        >>> sample = optax_lbfgs.sample_by_residual(lambda w, t: w * t**9, draw, 500)
        >>> bool(jnp.median(sample(0, 1.0)) > 0.7)
        True

    References:
        Wu, Zhu, Tan, Kartha and Lu, arXiv 2207.10289: their RAD, with k = c = 1.
    """
    checks.integer("count", count, 1, checks.MAX_COUNT)

    def sample(index: ArrayLike, params: Tree) -> Tree:
        first, second = jax.random.split(jax.random.fold_in(jax.random.key(seed), index))
        candidates = draw(first)
        length, leaves = chunks.count_examples(candidates), residual_leaves(fun(params, candidates))
        if length < count:
            raise ValueError(f"draw gives {length:,} candidates, fewer than count, {count:,}.")
        if any(x.shape[:1] != (length,) for x in leaves):
            raise ValueError(
                f"To sample by them, the residuals need a row for each of the {length:,} "
                f"candidates, but have shapes {[x.shape for x in leaves]}."
            )
        rows = jnp.hstack([jnp.abs(algebra.widen(x)).reshape(length, -1) for x in leaves])
        sizes = jnp.linalg.norm(rows, axis=1)
        chances = jnp.nan_to_num(sizes / jnp.nanmean(sizes)) + 1
        kept = jax.random.choice(second, length, (count,), replace=False, p=chances)
        return jax.tree.map(lambda x: jnp.asarray(x)[kept], candidates)

    own: Any = sample
    own.sees_params = True
    return own
