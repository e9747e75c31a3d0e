"""Factorizations that are safe to run side by side under `vmap`.

On a CPU, jaxlib 0.10 shares a batched LAPACK call out over XLA's threads, and blocks its own thread
until they finish. Once every thread is in such a call, the program hangs. A call on one matrix
waits for no other thread.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def _one_by_one(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` of single matrices. On a CPU, `vmap` makes a loop of it."""
    looped = jax.custom_batching.custom_vmap(function)

    @looped.def_vmap
    def _(size: int, batched: list[bool], *matrices: jax.Array) -> tuple[Any, Any]:
        axes = [0 if is_batched else None for is_batched in batched]
        stacks = jax.vmap(lambda *each: each, axes)(*matrices)
        if jax.typeof(stacks[0]).sharding.spec[0]:  # No loop can run along a split axis.
            results = jax.vmap(function)(*stacks)
        else:
            results = jax.lax.map(lambda each: looped(*each), stacks)
        return results, jax.tree.map(lambda _: True, results)

    # JAX cannot transpose a `custom_vmap`.
    safe = jax.custom_jvp(lambda *matrices: looped(*matrices))
    safe.defjvp(lambda matrices, tangents: jax.jvp(function, matrices, tangents))
    return lambda *matrices: (safe if jax.default_backend() == "cpu" else function)(*matrices)


cholesky = _one_by_one(lambda matrix: jnp.linalg.cholesky(matrix))
eigh = _one_by_one(lambda matrix: jnp.linalg.eigh(matrix))
qr = _one_by_one(lambda matrix: jnp.linalg.qr(matrix))
solve_lower = _one_by_one(lambda a, b: jax.scipy.linalg.solve_triangular(a, b, lower=True))
