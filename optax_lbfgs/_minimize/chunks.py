"""A mean loss that is evaluated a chunk of the data at a time, and the check that it is a mean."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.evaluation import Evaluation, evaluation_of
from optax_lbfgs._tree.shares import Shares, undealt

Loss: TypeAlias = Callable[[Tree, Tree], tuple[jax.Array, Tree]]


def count_examples(data: Tree) -> int:
    """The length that all arrays of `data` must share."""
    lengths = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(data)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(data)]
        raise ValueError(
            "The data's arrays must share a first axis of examples, of the same length, "
            f"but have shapes {shapes}."
        )
    return lengths.pop()[0]


def in_chunks(loss: Loss, size: int, shares: Shares, params: Tree, data: Tree) -> Evaluation:
    """Evaluates `loss`, holding the activations of only `size` examples at a time.

    Extras with a row for each example are joined. Other floats are averaged, and integers summed.
    """
    length = count_examples(data)
    if size >= length:
        return evaluation_of(lambda x: loss(x, data), params)
    size, length, rows = shares.part_of(size), shares.part_of(length), shares.rows
    extras, others = (
        jax.eval_shape(lambda n=n: loss(params, rows(data, 0, n))[1]) for n in (size, size - 1 or 2)
    )
    joins = jax.tree.leaves(jax.tree.map_with_path(_is_per_example, extras, others))

    def part(start: Any, count: int) -> tuple[Evaluation, list[Any]]:
        """The chunk's share of each sum, and its rows of the extras that are joined."""
        here = evaluation_of(lambda x: loss(x, rows(data, start, count)), params)
        own = list(zip(jax.tree.leaves(here.extras), joins, strict=True))
        here = here._replace(extras=[x for x, is_joined in own if not is_joined])
        return _weighted(here, count / length), shares.dealt([x for x, joined in own if joined])

    def add(total: Evaluation, start: jax.Array) -> tuple[Evaluation, list[Any]]:
        share, own = part(start, size)
        return optax.tree.add(total, share), own

    whole, rest = divmod(length, size)
    if rest:
        total, last = part(whole * size, rest)
    else:
        total, last = optax.tree.zeros_like(jax.eval_shape(lambda: part(0, size)))
        last = shares.placed([x[:, :0] for x in last])
    total, stacked = jax.lax.scan(add, total, jnp.arange(whole) * size)
    joined = (
        undealt(jnp.concatenate([jax.lax.collapse(a.swapaxes(0, 1), 1, 3), b], 1))
        for a, b in zip(stacked, last, strict=True)
    )
    summed = iter(total.extras)
    leaves = [next(joined if is_joined else summed) for is_joined in joins]
    return Evaluation(
        total.loss,
        algebra.cast_like(total.gradient, params),
        jax.tree.unflatten(jax.tree.structure(extras), leaves),
    )


def _is_per_example(path: Any, one: Any, other: Any) -> bool:
    name = f"The loss's extras{jax.tree_util.keystr(path)}"
    if one.shape[1:] != other.shape[1:]:
        raise ValueError(
            f"{name} can be joined from chunks only with the examples on its first axis."
        )
    if one.shape == other.shape and one.dtype == bool:
        raise ValueError(
            f"{name} is a boolean, and from chunks it could mean any or all. Return a count, or "
            "one flag for each example."
        )
    return one.shape != other.shape


def _weighted(tree: Tree, share: float) -> Tree:
    return jax.tree.map(
        lambda x: share * algebra.widen(x) if jnp.issubdtype(x.dtype, jnp.inexact) else x, tree
    )


def gap_from_mean(
    loss: Loss, size: int, shares: Shares, singly: bool, params: Tree, data: Tree
) -> tuple[jax.Array, jax.Array]:
    """How far the loss on some pieces of the data is from the mean of its parts, and its size.

    The pieces are the two ends of each share, since sorted data would hide the fault from a random
    split. The parts are those pieces or, if `singly`, their examples.
    """
    length = shares.part_of(count_examples(data))
    count = max(min(shares.part_of(size), length) // 2, 1)
    ends = jax.tree.map(
        lambda x: jnp.concatenate([x[:, :count], x[:, length - count :]], 1), shares.dealt(data)
    )

    def parts(own: Tree) -> jax.Array:
        pieces = jax.tree.map(lambda x: x.reshape(-1, 1 if singly else count, *x.shape[1:]), own)
        return jax.lax.map(lambda piece: loss(params, piece)[0], pieces)

    values = shares.map(parts, ends)
    return jnp.abs(loss(params, undealt(ends))[0] - values.mean()), jnp.abs(values).mean()
