"""The thesis's Algorithm 7: a pair from two gradients of one batch."""

import optax
from jax.typing import ArrayLike, DTypeLike

from optax_lbfgs._lbfgs.safeguards import cautious_test
from optax_lbfgs._lbfgs.scalar_matrix import ScalarMatrix
from optax_lbfgs._lbfgs.sources import SameBatch
from optax_lbfgs._lbfgs.transformation import Method, descend, scale_by_method


def online_lbfgs(
    learning_rate: optax.ScalarOrSchedule,
    *,
    history_size: int = 10,
    convex: bool = False,
    cautious_threshold: ArrayLike | None = None,
    cosine_threshold: ArrayLike = 0.0,
    max_consecutive_skips: int = 10,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """oLBFGS (Schraudolph et al.): each pair comes from one batch, evaluated twice (Algorithm 7).

        x <- x - rate H g,    y = g(x; batch) - g(x - s; the same batch)

    Beyond `params`, its `update` takes:

    - `value_fn`: the loss on this batch, as a function of the parameters. It also receives
      any other keyword of `update` that it names. Dropout must be fixed by a key.
    - `grad`, optionally: the gradient of `value_fn` at `params`, which saves computing it.
    - `full_params`, under `optax.masked` or `optax.partition`: all the parameters.

    Pairs come from `value_fn` alone. The incoming updates are only multiplied by H, so
    clipping, weight decay or accumulation ahead of it cannot bend the curvature.

    With `convex=True` every pair of positive curvature passes the cautious test.
    `stochastic_lbfgs` explains the other arguments.

    Examples:
        >>> tx, w = optax_lbfgs.online_lbfgs(0.3), jnp.ones(3)
        >>> state = tx.init(w)
        >>> for _ in range(12):
        ...     updates, state = tx.update(2 * w, state, w, value_fn=lambda w: w @ w)
        ...     w = optax.apply_updates(w, updates)
        >>> bool(w @ w < 0.01)
        True

    References:
        Schraudolph, Yu and Günter, A Stochastic Quasi-Newton Method for Online Convex
        Optimization, 2007.
    """
    test = cautious_test(cautious_threshold, cosine_threshold)
    test.check()
    if convex:
        test = cautious_test(0.0, cosine_threshold)
    method = Method(SameBatch(), test, ScalarMatrix(), None, max_consecutive_skips)
    return descend(scale_by_method(method, history_size, history_dtype), learning_rate)
