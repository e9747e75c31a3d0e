"""The user's parameters, split into the arrays that a solve moves and the leaves that it holds."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.call import trainable
from optax_lbfgs._tree.program import is_array


def split(params: Tree) -> tuple[Tree, Callable[..., Tree]]:
    """The arrays to move, with None for the other leaves, and a function that puts those back.

    Held are empty arrays and, in an Equinox module, what Equinox itself does not train.
    """
    leaves, structure = jax.tree.flatten(params)
    flags = _held(params, None)
    kept = [None if held else leaf for leaf, held in zip(leaves, flags, strict=True)]
    arrays = trainable(jax.tree.unflatten(structure, kept))
    if not jax.tree.leaves(arrays):
        raise ValueError("params holds nothing to train.")

    def join(arrays: Tree) -> Tree:
        moved = iter(jax.tree.leaves(arrays))
        rows = zip(leaves, flags, strict=True)
        joined = [x if held or not jnp.size(x) else next(moved) for x, held in rows]
        return jax.tree.unflatten(structure, joined)

    return jax.tree.map(lambda x: jnp.asarray(x, x.dtype), arrays), join


def _held(tree: Tree, owner: Any) -> list[bool]:
    """A flag for each leaf. `owner` is the nearest Equinox module around `tree`."""
    module = getattr(sys.modules.get("equinox"), "Module", ())

    def flags(node: Any) -> list[bool]:
        if isinstance(node, module):
            return _held(node, node)
        if owner is None or (is_array(node) and jnp.issubdtype(node.dtype, jnp.inexact)):
            return [False]
        # A float is a weight in the user's own module, and a setting in one of Equinox's.
        return [not isinstance(node, float) or type(owner).__module__.startswith("equinox.")]

    nodes = jax.tree.leaves(tree, lambda x: isinstance(x, module) and x is not owner)
    return [flag for node in nodes for flag in flags(node)]
