"""A tree as one real vector, whole on each device. `ravel_pytree` fails on explicit sharding."""

import itertools

import jax
import jax.numpy as jnp

from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.sharding import as_leaf, whole


def size(tree: Tree) -> int:
    """The length of the vector. A complex entry counts twice."""
    return sum(
        x.size * (1 + jnp.issubdtype(x.dtype, jnp.complexfloating)) for x in jax.tree.leaves(tree)
    )


def ravel(tree: Tree) -> jax.Array:
    """The leaves in order, with the two parts of a complex entry side by side."""
    rows = (whole(x).ravel() for x in jax.tree.leaves(tree))
    dtype = algebra.scalar_dtype(tree)
    return jnp.concatenate([row.view(row.real.dtype).astype(dtype) for row in rows])


def ravel_rows(leaf: jax.Array) -> jax.Array:
    """`ravel` of one array, which stays split if only its first axis is."""
    row = (whole if any(jax.typeof(leaf).sharding.spec[1:]) else algebra.widen)(leaf).ravel()
    return row.view(row.real.dtype)


def unravel(vector: jax.Array, like: Tree) -> Tree:
    """The inverse of `ravel`, in float32 or wider."""
    leaves, structure = jax.tree.flatten(jax.tree.map(algebra.widen, like))
    parts = jnp.split(vector, list(itertools.accumulate(map(size, leaves[:-1]))))
    rows = zip(parts, leaves, strict=True)
    return jax.tree.unflatten(
        structure, [as_leaf(part.astype(x.real.dtype).view(x.dtype), x) for part, x in rows]
    )
