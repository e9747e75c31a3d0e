"""L-BFGS and Levenberg-Marquardt by turns, whichever has lately lowered the loss faster.

Time is counted in evaluations of the loss, and a Levenberg-Marquardt step is priced from its
shapes. No clock is read, so a solve is the same on every run.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_lbfgs._linesearch.descent import LineSearchState
from optax_lbfgs._minimize import gauss_newton
from optax_lbfgs._minimize.marquardt import MarquardtSolver, MarquardtState
from optax_lbfgs._minimize.objective import Objective
from optax_lbfgs._minimize.searching import SearchSolver
from optax_lbfgs._minimize.solver import Defaults, SolveState, Turn
from optax_lbfgs._minimize.stopping import Limits
from optax_lbfgs._tree import algebra, flat
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.cost import cost_of

TRIAL = 5  # A method is judged after the time of so many Levenberg-Marquardt steps.
_SHORTEST_TRIAL = 50  # Evaluations.
LEAST_SHARE = 0.25  # Of L-BFGS's time, that goes to Levenberg-Marquardt even while it loses.
HEAD_START = 4.0  # Its gains grow as its damping falls, so L-BFGS must be so much faster.


class Progress(NamedTuple):
    """`rates` and `totals` have an entry for L-BFGS, then one for Levenberg-Marquardt.

    Attributes:
        is_marquardt: Whose turn it is.
        loss: The last one seen.
        gain: The fall in the logarithm of the loss, since the last choice.
        time: Likewise, the time.
        rates: Each method's last gain over its time.
        totals: Each method's time in all.
    """

    is_marquardt: jax.Array
    loss: jax.Array
    gain: jax.Array
    time: jax.Array
    rates: jax.Array
    totals: jax.Array

    def after(self, gain: jax.Array, time: jax.Array, price: jax.Array, turn: Turn) -> "Progress":
        """Takes note of a turn, and if it is time, chooses again."""
        is_own = jnp.stack([~self.is_marquardt, self.is_marquardt])
        new = self._replace(
            gain=self.gain + gain,
            time=self.time + time,
            totals=self.totals + jnp.where(is_own, time, 0),
        )
        rates = jnp.where(is_own, jnp.where(turn.failed, 0, new.gain / new.time), self.rates)
        is_owed = new.totals[1] < LEAST_SHARE * new.totals[0]
        is_faster = HEAD_START * rates[1] >= rates[0]
        chosen = Progress(is_faster | is_owed, self.loss, 0 * gain, 0 * time, rates, new.totals)
        is_due = turn.failed | (new.time >= jnp.maximum(TRIAL * price, _SHORTEST_TRIAL))
        return algebra.where(turn.ended & is_due, chosen, new)


class HandoverState(NamedTuple):
    """Both methods' states."""

    search: LineSearchState
    marquardt: MarquardtState
    progress: Progress


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HandoverSolver(Defaults):
    """It starts with L-BFGS. Only a step of Levenberg-Marquardt can fail."""

    search: SearchSolver
    marquardt: MarquardtSolver

    def init(self, objective: Objective, params: Tree, limits: Limits) -> HandoverState:
        zeros = jnp.zeros(2, algebra.scalar_dtype(params))
        return HandoverState(
            self.search.init(objective, params, limits),
            self.marquardt.init(objective, params, limits),
            Progress(jnp.asarray(False), zeros[0] + jnp.nan, zeros[0], zeros[0], zeros, zeros),
        )

    def idle(self, objective: Objective, state: SolveState) -> Any:
        return self.search.idle(objective, state), self.marquardt.idle(objective, state)

    def step(
        self, objective: Objective, limits: Limits, state: SolveState, work: Any, refresh: jax.Array
    ) -> Turn:
        progress, jacobian = state.optimizer.progress, self.marquardt.jacobian

        def run(place: int, solver: Any, turn: Turn) -> Turn:
            both = turn.state.optimizer
            own = turn.state._replace(optimizer=both[place])
            new = solver.step(objective, limits, own, turn.work[place], refresh)
            both = both._replace(**{both._fields[place]: new.state.optimizer})
            work = tuple(new.work if i == place else x for i, x in enumerate(turn.work))
            return new._replace(state=new.state._replace(optimizer=both), work=work, is_whole=None)

        def test(own: MarquardtState) -> MarquardtState:
            x, batch = flat.ravel(state.params), objective.batch(state.batch)
            return own._replace(is_separable=jacobian.is_separable(x, batch))

        no, is_marquardt = jnp.zeros_like(refresh), progress.is_marquardt & ~refresh
        turn = Turn(state, work, no, jnp.zeros_like(state.here.loss), no, no, None)  # type: ignore[arg-type]
        turn = algebra.when(~is_marquardt, lambda turn: run(0, self.search, turn), turn)
        turn = algebra.when(is_marquardt, lambda turn: run(1, self.marquardt, turn), turn)
        search, marquardt, _ = turn.state.optimizer
        if jacobian.groups:
            marquardt = algebra.when(refresh & (state.steps == 0), test, marquardt)

        algebra_price = gauss_newton.flops(jacobian) / cost_of(objective.evaluate).flops
        price = (jacobian.passes(marquardt.is_separable) + algebra_price).astype(
            progress.time.dtype
        )
        # A rejected trial needs no new Jacobian.
        time = jnp.where(is_marquardt, jnp.where(turn.ended, price, price / 4), 1)
        # Early on each batch L-BFGS gains fast by overfitting, so it pays for the rise at a redraw.
        loss = turn.state.here.loss.astype(time.dtype)
        gain = jnp.nan_to_num(jnp.log(progress.loss / loss), posinf=0, neginf=0)
        after = progress._replace(loss=loss).after(gain, jnp.where(refresh, 0, time), price, turn)
        progress = algebra.where(
            refresh & progress.is_marquardt, progress._replace(loss=loss), after
        )
        search = algebra.where(is_marquardt, self.search.on_new_loss(search), search)
        return turn._replace(
            state=turn.state._replace(optimizer=HandoverState(search, marquardt, progress)),
            failed=turn.failed & is_marquardt,
            is_whole=True,
        )

    def on_new_loss(self, optimizer: HandoverState) -> HandoverState:
        return optimizer._replace(search=self.search.on_new_loss(optimizer.search))

    def restarted(self, optimizer: HandoverState) -> HandoverState:
        return optimizer._replace(
            search=self.search.restarted(optimizer.search),
            marquardt=self.marquardt.restarted(optimizer.marquardt),
        )

    def inverse_hessian(self, optimizer: HandoverState) -> Any:
        return self.search.inverse_hessian(optimizer.search)
