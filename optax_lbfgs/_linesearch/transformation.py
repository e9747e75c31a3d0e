"""A line-search method as an Optax transformation, whose step never raises the loss."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs import _checks as checks
from optax_lbfgs._linesearch.box import Box
from optax_lbfgs._linesearch.descent import Descent, LineSearchState, Search, Searcher
from optax_lbfgs._linesearch.wolfe import Wolfe, rounding_of
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.call import Call, trainable
from optax_lbfgs._tree.evaluation import Evaluation, evaluation_of
from optax_lbfgs._tree.kernel import fused
from optax_lbfgs._tree.program import Program, compiled, traced_schedule
from optax_lbfgs._tree.sharding import refuse_split_leaves


def rate_named(learning_rate: optax.ScalarOrSchedule | None) -> optax.ScalarOrSchedule:
    """What the setting `learning_rate` stands for."""
    learning_rate = 1.0 if learning_rate is None else learning_rate
    checks.learning_rate(learning_rate)
    return learning_rate


def search_named(linesearch: Any, own: Wolfe) -> Any:
    """What the setting `linesearch` stands for."""
    if isinstance(linesearch, str):
        checks.choice("linesearch", linesearch, ("wolfe",))
        return own
    return linesearch


def searched(searcher: Searcher) -> optax.GradientTransformationExtraArgs:
    """The method as a transformation."""
    searcher.direction()  # Checks its settings.
    stepper = _Stepper(searcher)
    return optax.GradientTransformationExtraArgs(stepper.init, stepper.update)


def searcher_of(optimizer: Any) -> Searcher | None:
    """The inverse of `searched`, or None for any other optimizer."""
    stepper = getattr(getattr(optimizer, "update", None), "__self__", None)
    return stepper.searcher if isinstance(stepper, _Stepper) else None


@dataclasses.dataclass(frozen=True, eq=False)
class _Stepper:
    searcher: Searcher

    def init(self, params: Tree) -> LineSearchState:
        state = self.searcher.start(trainable(params))
        if getattr(state.search, "grad", None) is None:
            return state
        gradient = algebra.zeros(jax.tree.map(jnp.asarray, params))
        return state._replace(search=state.search._replace(grad=gradient))

    def update(
        self, updates: Tree, state: LineSearchState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, LineSearchState]:
        call, searcher = Call(updates, params, extra_args), self.searcher
        refuse_split_leaves(call.params, state.count)
        if searcher.linesearch is None or not jax.tree.leaves(call.params):
            vector = _guarded(call.updates, call.updates, state.promised)
            step, state = searcher.propose(state, call.params, call.updates, vector)
        else:
            step, state = self._search(call, updates, state)
        step = state.direction.skips.mask(step)
        return call.restore(step, updates), searcher.counted(state, jnp.asarray(True))

    def _search(
        self, call: Call, updates: Tree, state: LineSearchState
    ) -> tuple[Tree, LineSearchState]:
        loss, value = call.loss(), call.required("value")
        if jnp.shape(value) != () or jnp.iscomplexobj(value):
            raise ValueError(f"value must be a real scalar, got {jax.typeof(value)}.")
        here = Evaluation(jnp.asarray(value).astype(state.promised.dtype), call.gradient())
        evaluate = Program.of(lambda x: evaluation_of(lambda x: (loss(x), None), x), call.params)
        box, rate = Box.of(self.searcher.bounds, call.params), self.searcher.learning_rate
        searcher = self.searcher._replace(learning_rate=traced_schedule(rate), bounds=None)
        searcher = searcher.priced(evaluate, call.params)

        cached = state.search.grad
        state = state._replace(search=state.search._replace(grad=None))
        step, gradient, state = _step(
            searcher,
            evaluate,
            box,
            call.params,
            here,
            call.updates,
            state,
            jax.tree.leaves(trainable(updates)),
        )
        if cached is not None:
            state = state._replace(
                search=state.search._replace(grad=call.restore(gradient, cached))
            )
        return step, state


class _Turn(NamedTuple):
    """The carry of the loop over a step's trials.

    Attributes:
        vector: What H multiplies.
        refresh: Whether this turn evaluates the first point again.
        is_checked: Whether a turn has done so.
        ended: Whether the step has, unless that shows another loss than the caller's.
    """

    descent: Descent
    vector: Tree
    refresh: jax.Array
    is_checked: jax.Array
    ended: jax.Array


@compiled
@fused
def _step(
    searcher: Searcher,
    evaluate: Program,
    box: Box,
    params: Tree,
    here: Evaluation,
    updates: Tree,
    state: LineSearchState,
    types: list[Any],
) -> tuple[Tree, Tree, LineSearchState]:
    """The update, and the gradient to cache.

    The caller's `value` and `grad` may be those cached for an earlier batch. So before it gives
    up or clears its history, a step evaluates its first point for itself.
    """
    start = box.clip(params)
    is_outside = jnp.zeros_like(state.failed)
    if box:
        is_outside, source = ~algebra.equal(start, params), state.direction.source
        start = box.snap(start, optax.tree.where(state.count > 0, source.x, start))
    vector = _guarded(updates, box.project(here.gradient, start), here.loss)
    is_usable = jnp.isfinite(here.loss + algebra.largest(vector, here.loss))

    def turn(old: _Turn) -> _Turn:
        descent, ended, moved = searcher.advance(
            evaluate, box, old.descent, old.refresh, old.vector
        )
        has_failed = (descent.search.attempt > 0) | (ended & ~moved)
        refresh = has_failed & is_usable & ~old.is_checked & ~old.refresh
        new = _Turn(descent, old.vector, refresh, old.is_checked | old.refresh, ended | old.ended)
        return algebra.when(old.refresh, checked, new)

    def checked(turn: _Turn) -> _Turn:
        """If the caller's loss was stale, the step starts again."""
        descent, own = turn.descent, box.project(turn.descent.here.gradient, start)
        search = descent.search._replace(attempt=jnp.zeros_like(descent.search.attempt))
        again = turn._replace(
            descent=descent._replace(state=descent.state.on_new_loss(), search=search),
            vector=_guarded(own, own, here.loss),
            ended=jnp.zeros_like(turn.ended),
        )
        return algebra.where(_differs(descent.here, here), again, turn)

    # Every search would fail again, just as it did, on the same loss at the same point.
    is_stuck = state.failed & (here.loss == state.search.value) & is_usable & ~is_outside
    first = Descent(start, here, state, Search.none(params, here.loss))
    carry = _Turn(first, vector, is_stuck | is_outside, jnp.zeros_like(is_stuck), is_stuck)
    point, here, state, _ = jax.lax.while_loop(lambda t: t.refresh | ~t.ended, turn, carry).descent

    value = jnp.where(jnp.isfinite(here.loss) & is_usable, here.loss, jnp.inf)
    gradient = jax.tree.map(jnp.nan_to_num, optax.tree.conj(here.gradient))
    step = jax.tree.map(
        lambda x: jnp.where(box.is_valid(), x, jnp.nan), box.update_to(point, params, types)
    )
    return step, gradient, state._replace(search=state.search._replace(value=value))


def _guarded(vector: Tree, gradient: Tree, like: jax.Array) -> Tree:
    """`vector`, or NaN if it or the gradient is one that the guard must skip."""
    is_finite = jnp.isfinite(algebra.dot(gradient, gradient, like))
    return jax.tree.map(lambda x: jnp.where(is_finite, x, jnp.nan), vector)


def _differs(new: Evaluation, old: Evaluation) -> jax.Array:
    """Whether two evaluations at one point are further apart than two programs' roundings."""
    change = algebra.largest(algebra.difference(new.gradient, old.gradient), new.loss)
    turned = change > algebra.largest(new.gradient, new.loss) / 2
    return turned | (jnp.abs(new.loss - old.loss) > rounding_of(new.loss))


def new_objective(state: optax.OptState) -> optax.OptState:
    """Tells a line-search optimizer that the loss has changed, as when points are redrawn.

    It drops the cached loss and gradient and the previous point, so that no pair spans two
    losses, and keeps the history and the factors. It finds the state in any chain or wrapper.

    Examples:
        >>> state = optax_lbfgs.new_objective(optax_lbfgs.lbfgs().init(jnp.ones(2)))
        >>> float(optax.tree.get(state, "value"))
        inf
    """
    if not any(map(_is_ours, jax.tree.leaves(state, _is_ours))):
        raise ValueError("new_objective found no state of lbfgs or bfgs in its argument.")
    return on_new_loss(state)


def on_new_loss(state: optax.OptState) -> optax.OptState:
    """`new_objective`, for a state that may hold no line-search optimizer."""
    return jax.tree.map(lambda x: x.on_new_loss() if _is_ours(x) else x, state, is_leaf=_is_ours)


def _is_ours(node: Any) -> bool:
    return isinstance(node, LineSearchState)
