"""Large fits with bounds, against SciPy's and JAXopt's L-BFGS-B, and a gradient through a solve."""

import time
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
import scipy.optimize
from jax.flatten_util import ravel_pytree

import optax_lbfgs

_STEPS = 200  # SciPy's, whose loss is the target.
_SLACK = 1e-6


class Fit(NamedTuple):
    """A loss of parameters that must not be negative, and of its data."""

    loss: Callable[[Any, Any], jax.Array]
    start: Any
    data: Any


def least_squares(random: np.random.Generator) -> Fit:
    """1,000 weights, from 2,000 rows of positive entries."""
    matrix, truth = random.random((2000, 1000)), np.maximum(random.normal(size=1000), 0)
    data = matrix, matrix @ truth + random.normal(size=2000)
    return Fit(lambda x, d: jnp.mean((d[0] @ x - d[1]) ** 2), np.zeros(1000), data)


def factorisation(random: np.random.Generator) -> Fit:
    """A 300 x 200 matrix, at rank 15."""
    shapes = (300, 15), (15, 200)
    left, right = (np.maximum(random.normal(size=shape), 0) for shape in shapes)
    data = left @ right + 0.1 * random.normal(size=(300, 200))
    return Fit(
        lambda p, d: jnp.mean((p[0] @ p[1] - d) ** 2), tuple(map(random.random, shapes)), data
    )


def deblurring(random: np.random.Generator) -> Fit:
    """A 500 x 500 image of sparse stars, as one vector, under a Gaussian blur."""
    frequencies = np.fft.fftfreq(500)[:, None] ** 2 + np.fft.rfftfreq(500) ** 2

    def blur(x: Any) -> jax.Array:
        return jnp.fft.irfft2(jnp.fft.rfft2(x.reshape(500, 500)) * np.exp(-80 * frequencies))

    stars = random.random(500**2) * (random.random(500**2) < 0.02)
    data = blur(stars) + 0.001 * random.normal(size=(500, 500))
    return Fit(lambda x, d: jnp.sum((blur(x) - d) ** 2), np.zeros(500**2), data)


FITS = {"least squares": least_squares, "factorisation": factorisation, "deblurring": deblurring}


def _seconds(function: Callable[[], Any]) -> float:
    """Without compiling."""
    return min(timeit.repeat(lambda: jax.block_until_ready(function()), number=1, repeat=2))


def race(fit: Fit) -> dict[str, float]:
    """The seconds to the loss that SciPy has after its steps, or infinity if far more."""
    start, unravel = ravel_pytree(fit.start)
    data = jax.tree.map(jnp.asarray, fit.data)
    both = jax.jit(jax.value_and_grad(lambda x, data: fit.loss(unravel(x), data)))
    both(start, data)
    trail, began = [], time.perf_counter()
    scipy.optimize.minimize(
        lambda x: tuple(map(np.asarray, both(x, data))),
        np.asarray(start),
        jac=True,
        method="L-BFGS-B",
        bounds=scipy.optimize.Bounds(0),
        callback=lambda intermediate_result: trail.append(
            (intermediate_result.fun, time.perf_counter() - began)
        ),
        options={"maxiter": _STEPS, "ftol": 0, "gtol": 0},
    )
    target = trail[-1][0] * (1 + _SLACK)
    seconds = {"scipy": next(t for loss, t in trail if loss <= target)}

    def ours(steps: int) -> optax_lbfgs.Result:
        return optax_lbfgs.minimize(
            fit.loss, fit.start, data=data, bounds=(0, None), max_steps=steps
        )

    reached = np.flatnonzero(ours(2 * _STEPS).history <= target)
    seconds["minimize"] = _seconds(lambda: ours(int(reached[0]))) if len(reached) else np.inf
    return seconds | {"jaxopt": _jaxopt(both, start, data, target, 5 * seconds["scipy"])}


def _jaxopt(both: Any, start: jax.Array, data: Any, target: float, patience: float) -> float:
    import jaxopt  # Only this race needs it.

    solver = jaxopt.LBFGSB(both, value_and_grad=True, tol=0)
    box = jnp.zeros_like(start), jnp.full_like(start, jnp.inf)
    update, carry = jax.jit(solver.update), (start, solver.init_state(start, box, data))
    jax.block_until_ready(update(*update(*carry, box, data), box, data))
    began = time.perf_counter()
    while not carry[1].value <= target:
        if time.perf_counter() - began > patience:
            return np.inf
        carry = update(*carry, box, data)
    return time.perf_counter() - began


def gradient_race(random: np.random.Generator) -> dict[str, tuple[float, float, float]]:
    """A solve's seconds, those with its gradient, and that gradient: of the held-out loss of a
    logistic regression with 10,000 weights, in the logarithm of its penalty."""
    inputs = jnp.asarray(random.normal(size=(600, 10_000)) / 30)
    signs = jnp.sign(inputs @ random.normal(size=10_000))

    def entropy(w: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.mean(jnp.logaddexp(0, -y * (x @ w)))

    def loss(w: jax.Array, data: Any) -> jax.Array:
        return entropy(w, *data[1:]) + jnp.exp(data[0]) * w @ w

    def theirs(w: jax.Array, data: Any) -> jax.Array:
        adjoint = optimistix.ImplicitAdjoint(lineax.GMRES(1e-9, 1e-12))  # Its default is dense.
        solver: Any = optimistix.LBFGS(1e-8, 1e-10)
        return optimistix.minimise(loss, solver, w, data, max_steps=5000, adjoint=adjoint).value

    def ours(w: jax.Array, data: Any) -> jax.Array:
        return optax_lbfgs.minimize(loss, w, data=data, max_steps=5000).params

    def measure(solve: Any) -> tuple[float, float, float]:
        def held_out(penalty: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
            return entropy(solve(jnp.zeros(10_000), (penalty, x[:500], y[:500])), x[500:], y[500:])

        plain, slope, arguments = (
            jax.jit(held_out),
            jax.jit(jax.grad(held_out)),
            (-8.0, inputs, signs),
        )
        return (
            _seconds(lambda: plain(*arguments)),
            _seconds(lambda: slope(*arguments)),
            float(slope(*arguments)),
        )

    return {"minimize": measure(ours), "optimistix": measure(theirs)}
