"""A value that XLA must compute once and store, and of which it can assume nothing."""

import jax

from optax_lbfgs._tree.algebra import Tree


@jax.jit
def fenced(tree: Tree) -> Tree:
    """`tree`. The CPU's compiler drops a barrier before it fuses, but cannot see through a loop."""
    if not jax.tree.leaves(tree) or jax.default_backend() != "cpu":
        return jax.lax.optimization_barrier(tree)

    def negate_one_entry(x: jax.Array) -> jax.Array:
        corner = (0,) * x.ndim
        return jax.lax.dynamic_update_slice(x, -jax.lax.slice(x, corner, (1,) * x.ndim), corner)

    return jax.lax.fori_loop(0, 2, lambda _, x: jax.tree.map(negate_one_entry, x), tree)
