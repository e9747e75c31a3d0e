"""A tree of many small leaves, seen as a few vectors, so that work on it compiles once for all."""

import collections
import dataclasses
import itertools
import math
from typing import Any

import jax

from optax_lbfgs._tree import algebra, joins
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.evaluation import Evaluate, Evaluation

_BUNDLE = 32  # Leaves. Like bundles share their kernels, and a long join is slow to compile.
# The most entries of a leaf that is copied in and out, and the arrays that this must save.
_WORTHWHILE = (2**9, 100), (8, 12)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Bundles:
    """The shapes of the leaves, and for each bundle the places of its leaves."""

    shapes: tuple[tuple[int, ...], ...]
    groups: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, params: Tree, longest: float = math.inf) -> "Bundles":
        """Bundles the small leaves of each type that have at most `longest` entries."""
        leaves, alike = jax.tree.leaves(params), collections.defaultdict(list)
        for i, x in sorted(enumerate(leaves), key=lambda row: row[1].shape):
            alike[x.dtype.name if x.size <= longest and algebra.is_small(x) else i].append(i)
        cuts = (g[k : k + _BUNDLE] for g in alike.values() for k in range(0, len(g), _BUNDLE))
        return cls(tuple(x.shape for x in leaves), tuple(map(tuple, cuts)))

    @classmethod
    def for_one_step(cls, params: Tree) -> "Bundles | None":
        """Those that repay copying a state into them and back, if any do."""
        for longest, least in _WORTHWHILE:
            bundles = cls.of(params, longest)
            if len(bundles.shapes) - len(bundles.groups) >= least:
                return bundles
        return None

    def join(self, tree: Tree) -> "Bundled":
        """Of a tree like the parameters, or of a stack. A leaf that is alone keeps its shape."""
        leaves, structure = jax.tree.flatten(tree)
        kept = leaves[0].shape[: leaves[0].ndim - len(self.shapes[0])]
        parts = [
            [leaves[i].reshape(*kept, -1) if g[1:] else leaves[i] for i in g] for g in self.groups
        ]
        return Bundled(joins.join(parts, len(kept)), self, structure, kept)

    def join_all(self, trees: Tree, params: Tree, stack: Tree) -> Tree:
        """Joins in it `stack`, each tree like `params`, and each list of an array per leaf."""
        structures = jax.tree.structure(params), jax.tree.structure(jax.tree.leaves(params))

        def is_tree(node: Any) -> bool:
            return node is stack or jax.tree.structure(node) in structures

        return jax.tree.map(lambda x: self.join(x) if is_tree(x) else x, trees, is_leaf=is_tree)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bundled:
    """A tree whose leaves are the bundles. `kept` is the shape of a stack's leading axes."""

    arrays: list[jax.Array]
    bundles: Bundles
    structure: Any = dataclasses.field(metadata={"static": True})
    kept: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def split(self) -> Tree:
        """The inverse of `Bundles.join`."""
        shapes, groups = self.bundles.shapes, self.bundles.groups
        lengths = [[math.prod(shapes[i]) for i in group] for group in groups]
        parts = joins.split(self.arrays, lengths, len(self.kept))
        found = dict(zip(itertools.chain(*groups), itertools.chain(*parts), strict=True))
        leaves = [found[i].reshape(self.kept + shape) for i, shape in enumerate(shapes)]
        return jax.tree.unflatten(self.structure, leaves)


def split_all(trees: Tree) -> Tree:
    """With each `Bundled` in it split."""
    return jax.tree.map(lambda x: x.split() if _is_bundled(x) else x, trees, is_leaf=_is_bundled)


def on_bundles(evaluate: Evaluate) -> Evaluate:
    """The same loss, of parameters in bundles."""

    def bundled(params: Bundled) -> Evaluation:
        here = evaluate(params.split())
        return here._replace(gradient=params.bundles.join(here.gradient))

    return bundled


def _is_bundled(node: Any) -> bool:
    return isinstance(node, Bundled)
