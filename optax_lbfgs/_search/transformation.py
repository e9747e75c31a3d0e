"""A direction followed by a line search that never raises the loss."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs._engine import algebra
from optax_lbfgs._engine.algebra import Tree
from optax_lbfgs._engine.call import Call, trainable
from optax_lbfgs._engine.matrices import refuse_split_leaves
from optax_lbfgs._search.line import Evaluation, search_line


class LineSearchState(NamedTuple):
    """The state of every line-search optimizer.

    Attributes:
        count: The steps so far, named as optax's documented loop looks it up.
        direction: The state of H. It has `started`, `skips`, `forget_if` and `pair_report`.
        rate: The state of the learning rate.
        search: optax's state, with the `value` and `grad` of the point reached, or None.
        extras: The loss's extras there, if `minimize` asked for them, and else None.
        evaluations: The evaluations that the searches have made.
        promised: The fall in the loss that the last step's first direction promised, -g.d.
        failed: Whether the last step found no lower loss.
    """

    count: jax.Array  # type: ignore[assignment]
    direction: Any
    rate: optax.OptState
    search: Any
    extras: Tree
    evaluations: jax.Array
    promised: jax.Array
    failed: jax.Array


class _Attempts(NamedTuple):
    """The carry of the loop over a search and its retry."""

    made: jax.Array
    again: jax.Array
    step: Tree
    reached: Evaluation
    state: LineSearchState


def searched(
    direction: optax.GradientTransformationExtraArgs,
    rate: optax.GradientTransformation,
    linesearch: optax.GradientTransformation | None,
    scale_first_step: bool,
) -> optax.GradientTransformationExtraArgs:
    """Joins a transformation that returns H g, a learning rate with its sign, and a search.

    If the loss does not fall, it clears H and searches once more, along the gradient. If
    that fails too, the step is zero. With `scale_first_step`, a step made without any pair
    is at most one long before its search, as in optax.
    """
    search = None if linesearch is None else optax.with_extra_args_support(linesearch)

    def init(params: Tree) -> LineSearchState:
        zero = jnp.zeros((), algebra.scalar_dtype(trainable(params)))
        return LineSearchState(
            count=jnp.zeros((), jnp.int32),
            direction=direction.init(params),
            rate=rate.init(params),
            search=None if search is None else _init_search(search, params, zero),
            extras=None,
            evaluations=jnp.zeros((), jnp.int32),
            promised=zero,
            failed=jnp.zeros((), bool),
        )

    def propose(
        call: Call, vector: Tree, gradient: Tree, state: LineSearchState, retry: jax.Array
    ) -> tuple[Tree, LineSearchState]:
        """The step before its search."""
        step, new = direction.update(
            vector, state.direction.forget_if(retry), call.params, grad=gradient
        )
        unit = algebra.dot(vector, vector, state.promised) ** -0.5
        # A retry's length ignores the scale of the loss, and shows beside large parameters.
        length = jnp.maximum(1, algebra.dot(call.params, call.params, unit) ** 0.5 / 100)
        first = jnp.where(retry, length * unit, jnp.minimum(unit, 1) if scale_first_step else 1)
        bare = (new.pair_report().pairs_in_use == 0) & jnp.isfinite(first)
        step = algebra.scale(jnp.where(bare, first, 1), step)
        return rate.update(step, state.rate)[0], state._replace(direction=new)

    def descend(
        call: Call, search: optax.GradientTransformationExtraArgs, state: LineSearchState
    ) -> tuple[Tree, LineSearchState]:
        loss, like = call.loss(), state.promised
        # Extras come from `minimize`, whose gradient is known to be conjugated.
        gradient = call.gradient() if state.extras is None else call.narrow(call.required("grad"))
        here = Evaluation(_scalar(call.required("value"), like), gradient, state.extras)
        squared_norm = algebra.dot(here.gradient, here.gradient, like)
        finite = jnp.isfinite(here.loss + squared_norm)
        vector = jax.tree.map(lambda x: jnp.where(finite, x, jnp.nan), call.updates)
        # Both searches would fail again, just as they did, on the same loss at the same point.
        stuck = state.failed & (here.loss == state.search.value)

        def attempt(old: _Attempts) -> _Attempts:
            retry = old.made > 0
            proposal, new = propose(call, vector, here.gradient, old.state, retry)
            usable = new.direction.skips.consecutive == 0
            promised = -algebra.dot(here.gradient, proposal, like)
            proposal = jax.tree.map(lambda x: jnp.where(usable, x, 0), proposal)
            step, there, searched = search_line(
                search, new.search, loss, call.params, here, proposal
            )
            # The caller's loss may round above the search's, at the very same point.
            moved = _any(algebra.difference(optax.apply_updates(call.params, step), call.params))
            fell = usable & moved & _improves(there, here, squared_norm)
            # A zero gradient or learning rate proposes no step, and that is no failure.
            failed = _any(proposal) & ~fell
            if there.gradient is None:
                there = there._replace(gradient=here.gradient)
            step, reached = optax.tree.where(fell, (step, there), (old.step, old.reached))
            new = new._replace(
                search=_keep_step_size(searched, fell),
                evaluations=new.evaluations + searched.info.num_linesearch_steps.astype(jnp.int32),
                promised=jnp.where(retry | ~usable, new.promised, promised),
                failed=failed,
            )
            return _Attempts(old.made + 1, failed & ~retry, step, reached, new)

        start = _Attempts(jnp.int32(0), ~stuck, algebra.zeros(call.params), here, state)
        _, _, step, reached, state = jax.lax.while_loop(lambda a: a.again, attempt, start)

        cached = state.search._replace(value=jnp.where(finite, reached.loss, jnp.inf))
        if cached.grad is not None:
            gradient = jax.tree.map(jnp.nan_to_num, optax.tree.conj(reached.gradient))
            cached = cached._replace(grad=call.restore(gradient, cached.grad))
        return state.direction.skips.mask(step), state._replace(
            search=cached, extras=reached.extras
        )

    def update(
        updates: Tree, state: LineSearchState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, LineSearchState]:
        call = Call(updates, params, extra_args)
        refuse_split_leaves(call.params, state.count)
        if search is None or not jax.tree.leaves(call.params):
            step, state = propose(call, call.updates, call.updates, state, jnp.asarray(False))
        else:
            step, state = descend(call, search, state)
        count = optax.safe_increment(state.count)
        state = state._replace(count=count, rate=rate.update(None, state.rate)[1])
        return call.restore(step, updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def _init_search(search: optax.GradientTransformation, params: Tree, zero: jax.Array) -> Any:
    """optax's state, with wide and strongly typed scalars."""
    state: Any = search.init(zero)
    if not all(hasattr(state, name) for name in ("learning_rate", "value", "grad", "info")):
        raise ValueError(
            "linesearch must be None, optax.scale_by_zoom_linesearch(...) or "
            "optax.scale_by_backtracking_linesearch(...)."
        )
    state = jax.tree.map(
        lambda x: jnp.array(x, zero.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32),
        state,
    )
    gradient = None if state.grad is None else algebra.zeros(jax.tree.map(jnp.asarray, params))
    return state._replace(grad=gradient)


def _scalar(value: Any, like: jax.Array) -> jax.Array:
    if jnp.shape(value) != () or jnp.iscomplexobj(value):
        raise ValueError(f"value must be a real scalar, got {jax.typeof(value)}.")
    return jnp.asarray(value).astype(like.dtype)


def _any(tree: Tree) -> jax.Array:
    return jnp.stack([jnp.any(x != 0) for x in jax.tree.leaves(tree)]).any()


def _improves(there: Evaluation, here: Evaluation, squared_norm: jax.Array) -> jax.Array:
    """Whether the loss fell or, below its resolution, held while the gradient shrank."""
    if there.gradient is None:
        return there.loss < here.loss
    new_norm = algebra.dot(there.gradient, there.gradient, squared_norm)
    held = (there.loss == here.loss) & (new_norm < squared_norm)
    return jnp.isfinite(new_norm) & ((there.loss < here.loss) | held)


def _keep_step_size(search: Any, succeeded: jax.Array) -> Any:
    """A search may start from its last step size, and a failed one's is useless."""
    return search._replace(learning_rate=jnp.where(succeeded, search.learning_rate, 1))


def new_objective(state: optax.OptState) -> optax.OptState:
    """Tells a line-search optimizer that the loss has changed, as when points are redrawn.

    It drops the cached loss and gradient and the previous point, so that no pair spans two
    losses, and keeps the history and the factors. It finds the state in any chain or wrapper.
    """

    def is_ours(node: Any) -> bool:
        return isinstance(node, LineSearchState)

    def reset(node: Any) -> Any:
        if not is_ours(node):
            return node
        search = node.search and node.search._replace(
            value=jax.tree.map(lambda x: jnp.full_like(x, jnp.inf), node.search.value)
        )
        direction = node.direction._replace(started=algebra.zeros(node.direction.started))
        return node._replace(direction=direction, search=search, failed=algebra.zeros(node.failed))

    if not any(map(is_ours, jax.tree.leaves(state, is_ours))):
        raise ValueError("new_objective found no state of lbfgs or bfgs in its argument.")
    return jax.tree.map(reset, state, is_leaf=is_ours)
