"""Stacks of parameter-shaped rows, sharded like the parameters behind a replicated axis."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from optax_lbfgs._tree.algebra import Tree

_NNX_SHARDING_KEYS = ("out_sharding", "optimizer_sharding")


def row_dtype(leaf: jax.Array, dtype: DTypeLike | None) -> DTypeLike:
    """The type in which a stack holds this leaf: `dtype`, if given, for a real one."""
    return leaf.dtype if dtype is None or jnp.iscomplexobj(leaf) else dtype


def zeros(params: Tree, size: int, dtype: DTypeLike | None) -> Tree:
    """A stack of `size` zero rows. The axis names in Flax's boxes gain the new axis."""
    stack = jax.tree.map(
        lambda x: jnp.broadcast_to(jnp.zeros_like(x, row_dtype(x, dtype)), (size, *x.shape)), params
    )
    return jax.tree.map(_name_new_axis, stack, is_leaf=lambda node: hasattr(node, "add_axis"))


def check_shapes(stored: Tree, params: Tree, leading: int) -> None:
    """Requires that a tree from the state has the parameters' shapes, behind `leading` axes."""
    given, leaves = jax.tree.leaves_with_path(params), jax.tree.leaves(stored)
    if len(given) != len(leaves):
        raise ValueError(
            f"params has {len(given)} arrays, but the optimizer's state was made for {len(leaves)}."
        )
    for (path, leaf), own in zip(given, leaves, strict=True):
        if leaf.shape != own.shape[leading:]:
            raise ValueError(
                f"params{jax.tree_util.keystr(path)} has shape {leaf.shape}, but the optimizer's "
                f"state was made for shape {own.shape[leading:]}."
            )


def check_fit(stack: Tree, params: Tree, dtype: DTypeLike | None) -> None:
    """Requires that a stack from the state is one that `zeros` would make."""
    check_shapes(stack, params, leading=1)
    leaves = zip(jax.tree.leaves_with_path(params), jax.tree.leaves(stack), strict=True)
    for (path, leaf), rows in leaves:
        if row_dtype(leaf, dtype) != rows.dtype:
            raise ValueError(
                f"With history_dtype={dtype}, params{jax.tree_util.keystr(path)} has a history in "
                f"{row_dtype(leaf, dtype)}, but the optimizer's state was made for {rows.dtype}."
            )


def _name_new_axis(node: Any) -> Any:
    if hasattr(node, "get_metadata"):  # nnx.Variable
        metadata = node.get_metadata()
        names = {key: _prepend(metadata[key]) for key in _NNX_SHARDING_KEYS if metadata.get(key)}
        return node.replace(**names)
    if hasattr(node, "add_axis"):  # linen's AxisMetadata, such as Partitioned
        return node.add_axis(0, {"partition_name": None})
    return node


def _prepend(names: Any) -> Any:
    if isinstance(names, NamedSharding):
        return names.update(spec=_prepend(names.spec))
    return PartitionSpec(None, *names) if isinstance(names, PartitionSpec) else (None, *names)
