"""Networks to fit on a fixed or redrawn set of points. They know no optimizer."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from experiments.data import bundled
from experiments.fits import solutions
from experiments.models.dense import Perceptron

Field = Callable[[jax.Array], jax.Array]


class Fit(NamedTuple):
    """A workload.

    Attributes:
        init: Maps a key to parameters.
        draw: Maps a key and a count to that many examples. A data set gives all of its own.
        loss: Maps parameters and examples to a mean loss.
        error: Maps parameters to an error that the loss does not see.
        points: The usual count of examples.
        residuals: If the loss is their mean square, maps parameters and examples to them.
    """

    init: Callable[[jax.Array], Any]
    draw: Callable[[jax.Array, int], Any]
    loss: Callable[[Any, Any], jax.Array]
    error: Callable[[Any], jax.Array]
    points: int
    residuals: Callable[[Any, Any], jax.Array] | None = None


def _network(*widths: int) -> Any:
    return Perceptron(widths, dtype=jnp.result_type(float))


def _along(field: Field, z: jax.Array, axis: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A field and its first two derivatives along one coordinate."""
    tangent = jnp.zeros_like(z).at[:, axis].set(1)
    (u, first), (_, second) = jax.jvp(lambda z: jax.jvp(field, (z,), (tangent,)), (z,), (tangent,))
    return u, first, second


def _grid(*axes: np.ndarray) -> np.ndarray:
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))


def _field_fit(
    hidden: tuple[int, ...],
    ansatz: Callable[[Field, jax.Array], jax.Array],
    residual: Callable[[Field, jax.Array], jax.Array],
    grid: np.ndarray,
    reference: Any,
    low: tuple[float, ...],
    points: int,
    features: Field = lambda z: z,
) -> Fit:
    """Least squares on the box from `low` to 1. The error is relative L2, on the grid."""
    network = _network(*hidden, 1)

    def field(params: Any) -> Field:
        return functools.partial(ansatz, lambda z: network.apply(params, features(z))[:, 0])

    def init(key: jax.Array) -> Any:
        return network.init(key, features(jnp.zeros((1, len(low)))))

    def error(params: Any) -> jax.Array:
        return jnp.linalg.norm(field(params)(jnp.asarray(grid)) - reference) / np.linalg.norm(
            reference
        )

    return Fit(
        init=init,
        draw=lambda key, count: jax.random.uniform(
            key, (count, len(low)), minval=jnp.array(low), maxval=1
        ),
        loss=lambda params, z: jnp.mean(residual(field(params), z) ** 2),
        error=error,
        points=points,
        residuals=lambda params, z: residual(field(params), z),
    )


def burgers(width: int = 20) -> Fit:
    """Viscous Burgers on t in [0, 1] and x in [-1, 1], with its conditions built in."""

    def ansatz(network: Field, z: jax.Array) -> jax.Array:
        return -jnp.sin(jnp.pi * z[:, 1]) + z[:, 0] * (1 - z[:, 1] ** 2) * network(z)

    def residual(field: Field, z: jax.Array) -> jax.Array:
        u, u_x, u_xx = _along(field, z, 1)
        return _along(field, z, 0)[1] + u * u_x - solutions.BURGERS_VISCOSITY * u_xx

    times, places = np.linspace(0, 1, 26), np.linspace(-1, 1, 256)
    reference = solutions.burgers(times, places).ravel()
    return _field_fit(
        (width,) * 3, ansatz, residual, _grid(times, places), reference, (0.0, -1.0), 4000
    )


def allen_cahn(width: int = 20) -> Fit:
    """Allen-Cahn on the same box, with the start and the period built in."""

    def periodic(z: jax.Array) -> jax.Array:
        return jnp.stack([z[:, 0], jnp.cos(jnp.pi * z[:, 1]), jnp.sin(jnp.pi * z[:, 1])], 1)

    def ansatz(network: Field, z: jax.Array) -> jax.Array:
        return z[:, 1] ** 2 * jnp.cos(jnp.pi * z[:, 1]) + z[:, 0] * network(z)

    def residual(field: Field, z: jax.Array) -> jax.Array:
        u, _, u_xx = _along(field, z, 1)
        return _along(field, z, 0)[1] - solutions.ALLEN_CAHN_DIFFUSION * u_xx - 5 * (u - u**3)

    times, places = np.linspace(0, 1, 26), np.linspace(-1, 1, 256, endpoint=False)
    reference = solutions.allen_cahn(times, len(places)).ravel()
    return _field_fit(
        (width,) * 3, ansatz, residual, _grid(times, places), reference, (0.0, -1.0), 2000, periodic
    )


def helmholtz(width: int = 30) -> Fit:
    """u_xx + u_yy + u = f on [-1, 1]^2, with the solution sin(pi x) sin(4 pi y)."""

    def exact(z: Any) -> jax.Array:
        return jnp.sin(jnp.pi * z[:, 0]) * jnp.sin(4 * jnp.pi * z[:, 1])

    def ansatz(network: Field, z: jax.Array) -> jax.Array:
        return (1 - z[:, 0] ** 2) * (1 - z[:, 1] ** 2) * network(z)

    def residual(field: Field, z: jax.Array) -> jax.Array:
        u, _, u_xx = _along(field, z, 0)
        return u_xx + _along(field, z, 1)[2] + u - (1 - 17 * jnp.pi**2) * exact(z)

    grid = _grid(*2 * [np.linspace(-1, 1, 81)])
    return _field_fit((width,) * 2, ansatz, residual, grid, exact(grid), (-1.0, -1.0), 1000)


def regression(width: int = 32) -> Fit:
    """A smooth function of three variables."""

    def exact(z: Any) -> jax.Array:
        return jnp.cos(3 * z[:, 0] + 2 * z[:, 1] ** 2) * jnp.exp(z[:, 2] / 2) + jnp.exp(
            -5 * jnp.sum(z**2, 1)
        )

    grid = _grid(*3 * [np.linspace(-1, 1, 17)])
    return _field_fit(
        (width,) * 2,
        lambda network, z: network(z),
        lambda field, z: field(z) - exact(z),
        grid,
        exact(grid),
        (-1.0,) * 3,
        2000,
    )


def _digits_fit(widths: tuple[int, ...], loss: Callable[..., jax.Array], decay: float) -> Fit:
    """Trains on 1,500 digits. The error is the loss, without weight decay, on the other 297."""
    digits, network = bundled.digits(None).training, _network(*widths)
    examples = jnp.asarray(digits[0] / 16), jnp.asarray(digits[1])
    training = tuple(x[:1500] for x in examples)

    def mean_loss(params: Any, examples: Any) -> jax.Array:
        return jnp.mean(loss(network.apply(params, examples[0]), *examples))

    return Fit(
        init=lambda key: network.init(key, examples[0]),
        draw=lambda key, count: training,
        loss=lambda params, batch: (
            mean_loss(params, batch) + decay * optax.tree.norm(params, squared=True)
        ),
        error=lambda params: mean_loss(params, tuple(x[1500:] for x in examples)),
        points=1500,
    )


def logistic() -> Fit:
    """Logistic regression on the digits, with a little weight decay: strictly convex."""

    def entropy(logits: jax.Array, images: jax.Array, labels: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels)

    return _digits_fit((10,), entropy, decay=1e-6)


def autoencoder(width: int = 32) -> Fit:
    """The digits through a code of eight numbers."""

    def squares(outputs: jax.Array, images: jax.Array, labels: jax.Array) -> jax.Array:
        return jnp.sum((outputs - images) ** 2, 1)

    return _digits_fit((width, 8, width, 64), squares, decay=0.0)


def denoising(width: int = 128) -> Fit:
    """A square image under a smoothed total variation: a matrix that is no layer."""
    x, y = np.meshgrid(*2 * [np.linspace(-1, 1, width)])
    clean = (x**2 + y**2 < 0.5) + 0.5 * (x + y > 0.3)

    def loss(image: jax.Array, noisy: jax.Array) -> jax.Array:
        edges = jnp.diff(image, axis=0)[:, 1:] ** 2 + jnp.diff(image, axis=1)[1:] ** 2
        return jnp.mean((image - noisy) ** 2) + 0.3 * jnp.mean(jnp.sqrt(edges + 1e-6))

    return Fit(
        init=lambda key: jnp.zeros(clean.shape),
        draw=lambda key, count: clean + 0.2 * jax.random.normal(key, clean.shape),
        loss=loss,
        error=lambda image: jnp.sqrt(jnp.mean((image - clean) ** 2)),
        points=clean.size,
    )


FITS: dict[str, Callable[..., Fit]] = {
    "burgers": burgers,
    "allen-cahn": allen_cahn,
    "helmholtz": helmholtz,
    "regression": regression,
    "logistic": logistic,
    "autoencoder": autoencoder,
}
OTHER_FITS: dict[str, Callable[..., Fit]] = {"denoising": denoising}  # Only raced if named.
