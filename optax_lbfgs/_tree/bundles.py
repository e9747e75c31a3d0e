"""A tree of very many small leaves, seen as a few longer ones.

Each leaf then costs a step only one kernel for each tree that is returned.
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax

from optax_lbfgs._tree import algebra, joins
from optax_lbfgs._tree.algebra import Tree

_MANY = 100  # The leaves that bundles must save. Fewer are better updated in place.
_SHORT = 2**9  # Entries. A longer leaf would take too long to copy in and out.
_BUNDLE = 32  # Leaves. Like bundles share their kernels, and a long join is slow to compile.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Bundled:
    arrays: list[jax.Array]
    structure: Any = dataclasses.field(metadata={"static": True})


def in_bundles(function: Callable[..., Tree], params: Tree, stack: Tree, arguments: tuple) -> Any:
    """`function(*arguments)`, for a function that treats all leaves and entries alike.

    It sees `stack`, and each tree like `params`, with like small leaves joined.
    """
    structure: Any
    leaves, structure = jax.tree.flatten(params)
    alike = collections.defaultdict(list)
    for i, x in enumerate(leaves):
        alike[(x.shape, x.dtype) if x.size <= _SHORT and algebra.is_small(x) else i].append(i)
    groups = [g[k : k + _BUNDLE] for g in alike.values() for k in range(0, len(g), _BUNDLE)]
    if len(leaves) - len(groups) < _MANY:
        return function(*arguments)

    def is_tree(node: Any) -> bool:
        return node is stack or jax.tree.structure(node) == structure

    def bundled(node: Any) -> Any:
        if not is_tree(node):
            return node
        own, structure = jax.tree.flatten(node)
        kept = own[0].shape[: own[0].ndim - leaves[0].ndim]
        own = [x if leaf.ndim else x[..., None] for x, leaf in zip(own, leaves, strict=True)]
        arrays = joins.join([[own[i] for i in group] for group in groups], len(kept))
        return _Bundled(arrays, structure)

    def restored(node: Any) -> Any:
        if not isinstance(node, _Bundled):
            return node
        kept = node.arrays[0].ndim - max(leaves[0].ndim, 1)
        lengths = [[(*leaves[i].shape, 1)[0] for i in group] for group in groups]
        parts = joins.split(node.arrays, lengths, kept)
        found = dict(zip(itertools.chain(*groups), itertools.chain(*parts), strict=True))
        own = [found[i] if leaf.ndim else found[i][..., 0] for i, leaf in enumerate(leaves)]
        return jax.tree.unflatten(node.structure, own)

    results = function(*jax.tree.map(bundled, arguments, is_leaf=is_tree))
    return jax.tree.map(restored, results, is_leaf=lambda node: isinstance(node, _Bundled))
