"""A direction and its line search, as a machine that evaluates the loss once at each turn.

`update` and `minimize` both loop over `Searcher.advance`. So the loss is compiled once, and
under `vmap` no solve waits for the search of another.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs._kronecker.budget import Budget
from optax_lbfgs._kronecker.layers import is_network
from optax_lbfgs._lbfgs.interfaces import InitialMatrix
from optax_lbfgs._linesearch import adapter
from optax_lbfgs._linesearch.box import Box
from optax_lbfgs._linesearch.wolfe import ARMIJO, Bracket, Trial, Wolfe, rounding_of
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.bundles import Bundles, on_bundles, split_all
from optax_lbfgs._tree.cost import cost_of
from optax_lbfgs._tree.evaluation import Evaluate, Evaluation
from optax_lbfgs._tree.kernel import fused
from optax_lbfgs._tree.program import Program

# A step searches along H g. If that fails it clears H and tries H0 g, and then x² g, which
# moves each variable by a share of its own size.
_FIRST, _CLEARED, _RELATIVE = 0, 1, 2


class SearchState(NamedTuple):
    """The last search, under the names that optax gives and looks up."""

    learning_rate: jax.Array
    value: jax.Array
    grad: Tree
    info: optax.ZoomLinesearchInfo


class LineSearchState(NamedTuple):
    """The state of every line-search optimizer.

    Attributes:
        count: The steps so far, named as optax's documented loop looks it up.
        direction: The state of H. It has `started`, `skips`, `forget_if` and `pair_report`.
        rate: The state of the learning rate.
        search: The search's state, with the `value` and `grad` of the point reached, or None.
        extras: None. The stored format has this field.
        evaluations: The evaluations that the searches have made.
        promised: The predicted decrease of the last step's first direction, -g.d.
        failed: Whether the last step found no lower loss.
    """

    count: jax.Array  # type: ignore[assignment]
    direction: Any
    rate: optax.OptState
    search: Any
    extras: None
    evaluations: jax.Array
    promised: jax.Array
    failed: jax.Array

    def on_new_loss(self) -> "LineSearchState":
        """Without the cached loss and the previous point, so that no pair spans two losses."""
        search = self.search and self.search._replace(
            value=jax.tree.map(lambda x: jnp.full_like(x, jnp.inf), self.search.value)
        )
        direction = self.direction._replace(started=algebra.zeros(self.direction.started))
        return self._replace(direction=direction, search=search, failed=algebra.zeros(self.failed))


class Search(NamedTuple):
    """A step under way. Between two steps, it holds nothing that is needed."""

    direction: Tree
    bracket: Bracket
    attempt: jax.Array

    @classmethod
    def none(cls, params: Tree, loss: jax.Array) -> "Search":
        """Before a step."""
        direction = algebra.zeros(jax.tree.map(algebra.widen, params))
        bracket = Bracket.at(jnp.zeros_like(loss), jnp.zeros_like(loss))
        return cls(direction, bracket, jnp.zeros_like(bracket.trials))


class Descent(NamedTuple):
    """A point, the loss there, and the optimizer that is leaving it."""

    params: Tree
    here: Evaluation
    state: LineSearchState
    search: Search


class Searcher(NamedTuple):
    """A line-search method.

    Attributes:
        direction: Makes the transformation that returns H g. A `Partial`, so that equal settings
            compile once.
        learning_rate: Scales the direction.
        linesearch: A `Wolfe`, a search of optax's, or None for fixed steps.
        scale_first_step: Whether a direction made without any pair is scaled to length one.
        matrix: The initial matrix, if the method is L-BFGS.
        uses_values: Whether the loss at both ends of a step corrects the curvature of its pair.
            A network gains nothing from that, and is left out.
        bounds: As the user gave them.
    """

    direction: Callable[[], optax.GradientTransformationExtraArgs]
    learning_rate: optax.ScalarOrSchedule
    linesearch: Any
    scale_first_step: bool = True
    matrix: InitialMatrix | None = None
    uses_values: bool = False
    bounds: Any = None

    @property
    def takes_bounds(self) -> bool:
        """Whether it can follow a projected path."""
        return self.matrix is not None and isinstance(self.linesearch, Wolfe)

    def priced(self, evaluate: Program, params: Tree) -> "Searcher":
        """With a Kronecker matrix that knows what the loss costs."""
        if not is_network(params):
            return self
        budget = Budget(cost_of(evaluate))
        return jax.tree.map(lambda x: budget if _is_budget(x) else x, self, is_leaf=_is_budget)

    def start(self, params: Tree) -> LineSearchState:
        """The state before the first step, with nothing cached."""
        zero = jnp.zeros((), algebra.scalar_dtype(params))
        search: Any = None
        if isinstance(self.linesearch, Wolfe):
            errors = optax.ZoomLinesearchInfo(jnp.zeros((), jnp.int32), zero + 0, zero + 0)
            search = SearchState(zero + 1, zero + jnp.inf, zero, errors)
        elif self.linesearch is not None:
            search = adapter.init(self.linesearch, zero)
        return LineSearchState(
            count=jnp.zeros((), jnp.int32),
            direction=self.direction().init(params),
            rate=optax.scale_by_learning_rate(self.learning_rate).init(params),
            search=search,
            extras=None,
            evaluations=jnp.zeros((), jnp.int32),
            promised=jnp.zeros_like(zero),
            failed=jnp.zeros((), bool),
        )

    def counted(self, state: LineSearchState, flag: jax.Array) -> LineSearchState:
        """With one more step counted, if `flag` is set."""
        rate = optax.scale_by_learning_rate(self.learning_rate).update(None, state.rate)[1]  # type: ignore[arg-type]
        new = optax.safe_increment(state.count), rate
        count, rate = optax.tree.where(flag, new, (state.count, state.rate))
        return state._replace(count=count, rate=rate)

    def propose(
        self,
        state: LineSearchState,
        params: Tree,
        gradient: Tree,
        vector: Tree,
        attempt: jax.Array | None = None,
    ) -> tuple[Tree, LineSearchState]:
        """The step before its search, or zero if `vector` is not finite."""
        like, is_retry = state.promised, attempt is not None and attempt > _FIRST
        # With entries of about one, no square overflows. A power of two changes no digit.
        size = _power_of_two(algebra.largest(vector, like))
        vector = algebra.scale(1 / size, vector)
        old = state.direction if attempt is None else state.direction.forget_if(is_retry)
        step, new = self.direction().update(vector, old, params, grad=gradient)

        def first_step(step: Tree) -> Tree:
            """Without a pair, it moves a network by at most one in all, as in optax, and other
            variables by up to one each, whatever the scale of the loss."""
            if isinstance(self.linesearch, Wolfe) and not is_network(params):
                first = unit = 1 / algebra.largest(step, like)
            else:
                unit = jax.lax.rsqrt(algebra.dot(step, step, like))
                first = jnp.minimum(unit, size)
            first = jnp.where(is_retry, unit, first if self.scale_first_step else size)
            step = algebra.scale(jnp.where(jnp.isfinite(first), first, size), step)
            if attempt is None:
                return step
            return algebra.when(attempt == _RELATIVE, lambda _: _relative(params, vector), step)

        is_bare = new.pair_report().pairs_in_use == 0
        step = algebra.scale(jnp.where(is_bare, 1, size), step)
        step = algebra.when(is_bare, first_step, step, algebra.is_tiny(params))
        step = optax.scale_by_learning_rate(self.learning_rate).update(step, state.rate)[0]
        step = jax.tree.map(lambda x: jnp.where(new.skips.consecutive == 0, x, 0), step)
        return step, state._replace(direction=new)

    def advance(
        self,
        evaluate: Evaluate,
        box: Box,
        descent: Descent,
        refresh: jax.Array,
        vector: Tree = None,
    ) -> tuple[Descent, jax.Array, jax.Array]:
        """Evaluates one trial point, and says whether that ends the step, and whether it moves.

        Args:
            evaluate: The loss.
            box: The bounds, inside which `descent.params` lie.
            descent: Where the step stands.
            refresh: If set, it only evaluates `descent.params` again.
            vector: What H multiplies, if that is not the gradient. Only with it is a failed
                search retried, since only `update` has no probe to fall back on.
        """
        params, here, state, search = descent
        may_bundle = self.matrix is not None and not is_network(params)
        bundles = Bundles.for_one_step(params) if may_bundle else None
        if bundles is None:
            return self._advance(evaluate, box, descent, refresh, vector)
        params, gradient, state, search, vector = bundles.join_all(
            (params, here.gradient, state, search, vector),
            params,
            state.direction.memory.history.pairs,
        )
        descent = Descent(params, here._replace(gradient=gradient), state, search)
        turn = self._advance(on_bundles(evaluate), box.bundled(params), descent, refresh, vector)
        return split_all(turn)

    def _advance(
        self, evaluate: Evaluate, box: Box, descent: Descent, refresh: jax.Array, vector: Tree
    ) -> tuple[Descent, jax.Array, jax.Array]:
        params, here, state, search = descent
        gradient = box.project(here.gradient, params)

        @fused
        def begin(carry: tuple[LineSearchState, Search]) -> tuple[LineSearchState, Search]:
            own = gradient if vector is None else box.project(vector, params)
            own = jax.tree.map(lambda x: jnp.where(jnp.isfinite(here.loss), x, jnp.nan), own)
            attempt = None if vector is None else search.attempt
            direction, state = self.propose(carry[0], params, gradient, own, attempt)
            direction = box.restrict(direction, here.gradient, params)
            slope = jnp.nan_to_num(algebra.dot(gradient, direction, here.loss))
            promised = jnp.where(search.attempt == _FIRST, -slope, state.promised)
            direction = algebra.cast_like(direction, search.direction)
            new = Search(direction, Bracket.at(here.loss, slope), search.attempt)
            return state._replace(promised=promised), new

        begins = ~refresh & (search.bracket.trials == 0)
        is_tiny = self.matrix is not None and state.direction.memory.is_tiny
        state, search = algebra.when(begins, begin, (state, search), is_tiny)
        descent = Descent(params, here, state, search)
        trial = self._trial if isinstance(self.linesearch, Wolfe) else self._optax_s_search
        (point, there, state, search), accepted, failed = trial(
            evaluate, box, descent, gradient, refresh
        )

        start = search.bracket.start
        failed &= ~refresh
        is_bare = state.direction.pair_report().pairs_in_use == 0
        attempt = jnp.where(is_bare, jnp.maximum(search.attempt, _CLEARED), search.attempt) + 1
        ended = accepted | (
            failed & ((start.slope == 0) | (attempt > _RELATIVE) | (vector is None))
        )
        trials = jnp.where(accepted | failed | refresh, 0, search.bracket.trials)
        search = search._replace(
            bracket=search.bracket._replace(trials=trials),
            attempt=jnp.where(ended, _FIRST, jnp.where(failed, attempt, search.attempt)),
        )
        # A zero gradient or learning rate proposes no step, and that is no failure.
        state = state._replace(failed=jnp.where(ended, failed & (start.slope != 0), state.failed))
        params, here = optax.tree.where(accepted | refresh, (point, there), (params, here))
        return Descent(params, here, state, search), ended, accepted

    def _trial(
        self, evaluate: Evaluate, box: Box, descent: Descent, gradient: Tree, refresh: jax.Array
    ) -> tuple[Descent, jax.Array, jax.Array]:
        params, here, state, (direction, bracket, attempt) = descent
        point = box.clip(algebra.moved(params, algebra.scale(bracket.length, direction)))
        point = optax.tree.where(refresh, params, point)
        there = evaluate(point)
        slope = algebra.dot(box.inside(there.gradient, point), direction, here.loss)
        predicted = bracket.length * bracket.start.slope
        if box:
            predicted = algebra.dot(gradient, algebra.difference(point, params), here.loss)
        trial = Trial(bracket.length, there.loss, slope)
        moved = ~algebra.equal(point, params)
        bracket, accepted, failed = fused(self.linesearch.judge)(bracket, trial, predicted, moved)
        accepted &= ~refresh

        if self.uses_values and not is_network(params):
            factor = jnp.where(accepted, _end_curvature(bracket.start, trial, predicted), 1)
            state = _with_y_scaled(state, box.project(there.gradient, point), factor)
        errors = optax.ZoomLinesearchInfo(
            num_linesearch_steps=bracket.trials,
            decrease_error=jnp.fmax(there.loss - here.loss - ARMIJO * predicted, 0),
            curvature_error=jnp.fmax(self.linesearch.curvature * bracket.start.slope - slope, 0),
        )
        last = state.search._replace(
            learning_rate=jnp.where(accepted, trial.length, 0),
            info=jax.tree.map(jnp.nan_to_num, errors),
        )
        state = state._replace(
            search=optax.tree.where(refresh, state.search, last),
            evaluations=state.evaluations + (~refresh).astype(jnp.int32),
        )
        return Descent(point, there, state, Search(direction, bracket, attempt)), accepted, failed

    def _optax_s_search(
        self, evaluate: Evaluate, box: Box, descent: Descent, gradient: Tree, refresh: jax.Array
    ) -> tuple[Descent, jax.Array, jax.Array]:
        """A whole search at one turn. What it does not keep of its end is evaluated again."""
        params, here, state, search = descent

        def run(_: Any) -> Any:
            point, there, searched = adapter.search_line(
                self.linesearch, state.search, evaluate, params, here, search.direction
            )
            gradient = here.gradient if there.gradient is None else there.gradient
            return point, here._replace(loss=there.loss, gradient=gradient), searched

        point, there, searched = algebra.when(~refresh, run, (params, here, state.search))
        keeps_all = here.extras is None and self.linesearch.init(here.loss).grad is not None
        there = algebra.when(refresh | (not keeps_all), lambda _: evaluate(point), there)
        old, new = (algebra.dot(x.gradient, x.gradient, here.loss) for x in (here, there))
        # Below the loss's resolution, a gradient that shrinks counts as progress.
        fell = (there.loss < here.loss) | ((there.loss == here.loss) & (new < old))
        accepted = ~refresh & fell & jnp.isfinite(new) & ~algebra.equal(point, params)
        # A search may start from its last step size, and a failed one's is useless.
        rate = jnp.where(accepted | refresh, searched.learning_rate, 1)
        made = jnp.where(refresh, 0, searched.info.num_linesearch_steps + (not keeps_all))
        state = state._replace(
            search=searched._replace(learning_rate=rate), evaluations=state.evaluations + made
        )
        return Descent(point, there, state, search), accepted, ~accepted


def _is_budget(node: Any) -> bool:
    return isinstance(node, Budget)


def _power_of_two(x: jax.Array) -> jax.Array:
    """The largest that does not exceed x, or one if x is zero."""
    bits = jnp.finfo(x.dtype).nmant
    power = (x.view(f"int{8 * x.dtype.itemsize}") >> bits << bits).view(x.dtype)
    return jnp.where(power > 0, power, 1)


def _relative(params: Tree, vector: Tree) -> Tree:
    """x² v, scaled to move no variable by over a tenth of itself. A zero counts as the largest."""
    like = jnp.zeros((), algebra.scalar_dtype(params))
    largest = algebra.largest(params, like)
    largest = jnp.where(largest > 0, largest, 1)

    def size(x: jax.Array) -> jax.Array:
        x = jnp.abs(algebra.widen(x))
        return jnp.where(x > 0, x, largest.astype(x.dtype))

    sizes = algebra.cast_like(jax.tree.map(size, params), vector)
    shares = jax.tree.map(jnp.multiply, sizes, vector)
    shares = algebra.scale(jnp.nan_to_num(0.1 / algebra.largest(shares, like)), shares)
    return jax.tree.map(jnp.multiply, sizes, shares)


def _end_curvature(start: Trial, end: Trial, predicted: jax.Array) -> jax.Array:
    """The curvature at the end of a step, by a cubic through both ends, over its mean (Biggs)."""
    fall, last = start.loss - end.loss, end.length * end.slope
    ratio = 6 * (fall + last) / (last - predicted) - 2
    is_known = (fall > 300 * rounding_of(start.loss)) & (last > predicted) & jnp.isfinite(ratio)
    return jnp.where(is_known, jnp.clip(ratio, 0.1, 10), 1)


def _with_y_scaled(state: LineSearchState, gradient: Tree, factor: jax.Array) -> LineSearchState:
    """Moves the stored gradient, so that the next pair's y is `factor` times as long."""
    source = state.direction.source
    stored = algebra.cast_like(algebra.blend(factor, source.g, gradient), source.g)
    source = source._replace(g=optax.tree.where(factor == 1, source.g, stored))
    return state._replace(direction=state.direction._replace(source=source))
