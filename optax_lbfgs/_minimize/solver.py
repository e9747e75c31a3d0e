"""What the loop asks of a solver, and the state that they share."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp

from optax_lbfgs._minimize.objective import Objective
from optax_lbfgs._minimize.stopping import Limits, Stopping
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.evaluation import Evaluation


class Candidate(NamedTuple):
    """A point that the solve could return."""

    params: Tree
    value: jax.Array
    aux: Tree

    def or_lower(self, other: "Candidate") -> "Candidate":
        """The lower of the two. NaN is higher than any number."""
        return algebra.where((other.value < self.value) | jnp.isnan(self.value), other, self)


class SolveState(NamedTuple):
    """All that a solve needs to go on.

    Attributes:
        params: The last iterate.
        here: The evaluation there. Its loss is NaN while that is still to be made.
        optimizer: The solver's own state.
        batch: The batch being held, with a sampler.
        best: The best point so far, if that need not be the last.
        samples: The batches drawn, or 1 on a fixed loss.
        held: The steps taken on this batch.
        steps: The steps so far, skipped ones included.
        evaluations: The evaluations of the whole loss.
    """

    params: Tree
    here: Evaluation
    optimizer: Any
    batch: Tree
    best: Candidate | None
    samples: jax.Array
    held: jax.Array
    steps: jax.Array
    evaluations: jax.Array
    stopping: Stopping

    @property
    def batch_size(self) -> jax.Array:
        """For a method that chooses its own samples, the size of the last batch."""
        return self.optimizer.batch_size

    def unevaluated(self) -> "SolveState":
        """With the loss at `params` unknown."""
        return self._replace(here=self.here._replace(loss=jnp.full_like(self.here.loss, jnp.nan)))

    def candidate(self, objective: Objective) -> Candidate:
        """The point to return now."""
        last = Candidate(self.params, self.here.loss, self.here.extras)
        if objective.validate is not None:
            last = last._replace(value=objective.validate(self.params).astype(last.value.dtype))
        return last if self.best is None else self.best.or_lower(last)

    def redrawn_if(self, flag: jax.Array, objective: Objective) -> "SolveState":
        """With the sampler's next batch, if there is a sampler and `flag` is set."""
        if (draw := objective.draw) is None:
            return self

        def redraw(_: Any) -> Any:
            return draw(self.samples, self.params), self.best and self.candidate(objective)

        batch, best = algebra.when(flag, redraw, (self.batch, self.best))
        new = self.unevaluated()._replace(samples=self.samples + 1, held=jnp.zeros_like(self.held))
        return algebra.where(flag, new, self)._replace(batch=batch, best=best)


class Turn(NamedTuple):
    """What one call of a solver's `step` did.

    Attributes:
        state: With the solver's changes.
        work: What it keeps of a step that is under way.
        ended: Whether it finished a step.
        predicted: The decrease that this step predicted, or zero if it makes no prediction.
        failed: Whether it found no lower loss.
        diverged: Whether too many steps in a row were not finite.
        is_whole: Whether `state.here` is of the whole loss, and not of a sample.
    """

    state: SolveState
    work: Any
    ended: jax.Array
    predicted: jax.Array
    failed: jax.Array
    diverged: jax.Array
    is_whole: jax.Array | bool = True


class Solver(Protocol):
    """A pytree of settings. The loop counts its steps, redraws its batches and stops it."""

    @property
    def is_monotone(self) -> bool:
        """Whether the last point is the one to return, and the probe may hand it a lower one."""

    def init(self, objective: Objective, params: Tree, limits: Limits) -> Any:
        """Its own state before the first step."""

    def idle(self, objective: Objective, state: SolveState) -> Any:
        """Its `work` between two steps."""

    def step(
        self, objective: Objective, limits: Limits, state: SolveState, work: Any, refresh: jax.Array
    ) -> Turn:
        """Evaluates the loss about once. With `refresh` it only does so at `state.params`."""

    def on_new_loss(self, optimizer: Any) -> Any:
        """Its state, once the loss or the point has changed under it."""

    def restarted(self, optimizer: Any) -> Any:
        """Its state without what may have made it stall."""

    def passes(self, state: SolveState) -> jax.Array:
        """The result's `evaluations`."""

    def inverse_hessian(self, optimizer: Any) -> tuple[Callable[[Tree], Tree], jax.Array] | None:
        """If it has an estimate H: the map v -> H v, and whether H has learned enough to use."""


class Defaults:
    """The parts of a `Solver` that most have in common."""

    is_monotone = True

    def idle(self, objective: Objective, state: SolveState) -> Any:
        return None

    def on_new_loss(self, optimizer: Any) -> Any:
        return optimizer

    def restarted(self, optimizer: Any) -> Any:
        return optimizer

    def passes(self, state: SolveState) -> jax.Array:
        return state.evaluations

    def inverse_hessian(self, optimizer: Any) -> Any:
        return None
