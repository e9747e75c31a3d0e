"""Whitened momentum, whose length in each layer comes from curvature pairs.

docs/minibatch.md has the formulas.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._guard import Skips, count_if
from optax_lbfgs._kronecker import roots
from optax_lbfgs._kronecker.layers import from_stacks, to_stacks
from optax_lbfgs._kronecker.roots import Root
from optax_lbfgs._lbfgs.averages import WindowMeans
from optax_lbfgs._lbfgs.memory import PairReport
from optax_lbfgs._lbfgs.safeguards import RelativeDamping
from optax_lbfgs._lbfgs.scalar_matrix import ScalarMatrix
from optax_lbfgs._lbfgs.sources import Iterate
from optax_lbfgs._lbfgs.transformation import descend, scale_by_parts
from optax_lbfgs._tree import algebra, stacks
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.call import Call, trainable
from optax_lbfgs._tree.sharding import refuse_split_leaves

LENGTH = 0.4  # The root mean square of a direction, which is about that of Adam's.
GAIN, WIDEST = 0.35, 0.8  # Of a layer's log scale: per pair, and either way from zero.
_AGE_PER_PERIOD, _SHORTEST_PERIOD, _LONGEST_PERIOD = 8, 2, 200
_AGE_PER_STRIDE, _LONGEST_STRIDE = 16, 4
_LOWEST_RANK, _HIGHEST_RANK = 16, 64
_CHEAP_BASIS = 2**17  # Entries.


def whitened_lbfgs(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: ArrayLike = 0.85,
    eps: ArrayLike = 1e-8,
    weight_decay: ArrayLike = 0.0,
    rank: int | None = None,
    update_frequency: int = 10,
    history_size: int | None = None,
    max_consecutive_skips: int = 10,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """For noisy mini-batches: momentum, whitened by Kronecker factors and scaled by pairs.

    It needs only gradients and parameters. Its learning rate is on Adam's scale: start from
    0.01, with a short warm-up and a cosine decay. Its gain over Adam comes from the
    whitening. By default a pair only sets each layer's scale, and is not kept: under batch
    noise, the recursion of L-BFGS has cost more than it gained.

    Args:
        learning_rate: A number or a schedule.
        momentum: Nesterov's, in [0, 1).
        eps: What is added to the root mean square by which a layer's direction is divided.
        weight_decay: Decoupled, as in `optax.adamw`.
        rank: On an axis over nine times this long, only so many directions are whitened exactly.
            By default it is a sixteenth of the layer's shorter side, from 16 to 64, and less
            in a very long, thin layer.
        update_frequency: The steps between two pairs.
        history_size: If given, the whitened direction goes through L-BFGS with so many pairs,
            from 1 to 1,000.
        max_consecutive_skips: As in `stochastic_lbfgs`.
        history_dtype: As in `stochastic_lbfgs`. It needs a `history_size`.
    """
    recursion = None
    if history_size is not None:
        recursion = scale_by_parts(
            WindowMeans(update_frequency),
            RelativeDamping(),
            ScalarMatrix(rescale=False),
            history_size=history_size,
            max_consecutive_skips=max_consecutive_skips,
            history_dtype=history_dtype,
        )
    elif history_dtype is not None:
        raise ValueError("history_dtype needs a history_size: by default no pair is kept.")
    settings = Settings(momentum, eps, weight_decay, update_frequency, max_consecutive_skips)
    return descend(scale_by_whitening(settings, rank, recursion), learning_rate)


class Settings(NamedTuple):
    """Those that fix no shape."""

    momentum: ArrayLike
    eps: ArrayLike
    weight_decay: ArrayLike
    update_frequency: int
    max_consecutive_skips: int


class Sides(NamedTuple):
    """The roots of a layer's rows and columns. Layers of one shape share a leading axis."""

    rows: Root
    columns: Root


class WhiteningState(NamedTuple):
    """The state of `whitened_lbfgs`; docs/checkpoints.md has the layout."""

    average: Tree
    anchor: Iterate
    sides: Any
    log_scales: Any
    steps: jax.Array
    countdown: jax.Array
    report: PairReport
    skips: Skips
    recursion: Any

    def pair_report(self) -> PairReport:
        """What has become of the history's pairs or, without one, of those that set the scales."""
        return self.recursion.pair_report() if self.recursion else self.report


def scale_by_whitening(
    settings: Settings, rank: int | None, recursion: optax.GradientTransformation | None
) -> optax.GradientTransformationExtraArgs:
    """Returns the whitened direction, or what `recursion` makes of it, plus weight decay."""
    checks.decay("momentum", settings.momentum)
    checks.positive("eps", settings.eps)
    checks.interval("weight_decay", settings.weight_decay)
    checks.update_frequency(settings.update_frequency)
    checks.skip_limit(settings.max_consecutive_skips)
    if rank is not None:
        checks.integer("rank", rank, 1, checks.MAX_PRECONDITIONER_DIM)

    def init(params: Tree) -> WhiteningState:
        wide = jax.tree.map(algebra.widen, trainable(params))
        sides, log_scales = _start(wide, None if rank is None else checks.static("rank", rank))
        return WhiteningState(
            average=algebra.zeros(wide),
            anchor=Iterate.zeros(wide),
            # A lone flag tells `optax.tree_map_params` to leave these alone.
            sides=sides or jnp.zeros((), bool),
            log_scales=log_scales or jnp.zeros((), bool),
            steps=jnp.zeros((), jnp.int32),
            countdown=jnp.ones((), jnp.int32),
            report=PairReport.none(jnp.zeros((), algebra.scalar_dtype(wide))),
            skips=Skips.none(),
            recursion=recursion.init(params) if recursion else optax.EmptyState(),
        )

    def update(
        updates: Tree, state: WhiteningState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, WhiteningState]:
        call = Call(updates, params, extra_args)
        stacks.check_shapes(state.average, call.params, leading=0)
        if bool(recursion) != bool(state.recursion):
            raise ValueError("history_size must be given just if the state was made with one.")
        if not jax.tree.leaves(call.params):
            return updates, state
        refuse_split_leaves(call.params, state.steps)
        direction, state = _step(settings, state, call.params, call.updates)
        if recursion:
            # NaN makes it skip the steps that the whitening skips.
            direction = state.skips._replace(diverged=jnp.asarray(True)).mask(direction)
            direction, inner = recursion.update(direction, state.recursion, call.params)
            state = state._replace(recursion=inner)
        decay = algebra.setting_for(settings.weight_decay, call.params)
        direction = algebra.add_scaled(direction, decay, call.params)
        return call.restore(state.skips.mask(direction), updates), state

    return optax.GradientTransformationExtraArgs(init, update)


@functools.partial(jax.jit, static_argnames="rank")
def _start(params: Tree, rank: int | None) -> tuple[list[Sides], list[jax.Array]]:
    def sides(layer: jax.Array) -> Sides:
        own = rank or _usual_rank(*sorted(layer.shape))
        return Sides(*(roots.identity(length, own, layer) for length in layer.shape))

    layers = to_stacks(params) if jax.tree.leaves(params) else []
    log_scales = [jnp.zeros(len(stack), algebra.scalar_dtype(params)) for stack in layers]
    return list(map(jax.vmap(sides), layers)), log_scales


def _usual_rank(shorter: int, longer: int) -> int:
    """A basis may be larger than a long, thin layer only while it is cheap."""
    rank = min(max(shorter // 16, _LOWEST_RANK), _HIGHEST_RANK)
    return min(rank, max(shorter, _CHEAP_BASIS // longer))


@jax.jit
def _step(
    settings: Settings, state: WhiteningState, params: Tree, updates: Tree
) -> tuple[Tree, WhiteningState]:
    like, updates = state.report.last_curvature, jax.tree.map(algebra.widen, updates)
    usable = jnp.isfinite(algebra.dot(updates, updates, like))
    state = _learn_scales(state, Iterate(params, updates), usable, settings.update_frequency)
    state = state._replace(steps=count_if(usable, state.steps))
    state = _learn_roots(state, updates, usable, settings.eps)

    beta = algebra.setting(settings.momentum, like)
    average = optax.tree.where(usable, algebra.blend(beta, state.average, updates), state.average)

    def whiten(sides: Sides, log_scale: jax.Array, layer: jax.Array) -> jax.Array:
        layer = sides.columns.times(sides.rows.times(layer, 0), 1)
        size = _size(layer).astype(like.dtype)
        length = LENGTH * jnp.exp(log_scale) / (size + algebra.setting(settings.eps, like))
        return algebra.scale(length, layer)

    ahead = to_stacks(algebra.blend(beta**2, average, updates))
    direction = list(map(jax.vmap(whiten), state.sides, state.log_scales, ahead))
    skips = state.skips.after(usable, settings.max_consecutive_skips)
    return from_stacks(direction, updates), state._replace(average=average, skips=skips)


def _learn_roots(
    state: WhiteningState, updates: Tree, usable: jax.Array, eps: ArrayLike
) -> WhiteningState:
    """Gradients change fastest early in a run, so samples and refreshes thin out with its age."""
    countdown = state.countdown - usable.astype(jnp.int32)
    stride = jnp.clip(state.steps // _AGE_PER_STRIDE, 1, _LONGEST_STRIDE)

    def add(sides: Sides, gradient: jax.Array) -> Sides:
        # A spike weighs no more than another gradient, and one below eps is lost in white noise.
        size = _size(gradient)
        floor = algebra.setting(eps, size)
        total = jnp.hypot(size, floor)
        gradient, noise = algebra.scale(1 / total, gradient), (floor / total) ** 2
        # Each side sees what the other has whitened, as in KL-Shampoo.
        (rows, columns), (height, width) = sides, gradient.shape
        return Sides(
            rows.added(columns.times(gradient, 1), 0, noise * width),
            columns.added(rows.times(gradient, 0), 1, noise * height),
        )

    def refresh(sides: list[Sides]) -> list[Sides]:
        return list(
            map(jax.vmap(lambda x: Sides(x.rows.refreshed(), x.columns.refreshed())), sides)
        )

    def learn(sides: list[Sides]) -> list[Sides]:
        sides = list(map(jax.vmap(add), sides, to_stacks(updates)))
        return algebra.when(countdown == 0, refresh, sides)

    period = jnp.clip(state.steps // _AGE_PER_PERIOD, _SHORTEST_PERIOD, _LONGEST_PERIOD)
    return state._replace(
        sides=algebra.when(usable & (countdown % stride == 0), learn, state.sides),
        countdown=jnp.where(countdown == 0, period, countdown),
    )


def _learn_scales(
    state: WhiteningState, here: Iterate, usable: jax.Array, window: ArrayLike
) -> WhiteningState:
    """A layer whose slope along its own s has flattened less than the others' steps further."""

    def learn(carry: tuple[Iterate, list[jax.Array], PairReport]) -> tuple:
        anchor, log_scales, report = carry
        s = to_stacks(algebra.difference(here.x, anchor.x))

        def slopes(gradient: Tree) -> jax.Array:
            pairs = zip(s, to_stacks(gradient), strict=True)
            sums = [jnp.sum((a * b.conj()).real, (1, 2)) for a, b in pairs]
            return jnp.concatenate(sums, dtype=report.last_curvature.dtype)

        before, after = slopes(anchor.g), slopes(here.g)
        room, offered = -after / (jnp.abs(after) + jnp.abs(before)), state.steps > 0
        known = offered & jnp.isfinite(room)
        change = GAIN * jnp.where(known, room - room.mean(where=known), 0)
        parts = jnp.split(change, list(itertools.accumulate(map(len, log_scales)))[:-1])
        log_scales = [jnp.clip(x, -WIDEST, WIDEST) for x in optax.tree.add(log_scales, parts)]
        report = report.after(offered, known.any(), jnp.sum(after - before))
        return algebra.cast_like(here, anchor), log_scales, report

    due = usable & (state.steps % jnp.asarray(window).astype(jnp.int32) == 0)
    anchor, log_scales, report = algebra.when(
        due, learn, (state.anchor, state.log_scales, state.report)
    )
    return state._replace(anchor=anchor, log_scales=log_scales, report=report)


def _size(layer: jax.Array) -> jax.Array:
    return jnp.sqrt(algebra.squares(layer).mean())
