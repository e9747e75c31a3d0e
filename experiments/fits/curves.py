"""Many small curve fits at once: a peak on a background, with noise."""

import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import scipy.optimize

import optax_lbfgs

_MOST_STEPS = 256
_TOLERANCES = 1e-3, 1e-5, 1e-8
_SLACK = 1e-4  # A loss within this share of the best is the same loss.
_LOWER, _UPPER = np.array([0, -2, 0.3, 0]), np.array([2.5, 2, 3, np.inf])

Solve = Callable[[np.ndarray, np.ndarray], Any]


class Entry(NamedTuple):
    """One solver on all the fits.

    Attributes:
        solved: The share of the fits on which it had the best loss of any solver.
    """

    seconds: float
    first_seconds: float
    solved: float


def _peak(p: Any, t: Any, xp: Any = jnp) -> Any:
    return p[0] * xp.exp(-0.5 * ((t - p[1]) / p[2]) ** 2) + p[3]


def _residuals(p: jax.Array, y: jax.Array) -> jax.Array:
    return _peak(p, jnp.linspace(-5, 5, len(y))) - y


def _loss(p: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.sum(_residuals(p, y) ** 2) / 2


def _mapped(solve: Callable[[jax.Array, jax.Array], jax.Array]) -> Solve:
    return jax.jit(jax.vmap(solve))


def _looped(solve: Solve) -> Solve:
    return lambda starts, curves: np.array(list(map(solve, starts, curves)))


def _optimistix(entry: Any, fun: Any, solver: Any, tolerance: float) -> Solve:
    own = solver(rtol=tolerance, atol=tolerance)
    return _mapped(lambda p, y: entry(fun, own, p, y, max_steps=_MOST_STEPS, throw=False).value)


def _l_bfgs_b(start: np.ndarray, y: np.ndarray) -> np.ndarray:
    t = np.linspace(-5, 5, len(y))

    def both(p: np.ndarray) -> tuple[float, np.ndarray]:
        residuals = _peak(p, t, np) - y
        return residuals @ residuals / 2, residuals @ _jacobian(t, *p)

    bounds = scipy.optimize.Bounds(_LOWER, _UPPER)
    return scipy.optimize.minimize(both, start, jac=True, method="L-BFGS-B", bounds=bounds).x


def _jacobian(t: np.ndarray, height: float, centre: float, width: float, _: float) -> np.ndarray:
    z = (t - centre) / width
    bell = np.exp(-0.5 * z**2)
    return np.stack([bell, height * bell * z / width, height * bell * z**2 / width, t * 0 + 1], 1)


def _curve_fit(start: np.ndarray, y: np.ndarray) -> np.ndarray:
    t = np.linspace(-5, 5, len(y))
    return scipy.optimize.curve_fit(lambda t, *p: _peak(p, t, np), t, y, start, jac=_jacobian)[0]


def contestants(kind: str) -> dict[str, Solve]:
    """Ours, with default settings, and then its peers. Optimistix runs at several tolerances."""

    def ours(p: jax.Array, y: jax.Array, **options: Any) -> jax.Array:
        return optax_lbfgs.minimize(_loss, p, data=y, max_steps=_MOST_STEPS, **options).params

    def squares(p: jax.Array, y: jax.Array) -> jax.Array:
        return optax_lbfgs.least_squares(_residuals, p, data=y, max_steps=_MOST_STEPS).params

    if kind == "many-squares":
        peer = optimistix.least_squares, _residuals, optimistix.LevenbergMarquardt
        return {
            "least_squares": _mapped(squares),
            **{f"Optimistix's LM, {x:g}": _optimistix(*peer, x) for x in _TOLERANCES},
            "SciPy's curve_fit": _looped(_curve_fit),
        }
    if kind == "many-bounded":
        bounded = _mapped(lambda p, y: ours(p, y, bounds=(_LOWER, _UPPER)))
        return {"minimize": bounded, "SciPy's L-BFGS-B": _looped(_l_bfgs_b)}
    return {"minimize": _mapped(ours)} | {
        f"Optimistix's BFGS, {tolerance:g}": _optimistix(
            optimistix.minimise, _loss, optimistix.BFGS, tolerance
        )
        for tolerance in _TOLERANCES
    }


def race(kind: str, fits: int, points: int, seed: int) -> dict[str, Entry]:
    """Times each solver on the same curves, from starts up to 30% off."""
    random, dtype = np.random.default_rng(seed), jnp.result_type(float)
    truth = random.uniform([1, -1.5, 0.6, -0.2], [3, 1.5, 1.6, 1], (fits, 4))
    curves = _peak(truth.T[..., None], np.linspace(-5, 5, points), np)
    curves = (curves + 0.05 * random.standard_normal(curves.shape)).astype(dtype)
    starts = (truth * random.uniform(0.7, 1.3, truth.shape)).astype(dtype)

    def timed(solve: Solve) -> tuple[float, Any]:
        began = time.perf_counter()
        params = jax.block_until_ready(solve(starts, curves))
        return time.perf_counter() - began, params

    losses, seconds = {}, {}
    for name, solve in contestants(kind).items():
        first, params = timed(solve)
        losses[name] = np.nan_to_num(jax.vmap(_loss)(params, curves), nan=np.inf)
        seconds[name] = statistics.median(timed(solve)[0] for _ in range(3)), first
    best = np.min(list(losses.values()), 0)
    return {
        name: Entry(*seconds[name], float(np.mean(loss <= best * (1 + _SLACK))))
        for name, loss in losses.items()
    }
