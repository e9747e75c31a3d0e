"""The thesis's Algorithm 3: a pair from every step."""

import optax
from jax.typing import ArrayLike, DTypeLike

from optax_lbfgs._lbfgs.safeguards import cautious_test
from optax_lbfgs._lbfgs.scalar_matrix import ScalarMatrix
from optax_lbfgs._lbfgs.sources import ConsecutiveSteps
from optax_lbfgs._lbfgs.transformation import Method, descend, scale_by_method


def cautious_lbfgs(
    learning_rate: optax.ScalarOrSchedule,
    *,
    history_size: int = 10,
    cautious_threshold: ArrayLike | None = None,
    cosine_threshold: ArrayLike = 0.0,
    max_consecutive_skips: int = 10,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """L-BFGS with a pair from every step, behind the cautious test (Algorithm 3).

        x <- x - rate H g,    with (s, y) the last changes of x and g, if s.y > threshold s.s

    Its y compares gradients of different batches, so it is mostly noise unless batches are
    large, and a run can jump at any rate. A `history_size` of 1 is steadier. It is the thesis's
    baseline: to train, prefer `stochastic_lbfgs`, where the arguments are explained.

    Examples:
        >>> tx, w = optax_lbfgs.cautious_lbfgs(0.3), jnp.ones(3)
        >>> state = tx.init(w)
        >>> for _ in range(12):
        ...     updates, state = tx.update(2 * w, state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> bool(w @ w < 0.01)
        True

    References:
        Huang, Stochastic Quasi-Newton Methods for Training Deep Neural Networks, Algorithm 3.
    """
    test = cautious_test(cautious_threshold, cosine_threshold)
    method = Method(ConsecutiveSteps(), test, ScalarMatrix(), None, max_consecutive_skips)
    return descend(scale_by_method(method, history_size, history_dtype), learning_rate)
