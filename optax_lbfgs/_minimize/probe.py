"""The test that earns a success: nudge the point at random, descend, and see if it comes back.

A solver may stall at a minimum, but also on a saddle, in a valley that it has not learned, at a
kink, or on a wrong gradient. So the probe trusts nothing that the solver has learned:

1. It sizes a nudge so that each variable changes the loss by the same small amount. That gives
   each variable's unit, even for one that has never moved.
2. It takes the nudge with either sign, and descends from the lower with a fresh L-BFGS.
3. At a minimum, the loss returns to within a ten-thousandth of the nudge, and goes no lower.
"""

import dataclasses
import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from optax_lbfgs._lbfgs.fitted_matrix import FittedMatrix
from optax_lbfgs._lbfgs.safeguards import CautiousTest
from optax_lbfgs._lbfgs.sources import RawGradients
from optax_lbfgs._lbfgs.transformation import Method, scale_by_method
from optax_lbfgs._linesearch.descent import Descent, Search, Searcher
from optax_lbfgs._linesearch.wolfe import Wolfe
from optax_lbfgs._minimize import newton
from optax_lbfgs._minimize.nudge import RETURN, Nudge, is_power, rise_by_slopes
from optax_lbfgs._minimize.objective import Objective
from optax_lbfgs._tree import algebra, flat
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.bundles import Bundles, on_bundles
from optax_lbfgs._tree.evaluation import Evaluation

_COARSE = 3e-6  # A share of the loss.
_MOST_EVALUATIONS = 500
_MOST_STEPS = 30  # Of a descent that has come back, or gone lower.


class Phase(enum.IntEnum):
    """What the next evaluation is for, or from `MINIMUM` on, the verdict."""

    ORIGIN = 0
    ZERO = 1
    SIZING = 2
    MIRROR = 3
    DESCENT = 4
    MINIMUM = 5
    LOWER = 6
    UNPROVEN = 7


class Probe(NamedTuple):
    """A probe under way. Its trees are in bundles.

    Attributes:
        params: The point in question.
        origin: The evaluation there.
        nudge: The sizes of the nudge, and the tolerances that follow from them.
        descent: Where the probe is. Before `DESCENT`, the point to evaluate next.
        nudged: The loss where the descent began.
        steepness: The squared gradient there, in the units of the nudge.
        least: The least decrease that a step of the descent has predicted.
        matters: For each variable, whether its gradient has been other than zero.
    """

    params: Tree
    origin: Evaluation
    nudge: Nudge
    descent: Descent
    nudged: jax.Array
    steepness: jax.Array
    least: jax.Array
    matters: Tree
    phase: jax.Array
    evaluations: jax.Array

    @classmethod
    def at(cls, params: Tree, loss: jax.Array, seed: jax.Array) -> "Probe":
        """Before the first evaluation. `loss` only gives the type."""
        params, zero = Bundles.of(params).join(params), jnp.zeros_like(loss)
        here = Evaluation(zero, algebra.zeros(params))
        state = _searcher(params, zero).start(params)
        descent = Descent(params, here, state, Search.none(params, zero))
        none = jnp.zeros_like(zero, jnp.int32)
        nudge, matters = Nudge.first(params, zero, seed), optax.tree.zeros_like(params, bool)
        return cls(params, here, nudge, descent, zero, zero, zero + jnp.inf, matters, none, none)

    def is_running(self) -> jax.Array:
        """Whether it has no verdict yet."""
        return self.phase < Phase.MINIMUM.value

    def lower_point(self) -> Tree:
        """Where it ended, but with no variable moved on which the loss has shown no dependence."""
        return jax.tree.map(jnp.where, self.matters, self.descent.params, self.params).split()

    def advance(self, objective: Objective) -> "Probe":
        """Evaluates the loss once."""
        evaluate, descends = objective.on(None), self.phase == Phase.DESCENT.value
        objective = dataclasses.replace(objective, box=objective.box.bundled(self.params))
        searcher = _searcher(self.params, self.nudge.tolerances.noise)
        descent, ended, _ = searcher.advance(
            on_bundles(lambda x: evaluate(x)._replace(extras=None)),
            objective.box,
            self.descent,
            ~descends,
        )
        descent = descent._replace(state=searcher.counted(descent.state, ended))
        matters = jax.tree.map(lambda m, g: m | (g != 0), self.matters, descent.here.gradient)
        probe = self._replace(descent=descent, matters=matters, evaluations=self.evaluations + 1)
        probe = algebra.when(~descends, lambda probe: probe._prepared(objective), probe)
        is_spent = probe.evaluations >= _MOST_EVALUATIONS
        verdict = probe._verdict(objective, is_spent)
        return probe._replace(
            phase=jnp.where(descends & (ended | is_spent), verdict, probe.phase),
            least=jnp.where(ended, jnp.minimum(probe.least, descent.state.promised), probe.least),
        )

    def _prepared(self, objective: Objective) -> "Probe":
        """Chooses the next point, until one is there to descend from."""
        box, (point, here, state, _) = objective.box, self.descent
        at_origin, at_zero, sizing, mirror = (self.phase == phase for phase in range(4))
        origin = algebra.where(at_origin, here, self.origin)
        resized, is_settled = self.nudge.resized(objective, self.params, origin, point, here)
        nudge = algebra.where(sizing, resized, self.nudge)

        tries_zero = at_origin & is_power(self.params, origin)
        zero = jax.tree.map(lambda x, g: jnp.where(g == 0, x, 0), self.params, origin.gradient)

        is_finite = jnp.isfinite(
            here.loss + algebra.largest(box.project(here.gradient, point), here.loss)
        )
        is_lower = is_finite & (here.loss < origin.loss - nudge.tolerances.loss)
        descends = (sizing & is_lower) | (mirror & is_finite)
        mirrors = sizing & is_settled & ~descends
        phase = jnp.where(tries_zero, Phase.ZERO.value, Phase.SIZING.value)
        for flag, then in (
            (mirrors, Phase.MIRROR),
            (descends, Phase.DESCENT),
            (at_zero & is_finite & (here.loss <= 0), Phase.LOWER),
            ((mirror | at_origin) & ~is_finite, Phase.UNPROVEN),
        ):
            phase = jnp.where(flag, then.value, phase)

        opposite = algebra.moved(self.params, algebra.difference(self.params, point))
        following = algebra.where(mirrors, opposite, nudge.drawn(box, self.params))
        following = box.clip(algebra.where(tries_zero, zero, following))
        # The mirror of a nudge from a bound is outside, so there the nudge stays.
        following = box.map(
            lambda new, old, x, *_: jnp.where(mirrors & (new == x), old, new),
            following,
            point,
            self.params,
        )
        following = algebra.where(phase >= Phase.DESCENT.value, point, following)

        memory = state.direction.memory
        initial = memory.initial.guessed(nudge.inverse_curvatures())
        state = state._replace(
            direction=state.direction._replace(memory=memory._replace(initial=initial))
        )
        return self._replace(
            origin=origin,
            nudge=nudge,
            descent=self.descent._replace(params=following, state=state),
            nudged=here.loss,
            steepness=nudge.steepness(box.project(here.gradient, point)),
            phase=phase.astype(jnp.int32),
        )

    def _verdict(self, objective: Objective, is_spent: jax.Array) -> jax.Array:
        """The phase after a step of the descent."""
        (point, here, state, _), nudge = self.descent, self.nudge
        rise, (tolerance, resolution, noise, rounding) = (
            here.loss - self.origin.loss,
            nudge.tolerances,
        )
        gap = rise_by_slopes(self.params, self.origin, point, here)
        steepness = nudge.steepness(objective.box.project(here.gradient, point))
        is_smooth = steepness <= 0.01 * self.steepness

        has_descended = (rise < -noise) & (here.loss < self.nudged - noise)
        # Where the gradient shows a fall, any fall of the loss bears it out.
        is_lower = ((gap < -tolerance) & (rise < -tolerance)) | has_descended
        allowed = resolution + jnp.where(is_smooth, noise, 0)
        is_back = (gap <= tolerance) & (jnp.abs(rise) <= allowed) & nudge.responds
        if newton.applies(self.params):
            # The Hessian has cast doubt on this point. If rounding x moves the loss by much of
            # itself, the slope of a narrow valley is lost in that.
            loss = jnp.abs(self.origin.loss)
            is_back &= (rounding < _COARSE * loss) | (loss <= rounding)

        # In a valley that the first steps only cross, gains start small and then grow. So the
        # descent is over only when they have shrunk, after enough steps to find such a valley.
        weights = min(flat.size(self.params), _MOST_STEPS // 2)
        is_shrinking = (state.promised <= self.least) & (state.search.learning_rate <= 1)
        is_still = (state.count >= 2 * weights) & (state.promised <= tolerance / 4)
        is_still |= (state.count >= weights) & (state.promised <= RETURN * tolerance)
        is_still &= (is_shrinking & (gap >= -tolerance)) | (state.count >= _MOST_STEPS)
        is_stuck = state.failed | (state.promised == 0) | is_spent
        ends = is_stuck | (is_still & (is_back | is_lower))
        ends |= is_lower & (state.count >= _MOST_STEPS)
        verdict = jnp.where(is_back, Phase.MINIMUM.value, Phase.UNPROVEN.value)
        verdict = jnp.where(is_lower, Phase.LOWER.value, verdict)
        return jnp.where(ends, verdict, Phase.DESCENT.value).astype(jnp.int32)


def _searcher(params: Tree, noise: jax.Array) -> Searcher:
    """L-BFGS on the diagonal that the nudge has measured, led by slopes where the loss is noise."""
    matrix = FittedMatrix(diagonal=True, kronecker=False)
    weights = flat.size(params)
    pairs = min(2 * weights, 20) if weights < 10_000 else 5
    direction = Partial(scale_by_method, Method(RawGradients(), CautiousTest(0, 0), matrix), pairs)
    return Searcher(direction, 1.0, Wolfe(rise=noise), scale_first_step=False, matrix=matrix)
