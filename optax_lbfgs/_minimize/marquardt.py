"""Levenberg-Marquardt with geodesic acceleration. Each turn is one trial point.

    v = -(J^T J + damping D²)^-1 J^T r,    a = the same with r_vv for r,    x <- x + v + a / 2

r_vv is the residuals' second derivative along v (Transtrum and Sethna, arXiv 1201.5885). D follows
the norms of J's columns (Moré), and the damping follows Nielsen's rule.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_lbfgs._kronecker.layers import is_network
from optax_lbfgs._linesearch.box import Box
from optax_lbfgs._minimize.gauss_newton import Form
from optax_lbfgs._minimize.jacobian import FEW_WEIGHTS, Jacobian
from optax_lbfgs._minimize.objective import Objective
from optax_lbfgs._minimize.solver import Defaults, SolveState, Turn
from optax_lbfgs._minimize.stopping import Limits
from optax_lbfgs._tree import algebra, flat
from optax_lbfgs._tree.algebra import Tree

FIRST_DAMPING = 1e-3
MOST_FALL = 30  # Of the damping, in one step.
MEMORY = 0.5  # D falls by no more in one step, so a variable is not lost on a plateau.
MOST_BEND = 0.75  # |a| / |v|.


class MarquardtState(NamedTuple):
    """Attributes:
    scales: The diagonal of D, or zero for a variable that has not mattered yet.
    is_separable: Whether the last Jacobian came from single examples.
    """

    damping: jax.Array
    scales: jax.Array
    is_separable: jax.Array


class Trials(NamedTuple):
    """A step under way: the equations at its start, and the trials that it has rejected."""

    form: Form
    rejected: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class MarquardtSolver(Defaults):
    """One Jacobian for each step."""

    jacobian: Jacobian
    form: type[Form] = dataclasses.field(metadata={"static": True})

    def init(self, objective: Objective, params: Tree, limits: Limits) -> MarquardtState:
        x = flat.ravel(params)
        is_separable = jnp.asarray(bool(self.jacobian.groups))
        return MarquardtState(jnp.asarray(FIRST_DAMPING, x.dtype), jnp.zeros_like(x), is_separable)

    def idle(self, objective: Objective, state: SolveState) -> Trials:
        x, batch = flat.ravel(state.params), objective.batch(state.batch)
        form = jax.eval_shape(lambda: self.form.at(self.jacobian, x, batch)[0])
        return Trials(algebra.zeros(form), jnp.zeros((), jnp.int32))

    def step(
        self, objective: Objective, limits: Limits, state: SolveState, work: Any, refresh: jax.Array
    ) -> Turn:
        params, here, batch = state.params, state.here, objective.batch(state.batch)

        def linearize(carry: tuple[MarquardtState, Form]) -> tuple[MarquardtState, Form]:
            form, is_separable = self.form.at(self.jacobian, flat.ravel(params), batch)
            norms = jnp.nan_to_num(form.column_norms(), posinf=0)
            scales = jnp.maximum(MEMORY * carry[0].scales, _pooled(norms, params))
            return MarquardtState(carry[0].damping, scales, is_separable), form

        begins = ~refresh & (work.rejected == 0)
        is_tiny = algebra.is_tiny(params)
        own, form = algebra.when(begins, linearize, (state.optimizer, work.form), is_tiny)

        def propose(_: Any) -> tuple[Tree, jax.Array, jax.Array]:
            return self._proposal(objective.box, state._replace(optimizer=own), form, batch)

        zero = jnp.zeros_like(here.loss)
        point, predicted, bend = algebra.when(~refresh, propose, (params, zero, zero), is_tiny)
        there = objective.on(state.batch)(point)

        gain, eps = here.loss - there.loss, objective.epsilon
        is_finite = jnp.isfinite(
            algebra.largest(objective.box.project(there.gradient, point), here.loss)
        )
        accepted = ~refresh & (gain > 0) & is_finite & (bend <= MOST_BEND)
        is_still = algebra.equal(point, params) | (jnp.abs(predicted) <= eps * here.loss)
        failed = (
            ~refresh & ~accepted & ((is_still & jnp.isfinite(predicted)) | (work.rejected > 30))
        )

        # It falls by more than Nielsen's third only where the residuals are nearly straight.
        least = jnp.clip(3 * bend, 1 / MOST_FALL, 1 / 3)
        fall = jnp.clip(1 - (2 * gain / predicted - 1) ** 3, least, 2)
        rise = 2 ** (1 + work.rejected.astype(gain.dtype))
        damping = own.damping * jnp.where(accepted, jnp.nan_to_num(fall, nan=1), rise)
        damping = jnp.clip(damping, eps**2, eps**-4)
        own = own._replace(damping=jnp.where(refresh | failed, own.damping, damping))
        ended = accepted | failed
        params, here = algebra.where(accepted | refresh, (point, there), (params, here))
        state = state._replace(
            params=params,
            here=here,
            optimizer=own,
            evaluations=state.evaluations + (~refresh).astype(jnp.int32),
        )
        work = Trials(form, jnp.where(ended | refresh, 0, work.rejected + 1))
        return Turn(state, work, ended, predicted, failed, jnp.zeros_like(failed))

    def _proposal(
        self, box: Box, state: SolveState, form: Form, batch: Tree
    ) -> tuple[Tree, jax.Array, jax.Array]:
        """The trial point, the decrease that v predicts, and |a| / |v|."""
        params, (damping, scales, _) = state.params, state.optimizer
        x, function = flat.ravel(params), self.jacobian.on(batch)
        g = flat.ravel(box.project(state.here.gradient, params))
        residuals, pull = jax.vjp(function, x)

        def reached(step: jax.Array) -> Tree:
            return box.clip(algebra.moved(params, flat.unravel(step, params)))

        def flags(tree: Tree) -> jax.Array:
            return flat.ravel(algebra.cast_like(tree, params)) > 0

        is_held = (scales == 0) | flags(box.held(state.here.gradient, params))
        solve = form.solver(jnp.where(is_held, 0, 1 / scales), damping)
        v = -solve(residuals, g)
        if box:
            # Variables that v takes to a bound stay there, and the others make up for them.
            point = reached(v)
            is_held |= flags(jax.tree.map(jnp.logical_or, *box.active(point))) & (
                flat.ravel(point) != x + v
            )
            fixed = jnp.where(is_held, v, 0)
            short = jnp.where(is_held, flat.ravel(point) - x, 0)
            solve = form.solver(jnp.where(is_held, 0, 1 / scales), damping)
            if self.jacobian.has_forward:
                residuals += algebra.derivative(function, x, short)
            v = fixed - solve(residuals, pull(residuals)[0])
        taken = flat.ravel(reached(v)) - x if box else v
        predicted = -jnp.sum(g * taken) - form.squared_image(taken) / 2

        a = jnp.zeros_like(v)
        if self.jacobian.has_forward:
            r_vv = algebra.derivative(lambda x: algebra.derivative(function, x, taken), x, taken)
            a = -solve(r_vv, pull(r_vv)[0])
            a = jnp.where(jnp.isfinite(a).all(), a, 0)
        bend = jnp.linalg.norm(scales * a) / jnp.linalg.norm(scales * taken)
        step = v + a / 2
        return reached(jnp.where(jnp.isfinite(step).all(), step, 0)), predicted, bend

    def restarted(self, optimizer: MarquardtState) -> MarquardtState:
        damping = jnp.minimum(optimizer.damping, FIRST_DAMPING)
        return optimizer._replace(damping=damping, scales=jnp.zeros_like(optimizer.scales))


def _pooled(norms: jax.Array, params: Tree) -> jax.Array:
    """A network's weights share a unit in each leaf. On their own, idle ones would run away."""
    if len(norms) <= FEW_WEIGHTS or not is_network(params):
        return norms
    leaves = jnp.split(norms, np.cumsum(list(map(flat.size, jax.tree.leaves(params))))[:-1])
    return jnp.concatenate([jnp.full_like(x, jnp.sqrt(jnp.mean(x**2))) for x in leaves if x.size])
