"""The line search on one sample, where it only backtracks and needs no gradient at a trial."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_lbfgs._linesearch.wolfe import Bracket, Trial, Wolfe
from optax_lbfgs._sampling.finite_sum import Batch
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree


class Found(NamedTuple):
    """Where a search ended: after a failure, where it began."""

    params: Tree
    batch: Batch
    trials: jax.Array
    predicted: jax.Array
    failed: jax.Array


def backtrack(
    evaluate: Callable[[Tree], Batch],
    params: Tree,
    here: Batch,
    direction: Tree,
    first: jax.Array,
    noise_level: float,
) -> Found:
    """Shortens a step against `direction` until F(w + a p) <= F(w) + c a g.p + noise_level.

    That is the lecture's relaxed test of decrease. `first` is the first a.
    """
    search = Wolfe(curvature=None, rise=noise_level)
    slope = -first * algebra.dot(here.gradient, direction, here.value)

    def attempt(carry: tuple[Bracket, Found, jax.Array]) -> tuple[Bracket, Found, jax.Array]:
        length = carry[0].length
        point = algebra.moved(params, algebra.scale(-first * length, direction))
        there, moved = evaluate(point), ~algebra.equal(point, params)
        trial = Trial(length, there.value, jnp.full_like(slope, jnp.nan))
        bracket, accepted, failed = search.judge(carry[0], trial, length * slope, moved)
        point, there = algebra.where(accepted, (point, there), (params, here))
        return bracket, Found(point, there, bracket.trials, -slope, ~accepted), accepted | failed

    found = Found(params, here, jnp.int32(0), -slope, jnp.asarray(True))
    start = Bracket.at(here.value, slope), found, ~(slope < 0)
    return jax.lax.while_loop(lambda carry: ~carry[2], attempt, start)[1]
