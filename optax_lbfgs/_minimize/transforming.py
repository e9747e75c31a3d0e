"""The solver for any Optax transformation. Each turn is one update and one evaluation."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs._guard import Skips
from optax_lbfgs._linesearch.transformation import on_new_loss
from optax_lbfgs._minimize.objective import Objective
from optax_lbfgs._minimize.solver import Defaults, SolveState, Turn
from optax_lbfgs._minimize.stopping import Limits
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.evaluation import Evaluation, as_loss
from optax_lbfgs._tree.program import Program

_MOST_SKIPS = 10


class TransformationState(NamedTuple):
    """The transformation's state, and the batches that were not finite and never reached it."""

    inner: optax.OptState
    skips: Skips


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TransformationSolver(Defaults):
    """Its steps may raise the loss, or leave some parameters frozen. So the probe only judges."""

    start: Program
    update: Program

    is_monotone = False

    @classmethod
    def of(cls, optimizer: Any, objective: Objective, params: Tree) -> "TransformationSolver":
        """Traces the transformation, as its settings and schedules are now."""
        start = Program.of(lambda x: algebra.strong(optimizer.init(x)), params)

        def update(objective: Objective, batch: Tree, here: Evaluation, *carry: Tree) -> Tree:
            updates, state = optax.with_extra_args_support(optimizer).update(
                here.gradient,
                *carry,
                value=here.loss,
                grad=here.gradient,
                value_fn=as_loss(objective.on(batch)),
                full_params=carry[1],
            )
            moved = objective.box.clip(optax.apply_updates(carry[1], updates))
            return algebra.cast_like((state, moved), carry)

        batch = objective.draw and objective.draw.shapes
        here = objective.evaluate.shapes
        return cls(start, Program.of(update, objective, batch, here, start.shapes, params))

    def init(self, objective: Objective, params: Tree, limits: Limits) -> TransformationState:
        return TransformationState(self.start(params), Skips.none())

    def step(
        self, objective: Objective, limits: Limits, state: SolveState, work: Any, refresh: jax.Array
    ) -> Turn:
        (inner, skips), here = state.optimizer, state.here
        gradient = objective.box.project(here.gradient, state.params)
        usable = jnp.isfinite(here.loss + algebra.largest(gradient, here.loss))

        def update(carry: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
            return self.update(objective, state.batch, here._replace(gradient=gradient), *carry)

        if objective.draw is None:
            state = state._replace(best=state.candidate(objective))
        inner, params = algebra.when(~refresh & usable, update, (inner, state.params))
        skips = algebra.where(refresh, skips, skips.after(usable, _MOST_SKIPS))
        state = state._replace(params=params, optimizer=TransformationState(inner, skips))

        # It has no use for the loss at the end of a step, so the next batch can be drawn now.
        is_spent = ~refresh & ((state.held + 1 >= limits.steps_per_sample) | ~usable)
        if objective.draw is not None:
            state = state.redrawn_if(is_spent, objective)
            state = state._replace(
                optimizer=algebra.where(is_spent, on_new_loss(state.optimizer), state.optimizer),
                held=state.held - is_spent.astype(jnp.int32),
            )
        made = jnp.where(refresh, 0, 1 + _searched(inner))
        state = state._replace(
            here=objective.on(state.batch)(params), evaluations=state.evaluations + made
        )
        unknown, never = jnp.zeros_like(here.loss), jnp.zeros_like(refresh)
        return Turn(state, None, ~refresh, unknown, never, skips.diverged)

    def on_new_loss(self, optimizer: TransformationState) -> TransformationState:
        return on_new_loss(optimizer)


def _searched(state: optax.OptState) -> jax.Array:
    """The evaluations of any line searches in the last update."""
    found = optax.tree.get_all_with_path(state, "num_linesearch_steps")
    return jnp.asarray(sum(count for _, count in found), jnp.int32)
