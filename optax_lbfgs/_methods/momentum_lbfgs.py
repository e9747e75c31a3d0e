"""mL-BFGS: pairs from running averages of the iterate and the gradient."""

import optax
from jax.typing import ArrayLike, DTypeLike

from optax_lbfgs._lbfgs.averages import WindowMeans
from optax_lbfgs._lbfgs.momentum import HeavyBall
from optax_lbfgs._lbfgs.safeguards import BoundedCurvature
from optax_lbfgs._lbfgs.scalar_matrix import ScalarMatrix
from optax_lbfgs._lbfgs.transformation import descend, scale_by_parts


def momentum_lbfgs(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: ArrayLike = 0.9,
    smoothing: ArrayLike = 0.999,
    update_frequency: int = 50,
    history_size: int = 10,
    least_curvature: ArrayLike = 0.01,
    most_curvature: ArrayLike = 1.5,
    least_damping: ArrayLike = 0.01,
    max_consecutive_skips: int = 10,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """mL-BFGS (Niu et al.): pairs from running averages of the iterate and the gradient.

        b <- momentum b + H g,    x <- x - rate b

    It needs only gradients and parameters. The first pair comes after two windows, and until
    then it is the heavy-ball method.

    Args:
        learning_rate: A number or a schedule, on the scale of `optax.sgd` with momentum.
        momentum: The heavy ball's, which follows H. Zero gives the rule as published.
        smoothing: The decay of the two averages.
        update_frequency: The steps between two pairs.
        history_size: The pairs kept.
        least_curvature: y moves towards s until s.y / s.s is at least this, in (0, 1).
        most_curvature: And at most this, from 1. Both have the units of the loss.
        least_damping: The share of the way that it always moves, 1 - tau in the paper.
        max_consecutive_skips: As in `stochastic_lbfgs`.
        history_dtype: As in `stochastic_lbfgs`.

    Examples:
        >>> tx, w = optax_lbfgs.momentum_lbfgs(0.1, momentum=0.5), jnp.ones(3)
        >>> state = tx.init(w)
        >>> for _ in range(12):
        ...     updates, state = tx.update(2 * w, state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> bool(w @ w < 0.01)
        True

    References:
        Niu et al., mL-BFGS, arXiv 2307.13744.
    """
    direction = scale_by_parts(
        WindowMeans(update_frequency, smoothing),
        BoundedCurvature(least_curvature, most_curvature, least_damping),
        ScalarMatrix(),
        history_size=history_size,
        momentum=HeavyBall(momentum),
        max_consecutive_skips=max_consecutive_skips,
        history_dtype=history_dtype,
    )
    return descend(direction, learning_rate)
