"""Where an optimizer's state belongs on a mesh."""

from typing import Any

import jax
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec


def state_shardings(optimizer: optax.GradientTransformation, params: Any) -> Any:
    """The shardings of `optimizer.init(params)`, without making that state.

    Buffers are sharded like their parameter, behind a replicated history axis, and all else
    is replicated. Use the result as `out_shardings` of `jit(init)`, or to restore a checkpoint.
    `optax.tree_map_params` cannot give it: it would shard the history axis.

    Args:
        optimizer: Any transformation, chained or wrapped, whose `init` can be jitted.
        params: Arrays or `jax.ShapeDtypeStruct`s with `NamedSharding`s on one mesh. A leaf
            that has none counts as replicated.

    Returns:
        A `NamedSharding` for each leaf of the state.
    """

    def named(leaf: Any) -> NamedSharding | None:
        sharding = getattr(leaf, "sharding", None)
        return sharding if isinstance(sharding, NamedSharding) else None

    meshes = {sharding.mesh for sharding in map(named, jax.tree.leaves(params)) if sharding}
    if len(meshes) != 1:
        raise ValueError(
            f"params need NamedShardings on exactly one mesh, but have {len(meshes)} meshes."
        )
    (mesh,) = meshes

    # On explicit axes a sharding is part of an array's type, so tracing `init` carries it over.
    typed = mesh.abstract_mesh.update(axis_types=(AxisType.Explicit,) * len(mesh.axis_names))

    def spec(leaf: Any) -> PartitionSpec:
        return sharding.spec if (sharding := named(leaf)) else PartitionSpec()

    def retype(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            leaf.shape, leaf.dtype, sharding=NamedSharding(typed, spec(leaf))
        )

    with jax.sharding.use_abstract_mesh(typed):
        state = jax.eval_shape(optimizer.init, jax.tree.map(retype, params))
    return jax.tree.map(lambda leaf: NamedSharding(mesh, spec(leaf)), state)
