"""Methods that choose their own samples. Pass one to `minimize` as `optimizer`, with `data`.

Their settings shape the compiled loop, so they must be Python numbers, not tracers.
"""

import optax

from optax_lbfgs import _checks as checks
from optax_lbfgs._optimizers.averaged import sqn
from optax_lbfgs._optimizers.line_search import initial_matrix_named, interned
from optax_lbfgs._parts.safeguards import CautiousTest
from optax_lbfgs._sampling.growth import TESTS, Growth
from optax_lbfgs._sampling.interface import SamplingMethod
from optax_lbfgs._sampling.newton_cg import Function, NewtonCg
from optax_lbfgs._sampling.progressive_lbfgs import ProgressiveLbfgs
from optax_lbfgs._sampling.progressive_sgd import ProgressiveSgd
from optax_lbfgs._sampling.svrg import Svrg


def progressive_sgd(
    learning_rate: optax.ScalarOrSchedule,
    *,
    batch_size: int | None = None,
    test: str = "inner_product",
    theta: float = 0.9,
    variance_size: int = 256,
    least_growth: float = 1.0,
) -> SamplingMethod:
    """The gradient method, on a batch that grows when its gradient gets too noisy.

    Args:
        learning_rate: A number or a schedule. The growing batch does what a decay would.
        batch_size: The first batch. The default is 32.
        test: "inner_product" or "norm", the lecture's two strategies. The norm test grows
            the batch sooner.
        theta: The noise that the test allows. A smaller one grows the batch sooner.
        variance_size: The most examples that go into an estimate of the variance.
        least_growth: Each step multiplies the size by at least this, whatever the test says.
    """
    checks.learning_rate(learning_rate)
    rate = learning_rate if callable(learning_rate) else float(learning_rate)
    return ProgressiveSgd(
        rate, _size("batch_size", batch_size, 2), _growth(test, theta, variance_size, least_growth)
    )


def progressive_lbfgs(
    *,
    batch_size: int | None = None,
    test: str = "inner_product",
    theta: float = 0.9,
    variance_size: int = 256,
    least_growth: float = 1.1,
    history_size: int = 10,
    initial_matrix: str = "kronecker",
    overlap: float = 1.0,
    cosine_threshold: float = 1e-10,
    noise_level: float = 0.0,
) -> SamplingMethod:
    """L-BFGS on a batch that grows (Bollapragada et al.). It has no learning rate.

    Each step tests its batch in the metric of H. Its first trial step is the shorter the
    noisier the gradient is, and backtracks on that batch.

    Args:
        batch_size: The first batch. The default is 512.
        test: As in `progressive_sgd`.
        theta: Likewise.
        variance_size: Likewise.
        least_growth: Likewise. The paper's is 1, and its batch can then stall: a gradient that
            is all noise passes a test that measures noise against that same gradient.
        history_size: The pairs kept, from 1 to 1,000.
        initial_matrix: "kronecker" as in `lbfgs`, or "scalar" as in the paper.
        overlap: With 1, y comes from the whole batch at both ends of the step. With a share
            up to 0.5, it comes from that share, which the next batch keeps (multi-batch
            pairs), and the search takes no gradients.
        cosine_threshold: A pair is kept only if the cosine of s and y exceeds this.
        noise_level: The rise of the loss that the search lets pass, for a loss that is noisy
            even on one batch.
    """
    checks.integer("history_size", history_size, 1, checks.MAX_HISTORY_SIZE)
    checks.interval("noise_level", noise_level)
    checks.positive("overlap", overlap)
    if 0.5 < overlap != 1:
        raise ValueError(f"overlap must be 1, or a share up to 0.5, got {overlap}.")
    safeguard = CautiousTest(0.0, float(cosine_threshold))
    safeguard.check()
    return ProgressiveLbfgs(
        _size("batch_size", batch_size, 2),
        _growth(test, theta, variance_size, least_growth),
        int(history_size),
        initial_matrix_named(initial_matrix),
        safeguard,
        float(overlap),
        float(noise_level),
    )


@interned
def svrg_lbfgs(
    learning_rate: optax.ScalarOrSchedule,
    *,
    batch_size: int | None = None,
    hessian_batch_size: int | None = None,
    epoch_length: int | None = None,
    update_frequency: int = 10,
    history_size: int = 10,
    cosine_threshold: float = 0.01,
) -> SamplingMethod:
    """`sqn` with SVRG's gradient (Moritz, Nishihara and Jordan).

    On a strongly convex sum it converges linearly, with a constant learning rate.

    Args:
        learning_rate: A number or a schedule. Start from 0.03.
        batch_size: The examples in a step. The default is 100.
        hessian_batch_size: Those in a Hessian product. The default is ten batches.
        epoch_length: The steps between two gradients of all the data. The default is one pass.
        update_frequency: As in `sqn`.
        history_size: Likewise.
        cosine_threshold: Likewise.
    """
    inner = sqn(
        learning_rate,
        update_frequency=update_frequency,
        history_size=history_size,
        cosine_threshold=cosine_threshold,
    )
    return Svrg(
        inner,
        _size("batch_size", batch_size),
        _size("hessian_batch_size", hessian_batch_size),
        _size("epoch_length", epoch_length),
    )


def newton_cg(
    *,
    progressive: bool = False,
    batch_size: int | None = None,
    theta: float = 0.5,
    variance_size: int = 256,
    least_growth: float = 1.1,
    hessian_share: float = 0.1,
    max_cg_steps: int = 10,
    cg_rtol: float = 0.1,
    damping: float = 0.0,
    gauss_newton: tuple[Function, Function] | None = None,
) -> SamplingMethod:
    """Newton's method by conjugate gradients, with a sub-sampled Hessian and backtracking.

    CG stops at a direction of negative curvature, so every step descends.

    Args:
        progressive: Whether the batch grows, by the norm test.
        batch_size: The default is all the data or, if it grows, 512 at first.
        theta: As in `progressive_sgd`.
        variance_size: Likewise.
        least_growth: Likewise.
        hessian_share: The share of the batch for the curvature, but at least 256 examples.
        max_cg_steps: The most products in a step.
        cg_rtol: CG stops when its residual is this share of the gradient.
        damping: Adds this multiple of the identity to the curvature.
        gauss_newton: `(model, criterion)`, to use the Gauss-Newton matrix of the loss
            `criterion(model(params, batch), batch)` in place of the Hessian.
    """
    checks.positive("hessian_share", hessian_share)
    checks.integer("max_cg_steps", max_cg_steps, 1, checks.MAX_COUNT)
    checks.interval("cg_rtol", cg_rtol, 1)
    checks.interval("damping", damping)
    if hessian_share > 1:
        raise ValueError(f"hessian_share must be at most 1, got {hessian_share}.")
    is_pair = isinstance(gauss_newton, tuple) and list(map(callable, gauss_newton)) == [True] * 2
    if gauss_newton is not None and not is_pair:
        raise ValueError("gauss_newton must be a tuple of two functions, (model, criterion).")
    return NewtonCg(
        _size("batch_size", batch_size, 2),
        _growth("norm", theta, variance_size, least_growth) if progressive else None,
        float(hessian_share),
        int(max_cg_steps),
        float(cg_rtol),
        float(damping),
        gauss_newton,
    )


def _size(name: str, value: int | None, least: int = 1) -> int | None:
    if value is None:
        return None
    checks.integer(name, value, least, checks.MAX_COUNT)
    return int(value)


def _growth(test: str, theta: float, variance_size: int, least_growth: float) -> Growth:
    checks.choice("test", test, TESTS)
    checks.positive("theta", theta)
    checks.interval("least_growth", least_growth, low=1)
    checks.integer("variance_size", variance_size, 2, checks.MAX_COUNT)
    return Growth(test, float(theta), int(variance_size), float(least_growth))
