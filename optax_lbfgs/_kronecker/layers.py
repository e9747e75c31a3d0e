"""A tree of parameters, seen as matrices that are whole on each device."""

import math

import jax
import jax.numpy as jnp
from jax.tree_util import DictKey, GetAttrKey

from optax_lbfgs._kronecker import factors as kronecker
from optax_lbfgs._tree.algebra import Tree, widen
from optax_lbfgs._tree.sharding import as_leaf, whole

_BIAS_OF = {"kernel": "bias", "w": "b"}  # Flax's names, and Haiku's.
_LONGEST_AXIS, _LONGEST_VECTOR = 1024, 128  # Longer ones stay unrotated.


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """All leading axes by the last axis. A vector is one row."""
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def is_matrix(leaf: jax.Array) -> bool:
    """Whether the leaf has several rows and several columns."""
    return min(matrix_shape(leaf.shape)) > 1


def layer_factors(matrix: jax.Array) -> kronecker.Axes:
    """Fresh factors for the axes of a layer that are short enough to rotate."""
    return kronecker.identity(matrix, _LONGEST_AXIS if is_matrix(matrix) else _LONGEST_VECTOR)


def as_matrix(leaf: jax.Array) -> jax.Array:
    """The whole leaf as a matrix."""
    return whole(leaf).reshape(matrix_shape(leaf.shape))


def to_layers(tree: Tree) -> list[jax.Array]:
    """A matrix per leaf, but a bias is the last row of its kernel's."""
    leaves = jax.tree.leaves(tree)
    return [jnp.concatenate([as_matrix(leaves[i]) for i in layer]) for layer in _layers(tree)]


def from_layers(matrices: list[jax.Array], like: Tree) -> Tree:
    """The inverse of `to_layers`."""
    leaves, structure = jax.tree.flatten(like)
    for layer, matrix in zip(_layers(like), matrices, strict=True):
        parts = (matrix[:-1], matrix[-1:]) if len(layer) == 2 else (matrix,)
        for i, part in zip(layer, parts, strict=True):
            leaves[i] = as_leaf(part, leaves[i])
    return jax.tree.unflatten(structure, leaves)


def to_stacks(tree: Tree) -> list[jax.Array]:
    """The layers, with those of one shape and type stacked, so that they compile once."""
    layers = to_layers(tree)
    return [jnp.stack([layers[i] for i in alike]) for alike in _alike(layers)]


def from_stacks(stacks: list[jax.Array], like: Tree) -> Tree:
    """The inverse of `to_stacks`."""
    layers = to_layers(like)
    for alike, stack in zip(_alike(layers), stacks, strict=True):
        for row, i in enumerate(alike):
            layers[i] = stack[row]
    return from_layers(layers, like)


def _alike(layers: list[jax.Array]) -> list[list[int]]:
    groups: dict[tuple, list[int]] = {}
    for i, layer in enumerate(layers):
        groups.setdefault((layer.shape, layer.dtype), []).append(i)
    return list(groups.values())


def _layers(tree: Tree) -> list[tuple[int, ...]]:
    """The positions of the leaves in each matrix."""
    paths, leaves = zip(*jax.tree.leaves_with_path(tree), strict=True)
    # A Flax box, which `init` may see and `update` not, adds an attribute to the path.
    paths = tuple(p[:-1] if p[-1:] == (GetAttrKey("value"),) else p for p in paths)
    position, biases = {path: i for i, path in enumerate(paths)}, {}
    for i, (path, kernel) in enumerate(zip(paths, leaves, strict=True)):
        name = _BIAS_OF.get(getattr(path[-1], "key", "")) if path and kernel.ndim > 1 else None
        j = position.get((*path[:-1], DictKey(name))) if name else None
        if j is not None and (leaves[j].shape, widen(leaves[j]).dtype) == (
            kernel.shape[-1:],
            widen(kernel).dtype,
        ):
            biases[i] = j
    joined = set(biases.values())
    return [(i, biases[i]) if i in biases else (i,) for i in range(len(leaves)) if i not in joined]
