"""L-BFGS with a line search, and an initial matrix that is fitted to the pairs."""

from typing import Any

import optax
from jax.tree_util import Partial
from jax.typing import DTypeLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._kronecker.layers import is_network
from optax_lbfgs._kronecker.layout import Layout
from optax_lbfgs._lbfgs.fitted_matrix import FittedMatrix
from optax_lbfgs._lbfgs.interfaces import InitialMatrix
from optax_lbfgs._lbfgs.safeguards import CautiousTest
from optax_lbfgs._lbfgs.scalar_matrix import ScalarMatrix
from optax_lbfgs._lbfgs.sources import RawGradients
from optax_lbfgs._lbfgs.transformation import Method, scale_by_method
from optax_lbfgs._linesearch.descent import Searcher
from optax_lbfgs._linesearch.transformation import rate_named, search_named, searched
from optax_lbfgs._linesearch.wolfe import Wolfe
from optax_lbfgs._tree import flat
from optax_lbfgs._tree.algebra import Tree

_SHORT_HISTORY, _LONG_HISTORY = 10, 30
_CHEAP_HISTORY = 300_000  # Pairs times weights.


def lbfgs(
    learning_rate: optax.ScalarOrSchedule | None = None,
    memory_size: int | None = None,
    scale_init_precond: bool = True,
    linesearch: optax.GradientTransformation | str | None = "wolfe",
    *,
    bounds: Any = None,
    initial_matrix: str = "kronecker",
    layer_axes: Any = None,
    max_consecutive_skips: int = 10,
    history_dtype: DTypeLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """L-BFGS whose initial matrix learns each layer's curvature, and each variable's unit.

        x <- x - t H g,    H <- (I - s y^T / s.y) H (I - y s^T / s.y) + s s^T / s.y

    over the last pairs (s, y), from an H0 that is fitted to all of them. It takes
    `optax.lbfgs`'s arguments and runs in its loop; `minimize` runs that loop for you. Keep a
    network's parameters in their natural shapes: a flat vector gets only a diagonal H0.

    With a line search, `update` takes `value`, `grad` and `value_fn` (and `full_params`, as
    `online_lbfgs` does), and never raises the loss. If a search and its retries all fail, the
    update is zero and `diagnostics(state).search_failed` is set. If the loss changes between
    steps, call `new_objective`.

    Args:
        learning_rate: Scales the direction before the search. None is 1.
        memory_size: The pairs kept, from 1 to 1,000. The default is 30, but no more than twice
            the weights, and 10 for a network or for over 30,000 weights.
        scale_init_precond: If false, the initial matrix is the identity.
        linesearch: "wolfe", optax's zoom or backtracking search, or None for fixed steps.
        bounds: `(lower, upper)` or a `Bounds`, with the search "wolfe". Once the parameters are
            inside, no update leads out.
        initial_matrix: "kronecker", which is diagonal where there is no matrix, or "scalar" for
            the thesis's Algorithm 2.
        layer_axes: Overrides which axes of each leaf form a matrix: see `LayerAxes`.
        max_consecutive_skips: As in `stochastic_lbfgs`.
        history_dtype: As in `stochastic_lbfgs`.

    Examples:
        >>> tx, x, loss = optax_lbfgs.lbfgs(), jnp.zeros(2), lambda x: jnp.sum((x - 3) ** 2)
        >>> state = tx.init(x)
        >>> for _ in range(3):
        ...     value, grad = optax.value_and_grad_from_state(loss)(x, state=state)
        ...     updates, state = tx.update(grad, state, x, value=value, grad=grad, value_fn=loss)
        ...     x = optax.apply_updates(x, updates)
        >>> bool(loss(x) < 1e-8)
        True

    References:
        Nocedal and Wright, Numerical Optimization, Algorithms 7.4 and 7.5.
    """
    search = search_named(linesearch, Wolfe())
    is_own = isinstance(search, Wolfe)
    if bounds is not None and not is_own:
        raise ValueError("bounds need the default linesearch, 'wolfe'.")
    matrix = initial_matrix_named(initial_matrix, search is not None, layer_axes)
    matrix = matrix if scale_init_precond else ScalarMatrix(rescale=False)
    # Wolfe's conditions keep s.y positive, and a cosine would depend on the units.
    test = CautiousTest(0.0, 0.0) if is_own else CautiousTest()
    method = Method(RawGradients(), test, matrix, None, max_consecutive_skips)
    size = _usual_size if memory_size is None else memory_size
    direction = Partial(scale_by_method, method, size, history_dtype, "memory_size")
    uses_values = is_own and isinstance(matrix, FittedMatrix)
    rate = rate_named(learning_rate)
    return searched(
        Searcher(direction, rate, search, scale_init_precond, matrix, uses_values, bounds)
    )


def initial_matrix_named(name: str, diagonal: bool, layer_axes: Any) -> InitialMatrix:
    """The part that the setting `initial_matrix` names."""
    checks.choice("initial_matrix", name, ("kronecker", "scalar"))
    if name == "kronecker":
        return FittedMatrix(diagonal, layout=Layout.of(layer_axes))
    if layer_axes is not None:
        raise ValueError("layer_axes would be ignored: it needs initial_matrix='kronecker'.")
    return ScalarMatrix()


def _usual_size(params: Tree) -> int:
    if is_network(params):
        return _SHORT_HISTORY
    weights = max(flat.size(params), 1)
    cheap = min(max(_CHEAP_HISTORY // weights, _SHORT_HISTORY), _LONG_HISTORY)
    return min(cheap, 2 * weights)
