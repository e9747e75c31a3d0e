"""A backtracking search on one sample, with the lecture's relaxed test of decrease."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs._engine import algebra
from optax_lbfgs._engine.algebra import Tree
from optax_lbfgs._sampling.finite_sum import Batch

_ARMIJO = 1e-4
_MOST_TRIALS = 12


class Found(NamedTuple):
    """Where a search ended: after a failure, where it began."""

    params: Tree
    batch: Batch
    trials: jax.Array
    promised: jax.Array
    failed: jax.Array


def backtrack(
    evaluate: Callable[[Tree], Batch],
    params: Tree,
    here: Batch,
    direction: Tree,
    first: jax.Array,
    noise_level: float,
) -> Found:
    """Shortens a step against `direction` until F(w + a p) < F(w) + c a g.p + noise_level.

    The next trial is the least point of a parabola, kept within a tenth and a half of the last.
    """
    slope = algebra.dot(here.gradient, direction, here.value)

    def attempt(carry: tuple[jax.Array, Found]) -> tuple[jax.Array, Found]:
        length, found = carry
        trial = algebra.cast_like(algebra.add_scaled(params, -length, direction), params)
        there = evaluate(trial)
        rise, fall = there.value - here.value, length * slope
        passed = jnp.isfinite(rise) & (rise < noise_level - _ARMIJO * fall)
        shrink = jnp.clip(jnp.nan_to_num(fall / (2 * (rise + fall))), 0.1, 0.5)
        kept = optax.tree.where(passed, (trial, there), (params, here))
        return length * shrink, Found(*kept, found.trials + 1, found.promised, ~passed)  # type: ignore[call-arg]

    def unfinished(carry: tuple[jax.Array, Found]) -> jax.Array:
        return carry[1].failed & (carry[1].trials < _MOST_TRIALS) & (slope > 0)

    start = Found(params, here, jnp.int32(0), first * slope, jnp.asarray(True))
    return jax.lax.while_loop(unfinished, attempt, (first, start))[1]
