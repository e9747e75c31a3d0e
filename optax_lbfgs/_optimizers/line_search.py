"""Quasi-Newton methods with a line search, for a loss that holds still."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeAlias

import optax
from jax.typing import DTypeLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._engine.interfaces import InitialMatrix
from optax_lbfgs._engine.transformation import Method, scale_by_method
from optax_lbfgs._parts.fitted_matrix import FittedMatrix
from optax_lbfgs._parts.safeguards import CautiousTest
from optax_lbfgs._parts.scalar_matrix import ScalarMatrix
from optax_lbfgs._parts.sources import RawGradients
from optax_lbfgs._search.dense import scale_by_dense
from optax_lbfgs._search.transformation import searched

Settings = ParamSpec("Settings")
Optimizer: TypeAlias = optax.GradientTransformationExtraArgs

_ZOOM = optax.scale_by_zoom_linesearch(max_linesearch_steps=20, initial_guess_strategy="one")
_LEAST_COSINE = 1e-10


def _interned(factory: Callable[Settings, Optimizer]) -> Callable[Settings, Optimizer]:
    """Equal settings give the same object, so that `minimize` does not compile again."""
    cached = functools.lru_cache(maxsize=64, typed=True)(factory)

    @functools.wraps(factory)
    def build(*args: Settings.args, **kwargs: Settings.kwargs) -> Optimizer:
        try:
            hash((args, *kwargs.values()))
        except TypeError:  # Arrays and tracers.
            return factory(*args, **kwargs)
        return cached(*args, **kwargs)  # type: ignore[arg-type]

    return build


@_interned
def lbfgs(
    learning_rate: optax.ScalarOrSchedule | None = None,
    memory_size: int = 10,
    scale_init_precond: bool = True,
    linesearch: optax.GradientTransformation | None = _ZOOM,
    *,
    initial_matrix: str = "kronecker",
    max_consecutive_skips: int = 10,
    history_dtype: DTypeLike | None = None,
) -> Optimizer:
    """L-BFGS whose initial matrix learns each layer's curvature from the pairs.

    It takes `optax.lbfgs`'s arguments and runs in its loop; `minimize` runs that loop for
    you. Keep the parameters in their natural shapes: a tree with no matrix in it gets the
    scalar initial matrix, and none of the gain.

    With a line search, `update` takes `value`, `grad` and `value_fn` (and `full_params`, as
    `online_lbfgs` does), and never raises the loss. If a search and its retry both fail, the
    update is zero and `diagnostics(state).search_failed` is set. If the loss changes between
    steps, call `new_objective`.

    Args:
        learning_rate: Scales the direction before the search. None is 1.
        memory_size: The pairs kept, from 1 to 1,000.
        scale_init_precond: If false, the initial matrix is the identity.
        linesearch: optax's zoom or backtracking search, or None for fixed steps.
        initial_matrix: "kronecker", or "scalar" for the thesis's Algorithm 2.
        max_consecutive_skips: As in `stochastic_lbfgs`.
        history_dtype: As in `stochastic_lbfgs`.
    """
    checks.choice("initial_matrix", initial_matrix, ("kronecker", "scalar"))
    matrix: InitialMatrix = ScalarMatrix(scale_init_precond)
    if scale_init_precond and initial_matrix == "kronecker":
        matrix = FittedMatrix()
    method = Method(
        RawGradients(), CautiousTest(0.0, _LEAST_COSINE), matrix, None, max_consecutive_skips
    )
    direction = scale_by_method(method, memory_size, history_dtype, size_name="memory_size")
    return searched(direction, _rate(learning_rate), linesearch, scale_init_precond)


@_interned
def bfgs(
    learning_rate: optax.ScalarOrSchedule | None = None,
    *,
    method: str = "bfgs",
    linesearch: optax.GradientTransformation | None = _ZOOM,
    max_consecutive_skips: int = 10,
) -> Optimizer:
    """Dense quasi-Newton methods, for at most 20,000 weights. It is called as `lbfgs` is.

    A step's time and memory grow as the square of the weights, so past a few thousand
    `lbfgs` is faster.

    Args:
        learning_rate: As in `lbfgs`.
        method: "bfgs", "dfp" or "sr1" (the thesis's chapter 2), "self_scaled_bfgs" or
            "self_scaled_broyden". The last is the most accurate on small PINNs.
        linesearch: As in `lbfgs`.
        max_consecutive_skips: As in `stochastic_lbfgs`.
    """
    direction = scale_by_dense(method, max_consecutive_skips)
    return searched(direction, _rate(learning_rate), linesearch, scale_first_step=True)


def _rate(learning_rate: optax.ScalarOrSchedule | None) -> optax.GradientTransformation:
    learning_rate = 1.0 if learning_rate is None else learning_rate
    checks.learning_rate(learning_rate)
    return optax.scale_by_learning_rate(learning_rate)
