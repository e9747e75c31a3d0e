"""The three mini-batch methods of Z.-S. Huang's thesis.

"Stochastic Quasi-Newton Methods for Training Deep Neural Networks", National Taiwan
University, 2025. Algorithm and equation numbers throughout the package are the thesis's.
"""

import optax
from jax.typing import ArrayLike, DTypeLike

from optax_lbfgs._engine.transformation import Method, descend, scale_by_method
from optax_lbfgs._parts.momentum import Average
from optax_lbfgs._parts.safeguards import CautiousTest
from optax_lbfgs._parts.scalar_matrix import ScalarMatrix
from optax_lbfgs._parts.sources import ConsecutiveSteps, HighestCurvature, SameBatch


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


def cautious_lbfgs(
    learning_rate: optax.ScalarOrSchedule,
    *,
    history_size: int = 10,
    cautious_threshold: ArrayLike = 0.01,
    cosine_threshold: ArrayLike = 0.0,
    max_consecutive_skips: int = 10,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """L-BFGS with a pair from every step, behind the cautious test (Algorithm 3).

    Its y compares gradients of different batches, so it is mostly noise unless batches are
    large, and a run can jump at any rate. A `history_size` of 1 is steadier. It is the thesis's
    baseline: to train, prefer `stochastic_lbfgs`, where the arguments are explained.
    """
    test = CautiousTest(cautious_threshold, cosine_threshold)
    method = Method(ConsecutiveSteps(), test, ScalarMatrix(), None, max_consecutive_skips)
    return descend(scale_by_method(method, history_size, history_dtype), learning_rate)


def online_lbfgs(
    learning_rate: optax.ScalarOrSchedule,
    *,
    history_size: int = 10,
    convex: bool = False,
    cautious_threshold: ArrayLike = 0.01,
    cosine_threshold: ArrayLike = 0.0,
    max_consecutive_skips: int = 10,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """oLBFGS (Schraudolph et al.): each pair comes from one batch, evaluated twice (Algorithm 7).

    Beyond `params`, its `update` takes:

    - `value_fn`: the loss on this batch, as a function of the parameters. It also receives
      any other keyword of `update` that it names. Dropout must be fixed by a key.
    - `grad`, optionally: the gradient of `value_fn` at `params`, which saves computing it.
    - `full_params`, under `optax.masked` or `optax.partition`: all the parameters.

    Pairs come from `value_fn` alone. The incoming updates are only multiplied by H, so
    clipping, weight decay or accumulation ahead of it cannot bend the curvature.

    With `convex=True` every pair of positive curvature passes the cautious test.
    `stochastic_lbfgs` explains the other arguments.
    """
    test = CautiousTest(cautious_threshold, cosine_threshold)
    test.check()
    if convex:
        test = test._replace(cautious_threshold=0.0)
    method = Method(SameBatch(), test, ScalarMatrix(), None, max_consecutive_skips)
    return descend(scale_by_method(method, history_size, history_dtype), learning_rate)
