"""The solver for a line-search method. Each turn is one trial point."""

import dataclasses
from typing import Any

import jax

from optax_lbfgs._linesearch.descent import Descent, LineSearchState, Search, Searcher
from optax_lbfgs._linesearch.wolfe import Wolfe
from optax_lbfgs._minimize import newton
from optax_lbfgs._minimize.objective import Objective
from optax_lbfgs._minimize.solver import Defaults, SolveState, Turn
from optax_lbfgs._minimize.stopping import Limits
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.program import traced_schedule


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SearchSolver(Defaults):
    """A failed search is not retried: the probe does that better."""

    searcher: Searcher

    @classmethod
    def of(cls, searcher: Searcher, objective: Objective) -> "SearchSolver":
        """Traces the method's schedule as it is now. The bounds are the objective's."""
        if objective.box and not searcher.takes_bounds:
            raise ValueError(
                "bounds need lbfgs with its default linesearch, or an optimizer with no search."
            )
        rate = traced_schedule(searcher.learning_rate)
        params = objective.evaluate.shapes.gradient
        searcher = searcher.priced(objective.evaluate, params)
        if isinstance(searcher.linesearch, Wolfe) and newton.applies(params):
            searcher = searcher._replace(linesearch=searcher.linesearch._replace(hurries=True))
        return cls(searcher._replace(learning_rate=rate, bounds=None))

    def init(self, objective: Objective, params: Tree, limits: Limits) -> LineSearchState:
        state = self.searcher.start(params)
        return state._replace(search=state.search._replace(grad=None))

    def idle(self, objective: Objective, state: SolveState) -> Search:
        return Search.none(state.params, state.here.loss)

    def step(
        self, objective: Objective, limits: Limits, state: SolveState, work: Any, refresh: jax.Array
    ) -> Turn:
        old = Descent(state.params, state.here, state.optimizer, work)
        evaluate = objective.on(state.batch)
        new, ended, _ = self.searcher.advance(evaluate, objective.box, old, refresh)
        own = self.searcher.counted(new.state, ended)
        own = own._replace(search=own.search._replace(value=new.here.loss))
        state = state._replace(
            params=new.params,
            here=new.here,
            optimizer=own,
            evaluations=state.evaluations + own.evaluations - old.state.evaluations,
        )
        skips = own.direction.skips
        failed = own.failed | (skips.consecutive > 0)
        return Turn(state, new.search, ended, own.promised, failed, skips.diverged)

    def on_new_loss(self, optimizer: LineSearchState) -> LineSearchState:
        return optimizer.on_new_loss()._replace(search=optimizer.search)

    def restarted(self, optimizer: LineSearchState) -> LineSearchState:
        return optimizer._replace(direction=optimizer.direction.forget_if(optimizer.count >= 0))

    def inverse_hessian(self, optimizer: LineSearchState) -> Any:
        if (matrix := self.searcher.matrix) is None:
            return None
        memory = optimizer.direction.memory
        # A few pairs, as after a warm start, know nothing of the units.
        has_learned = memory.pair_report().pairs_in_use >= min(15, len(memory.history.rho))
        return (lambda vector: memory.multiply(vector, matrix)), has_learned
