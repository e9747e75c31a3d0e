"""Joins the parts into an Optax transformation.

gradient, params -> pair source -> safeguard -> history
gradient -> momentum -> two-loop recursion around H0 -> direction
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._guard import Skips, guarded
from optax_lbfgs._lbfgs.history import History
from optax_lbfgs._lbfgs.interfaces import (
    InitialMatrix,
    Momentum,
    PairSource,
    Point,
    RareSource,
    Safeguard,
)
from optax_lbfgs._lbfgs.memory import Memory, PairReport
from optax_lbfgs._lbfgs.safeguards import ScaledTest
from optax_lbfgs._tree import algebra, stacks
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.bundles import Bundles, split_all
from optax_lbfgs._tree.call import Call, trainable
from optax_lbfgs._tree.sharding import refuse_split_leaves

_MANY_LEAVES = 128


class Method(NamedTuple):
    """One limited-memory method. A `momentum` of None keeps no buffer."""

    source: PairSource
    safeguard: Safeguard
    matrix: InitialMatrix
    momentum: Momentum | None = None
    max_consecutive_skips: ArrayLike = 10


class QuasiNewtonState(NamedTuple):
    """The state of every limited-memory transformation; docs/checkpoints.md has the layout."""

    memory: Memory
    source: Any
    smoothed: Tree
    started: jax.Array
    skips: Skips

    def forget_if(self, flag: jax.Array) -> "QuasiNewtonState":
        """If `flag` is set: H becomes the identity, and the next step forms no pair."""
        return self._replace(memory=self.memory.forget_if(flag), started=self.started & ~flag)

    def pair_report(self) -> PairReport:
        """What has become of the pairs."""
        return self.memory.pair_report()


class ScaledState(NamedTuple):
    """A `QuasiNewtonState`, and the threshold of its `ScaledTest`."""

    memory: Memory
    source: Any
    smoothed: Tree
    started: jax.Array
    skips: Skips
    threshold: jax.Array

    def pair_report(self) -> PairReport:
        """What has become of the pairs."""
        return self.memory.pair_report()


def scale_by_parts(
    source: PairSource,
    safeguard: Safeguard,
    matrix: InitialMatrix,
    *,
    history_size: int = 10,
    momentum: Momentum | None = None,
    max_consecutive_skips: int = 10,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """A limited-memory method made of these parts. It returns +H g: chain a learning rate.

    Args:
        source: Where pairs come from.
        safeguard: What guards the history.
        matrix: The initial matrix.
        history_size: The pairs kept, from 1 to 1,000.
        momentum: `Average(...)` ahead of H, `HeavyBall(...)` behind it, or None.
        max_consecutive_skips: As in `stochastic_lbfgs`.
        history_dtype: As in `stochastic_lbfgs`.

    Examples:
        >>> from optax_lbfgs.parts import ConsecutiveSteps, PowellDamping, ScalarMatrix
        >>> parts = ConsecutiveSteps(), PowellDamping(), ScalarMatrix()
        >>> tx = optax_lbfgs.parts.scale_by_parts(*parts)
        >>> tx.update(jnp.ones(2), tx.init(jnp.zeros(2)), jnp.zeros(2))[0]
        Array([1., 1.], dtype=float32)
    """
    method = Method(source, safeguard, matrix, momentum, max_consecutive_skips)
    return scale_by_method(method, history_size, history_dtype)


def scale_by_method(
    method: Method,
    history_size: int | Callable[[Tree], int],
    history_dtype: DTypeLike | None = None,
    size_name: str = "history_size",
) -> optax.GradientTransformationExtraArgs:
    """`scale_by_parts`, whose errors call the history's size by `size_name`.

    That size may be a function of the parameters. Then `update` takes a state of any size.
    """
    needs = {"source": "observe", "safeguard": "review", "matrix": "absorb", "momentum": "apply"}
    for (name, needed), part in zip(needs.items(), method, strict=False):
        if part is None and name == "momentum":
            continue
        if not (isinstance(part, tuple) and hasattr(part, needed)):
            raise ValueError(f"{name} must be a NamedTuple with a method {needed}, got {part!r}.")
        if hasattr(part, "check"):
            part.check()
    if not callable(history_size):
        checks.integer(size_name, history_size, 1, checks.MAX_HISTORY_SIZE)
    checks.skip_limit(method.max_consecutive_skips)
    dtype = checks.float_dtype("history_dtype", history_dtype)

    def init(params: Tree) -> QuasiNewtonState | ScaledState:
        params = trainable(params)
        size = checks.static(
            size_name, history_size(params) if callable(history_size) else history_size
        )
        has_momentum = method.momentum is not None
        state = QuasiNewtonState(
            memory=Memory.empty(params, History.empty(params, size, dtype), method.matrix),
            source=method.source.init(params),
            smoothed=algebra.zeros(jax.tree.map(algebra.widen, params)) if has_momentum else None,
            started=jnp.zeros((), bool),
            skips=Skips.none(),
        )
        if isinstance(method.safeguard, ScaledTest):
            return ScaledState(*state, jnp.zeros_like(state.memory.last_curvature))
        return state

    def update(
        updates: Tree, state: QuasiNewtonState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, QuasiNewtonState]:
        call = Call(updates, params, extra_args)
        if not callable(history_size):
            checks.same_size(size_name, history_size, len(state.memory.history.sy))
        stacks.check_fit(state.memory.history.pairs, call.params, dtype)
        if isinstance(method.safeguard, ScaledTest) and not isinstance(state, ScaledState):
            raise ValueError("This state was made with a cautious_threshold, so pass one.")
        if method.matrix.gathers:
            refuse_split_leaves(call.params, state.started)
        measured = method.source.measure(state.source, call)
        direction, state = _step(state, call.updates, method, call.params, measured)
        return call.restore(direction, updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def descend(
    direction: optax.GradientTransformationExtraArgs, learning_rate: optax.ScalarOrSchedule
) -> optax.GradientTransformationExtraArgs:
    """A step of `learning_rate` against the direction."""
    checks.learning_rate(learning_rate)
    return optax.chain(direction, optax.scale_by_learning_rate(learning_rate))


@jax.jit  # Without it, each call outside `jit` would compile the loops anew.
def _step(state: Any, updates: Tree, method: Method, params: Tree, measured: Tree) -> Any:
    arguments = method.max_consecutive_skips, state, updates, method, params, measured
    # Kronecker blocks tell the leaves apart, and so may a part that a user has written.
    homes = [type(part).__module__ for part in method if isinstance(part, tuple)]
    has_blocks = isinstance(getattr(state.memory.initial, "blocks", None), list)
    is_own = all(home.startswith("optax_lbfgs.") for home in homes)
    bundles = Bundles.for_one_step(params) if is_own and not has_blocks else None
    if bundles is None:
        return _guarded_step(*arguments)
    joined = bundles.join_all(arguments, params, state.memory.history.pairs)
    return split_all(_guarded_step(*joined))


@guarded
def _guarded_step(
    state: Any, updates: Tree, usable: jax.Array, method: Method, params: Tree, measured: Tree
) -> tuple[Tree, Any]:
    if isinstance(test := method.safeguard, ScaledTest):
        state = state._replace(threshold=test.raised(state.threshold, updates))
        method = method._replace(safeguard=test.at(state.threshold))
    point = Point(params, measured, usable, first=usable & ~state.started)

    source, ready = method.source.observe(state.source, point)

    def learn(memory: Memory, source: Any) -> tuple[Memory, Any]:
        def offer(carry: tuple[Memory, jax.Array]) -> tuple[Memory, jax.Array]:
            s, y = method.source.pair(source, point)
            rules = method.safeguard, method.matrix, method.source.same_loss
            return carry[0].offer(s, y, *rules), ~carry[1]

        # `taken` equals `ready`. Passing through the loop makes XLA finish reading the source's
        # buffers before `advance` overwrites them, where it would otherwise copy them.
        memory, taken = algebra.when(ready, offer, (memory, jnp.zeros_like(ready)), memory.is_tiny)
        return memory, method.source.advance(source, point, taken)

    if isinstance(rare := method.source, RareSource):

        def work(carry: tuple[Memory, Any]) -> tuple[Memory, Any]:
            return learn(carry[0], rare.prepare(carry[1], point))

        due: Any = algebra.in_any_lane(ready | rare.is_due(source, point))
        if len(jax.tree.leaves(params)) > _MANY_LEAVES and not algebra.branches_stall():
            due = True  # The inner branches cost a CPU nothing, but one more is slow to compile.
        memory, source = algebra.when(due, work, (state.memory, source))
    else:
        memory, source = learn(state.memory, source)

    def multiply(vector: Tree) -> Tree:
        return memory.multiply(vector, method.matrix)

    if method.momentum is None:
        direction, smoothed = multiply(updates), None
    else:
        direction, smoothed = method.momentum.apply(state.smoothed, updates, multiply, point)
    started = state.started | usable
    return direction, state._replace(
        memory=memory, source=source, smoothed=smoothed, started=started
    )
