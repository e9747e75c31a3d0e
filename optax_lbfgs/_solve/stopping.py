"""When there is no more to gain on a loss. No rule depends on its scale."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_lbfgs._engine import algebra
from optax_lbfgs._engine.algebra import Tree
from optax_lbfgs._solve.plan import Limits
from optax_lbfgs._solve.result import Status

_SLOW_STEPS = 10


class Reading(NamedTuple):
    """What the rules look at.

    Attributes:
        first_gradient: The largest entry of the first gradient.
        slow_steps: The steps in a row that met `value_rtol`.
        promised: The fall in the loss that the last step promised.
        failed: Whether it found no lower loss.
    """

    params: Tree
    value: jax.Array
    gradient: Tree
    first_gradient: jax.Array
    slow_steps: jax.Array
    promised: jax.Array
    failed: jax.Array


def verdict(limits: Limits, reading: Reading) -> jax.Array:
    """A `Status`, which is RUNNING if there is more to gain."""
    params, value, gradient, first_gradient, slow_steps, promised, failed = reading
    size, eps = largest(gradient, value), float(jnp.finfo(value.dtype).eps)
    rtol = eps if limits.gradient_rtol is None else limits.gradient_rtol
    flat = size <= algebra.setting(rtol, value) * first_gradient

    def why_stuck(_: jax.Array) -> jax.Array:
        # Rounding the parameters moves the loss by up to eps |g|.|x|.
        moduli = jax.tree.map(jnp.abs, (gradient, params))
        sensitivity = algebra.dot(moduli[0], moduli[1], value)
        coarsest = max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(params))
        hidden = promised <= coarsest**0.5 * (jnp.abs(value) + sensitivity)
        # Or the loss is itself within that of zero, at a point that is as good as stationary.
        hidden |= (jnp.abs(value) <= coarsest**0.5 * sensitivity) & (
            size <= coarsest**0.5 * first_gradient
        )
        # Overflow, where a loss with no lower bound ends, and underflow are no such floor.
        squares = value**2 + algebra.dot(params, params, value)
        floor = hidden & jnp.isfinite(squares) & (size**2 > 0)
        return code(floor, Status.ROUNDING_FLOOR, Status.SEARCH_FAILED)

    status = algebra.when(failed, why_stuck, jnp.int32(Status.RUNNING.value))
    status = code(flat | (slow_steps >= _SLOW_STEPS), Status.CONVERGED, status)
    return code(~jnp.isfinite(value + size), Status.NOT_FINITE, status)


def count_slow(limits: Limits, steps: jax.Array, before: jax.Array, after: jax.Array) -> jax.Array:
    """`slow_steps` after a step that took the loss from `before` to `after`."""
    slow = before - after <= algebra.setting(limits.value_rtol, after) * jnp.abs(after)
    return jnp.where(slow, steps + 1, 0)


def code(
    flag: jax.Array, status: Status, otherwise: jax.Array | Status = Status.RUNNING
) -> jax.Array:
    """`status` if `flag` is set."""
    rest = jnp.int32(otherwise.value) if isinstance(otherwise, Status) else otherwise
    return jnp.where(flag, status.value, rest)


def largest(tree: Tree, like: jax.Array) -> jax.Array:
    """The largest modulus, which unlike a Euclidean norm neither overflows nor underflows."""
    leaves = (jnp.max(jnp.abs(x), initial=0).astype(like.dtype) for x in jax.tree.leaves(tree))
    return functools.reduce(jnp.maximum, leaves, jnp.zeros_like(like))
