"""Where an optimizer's state belongs on a mesh, and leaves that must be whole."""

from typing import Any

import jax
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from optax_lbfgs._tree.algebra import Tree, widen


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

    Examples:
        >>> split = jax.NamedSharding(jax.make_mesh((1,), ("model",)), jax.P("model"))
        >>> params = jax.ShapeDtypeStruct((8,), jnp.float32, sharding=split)
        >>> shardings = optax_lbfgs.state_shardings(optax_lbfgs.stochastic_lbfgs(1.0), params)
        >>> tuple(optax.tree.get(shardings, "pairs").spec)
        (None, 'model')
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


def refuse_split_leaves(params: Tree, scalar: jax.Array) -> None:
    """Requires that no leaf varies along a `shard_map` axis along which the state does not."""
    separate = jax.typeof(scalar).manual_axis_type.varying
    if any(jax.typeof(x).manual_axis_type.varying - separate for x in jax.tree.leaves(params)):
        raise ValueError(
            "Line searches and Kronecker factors cannot work on parameters that shard_map has "
            "split. Call update outside shard_map, with automatic or explicit sharding."
        )


def whole(leaf: jax.Array) -> jax.Array:
    """The leaf on every device, in float32 or wider."""
    return _reshard(widen(leaf), leaf, PartitionSpec())


def as_leaf(array: jax.Array, like: jax.Array) -> jax.Array:
    """The inverse of `whole`, from any shape of the same size."""
    return _reshard(array.reshape(like.shape), like, jax.typeof(like).sharding.spec)


def _reshard(x: jax.Array, like: jax.Array, spec: PartitionSpec) -> jax.Array:
    """Explicit sharding wants to be told of a gather. Automatic sharding finds its own."""
    sharding = jax.typeof(like).sharding
    return jax.sharding.reshard(x, NamedSharding(sharding.mesh, spec)) if any(sharding.spec) else x
