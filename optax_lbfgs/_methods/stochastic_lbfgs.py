"""The thesis's Algorithm 4: momentum, and one pair of highest curvature in each window."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._lbfgs.interfaces import Point
from optax_lbfgs._lbfgs.momentum import Average
from optax_lbfgs._lbfgs.safeguards import cautious_test
from optax_lbfgs._lbfgs.scalar_matrix import ScalarMatrix
from optax_lbfgs._lbfgs.sources import Iterate
from optax_lbfgs._lbfgs.transformation import Method, descend, scale_by_method
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.call import Call


def stochastic_lbfgs(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: ArrayLike = 0.9,
    update_frequency: int = 500,
    history_size: int = 5,
    cautious_threshold: ArrayLike | None = None,
    cosine_threshold: ArrayLike = 0.0,
    max_consecutive_skips: int = 10,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """L-BFGS for mini-batches: one pair, of highest curvature, per window (Algorithm 4).

        At the first step, the anchor (x_A, g_A) is (x, g).                        lines 7-10
        Every L steps, of the window's iterates:                                   line 11
            J = the one with the highest (x_j - x_A).(g_j - g_A)                   line 12
            s, y = x_J - x_A, g_J - g_A                                            line 13
            if s.y > threshold s.s, the history takes (s, y)                       lines 14-17
            the anchor becomes (x_J, g_J)                                          line 18
        m <- momentum m + (1 - momentum) g,  or g at the first step                lines 20-24
        x <- x - rate H m,  with H = I until there is a pair                       lines 25-31

    It needs only gradients and parameters. Two things differ from Adam:

    - The learning rate is on SGD's scale. Start from 1, with a cosine decay to zero.
    - Until the first window closes there is no pair, and the method is SGD with momentum.
      `diagnostics(state).pairs_in_use` tells.

    Args:
        learning_rate: A number or a schedule.
        momentum: Beta of eq. 5.5, in [0, 1).
        update_frequency: L, the steps in a window, from 1 to 10,000,000. Short windows
            give noisy pairs: the thesis's best are 500 to 2,500.
        history_size: h, the pairs kept, from 1 to 1,000.
        cautious_threshold: A pair is kept only if s.y > cautious_threshold s.s (eq. 4.10).
            The default is 0.01, but less in proportion until a gradient's norm has reached 0.5.
        cosine_threshold: It is also kept only if the cosine of s and y exceeds this, in
            [0, 1). For a test that ignores the loss's scale, set `cautious_threshold=0`.
        max_consecutive_skips: A non-finite gradient gives a zero update and changes only
            the counts. After this many in a row, the next one gives a NaN update.
        history_dtype: The type of the stored pairs of real leaves; by default, the leaf's.
            `"bfloat16"` halves the history's memory.

    Returns:
        A transformation, whose `update` needs `params`.

    Examples:
        >>> tx, w = optax_lbfgs.stochastic_lbfgs(0.3, momentum=0.5, update_frequency=4), jnp.ones(3)
        >>> state = tx.init(w)
        >>> for _ in range(16):
        ...     updates, state = tx.update(2 * w, state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> bool(w @ w < 0.01)
        True

    References:
        Huang, Stochastic Quasi-Newton Methods for Training Deep Neural Networks, Algorithm 4.
    """
    direction = scale_by_stochastic_lbfgs(
        momentum=momentum,
        update_frequency=update_frequency,
        history_size=history_size,
        cautious_threshold=cautious_threshold,
        cosine_threshold=cosine_threshold,
        max_consecutive_skips=max_consecutive_skips,
        history_dtype=history_dtype,
    )
    return descend(direction, learning_rate)


def scale_by_stochastic_lbfgs(
    *,
    momentum: ArrayLike = 0.9,
    update_frequency: int = 500,
    history_size: int = 5,
    cautious_threshold: ArrayLike | None = None,
    cosine_threshold: ArrayLike = 0.0,
    max_consecutive_skips: int = 10,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`stochastic_lbfgs` without its learning rate and sign: the update is +H m.

    Examples:
        >>> tx = optax_lbfgs.scale_by_stochastic_lbfgs()
        >>> tx.update(jnp.ones(2), tx.init(jnp.zeros(2)), jnp.zeros(2))[0]
        Array([1., 1.], dtype=float32)
    """
    method = Method(
        source=HighestCurvature(update_frequency),  # Lines 7-13 and 18.
        safeguard=cautious_test(cautious_threshold, cosine_threshold),  # Line 14.
        momentum=Average(momentum),  # Lines 20-24.
        matrix=ScalarMatrix(),  # Lines 25-30.
        max_consecutive_skips=max_consecutive_skips,
    )
    return scale_by_method(method, history_size, history_dtype)


class WindowState(NamedTuple):
    """An open window.

    Attributes:
        anchor: (x_A, g_A), fixed while the window is open.
        best: The candidate of highest curvature so far.
        curvatures: A ring with (x_j - x_A) . (g_j - g_A) for each candidate j.
        highest: The curvature of `best`, or the lowest float before a window has one.
        position: Where the next candidate goes.
    """

    anchor: Iterate
    best: Iterate
    curvatures: jax.Array
    highest: jax.Array
    position: jax.Array

    def is_beaten(self, point: Point) -> jax.Array:
        """Whether the candidate that came last has a higher curvature than `best`."""
        return point.usable & (self.curvatures[self.position - 1] > self.highest)

    def led_by(self, point: Point) -> "WindowState":
        """With that candidate as `best`, if so."""
        wins, here = self.is_beaten(point), algebra.cast_like(Iterate.at(point), self.best)
        is_cheap = algebra.branches_stall() or algebra.is_tiny(self.best)
        return self._replace(
            best=algebra.when(wins, lambda _: here, self.best, is_cheap),
            highest=jnp.where(wins, self.curvatures[self.position - 1], self.highest),
        )


class HighestCurvature(NamedTuple):
    """The candidate of highest curvature in each window of steps (Algorithm 4).

    The anchor is fixed while a window is open, so a candidate's curvature is known when
    it arrives, and only the best one has to be kept. The earliest wins a tie.
    """

    update_frequency: int

    @property
    def same_loss(self) -> bool:
        return False

    def check(self) -> None:
        checks.update_frequency(self.update_frequency)

    def init(self, params: Tree) -> WindowState:
        length = checks.static("update_frequency", self.update_frequency)
        dtype = algebra.scalar_dtype(params)
        return WindowState(
            anchor=Iterate.zeros(params),
            best=Iterate.zeros(params),
            curvatures=jnp.zeros(length, dtype),
            highest=jnp.full((), jnp.finfo(dtype).min, dtype),
            position=jnp.zeros((), jnp.int32),
        )

    def measure(self, state: WindowState, call: Call) -> Tree:
        checks.same_size("update_frequency", self.update_frequency, len(state.curvatures))
        return call.updates

    def observe(self, state: WindowState, point: Point) -> tuple[WindowState, jax.Array]:
        ring, position = state.curvatures, state.position
        s, y = algebra.difference(Iterate.at(point), state.anchor)
        curvature = jnp.where(point.first, 0, algebra.dot(s, y, ring))
        curvature = jnp.where(jnp.isfinite(curvature), curvature, jnp.finfo(ring.dtype).min)
        closes = point.usable & (position == len(ring) - 1)
        state = state._replace(
            curvatures=jax.lax.dynamic_update_index_in_dim(
                ring, jnp.where(point.usable, curvature, ring[position]), position, 0
            ),
            position=jnp.where(closes, 0, position + point.usable.astype(position.dtype)),
        )
        if algebra.branches_stall():
            state = state.led_by(point)
        return state, closes

    def is_due(self, state: WindowState, point: Point) -> jax.Array:
        return point.first | state.is_beaten(point)

    def prepare(self, state: WindowState, point: Point) -> WindowState:
        return state if algebra.branches_stall() else state.led_by(point)

    def pair(self, state: WindowState, point: Point) -> tuple[Tree, Tree]:
        if len(state.curvatures) == 1:  # The first step closes a window, and has no anchor yet.
            state = state._replace(anchor=algebra.where(point.first, state.best, state.anchor))
        return algebra.difference(state.best, state.anchor)

    def advance(self, state: WindowState, point: Point, taken: jax.Array) -> WindowState:
        """The first iterate is the first `best`, and so becomes the first anchor."""
        return state._replace(
            anchor=algebra.replace_if(taken | point.first, state.anchor, state.best),
            highest=jnp.where(taken, jnp.finfo(state.highest.dtype).min, state.highest),
        )
