"""Quasi-Newton methods with a line search, for a loss that holds still."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeAlias, TypeVar

import optax
from jax.typing import DTypeLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._engine.interfaces import InitialMatrix
from optax_lbfgs._engine.transformation import Method, scale_by_method
from optax_lbfgs._parts.fitted_matrix import FittedMatrix
from optax_lbfgs._parts.safeguards import CautiousTest
from optax_lbfgs._parts.scalar_matrix import ScalarMatrix
from optax_lbfgs._parts.sources import RawGradients
from optax_lbfgs._search.conjugate import scale_by_conjugacy
from optax_lbfgs._search.dense import scale_by_dense
from optax_lbfgs._search.transformation import searched

Settings = ParamSpec("Settings")
Built = TypeVar("Built")
Optimizer: TypeAlias = optax.GradientTransformationExtraArgs

_ZOOM = optax.scale_by_zoom_linesearch(max_linesearch_steps=20, initial_guess_strategy="one")
# Conjugacy needs a nearly exact search.
_STRONG_WOLFE = optax.scale_by_zoom_linesearch(30, curv_rtol=0.1, initial_guess_strategy="one")


def interned(factory: Callable[Settings, Built]) -> Callable[Settings, Built]:
    """Equal settings give the same object, so that `minimize` does not compile again."""
    cached = functools.lru_cache(maxsize=64, typed=True)(factory)

    @functools.wraps(factory)
    def build(*args: Settings.args, **kwargs: Settings.kwargs) -> Built:
        try:
            hash((args, *kwargs.values()))
        except TypeError:  # Arrays and tracers.
            return factory(*args, **kwargs)
        return cached(*args, **kwargs)  # type: ignore[arg-type]

    return build


@interned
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
    matrix = initial_matrix_named(initial_matrix)
    matrix = matrix if scale_init_precond else ScalarMatrix(rescale=False)
    method = Method(RawGradients(), CautiousTest(), matrix, None, max_consecutive_skips)
    direction = scale_by_method(method, memory_size, history_dtype, size_name="memory_size")
    return searched(direction, _rate(learning_rate), linesearch, scale_init_precond)


@interned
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


@interned
def nonlinear_cg(
    learning_rate: optax.ScalarOrSchedule | None = None,
    *,
    linesearch: optax.GradientTransformation = _STRONG_WOLFE,
    max_consecutive_skips: int = 10,
) -> Optimizer:
    """Nonlinear conjugate gradients, Polak-Ribière+. It is called as `lbfgs` is.

    It keeps three vectors where `lbfgs` keeps a history, and usually needs more evaluations.
    It restarts from the gradient when its direction would not descend.

    Args:
        learning_rate: Scales each search's first trial. None is 1.
        linesearch: By default optax's zoom search, with strong Wolfe conditions.
        max_consecutive_skips: As in `stochastic_lbfgs`.
    """
    if linesearch is None:
        raise ValueError("nonlinear_cg needs a linesearch.")
    direction = scale_by_conjugacy(max_consecutive_skips)
    return searched(direction, _rate(learning_rate), linesearch, scale_first_step=True)


def initial_matrix_named(name: str) -> InitialMatrix:
    """The part that the setting `initial_matrix` names."""
    checks.choice("initial_matrix", name, ("kronecker", "scalar"))
    return FittedMatrix() if name == "kronecker" else ScalarMatrix()


def _rate(learning_rate: optax.ScalarOrSchedule | None) -> optax.GradientTransformation:
    learning_rate = 1.0 if learning_rate is None else learning_rate
    checks.learning_rate(learning_rate)
    return optax.scale_by_learning_rate(learning_rate)
