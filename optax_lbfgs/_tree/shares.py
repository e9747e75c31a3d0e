"""Examples that are split over devices along their first axis, and ways to leave them there.

A slice or a gather along that axis would bring all examples to each device. With the shares on an
axis of their own, each device takes from its own.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from optax_lbfgs._tree.algebra import Tree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Shares:
    """`count` equal shares, which lie along the first axis of `sharding`."""

    count: int = 1
    sharding: Any = None

    @classmethod
    def of(cls, data: Tree) -> "Shares":
        """Those of the leaf that is split most finely.

        A trace does not show automatic sharding, so there all of the mesh is taken to be used.
        """

        def own(x: Any) -> Shares:
            mesh, axes = jax.typeof(x).sharding.mesh, jax.typeof(x).sharding.spec[0]
            if isinstance(x, jax.core.Tracer):
                axes = axes or mesh.auto_axes
            elif isinstance(getattr(x, "sharding", None), NamedSharding):
                axes = next(iter(x.sharding.spec), None)
            names = (axes,) if isinstance(axes, str) else axes or ()
            count = math.prod(mesh.shape[name] for name in names)
            if count == 1 or len(x) % count:
                return cls()
            return cls(count, NamedSharding(mesh, PartitionSpec(axes)))

        leaves = (x for x in jax.tree.leaves(data) if x.ndim and x.size)
        return max(map(own, leaves), key=lambda shares: shares.count, default=cls())

    def part_of(self, examples: int) -> int:
        """How many of so many examples fall to a share, rounded up."""
        return -(-examples // self.count)

    def placed(self, tree: Tree) -> Tree:
        """Arrays whose first axis is the shares, typed so if sharding is explicit."""
        if self.count == 1 or not self.sharding.mesh.are_all_axes_explicit:
            return tree
        return jax.sharding.reshard(tree, self.sharding)

    def dealt(self, tree: Tree) -> Tree:
        """With a first axis of shares, and a second of their examples."""
        return self.placed(
            jax.tree.map(lambda x: x.reshape(self.count, len(x) // self.count, *x.shape[1:]), tree)
        )

    def map(self, function: Callable[..., Tree], *dealt: Tree) -> Tree:
        """`function` of each share. A lone share needs no `vmap`, which some functions refuse."""
        if self.count > 1:
            return jax.vmap(function)(*self.placed(dealt))
        return jax.tree.map(lambda x: x[None], function(*jax.tree.map(lambda x: x[0], dealt)))

    def apart(self, function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """`function` of each share's rows, on its own device."""
        mesh, spec = self.sharding.mesh, self.sharding.spec
        return jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)(x)

    def rows(self, tree: Tree, start: Any, count: int) -> Tree:
        """One batch with `count` examples of each share, from its `start` on."""
        if self.count == 1:
            return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, count), tree)
        piece = functools.partial(jax.lax.dynamic_slice_in_dim, axis=1)
        return undealt(jax.tree.map(lambda x: piece(x, start, count), self.dealt(tree)))

    def joined(self, parts: list[jax.Array]) -> jax.Array:
        """The parts' rows, share by share. A part that does not divide evenly gets zero rows."""
        if self.count == 1:
            return jnp.concatenate(parts)

        def even(x: jax.Array) -> jax.Array:
            missing = -len(x) % self.count
            return jnp.pad(x, [(0, missing)] + [(0, 0)] * (x.ndim - 1)) if missing else x

        return undealt(jnp.concatenate(self.dealt(list(map(even, parts))), 1))


def undealt(tree: Tree) -> Tree:
    """The inverse of `Shares.dealt`."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), tree)


def one_example(data: Tree) -> Tree:
    """The shapes of a batch of one."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape[1:]), x.dtype), data)
