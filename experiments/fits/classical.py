"""Ten classical test functions with their usual starts. The least value of each is zero.

Most are from Moré, Garbow and Hillstrom, "Testing Unconstrained Optimization Software" (1981).
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp


def _squares(*residuals: jax.Array) -> jax.Array:
    return jnp.sum(jnp.hstack(residuals) ** 2)


def _rosenbrock(x: jax.Array) -> jax.Array:
    return _squares(10 * (x[1:] - x[:-1] ** 2), 1 - x[:-1])


def _beale(x: jax.Array) -> jax.Array:
    powers = jnp.stack([x[1], x[1] ** 2, x[1] ** 3])
    return _squares(jnp.array([1.5, 2.25, 2.625]) - x[0] * (1 - powers))


def _brown_badly_scaled(x: jax.Array) -> jax.Array:
    return _squares(x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2)


def _powell_badly_scaled(x: jax.Array) -> jax.Array:
    return _squares(1e4 * x[0] * x[1] - 1, jnp.sum(jnp.exp(-x)) - 1.0001)


def _helical_valley(x: jax.Array) -> jax.Array:
    turns = jnp.arctan(x[1] / x[0]) / (2 * jnp.pi) + jnp.where(x[0] < 0, 0.5, 0)
    return _squares(10 * (x[2] - 10 * turns), 10 * (jnp.hypot(x[0], x[1]) - 1), x[2])


def _powell_singular(x: jax.Array) -> jax.Array:
    a, b, c, d = x.reshape(-1, 4).T
    return _squares(a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2)


def _wood(x: jax.Array) -> jax.Array:
    a, b, c, d = x
    valleys = _squares(10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c)
    return valleys + 10 * (b + d - 2) ** 2 + (b - d) ** 2 / 10


def _variably_dimensioned(x: jax.Array) -> jax.Array:
    moment = jnp.sum(jnp.arange(1, len(x) + 1) * (x - 1))
    return _squares(x - 1, moment, moment**2)


def _boundary_value(x: jax.Array) -> jax.Array:
    step, padded = 1 / (len(x) + 1), jnp.pad(x, 1)
    cubic = step**2 / 2 * (x + step * jnp.arange(1, len(x) + 1) + 1) ** 3
    return _squares(2 * x - padded[:-2] - padded[2:] + cubic)


FUNCTIONS: dict[str, tuple[Callable[[jax.Array], jax.Array], list[float]]] = {
    "rosenbrock": (_rosenbrock, [-1.2, 1.0]),
    "chained-rosenbrock": (_rosenbrock, [-1.2, 1.0] * 50),
    "beale": (_beale, [1.0, 1.0]),
    "brown-badly-scaled": (_brown_badly_scaled, [1.0, 1.0]),
    "powell-badly-scaled": (_powell_badly_scaled, [0.0, 1.0]),
    "helical-valley": (_helical_valley, [-1.0, 0.0, 0.0]),
    "powell-singular": (_powell_singular, [3.0, -1.0, 0.0, 1.0] * 25),
    "wood": (_wood, [-3.0, -1.0, -3.0, -1.0]),
    "variably-dimensioned": (_variably_dimensioned, [1 - j / 50 for j in range(1, 51)]),
    "boundary-value": (_boundary_value, [j / 31 * (j / 31 - 1) for j in range(1, 31)]),
}
