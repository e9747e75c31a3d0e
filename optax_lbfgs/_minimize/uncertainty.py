"""Error bars of a fit, from the exact Hessian or Jacobian at its parameters."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._linesearch.box import Box
from optax_lbfgs._minimize import objective as objectives
from optax_lbfgs._minimize import structure
from optax_lbfgs._minimize.residuals import RobustLoss
from optax_lbfgs._tree import algebra, flat
from optax_lbfgs._tree.algebra import Tree, matmul
from optax_lbfgs._tree.program import Program, compiled, is_traced

MAX_WEIGHTS = 10_000
MAX_JACOBIAN = 2**28  # Entries.
_COLUMNS_AT_ONCE = 16


def standard_errors(
    fun: Callable[..., Any],
    params: Tree,
    *,
    kind: str,
    data: Tree = None,
    has_aux: bool = False,
    bounds: Any = None,
    absolute_sigma: bool = False,
    loss: str = "linear",
    f_scale: ArrayLike | None = None,
) -> Tree:
    """The square roots of the diagonal of `covariance`, as a tree like `params`.

    An error is infinite where the data do not determine the parameter, and NaN where it is at a
    bound, or if `params` is no minimum of a likelihood. `covariance` explains the arguments.

    Examples:
        >>> y = jnp.array([1.0, 2.0, 3.0])
        >>> errors = optax_lbfgs.standard_errors(lambda mean: y - mean, 2.0, kind="residuals")
        >>> round(float(errors), 3)
        0.577
    """
    arrays, join = structure.split(params)
    matrix = covariance(
        fun,
        params,
        kind=kind,
        data=data,
        has_aux=has_aux,
        bounds=bounds,
        absolute_sigma=absolute_sigma,
        loss=loss,
        f_scale=f_scale,
    )
    return join(flat.unravel(jnp.sqrt(jnp.diagonal(matrix)), arrays))


def covariance(
    fun: Callable[..., Any],
    params: Tree,
    *,
    kind: str,
    data: Tree = None,
    has_aux: bool = False,
    bounds: Any = None,
    absolute_sigma: bool = False,
    loss: str = "linear",
    f_scale: ArrayLike | None = None,
) -> jax.Array:
    """The covariance of fitted parameters, in the order of their leaves, each flattened.

    For a likelihood it is H^-1, with H the Hessian. For residuals r it is s² (J^T J)^-1, with J
    their Jacobian and s² = r.r / (residuals - free parameters). A parameter at a bound is held,
    and its row and column are NaN. One that the data do not determine has an infinite variance,
    and NaN for its covariances. A complex entry counts as its real and its imaginary part.

    Args:
        fun: `fun(params)`, or `fun(params, data)`.
        params: The fitted parameters, at most 10,000.
        kind: "likelihood" if `fun` returns the terms of a negative log-likelihood, or their sum.
            "residuals" if it returns residuals, as an array or a tree.
        data: As in `minimize`.
        has_aux: Likewise.
        bounds: Likewise.
        absolute_sigma: Whether the residuals are already divided by their known standard
            deviations, so that s is 1, as in SciPy's `curve_fit`.
        loss: That of `least_squares`. With psi the slope of a residual's cost, s² becomes
            K² sum(psi²) / (residuals - free parameters) / mean(psi')², with Huber's small-sample
            factor K (Robust Statistics, section 7.6), or with `absolute_sigma` 1 / mean(psi').
        f_scale: Likewise.

    Examples:
        >>> terms = lambda mean: (jnp.arange(4.0) - mean) ** 2 / 2
        >>> optax_lbfgs.covariance(terms, 1.5, kind="likelihood").round(3)
        Array([[0.25]], dtype=float32)
    """
    checks.choice("kind", kind, ("likelihood", "residuals"))
    robust = RobustLoss.of(loss, f_scale)
    if kind == "likelihood" and (absolute_sigma or loss != "linear"):
        name = "absolute_sigma" if absolute_sigma else "loss"
        raise ValueError(f"{name} would be ignored: it needs kind='residuals'.")
    arrays, join = structure.split(params)
    if (weights := flat.size(arrays)) > MAX_WEIGHTS:
        raise ValueError(
            f"A covariance takes at most {MAX_WEIGHTS:,} parameters, but params has {weights:,}."
        )
    box, data = Box.of(bounds, arrays), jax.tree.map(jnp.asarray, data)

    def leaves(x: Tree, batch: Tree) -> list[jax.Array]:
        output = objectives.called(fun, join, has_aux, x, batch)[0]
        return [algebra.widen(jnp.asarray(leaf)) for leaf in jax.tree.leaves(output)]

    def terms(x: Tree, batch: Tree) -> jax.Array:
        return flat.ravel(leaves(x, batch))

    def influence(x: Tree, batch: Tree) -> list[jax.Array]:
        return list(map(flat.ravel, zip(*map(robust.influence, leaves(x, batch)), strict=True)))

    with objectives.full_precision():
        program = Program.of(terms, arrays, data)
        count = program.shapes.size
        if kind == "likelihood":
            is_sum = _is_sum(terms, arrays, data) if count == 1 else jnp.asarray(True)
            if not (is_traced(is_sum) or is_sum):
                raise ValueError(
                    "fun is a mean over the data, so its errors would be too large by the square "
                    "root of their number. Return the terms of the likelihood, or their sum."
                )
            return jnp.where(is_sum, _of_likelihood(program, arrays, data, box), jnp.nan)
        if count * weights > MAX_JACOBIAN:
            raise ValueError(
                f"The Jacobian of {count:,} residuals in {weights:,} parameters has over "
                f"{MAX_JACOBIAN:,} entries, which is too large for a covariance."
            )
        spare = count - weights + _held(box, arrays).sum()
        if not (absolute_sigma or is_traced(spare) or spare > 0):
            raise ValueError(
                f"fun returns {count} residual(s), no more than there are free parameters, so "
                "they cannot show the noise. Return each residual, not their sum of squares, or "
                "divide them by their known deviations and pass absolute_sigma=True."
            )
        slopes = Program.of(influence, arrays, data)
        return _of_residuals(program, slopes, arrays, data, box, bool(absolute_sigma))


def _is_sum(terms: Callable[[Tree, Tree], jax.Array], params: Tree, data: Tree) -> jax.Array:
    """False if the loss stays the same when each example is given twice, as a mean does."""
    sizes = [len(x) for x in jax.tree.leaves(data) if x.ndim]
    if not sizes:
        return jnp.asarray(True)
    twice = jax.tree.map(
        lambda x: jnp.concatenate([x, x]) if x.shape[:1] == (max(sizes),) else x, data
    )
    # A sum of zero is also the same twice, so this looks beside the minimum too.
    moved = algebra.moved(
        params, algebra.scale(jnp.asarray(0.01), jax.tree.map(lambda x: x + 0.1, params))
    )
    try:
        once, again = (
            jnp.concatenate([terms(x, d) for x in (params, moved)]) for d in (data, twice)
        )
    except (TypeError, ValueError):  # The data's first axis is not one of examples.
        return jnp.asarray(True)
    tolerance = algebra.epsilon(once) ** 0.5 * jnp.nanmax(jnp.abs(once))
    return ~(jnp.nanmax(jnp.abs(again - once)) < tolerance)


def _held(box: Box, params: Tree) -> jax.Array:
    flags = jax.tree.map(jnp.logical_or, *box.active(params))
    return flat.ravel(algebra.cast_like(flags, params)) > 0


def _jacobian(function: Callable[[Tree], jax.Array], params: Tree) -> tuple[jax.Array, jax.Array]:
    """The function's value and Jacobian, a few columns at a time."""
    x = flat.ravel(params)
    value, product = jax.linearize(
        lambda x: function(algebra.cast_like(flat.unravel(x, params), params)), x
    )
    eye = jnp.eye(len(x), dtype=x.dtype)
    return value, jax.lax.map(product, eye, batch_size=_COLUMNS_AT_ONCE).T


@compiled
def _of_likelihood(terms: Program, params: Tree, data: Tree, box: Box) -> jax.Array:
    def gradient(x: Tree) -> jax.Array:
        return flat.ravel(jax.tree.map(jnp.conj, jax.grad(lambda x: terms(x, data).sum())(x)))

    held, (g, hessian) = _held(box, params), _jacobian(gradient, params)
    curvatures = jnp.abs(jnp.diagonal(hessian))
    units = jnp.where(held | (curvatures == 0), 1, jax.lax.rsqrt(curvatures))
    eye = jnp.eye(len(g), dtype=g.dtype)
    scaled = jnp.where(held[:, None] | held[None], eye, units[:, None] * hessian * units[None])
    values, basis = jnp.linalg.eigh(scaled)
    # Along a curve on which the loss is constant, what is left of the gradient bends it by
    # about that gradient over the size of the parameter.
    x = jnp.abs(flat.ravel(params))
    left = jnp.where(held, 0, jnp.abs(g) * units / jnp.maximum(x / units, 1)).max()
    floor = 8 * algebra.epsilon((params, g)) * values[-1] + jnp.minimum(4 * left, 1e-3)
    matrix = _inverse(values, basis, floor, units, held)
    return jnp.where(values[0] >= -floor, matrix, jnp.nan)


@compiled
def _of_residuals(
    terms: Program, influence: Program, params: Tree, data: Tree, box: Box, is_absolute: bool
) -> jax.Array:
    held, (residuals, jacobian) = _held(box, params), _jacobian(lambda x: terms(x, data), params)
    jacobian = jnp.where(held[None], 0, jacobian)
    sizes = jnp.abs(jacobian).max(0)
    units = jnp.where(sizes > 0, 1 / sizes, 1)
    units /= jnp.where(sizes > 0, jnp.linalg.norm(jacobian * units[None], axis=0), 1)
    # J^T J would square the condition number.
    rows = jnp.concatenate([jacobian * units[None], jnp.diag(held.astype(units.dtype))])
    _, values, basis = jnp.linalg.svd(jnp.linalg.qr(rows, mode="r"))
    floor = 16 * algebra.epsilon((params, residuals)) * values[0]
    matrix = _inverse(values**2, basis.T, floor**2, units, held)
    psi, curvatures = (x.astype(units.dtype) for x in influence(params, data))
    mean = jnp.where(curvatures.mean() > 0, curvatures.mean(), jnp.nan)
    spare = (len(psi) - jnp.sum(~held) + jnp.sum(values <= floor)).astype(units.dtype)
    correction = 1 + (1 - spare / len(psi)) * curvatures.var() / mean**2
    variance = jnp.where(spare > 0, (correction / mean) ** 2 * jnp.sum(psi**2) / spare, jnp.nan)
    variance = 1 / mean if is_absolute else variance
    return jnp.where(jnp.isinf(matrix), matrix, variance * matrix)


def _inverse(
    values: jax.Array, basis: jax.Array, floor: jax.Array, units: jax.Array, held: jax.Array
) -> jax.Array:
    """The inverse of a scaled matrix with these eigenpairs, of which none under `floor` counts."""
    is_known = values > floor
    matrix = matmul(basis * jnp.where(is_known, 1 / values, 0)[None], basis.T)
    # A parameter is free if those directions, even at that floor, would add to its variance.
    unknown = jnp.sum(jnp.where(is_known[None], 0, basis**2), 1)
    is_free = unknown > floor * jnp.diagonal(matrix)
    matrix = units[:, None] * matrix * units[None]
    is_void = is_free | held
    matrix = jnp.where(is_void[:, None] | is_void[None], jnp.nan, matrix)
    return jnp.where(jnp.diag(is_free & ~held), jnp.inf, matrix)
