"""`least_squares` with many weights: its Jacobians, its equations and its handover."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import optax_lbfgs
from optax_lbfgs._minimize import gauss_newton, jacobian, least_squares
from optax_lbfgs._minimize.jacobian import Jacobian
from tests.support import random_tree

pytestmark = pytest.mark.usefixtures("x64")

PARAMS = random_tree({"first": (2, 12), "second": (12,)}, dtype=float)
DATA = random_tree({"inside": (50, 2), "edge": (7, 2)}, 1, float)


def network(p, z):
    return jnp.tanh(z @ p["first"]) @ p["second"]


@jax.custom_vjp
def reverse_only(x):
    return jnp.sin(x)


reverse_only.defvjp(lambda x: (jnp.sin(x), x), lambda x, g: (g * jnp.cos(x),))

FUNCTIONS = {
    "by example": lambda p, d: [
        network(p, d["inside"]) / len(d["inside"]),
        jnp.sin(network(p, d["edge"])[:, None] * jnp.arange(1, 3)).ravel(),
        p["second"][:3],
    ],
    "coupled": lambda p, d: [jnp.cumsum(network(p, d["inside"]))],
    "reverse only": lambda p, d: [reverse_only(network(p, d["inside"]))],
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_jacobian_and_its_gram_matrix_are_jax_s(name, monkeypatch):
    monkeypatch.setattr(jacobian, "_BLOCK", 500)
    monkeypatch.setattr(jacobian, "_PANEL", 16)
    x, unravel = ravel_pytree(jax.tree.map(jnp.float64, PARAMS))
    own = Jacobian.of(lambda x, d: FUNCTIONS[name](unravel(x), d), x, DATA, most_entries=36**2)
    expected = jax.jit(jax.jacrev(own.on(DATA)))(x)
    (matrix, is_separable), (gram, _) = jax.jit(lambda x: (own.whole(x, DATA), own.gram(x, DATA)))(
        x
    )
    assert is_separable == (name == "by example")
    np.testing.assert_allclose(matrix, expected, atol=1e-12)
    np.testing.assert_allclose(np.triu(gram), np.triu(expected.T @ expected), atol=1e-9)


@pytest.mark.parametrize(
    "form", [gauss_newton.Rows, gauss_newton.WideRows, gauss_newton.WideGram, gauss_newton.Gram]
)
def test_each_form_solves_the_damped_equations(form):
    random = np.random.default_rng(0)
    matrix, b, units = random.normal(size=(5, 7)), random.normal(size=5), random.random(7)
    held = form(np.triu(matrix.T @ matrix) if form is gauss_newton.Gram else matrix)
    found = held.solver(jnp.array(units), 0.3)(b, matrix.T @ b)
    np.testing.assert_allclose((matrix.T @ matrix + np.diag(0.3 / units**2)) @ found, matrix.T @ b)
    assert held.squared_image(units) == pytest.approx(np.sum((matrix @ units) ** 2))


@pytest.mark.parametrize("shape", [(2000, 350), (150, 400)])
def test_float32_fits_directions_that_a_gram_matrix_would_lose(shape):
    random = np.random.default_rng(0)
    left, _, right = np.linalg.svd(random.normal(size=shape), full_matrices=False)
    values = np.geomspace(1, 1e-5, min(shape))
    with jax.enable_x64(False):
        matrix, b = jnp.array(left * values @ right), jnp.array(left @ np.sqrt(values))
        fit = optax_lbfgs.least_squares(lambda x: matrix @ x - b, jnp.zeros(shape[1]), max_steps=40)
    assert fit.success
    assert fit.value < 1e-7


def residuals(p, z):
    return network(p, z) - network(jax.tree.map(lambda x: 1.5 * jnp.sin(x), PARAMS), z)


def draw(key):
    return jax.random.uniform(key, (1000, 2), minval=-1)


def test_the_handover_ends_far_below_lbfgs_on_redrawn_points(monkeypatch):
    """Without the memory for its equations, it is L-BFGS."""
    monkeypatch.setattr(least_squares, "_CHEAP_NETWORK_STEP", 0)
    options = {"sample": optax_lbfgs.sample_by_residual(residuals, draw, 200), "max_steps": 300}
    both, alone = (
        optax_lbfgs.least_squares(residuals, PARAMS, memory_limit=limit, **options)
        for limit in (2**30, 1)
    )
    assert (both.state.optimizer.progress.totals > 0).all()
    assert optax_lbfgs.diagnostics(alone).pairs_accepted > 250
    ours, plain = (
        np.mean(residuals(x.params, draw(jax.random.key(9))) ** 2) for x in (both, alone)
    )
    assert ours < plain / 30


def test_the_sampler_draws_in_proportion_to_the_residual_plus_its_mean():
    def candidates(key):
        return jax.random.uniform(key, (100_000,))

    sample = optax_lbfgs.sample_by_residual(lambda w, t: w * (t < 0.1), candidates, 2000)
    first, second = sample(0, 3.0), sample(1, 3.0)
    assert np.mean(first < 0.1) == pytest.approx(0.55, abs=0.04)
    assert len(np.unique(np.concatenate([first, second]))) == 4000
