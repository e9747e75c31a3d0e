"""The thesis's Algorithm 4: momentum, and one pair of highest curvature in each window."""

import optax
from jax.typing import ArrayLike, DTypeLike

from optax_lbfgs._lbfgs.momentum import Average
from optax_lbfgs._lbfgs.safeguards import CautiousTest
from optax_lbfgs._lbfgs.scalar_matrix import ScalarMatrix
from optax_lbfgs._lbfgs.sources import HighestCurvature
from optax_lbfgs._lbfgs.transformation import Method, descend, scale_by_method


def stochastic_lbfgs(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: ArrayLike = 0.9,
    update_frequency: int = 500,
    history_size: int = 5,
    cautious_threshold: ArrayLike = 0.01,
    cosine_threshold: ArrayLike = 0.0,
    max_consecutive_skips: int = 10,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """L-BFGS for mini-batches: one pair, of highest curvature, per window (Algorithm 4).

    It needs only gradients and parameters. Three things differ from Adam:

    - The learning rate is on SGD's scale. Start from 1, with a cosine decay to zero.
    - The loss should be a mean over the batch, since `cautious_threshold` has its units.
    - Until the first window closes there is no pair, and the method is SGD with momentum.
      `diagnostics(state).pairs_in_use` tells.

    Args:
        learning_rate: A number or a schedule.
        momentum: Beta of eq. 5.5, in [0, 1).
        update_frequency: L, the steps in a window, from 1 to 10,000,000. Short windows
            give noisy pairs: the thesis's best are 500 to 2,500.
        history_size: h, the pairs kept, from 1 to 1,000.
        cautious_threshold: A pair is kept only if s.y > cautious_threshold s.s (eq. 4.10).
        cosine_threshold: It is also kept only if the cosine of s and y exceeds this, in
            [0, 1). For a test that ignores the loss's scale, set `cautious_threshold=0`.
        max_consecutive_skips: A non-finite gradient gives a zero update and changes only
            the counts. After this many in a row, the next one gives a NaN update.
        history_dtype: The type of the stored pairs of real leaves; by default, the leaf's.
            `"bfloat16"` halves the history's memory.

    Returns:
        A transformation, whose `update` needs `params`.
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
    cautious_threshold: ArrayLike = 0.01,
    cosine_threshold: ArrayLike = 0.0,
    max_consecutive_skips: int = 10,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`stochastic_lbfgs` without its learning rate and sign: the update is +H m."""
    source = HighestCurvature(update_frequency)
    test = CautiousTest(cautious_threshold, cosine_threshold)
    method = Method(source, test, ScalarMatrix(), Average(momentum), max_consecutive_skips)
    return scale_by_method(method, history_size, history_dtype)
