"""The line search, which judges one trial point at a time. It sees only numbers.

With f(t) the loss at length t, a trial is accepted if

    f(t) <= f(0) + 1e-4 t f'(0)    and    f'(t) >= curvature f'(0).

Where f(t) - f(0) is within rounding, f'(t) <= -0.8 f'(0) stands for the first condition, as in
Hager and Zhang's approximate Wolfe conditions.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

ARMIJO = 1e-4
_STEEPEST = 1e12  # A fall, over the predicted one.
_MOST_TRIALS = 30
_MOST_NOISY_TRIALS = 3


class Trial(NamedTuple):
    """A length, with the loss and its slope there."""

    length: jax.Array
    loss: jax.Array
    slope: jax.Array


class Bracket(NamedTuple):
    """A search under way.

    Attributes:
        start: The trial at length zero.
        short: The longest trial that was too short, or `start`.
        long: The shortest trial that was too long. Its length is infinite until there is one.
        best: The lowest trial that fell far enough, or `start`.
        length: The length to try next.
        trials: The trials so far.
        noisy: Those that only a rounding error in the loss kept from being accepted.
        is_last: Whether the search has given up on its conditions, and goes back to `best`.
    """

    start: Trial
    short: Trial
    long: Trial
    best: Trial
    length: jax.Array
    trials: jax.Array
    noisy: jax.Array
    is_last: jax.Array

    @classmethod
    def at(cls, loss: jax.Array, slope: jax.Array) -> "Bracket":
        """A search from this loss and slope, whose first trial has length one."""
        start, none = Trial(jnp.zeros_like(loss), loss, slope), jnp.zeros_like(loss, jnp.int32)
        long = start._replace(length=start.length + jnp.inf)
        return cls(start, start, long, start, start.length + 1, none, none, none > 0)


class Wolfe(NamedTuple):
    """The settings of a search.

    Attributes:
        curvature: The share of the first slope that may remain. With None it only backtracks,
            and needs no slope at a trial.
        strong: Whether that share also limits a slope that has turned upwards.
        rise: How far the loss at an accepted trial may be above the first, for a noisy loss.
        hurries: Whether a search that predicts only a slight decrease gives up at its first rise.
    """

    curvature: float | None = 0.9
    strong: bool = False
    rise: ArrayLike = 0.0
    hurries: bool = False

    def judge(
        self, bracket: Bracket, trial: Trial, predicted: jax.Array, moved: jax.Array
    ) -> tuple[Bracket, jax.Array, jax.Array]:
        """The bracket after this trial, whether it is accepted, and whether the search has failed.

        Args:
            bracket: The search so far.
            trial: The trial at `bracket.length`. A loss or slope that is not finite is a wall.
            predicted: The gradient at the start, times the step to this trial.
            moved: Whether that step was long enough to change a parameter.
        """
        start = bracket.start
        # A loss with no lower bound is not followed to where its gradient overflows.
        plunges = trial.loss < start.loss - abs(start.loss) - _STEEPEST * abs(predicted)
        _, loss, slope = trial = trial._replace(loss=jnp.where(plunges, jnp.inf, trial.loss))
        # A loss is often rounded far more coarsely than its last digit: terms in it cancel.
        slight = float(jnp.finfo(loss.dtype).eps) ** 0.5 * jnp.abs(start.loss)
        rounding = jnp.where(-predicted <= slight, slight, 0) + self.rise
        falls = loss <= start.loss + ARMIJO * jnp.minimum(predicted, 0) + self.rise
        if self.curvature is None:
            falls &= jnp.isfinite(loss) & moved
            steep = overshoots = jnp.zeros_like(falls)
        else:
            falls = jnp.where(
                abs(loss - start.loss) <= rounding, slope <= -0.8 * start.slope, falls
            )
            falls &= jnp.isfinite(loss + slope) & (loss <= bracket.short.loss + rounding)
            # A loss that falls without bound is followed only so far in one step.
            steep = (slope < self.curvature * start.slope) & (loss > -1e6 * abs(start.loss))
            overshoots = (slope > -self.curvature * start.slope) & self.strong
        suits = falls & ~steep & ~overshoots
        accepted = jnp.where(bracket.is_last, jnp.isfinite(loss + slope), suits)
        accepted &= moved & (loss <= start.loss + self.rise)

        short = optax.tree.where(falls & steep, trial, bracket.short)
        long = optax.tree.where(falls & steep, bracket.long, trial)
        best = optax.tree.where(falls & moved & (loss < bracket.best.loss), trial, bracket.best)
        is_noisy = suits & ~accepted
        trials, noisy = bracket.trials + 1, bracket.noisy + is_noisy.astype(jnp.int32)
        is_closed = jnp.isfinite(long.length)
        longer = _beyond(bracket.short, trial, trials)
        length = jnp.where(is_closed, _between(short, long, trials), longer)

        is_narrow = ~moved | (long.length - short.length < 1e-3 * long.length)
        gives_up = (
            (trials >= _MOST_TRIALS) | (noisy >= _MOST_NOISY_TRIALS) | (is_closed & is_narrow)
        )
        gives_up |= ~(start.slope < 0)
        if self.hurries:
            gives_up |= (-start.slope <= slight) & (loss > start.loss) & (best.length == 0)
        failed = ~accepted & (bracket.is_last | (gives_up & (best.length == 0)))
        length = jnp.where(accepted, trial.length, jnp.where(gives_up, best.length, length))
        return Bracket(start, short, long, best, length, trials, noisy, gives_up), accepted, failed


def rounding_of(loss: jax.Array) -> jax.Array:
    """A change in the loss that its own rounding could cause."""
    return 32 * float(jnp.finfo(loss.dtype).eps) * jnp.abs(loss)


def _beyond(previous: Trial, last: Trial, trials: jax.Array) -> jax.Array:
    """Where the slope would reach zero, from two to a thousand times the last length."""
    flattening = last.slope - previous.slope
    zero = previous.length - (last.length - previous.length) * (previous.slope / flattening)
    growth = jnp.where(flattening > 0, zero / last.length, jnp.where(trials > 1, 30, 4))
    return last.length * jnp.clip(growth, 2, jnp.where(trials > 1, 1000, 100))


def _between(short: Trial, long: Trial, trials: jax.Array) -> jax.Array:
    """The least point of a cubic through both trials, or of a parabola, or halfway between the two.

    That choice is Moré and Thuente's. From the second trial on, a length may shrink a thousandfold.
    """
    width = long.length - short.length
    # In units of the first slope, so that no square overflows.
    rise = (long.loss - short.loss) / (width * -short.slope)
    end = long.slope / -short.slope
    theta = end - 1 - 3 * rise
    root = jnp.sqrt(jnp.maximum(theta**2 + end, 0))
    cubic, parabola = (root + 1 + theta) / (2 * root + 1 + end), 0.5 / (1 + rise)
    share = jnp.where(cubic < parabola, cubic, (cubic + parabola) / 2)
    share = jnp.where(jnp.isfinite(cubic), share, parabola)
    # A loss that does not bend up between them says nothing that the slopes do not.
    share = jnp.where((rise <= -1) | (rise == 0), 1 / (1 + jnp.maximum(end, 1e-3)), share)
    is_far = (short.length == 0) & (trials > 1)
    wall = jnp.where(is_far, jnp.where(trials > 3, 1e-3, 0.03), 0.1)
    share = jnp.where(jnp.isfinite(long.loss + share), share, wall)
    return short.length + width * jnp.clip(share, jnp.where(is_far, 1e-3, 0.05), 0.7)
