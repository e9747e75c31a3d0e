"""The arguments of `least_squares`, and its choice of a solver."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._kronecker.layers import is_network
from optax_lbfgs._linesearch.transformation import searcher_of
from optax_lbfgs._methods.lbfgs import lbfgs
from optax_lbfgs._minimize import gauss_newton
from optax_lbfgs._minimize import objective as objectives
from optax_lbfgs._minimize.handover import HandoverSolver
from optax_lbfgs._minimize.jacobian import FEW_WEIGHTS, Jacobian
from optax_lbfgs._minimize.marquardt import MarquardtSolver
from optax_lbfgs._minimize.options import Options
from optax_lbfgs._minimize.residuals import RobustLoss, residual_leaves
from optax_lbfgs._minimize.result import Result
from optax_lbfgs._minimize.searching import SearchSolver
from optax_lbfgs._tree import algebra, flat
from optax_lbfgs._tree.algebra import Tree

# Flops. Below these Levenberg-Marquardt runs alone. L-BFGS is at its best on networks.
_CHEAP_STEP, _CHEAP_NETWORK_STEP = 1e10, 3e8


@dataclasses.dataclass(frozen=True)
class _Options(Options):
    steps_per_sample: int = 25


def least_squares(
    fun: Callable[..., Any],
    params: Any,
    *,
    max_steps: int,
    bounds: Any = None,
    loss: str = "linear",
    f_scale: ArrayLike | None = None,
    memory_limit: int = 2**31,
    max_passes: ArrayLike | None = None,
    has_aux: bool = False,
    data: Any = None,
    sample: Callable[..., Any] | None = None,
    sample_sees_params: bool = False,
    steps_per_sample: int = _Options.steps_per_sample,
    validation_fn: Callable[[Any], jax.Array] | None = None,
    gradient_rtol: ArrayLike | None = None,
    value_rtol: ArrayLike = 0.0,
    callback: Callable[..., None] | None = None,
    callback_every: int = 100,
    progress: bool = False,
    approximate_derivatives: bool = False,
    seed: ArrayLike = 0,
    state: Any = None,
) -> Result:
    """Minimizes half the sum of squares of the residuals r that `fun` returns.

        v = -(J^T J + damping D²)^-1 J^T r,    x <- x + v + a / 2

    That is Levenberg-Marquardt, with the geodesic acceleration a. On a large problem it starts
    with `lbfgs`, and then runs whichever of the two has lately gained faster. It works under `jit`
    and `vmap`, and can be differentiated. `minimize` explains the arguments not listed here.

    Args:
        fun: `fun(params)`, or `fun(params, batch)` with `data` or `sample`. It returns an array
            or a tree of residuals, real or complex. With many weights, pass the points as `data`
            and return each term as its own leaf: then the Jacobian costs only a few gradients.
        loss: "linear", or against outliers "soft_l1", "huber", "cauchy" or "arctan", as in SciPy.
        f_scale: With a robust loss, the size from which a residual is an outlier. None is 1.
        memory_limit: The bytes that the Jacobian and its factors may take, in each solve of a
            `vmap`. If the equations do not fit, `lbfgs` takes all the steps.

    Returns:
        `minimize`'s `Result`, whose `value` is half the sum of squares, or of the robust losses.

    Examples:
        >>> t = jnp.linspace(0, 4, 20)
        >>> residuals = lambda p: p[0] * jnp.exp(-p[1] * t) - 5 * jnp.exp(-0.7 * t)
        >>> result = optax_lbfgs.least_squares(residuals, jnp.ones(2), max_steps=100)
        >>> bool(result.success), [round(x, 3) for x in result.params.tolist()]
        (True, [5.0, 0.7])

    References:
        Moré, The Levenberg-Marquardt algorithm: implementation and theory, 1978.
        Transtrum and Sethna, Improvements to the Levenberg-Marquardt algorithm, arXiv 1201.5885.
    """
    options = _Options(
        max_steps,
        max_passes,
        data,
        sample,
        sample_sees_params,
        steps_per_sample,
        validation_fn,
        gradient_rtol,
        value_rtol,
        callback,
        callback_every,
        progress,
        approximate_derivatives,
        seed,
    )
    robust = RobustLoss.of(loss, f_scale)
    checks.positive("memory_limit", memory_limit)

    def residuals(params: Tree, batch: Tree) -> tuple[list[jax.Array], Tree]:
        output, extras = objectives.called(fun, join, has_aux, params, batch)
        return [robust.shrunk(x) for x in residual_leaves(output)], extras

    def half_sum(params: Tree, batch: Tree) -> tuple[jax.Array, Tree]:
        leaves, extras = residuals(params, batch)
        sums = [jnp.sum(algebra.squares(algebra.widen(x))) for x in leaves]
        return jnp.stack([x.astype(algebra.scalar_dtype(leaves)) for x in sums]).sum() / 2, extras

    def vectors(x: jax.Array, batch: Tree) -> list[jax.Array]:
        leaves = residuals(algebra.cast_like(flat.unravel(x, arrays), arrays), batch)[0]
        return [flat.ravel_rows(leaf).astype(x.dtype) for leaf in leaves]

    with objectives.full_precision():
        arrays, join = options.split(fun, params)
        objective = options.objective(half_sum, arrays, join, bounds)
        itemsize = jnp.dtype(algebra.scalar_dtype(arrays)).itemsize
        batch = objective.batch(objective.draw and objective.draw.shapes)
        most = gauss_newton.most_entries(int(memory_limit), itemsize)
        jacobian = Jacobian.of(vectors, arrays, batch, most)

        searcher: Any = searcher_of(lbfgs())
        solver: Any = (search := SearchSolver.of(searcher, objective))
        if form := gauss_newton.form_for(jacobian, itemsize):
            solver = MarquardtSolver(jacobian, form)
            cheap = _CHEAP_NETWORK_STEP if is_network(arrays) else _CHEAP_STEP
            if jacobian.weights > FEW_WEIGHTS and gauss_newton.flops(jacobian) > cheap:
                solver = HandoverSolver(search, solver)
        return options.solve(objective, solver, arrays, join, state)
