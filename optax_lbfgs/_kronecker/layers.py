"""A tree of parameters, seen as matrices that are whole on each device."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np

from optax_lbfgs._kronecker import factors as kronecker
from optax_lbfgs._kronecker.layout import Layer, Layout
from optax_lbfgs._tree import joins
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.sharding import as_leaf, whole

_LONGEST_AXIS, _LONGEST_VECTOR = 1024, 128  # Longer ones stay unrotated.


def is_matrix(leaf: jax.Array) -> bool:
    """Whether the leaf has several rows and several columns."""
    return min(math.prod(leaf.shape[:-1]), math.prod(leaf.shape[-1:])) > 1


def is_network(params: Tree) -> bool:
    """Whether any leaf is a matrix."""
    return any(map(is_matrix, jax.tree.leaves(params)))


def layer_factors(matrix: jax.Array) -> kronecker.Axes:
    """Fresh factors for the axes of a layer that are short enough to rotate."""
    return kronecker.identity(matrix, _LONGEST_AXIS if is_matrix(matrix) else _LONGEST_VECTOR)


def to_layers(tree: Tree, layout: Layout) -> list[jax.Array]:
    """A matrix for each layer, of its inputs by its outputs, with its bias as the last row."""
    return [matrix for stack in _stacks(tree, layout.layers(tree)) for matrix in jnp.unstack(stack)]


def from_layers(matrices: list[jax.Array], like: Tree, layout: Layout) -> Tree:
    """The inverse of `to_layers`."""
    layers, rest = layout.layers(like), iter(matrices)
    stacks = [jnp.stack([next(rest) for _ in range(shape[0])]) for shape in _shapes(like, layers)]
    return _tree(stacks, like, layers)


def to_stacks(tree: Tree, layout: Layout) -> list[jax.Array]:
    """The layers, with those of one shape and type stacked, so that they compile once."""
    stacks = _stacks(tree, layers := layout.layers(tree))
    return joins.join([[stacks[i] for i in alike] for alike in _alike(tree, layers)])


def from_stacks(stacks: list[jax.Array], like: Tree, layout: Layout) -> Tree:
    """The inverse of `to_stacks`."""
    shapes = _shapes(like, layers := layout.layers(like))
    groups = _alike(like, layers)
    parts = joins.split(stacks, [[shapes[i][0] for i in alike] for alike in groups])
    own = dict(zip(itertools.chain(*groups), itertools.chain(*parts), strict=True))
    return _tree([own[i] for i in range(len(layers))], like, layers)


def stack_members(tree: Tree, layout: Layout) -> list[list[tuple[Layer, int]]]:
    """For each of `to_stacks`'s stacks, the layer and the index in it of each matrix."""
    shapes = _shapes(tree, layers := layout.layers(tree))
    groups = _alike(tree, layers)
    return [[(layers[i], k) for i in alike for k in range(shapes[i][0])] for alike in groups]


def _shapes(tree: Tree, layers: list[Layer]) -> list[tuple[int, int, int]]:
    leaves = jax.tree.leaves(tree)

    def shape(layer: Layer) -> tuple[int, int, int]:
        own = leaves[layer.kernel].shape
        count, rows, columns = (math.prod(own[axis] for axis in axes) for axes in layer[2:])
        return count, rows + (layer.bias is not None), columns

    return list(map(shape, layers))


def _alike(tree: Tree, layers: list[Layer]) -> list[list[int]]:
    leaves = jax.tree.leaves(tree)
    groups: dict[tuple, list[int]] = {}
    for i, (layer, shape) in enumerate(zip(layers, _shapes(tree, layers), strict=True)):
        dtype = leaves[layer.kernel].dtype
        groups.setdefault((shape[1:], dtype.kind == "c", max(dtype.itemsize, 4)), []).append(i)
    return list(groups.values())


def _stacks(tree: Tree, layers: list[Layer]) -> list[jax.Array]:
    leaves = jax.tree.leaves(tree)

    def stack(layer: Layer, shape: tuple[int, int, int]) -> jax.Array:
        parts = [whole(leaves[layer.kernel]).transpose(layer.order)]
        parts += [] if layer.bias is None else [whole(leaves[layer.bias])]
        return jnp.concatenate([x.reshape(shape[0], -1, shape[2]) for x in parts], 1)

    return list(map(stack, layers, _shapes(tree, layers)))


def _tree(stacks: list[jax.Array], like: Tree, layers: list[Layer]) -> Tree:
    leaves, structure = jax.tree.flatten(like)
    for layer, stack in zip(layers, stacks, strict=True):
        if layer.bias is not None:
            stack, leaves[layer.bias] = stack[:, :-1], as_leaf(stack[:, -1], leaves[layer.bias])
        kernel = leaves[layer.kernel]
        turned = stack.reshape([kernel.shape[axis] for axis in layer.order])
        leaves[layer.kernel] = as_leaf(turned.transpose(np.argsort(layer.order).tolist()), kernel)
    return jax.tree.unflatten(structure, leaves)
