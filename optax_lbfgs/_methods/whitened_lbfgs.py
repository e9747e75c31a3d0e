"""Whitened momentum, whose length in each layer comes from curvature pairs.

docs/algorithms.md has the formulas.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._guard import Skips, count_if, guarded
from optax_lbfgs._kronecker import roots
from optax_lbfgs._kronecker.balance import Peaks
from optax_lbfgs._kronecker.layers import from_stacks, to_stacks
from optax_lbfgs._kronecker.layout import Layout
from optax_lbfgs._kronecker.roots import Root
from optax_lbfgs._lbfgs.averages import WindowMeans
from optax_lbfgs._lbfgs.memory import PairReport
from optax_lbfgs._lbfgs.safeguards import RelativeDamping
from optax_lbfgs._lbfgs.scalar_matrix import ScalarMatrix
from optax_lbfgs._lbfgs.sources import Iterate
from optax_lbfgs._lbfgs.transformation import descend, scale_by_parts
from optax_lbfgs._methods.weight_decay import decayed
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
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    rank: int | None = None,
    layer_axes: Any = None,
    update_frequency: int = 10,
    history_size: int | None = None,
    max_consecutive_skips: int = 10,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """For noisy mini-batches: momentum, whitened by Kronecker factors and scaled by pairs.

        x <- x - rate 0.4 exp(c) D / rms(D),    D = L^-1/2 M R^-1/2

    for each layer, with M its momentum, L and R running Gram matrices of its gradient's rows and
    columns, and c what the pairs have shown. Inputs and outputs may be in any units.

    It needs only gradients and parameters. Its learning rate is on Adam's scale: start from
    0.01, with a short warm-up and a cosine decay. Its gain over Adam comes from the
    whitening. By default a pair only sets each layer's scale, and is not kept: under batch
    noise, the recursion of L-BFGS has cost more than it gained.

    Args:
        learning_rate: A number or a schedule.
        momentum: Nesterov's, in [0, 1).
        eps: What is added to the root mean square by which a layer's direction is divided.
        weight_decay: Decoupled, as in `optax.adamw`. A number or a schedule.
        mask: Which leaves decay: a tree of flags, or a function of the parameters that gives one.
        rank: On an axis over nine times this long, only so many directions are whitened exactly.
            By default it is a sixteenth of the layer's shorter side, from 16 to 64, and less
            in a very long, thin layer.
        layer_axes: Overrides which axes of each leaf form a matrix: see `LayerAxes`.
        update_frequency: The steps between two pairs.
        history_size: If given, the whitened direction goes through L-BFGS with so many pairs,
            from 1 to 1,000.
        max_consecutive_skips: As in `stochastic_lbfgs`.
        history_dtype: As in `stochastic_lbfgs`. It needs a `history_size`.

    Examples:
        >>> tx, w = optax_lbfgs.whitened_lbfgs(0.1), jnp.ones((3, 2))
        >>> state = tx.init(w)
        >>> for _ in range(24):
        ...     updates, state = tx.update(2 * w, state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> bool(jnp.abs(w).max() < 0.2)
        True

    References:
        Lin et al., KL-Shampoo, arXiv 2509.03378, for factors that each see what the other whitened.
    """
    direction = scale_by_whitening(
        momentum=momentum,
        eps=eps,
        rank=rank,
        layer_axes=layer_axes,
        update_frequency=update_frequency,
        history_size=history_size,
        max_consecutive_skips=max_consecutive_skips,
        history_dtype=history_dtype,
    )
    return descend(decayed(direction, weight_decay, mask), learning_rate)


class Settings(NamedTuple):
    """Those that fix no shape."""

    momentum: ArrayLike
    eps: ArrayLike
    update_frequency: int
    layout: Layout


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
    peaks: Any

    def pair_report(self) -> PairReport:
        """What has become of the history's pairs or, without one, of those that set the scales."""
        return self.recursion.pair_report() if self.recursion else self.report


def scale_by_whitening(
    *,
    momentum: ArrayLike = 0.85,
    eps: ArrayLike = 1e-8,
    rank: int | None = None,
    layer_axes: Any = None,
    update_frequency: int = 10,
    history_size: int | None = None,
    max_consecutive_skips: int = 10,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`whitened_lbfgs`'s direction alone, with the gradient's sign, for your own chain.

    Examples:
        >>> tx = optax.chain(optax_lbfgs.scale_by_whitening(), optax.scale_by_learning_rate(0.01))
        >>> int(optax_lbfgs.diagnostics(tx.init(jnp.ones(3))).steps_skipped)
        0
    """
    checks.decay("momentum", momentum)
    checks.positive("eps", eps)
    checks.update_frequency(update_frequency)
    checks.skip_limit(max_consecutive_skips)
    if rank is not None:
        checks.integer("rank", rank, 1, checks.MAX_PRECONDITIONER_DIM)
    settings, recursion = Settings(momentum, eps, update_frequency, Layout.of(layer_axes)), None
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

    def init(params: Tree) -> WhiteningState:
        wide = jax.tree.map(algebra.widen, trainable(params))
        own = _start(wide, settings.layout, None if rank is None else checks.static("rank", rank))
        # A lone flag tells `optax.tree_map_params` to leave these alone.
        sides, log_scales, peaks = (x or jnp.zeros((), bool) for x in own)
        return WhiteningState(
            average=algebra.zeros(wide),
            anchor=Iterate.zeros(wide),
            sides=sides,
            log_scales=log_scales,
            steps=jnp.zeros((), jnp.int32),
            countdown=jnp.ones((), jnp.int32),
            report=PairReport.none(jnp.zeros((), algebra.scalar_dtype(wide))),
            skips=Skips.none(),
            recursion=recursion.init(params) if recursion else optax.EmptyState(),
            peaks=peaks,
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
        direction, state = _step(max_consecutive_skips, state, call.updates, settings, call.params)
        if recursion:
            # NaN makes it skip the steps that the whitening skips.
            direction = state.skips._replace(diverged=jnp.asarray(True)).mask(direction)
            direction, inner = recursion.update(direction, state.recursion, call.params)
            state = state._replace(recursion=inner)
        return call.restore(direction, updates), state

    return optax.GradientTransformationExtraArgs(init, update)


@functools.partial(jax.jit, static_argnames="rank")
def _start(params: Tree, layout: Layout, rank: int | None) -> tuple[list[Any], ...]:
    def sides(layer: jax.Array) -> Sides:
        own = rank or _usual_rank(*sorted(layer.shape))
        return Sides(*(roots.identity(length, own, layer) for length in layer.shape))

    layers = to_stacks(params, layout)
    log_scales = [jnp.zeros(len(stack), algebra.scalar_dtype(params)) for stack in layers]
    return list(map(jax.vmap(sides), layers)), log_scales, list(map(jax.vmap(Peaks.none), layers))


def _usual_rank(shorter: int, longer: int) -> int:
    """A basis may be larger than a long, thin layer only while it is cheap."""
    rank = min(max(shorter // 16, _LOWEST_RANK), _HIGHEST_RANK)
    return min(rank, max(shorter, _CHEAP_BASIS // longer))


@jax.jit
@guarded
def _step(
    state: WhiteningState, updates: Tree, usable: jax.Array, settings: Settings, params: Tree
) -> tuple[Tree, WhiteningState]:
    like, updates = state.report.last_curvature, jax.tree.map(algebra.widen, updates)
    eps, layout = algebra.setting(settings.eps, like), settings.layout
    gradients = to_stacks(updates, layout)
    checks.same_layers(
        [g.shape for g in gradients], [(*p.rows.shape, p.columns.shape[1]) for p in state.peaks]
    )
    peaks = list(map(jax.vmap(lambda peaks, g: peaks.after(g, eps)), state.peaks, gradients))
    state = state._replace(peaks=algebra.where(usable, peaks, state.peaks))
    state = _learn(state, Iterate(params, updates), gradients, usable, settings)

    beta = algebra.setting(settings.momentum, like)
    average = optax.tree.where(usable, algebra.blend(beta, state.average, updates), state.average)

    def whiten(sides: Sides, peaks: Peaks, log_scale: jax.Array, layer: jax.Array) -> jax.Array:
        layer = sides.columns.times(sides.rows.times(peaks.lift(layer), 0), 1)
        length = LENGTH * jnp.exp(log_scale) / (_size(layer).astype(like.dtype) + eps)
        return algebra.scale(length, layer)

    ahead = to_stacks(algebra.blend(beta**2, average, updates), layout)
    direction = list(map(jax.vmap(whiten), state.sides, state.peaks, state.log_scales, ahead))
    return from_stacks(direction, updates, layout), state._replace(average=average)


def _learn(
    state: WhiteningState,
    here: Iterate,
    gradients: list[jax.Array],
    usable: jax.Array,
    settings: Settings,
) -> WhiteningState:
    """All the rare work, behind one branch.

    Gradients change fastest early in a run, so samples and refreshes thin out with its age.
    """
    steps, countdown = count_if(usable, state.steps), state.countdown - usable.astype(jnp.int32)
    stride = jnp.clip(steps // _AGE_PER_STRIDE, 1, _LONGEST_STRIDE)
    period = jnp.clip(steps // _AGE_PER_PERIOD, _SHORTEST_PERIOD, _LONGEST_PERIOD)
    samples = usable & (countdown % stride == 0)
    pairs = usable & (state.steps % jnp.asarray(settings.update_frequency).astype(jnp.int32) == 0)
    eps = algebra.setting(settings.eps, state.report.last_curvature)

    def sample(sides: list[Sides]) -> list[Sides]:
        sides = list(map(jax.vmap(functools.partial(_added, eps)), sides, state.peaks, gradients))
        return algebra.when(countdown == 0, lambda x: list(map(jax.vmap(_refreshed), x)), sides)

    def learn(carry: tuple[list[Sides], _Scales]) -> tuple[list[Sides], _Scales]:
        pair = functools.partial(_rescaled, here, state.steps > 0, settings.layout)
        return algebra.when(samples, sample, carry[0]), algebra.when(pairs, pair, carry[1])

    start = state.sides, _Scales(state.anchor, state.log_scales, state.report)
    sides, scales = algebra.when(algebra.in_any_lane(samples | pairs), learn, start)
    countdown = jnp.where(countdown == 0, period, countdown)
    return state._replace(sides=sides, steps=steps, countdown=countdown, **scales._asdict())


def _added(eps: jax.Array, sides: Sides, peaks: Peaks, gradient: jax.Array) -> Sides:
    gradient = peaks.lift(gradient)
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


def _refreshed(sides: Sides) -> Sides:
    return Sides(sides.rows.refreshed(), sides.columns.refreshed())


class _Scales(NamedTuple):
    anchor: Iterate
    log_scales: list[jax.Array]
    report: PairReport


def _rescaled(here: Iterate, offered: jax.Array, layout: Layout, scales: _Scales) -> _Scales:
    """A layer whose slope along its own s has flattened less than the others' steps further."""
    anchor, log_scales, report = scales
    s = to_stacks(algebra.difference(here.x, anchor.x), layout)

    def slopes(gradient: Tree) -> jax.Array:
        pairs = zip(s, to_stacks(gradient, layout), strict=True)
        sums = [jnp.sum((a * b.conj()).real, (1, 2)) for a, b in pairs]
        return jnp.concatenate(sums, dtype=report.last_curvature.dtype)

    before, after = slopes(anchor.g), slopes(here.g)
    remaining = -after / (jnp.abs(after) + jnp.abs(before))
    known = offered & jnp.isfinite(remaining)
    change = GAIN * jnp.where(known, remaining - remaining.mean(where=known), 0)
    parts = jnp.split(change, list(itertools.accumulate(map(len, log_scales)))[:-1])
    log_scales = [jnp.clip(x, -WIDEST, WIDEST) for x in optax.tree.add(log_scales, parts)]
    report = report.after(offered, known.any(), jnp.sum(after - before))
    return _Scales(algebra.cast_like(here, anchor), log_scales, report)


def _size(layer: jax.Array) -> jax.Array:
    return jnp.sqrt(algebra.squares(layer).mean())
