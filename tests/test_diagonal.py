"""The diagonal initial matrix, and grids."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_lbfgs
from experiments.fits.contestants import search_step
from optax_lbfgs._lbfgs.diagonal import Diagonal
from optax_lbfgs._lbfgs.history import Pair


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(("size", "decades"), [(20, 0), (300, 0), (300, 4), (2000, 0)])
def test_it_matches_its_formulas(size, decades):
    random = np.random.default_rng(0)
    curvatures, a, b, d = np.logspace(-decades, decades, size), 0, 0, np.ones(size)
    ours, absorb = Diagonal.identity(d), jax.jit(Diagonal.absorb)
    for count in range(8):
        s = random.normal(size=size) / np.sqrt(curvatures)
        y = curvatures * s + random.normal(size=size) * np.sqrt(curvatures)
        ours = absorb(ours, Pair(s, y, s @ s, s @ y, y @ y), count)
        balance = np.sqrt(y @ (d * y) / (s @ (s / d)))
        a, b = 0.97 * a + balance * s**2 / (s @ y), 0.97 * b + y**2 / balance / (s @ y)
        logs, most = np.log(a / b) / 2, 0.7 if size > 1000 else 0.3
        most += 10 * 0.5**count * (size > 100 and logs.var() < 5)
        d = np.exp(logs - np.clip(logs - logs.mean(), -most, most))
        np.testing.assert_allclose(ours.entries[0], d, 1e-10)


@pytest.mark.parametrize("shape", [(3600,), (60, 60)])
def test_a_grid_of_one_scale_takes_hardly_more_steps_than_with_a_scalar(shape):
    noise = np.random.default_rng(0).normal(size=(60, 60))

    def loss(x):
        x = x.reshape(60, 60)
        slopes = sum(jnp.mean(jnp.diff(x, axis=axis) ** 2) for axis in (0, 1))
        return slopes + 1e-3 * jnp.mean((x - noise) ** 2)

    def after(steps, tx):
        start = jnp.zeros(shape), tx.init(jnp.zeros(shape))
        return loss(jax.lax.fori_loop(0, steps, lambda _, c: search_step(tx, loss, *c), start)[0])

    assert after(33, optax_lbfgs.lbfgs()) < after(30, optax_lbfgs.lbfgs(initial_matrix="scalar"))


def test_a_few_odd_units_among_many_variables_are_learned():
    """They hardly raise the variance of log D."""
    random, units = np.random.default_rng(0), np.ones(300, np.float32)
    units[:2] = 1e-6, 1e6
    matrix = random.normal(size=(600, 300)).astype(np.float32)
    result = optax_lbfgs.minimize(
        lambda x: jnp.mean((matrix @ (x / units - 1)) ** 2), jnp.zeros(300), max_steps=1000
    )
    assert result.success
    np.testing.assert_allclose(result.params, units, 1e-3)
