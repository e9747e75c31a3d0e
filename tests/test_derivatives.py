"""Derivatives of a solve, against closed forms."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from optax_lbfgs import minimize

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("size", [3, 250], ids=["dense", "conjugate gradients"])
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_ridge_in_raw_units(size, is_warm):
    random = np.random.default_rng(0)
    inputs, units = random.normal(size=(2 * size, size)), np.logspace(-2, 2, size)
    outputs = random.normal(size=2 * size)

    def exact(penalty, y):
        return jnp.linalg.solve(inputs.T @ inputs + penalty * jnp.eye(size), inputs.T @ y)

    start = exact(2.0, outputs) * units * is_warm

    def solved(penalty, y):
        def loss(w, y):
            return jnp.sum((inputs @ (w / units) - y) ** 2) + penalty * jnp.sum((w / units) ** 2)

        return minimize(loss, start, data=y, max_steps=2000).params / units

    ours, theirs = (
        jax.grad(lambda *x, f=f: jnp.sum(jnp.sin(f(*x))), (0, 1))(2.0, outputs)
        for f in (solved, exact)
    )
    chex.assert_trees_all_close(ours, theirs, atol=1e-6)


def test_a_start_near_the_minimum_leaves_too_few_pairs_but_has_a_derivative():
    random = np.random.default_rng(0)
    inputs, units = random.normal(size=(500, 250)), np.logspace(-2, 2, 250)

    def solved(scale, start):
        def loss(w):
            return jnp.sum((inputs @ (w / units - scale)) ** 2) + 1

        return jnp.mean(minimize(loss, start, max_steps=2000).params / units)

    derivative = jax.jit(jax.grad(solved))
    for offset in np.logspace(-14, -4, 11):
        start = units * (1 + offset * random.normal(size=250))
        assert derivative(1.0, start) == pytest.approx(1, abs=1e-6)


def bounded(theta):
    """x is at c / 2, or at its bound. y follows x, and the extra is their product."""

    def loss(p):
        return jnp.cosh(p[0] - theta[0]) + jnp.cosh(p[0]) + (p[1] - p[0] ** 2) ** 2, p[0] * p[1]

    box = None, jnp.stack([theta[1], jnp.inf])
    result = minimize(loss, jnp.zeros(2), bounds=box, has_aux=True, max_steps=99)
    return result.params, result.value, result.aux


def closed_form(theta):
    x = jnp.minimum(theta[0] / 2, theta[1])
    return jnp.stack([x, x**2]), jnp.cosh(x - theta[0]) + jnp.cosh(x), x**3


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev, jax.hessian])
def test_params_value_and_extras_with_a_bound_that_is_free_or_active(derivative):
    thetas = jnp.array([[2.0, 3.0], [2.0, 0.7]])
    ours, theirs = (jax.jit(jax.vmap(derivative(f)))(thetas) for f in (bounded, closed_form))
    chex.assert_trees_all_close(ours, theirs, atol=1e-6)


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
def test_a_derivative_that_would_be_wrong_is_nan(derivative):
    def unfinished(c, field="params", **options):
        result = minimize(lambda x: jnp.cosh(x - c), 9.0, max_steps=2, **options)
        return getattr(result, field)

    assert np.isnan(derivative(unfinished)(1.0))
    assert np.isnan(derivative(lambda c: unfinished(c, "value"))(1.0))
    assert derivative(lambda c: unfinished(c, approximate_derivatives=True))(1.0) == pytest.approx(
        1
    )

    def singular(c):
        result = minimize(lambda x: (x[0] + x[1] - c) ** 2 + c, jnp.zeros(2), max_steps=50)
        return result.params[0], result.value

    assert np.isnan(derivative(lambda c: singular(c)[0])(1.0))
    assert derivative(lambda c: singular(c)[1])(1.0) == pytest.approx(1)
