"""SQN: pairs from a Hessian-vector product, once in each window."""

import optax
from jax.typing import ArrayLike, DTypeLike

from optax_lbfgs._lbfgs.averages import HessianProduct
from optax_lbfgs._lbfgs.safeguards import CautiousTest, LimitedGrowth
from optax_lbfgs._lbfgs.scalar_matrix import ScalarMatrix
from optax_lbfgs._lbfgs.transformation import descend, scale_by_parts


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

        x <- x - rate H g,    y = Hessian(mean iterate) s

    s is the change of the window's mean iterate. The first pair comes after two windows, and
    until then the method is SGD. The paper assumes a convex loss; here the cosine test keeps
    out pairs of negative curvature, and no pair raises the scale of H0 more than a hundredfold.
    Where the loss can be flat for several windows on end, also set `cautious_threshold`.

    Beyond `params`, its `update` takes one of these, and calls it once per window:

    - `value_fn`, as `online_lbfgs` does. It serves for the Hessian alone, so pass the loss on
      another batch than the gradient's, about ten times as large.
    - `hessian_product(params, vector)`, for any other curvature, such as Gauss-Newton's.

    `stochastic_lbfgs` explains the arguments.

    Examples:
        >>> tx, w = optax_lbfgs.sqn(0.2), jnp.ones(3)
        >>> state = tx.init(w)
        >>> for _ in range(12):
        ...     updates, state = tx.update(2 * w, state, w, value_fn=lambda w: w @ w)
        ...     w = optax.apply_updates(w, updates)
        >>> bool(w @ w < 0.01)
        True

    References:
        Byrd et al., A Stochastic Quasi-Newton Method for Large-Scale Optimization, arXiv 1401.7020.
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
