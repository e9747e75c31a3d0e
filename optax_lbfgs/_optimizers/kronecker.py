"""Optimizers with Kronecker preconditioners that are made of gradients."""

import optax
from jax.typing import ArrayLike, DTypeLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._engine.transformation import descend, scale_by_parts
from optax_lbfgs._parts.averages import WindowMeans
from optax_lbfgs._parts.safeguards import RelativeDamping
from optax_lbfgs._parts.scalar_matrix import ScalarMatrix
from optax_lbfgs._preconditioners.shampoo import Shampoo
from optax_lbfgs._preconditioners.soap import Soap
from optax_lbfgs._preconditioners.transformation import scale_by_rule
from optax_lbfgs._preconditioners.whitening import Settings, scale_by_whitening


def whitened_lbfgs(
    learning_rate: optax.ScalarOrSchedule,
    *,
    momentum: ArrayLike = 0.85,
    eps: ArrayLike = 1e-8,
    weight_decay: ArrayLike = 0.0,
    rank: int | None = None,
    update_frequency: int = 10,
    history_size: int | None = None,
    max_consecutive_skips: int = 10,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """For noisy mini-batches: momentum, whitened by Kronecker factors and scaled by pairs.

    It needs only gradients and parameters. Its learning rate is on Adam's scale: start from
    0.01, with a short warm-up and a cosine decay. Its gain over Adam comes from the
    whitening. By default a pair only sets each layer's scale, and is not kept: under batch
    noise, the recursion of L-BFGS has cost more than it gained.

    Args:
        learning_rate: A number or a schedule.
        momentum: Nesterov's, in [0, 1).
        eps: What is added to the root mean square by which a layer's direction is divided.
        weight_decay: Decoupled, as in `optax.adamw`.
        rank: On an axis over nine times this long, only so many directions are whitened exactly.
            By default it is a sixteenth of the layer's shorter side, from 16 to 64, and less
            in a very long, thin layer.
        update_frequency: The steps between two pairs.
        history_size: If given, the whitened direction goes through L-BFGS with so many pairs,
            from 1 to 1,000.
        max_consecutive_skips: As in `stochastic_lbfgs`.
        history_dtype: As in `stochastic_lbfgs`. It needs a `history_size`.
    """
    recursion = None
    if history_size is not None:
        recursion = scale_by_parts(
            WindowMeans(update_frequency),
            RelativeDamping(),
            ScalarMatrix(rescale=False),
            history_size=history_size,
            max_consecutive_skips=max_consecutive_skips,
            history_dtype=history_dtype,
        )
    elif history_dtype is not None:
        raise ValueError("history_dtype needs a history_size: by default no pair is kept.")
    settings = Settings(momentum, eps, weight_decay, update_frequency, max_consecutive_skips)
    return descend(scale_by_whitening(settings, rank, recursion), learning_rate)


def shampoo(
    learning_rate: optax.ScalarOrSchedule,
    *,
    update_frequency: int = 20,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    matrix_eps: ArrayLike = 1e-12,
    weight_decay: ArrayLike = 0.0,
    max_preconditioner_dim: int = 1024,
    fold: bool = False,
    max_consecutive_skips: int = 10,
) -> optax.GradientTransformationExtraArgs:
    """Shampoo with Adam grafting, as in the Distributed Shampoo that the thesis used.

    Each block of a leaf moves in Shampoo's direction, as far as Adam would move it. So the
    learning rate is on Adam's scale.

    Args:
        learning_rate: A number or a schedule.
        update_frequency: The steps between two inverse roots. Until the first it is Adam.
        b1: The decay of the gradient's mean.
        b2: The decay of the factors, and of Adam's variance.
        eps: Adam's epsilon.
        matrix_eps: What is added to each factor's eigenvalues.
        weight_decay: Decoupled, as in `optax.adamw`.
        max_preconditioner_dim: Longer axes are cut into blocks this long, at most 16,384.
        fold: Joins neighbouring axes while their product fits `max_preconditioner_dim`, as
            Distributed Shampoo does. A small matrix then gets one full, costly, factor.
        max_consecutive_skips: As in `stochastic_lbfgs`.
    """
    _check(b1, b2, eps, update_frequency, max_preconditioner_dim)
    checks.positive("matrix_eps", matrix_eps)
    rule = Shampoo(b1, b2, eps, matrix_eps, update_frequency, max_preconditioner_dim, fold)
    return descend(scale_by_rule(rule, weight_decay, max_consecutive_skips), learning_rate)


def soap(
    learning_rate: optax.ScalarOrSchedule,
    *,
    update_frequency: int = 10,
    b1: ArrayLike = 0.95,
    b2: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    weight_decay: ArrayLike = 0.0,
    max_preconditioner_dim: int = 1024,
    max_consecutive_skips: int = 10,
) -> optax.GradientTransformationExtraArgs:
    """SOAP (Vyas et al.): Adam in the eigenbases of Shampoo's factors.

    The learning rate is on Adam's scale. As in the authors' code, the first step only finds
    the bases and moves nothing, and vectors get plain Adam.

    Args:
        learning_rate: A number or a schedule.
        update_frequency: The steps between two turns of the bases.
        b1: The decay of the gradient's mean.
        b2: The decay of the variance, and of the factors.
        eps: What is added to the root of the variance, before its bias correction.
        weight_decay: Decoupled, as in `optax.adamw`.
        max_preconditioner_dim: Longer axes stay unrotated. At most 16,384.
        max_consecutive_skips: As in `stochastic_lbfgs`.
    """
    _check(b1, b2, eps, update_frequency, max_preconditioner_dim)
    rule = Soap(b1, b2, eps, update_frequency, max_preconditioner_dim)
    return descend(scale_by_rule(rule, weight_decay, max_consecutive_skips), learning_rate)


def _check(b1: ArrayLike, b2: ArrayLike, eps: ArrayLike, frequency: int, longest: int) -> None:
    checks.decay("b1", b1)
    checks.decay("b2", b2)
    checks.positive("eps", eps)
    checks.update_frequency(frequency)
    checks.integer("max_preconditioner_dim", longest, 1, checks.MAX_PRECONDITIONER_DIM)
