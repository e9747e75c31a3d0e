"""Joins three parts into an Optax transformation.

gradient, params -> pair source -> safeguard -> history
gradient -> momentum -> two-loop recursion around H0 -> direction
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._engine import algebra, stacks
from optax_lbfgs._engine.algebra import Tree
from optax_lbfgs._engine.call import Call, trainable
from optax_lbfgs._engine.history import History
from optax_lbfgs._engine.interfaces import InitialMatrix, PairSource, Point, Safeguard
from optax_lbfgs._engine.memory import Memory, count_if


class Method(NamedTuple):
    """One limited-memory method. A `momentum` of None keeps no buffer."""

    source: PairSource
    safeguard: Safeguard
    matrix: InitialMatrix
    momentum: ArrayLike | None = None
    max_consecutive_skips: ArrayLike = 10


class QuasiNewtonState(NamedTuple):
    """The state of every limited-memory transformation; docs/checkpoints.md has the layout."""

    memory: Memory
    source: Any
    smoothed: Tree
    steps_taken: jax.Array
    steps_skipped: jax.Array
    consecutive_skips: jax.Array
    diverged: jax.Array


def scale_by_method(
    method: Method, history_size: int, history_dtype: DTypeLike | None = None
) -> optax.GradientTransformationExtraArgs:
    """The transformation that returns +H m, for the momentum m of the incoming updates."""
    checks.integer("history_size", history_size, 1, checks.MAX_HISTORY_SIZE)
    checks.integer("max_consecutive_skips", method.max_consecutive_skips, 0, 2**31 - 2)
    dtype = checks.float_dtype("history_dtype", history_dtype)

    def init(params: Tree) -> QuasiNewtonState:
        params = trainable(params)
        size = checks.static("history_size", history_size)
        has_momentum = method.momentum is not None
        return QuasiNewtonState(
            memory=Memory.empty(params, History.empty(params, size, dtype), method.matrix),
            source=method.source.init(params),
            smoothed=algebra.zeros(jax.tree.map(algebra.widen, params)) if has_momentum else None,
            steps_taken=jnp.zeros((), jnp.int32),
            steps_skipped=jnp.zeros((), jnp.int32),
            consecutive_skips=jnp.zeros((), jnp.int32),
            diverged=jnp.zeros((), bool),
        )

    def update(
        updates: Tree, state: QuasiNewtonState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, QuasiNewtonState]:
        call = Call(updates, params, extra_args)
        checks.same_size("history_size", history_size, len(state.memory.history.sy))
        stacks.check_fit(state.memory.history.pairs, call.params, dtype)
        measured = method.source.measure(state.source, call)
        direction, state = _step(method, state, call.params, call.updates, measured)
        return call.restore(direction, updates), state

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit  # Without it, each call outside `jit` would compile the loops anew.
def _step(
    method: Method, state: QuasiNewtonState, params: Tree, updates: Tree, measured: Tree
) -> tuple[Tree, QuasiNewtonState]:
    like = state.memory.last_curvature
    usable = jnp.isfinite(algebra.dot(updates, updates, like))
    point = Point(params, measured, usable, first=usable & (state.steps_taken == 0))

    def learn(carry: tuple[Memory, jax.Array]) -> tuple[Memory, jax.Array]:
        s, y = method.source.pair(source, point)
        return carry[0].offer(s, y, method.safeguard, method.matrix), ~carry[1]

    # `taken` equals `ready`. Passing through the loop makes XLA finish reading the source's
    # buffers before `advance` overwrites them, where it would otherwise copy them.
    source, ready = method.source.observe(state.source, point)
    memory, taken = algebra.when(ready, learn, (state.memory, jnp.zeros_like(ready)))
    source = method.source.advance(source, point, taken)

    smoothed = None
    if method.momentum is not None:
        updates = smoothed = _smooth(
            state.smoothed, updates, algebra.setting(method.momentum, like), point
        )

    consecutive_skips = jnp.where(usable, 0, optax.safe_increment(state.consecutive_skips))
    diverged = consecutive_skips > jnp.asarray(method.max_consecutive_skips).astype(jnp.int32)
    instead = jnp.where(diverged, jnp.nan, 0.0)
    direction = jax.tree.map(
        lambda x: jnp.where(usable, x, instead), memory.multiply(updates, method.matrix)
    )
    return direction, QuasiNewtonState(
        memory=memory,
        source=source,
        smoothed=smoothed,
        steps_taken=count_if(usable, state.steps_taken),
        steps_skipped=count_if(~usable, state.steps_skipped),
        consecutive_skips=consecutive_skips,
        diverged=diverged,
    )


def _smooth(smoothed: Tree, updates: Tree, momentum: jax.Array, point: Point) -> Tree:
    """The thesis's eq. 5.5, started at the first gradient and with no bias correction."""
    beta = jnp.where(point.first, 0, momentum)
    return jax.tree.map(
        lambda old, kept, added: jnp.where(point.usable, kept + added.astype(old.dtype), old),
        smoothed,
        algebra.scale(beta, smoothed),
        algebra.scale(1 - beta, updates),
    )
