"""Mini-batch methods whose pairs come from averages of many iterates."""

import optax
from jax.typing import ArrayLike, DTypeLike

from optax_lbfgs._engine.transformation import descend, scale_by_parts
from optax_lbfgs._parts.averages import HessianProduct, WindowMeans
from optax_lbfgs._parts.momentum import HeavyBall
from optax_lbfgs._parts.safeguards import BoundedCurvature, CautiousTest, LimitedGrowth
from optax_lbfgs._parts.scalar_matrix import ScalarMatrix


def sqn(
    learning_rate: optax.ScalarOrSchedule,
    *,
    update_frequency: int = 20,
    history_size: int = 10,
    cautious_threshold: ArrayLike = 0.0,
    cosine_threshold: ArrayLike = 0.01,
    max_consecutive_skips: int = 10,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """SQN (Byrd, Hansen, Nocedal and Singer): y is a Hessian times s, once per window.

    s is the change of the window's mean iterate. The first pair comes after two windows, and
    until then the method is SGD. The paper assumes a convex loss; here the cosine test keeps
    out pairs of negative curvature, and no pair raises the scale of H0 more than a hundredfold.
    Where the loss can be flat for several windows on end, also set `cautious_threshold`.

    Beyond `params`, its `update` takes one of these, and calls it once per window:

    - `value_fn`, as `online_lbfgs` does. It serves for the Hessian alone, so pass the loss on
      another batch than the gradient's, about ten times as large.
    - `hessian_product(params, vector)`, for any other curvature, such as Gauss-Newton's.

    `stochastic_lbfgs` explains the arguments.
    """
    direction = scale_by_parts(
        HessianProduct(update_frequency),
        LimitedGrowth(test=CautiousTest(cautious_threshold, cosine_threshold)),
        ScalarMatrix(),
        history_size=history_size,
        max_consecutive_skips=max_consecutive_skips,
        history_dtype=history_dtype,
    )
    return descend(direction, learning_rate)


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
