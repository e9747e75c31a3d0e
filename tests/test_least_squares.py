"""`least_squares` on small fits, against closed forms and SciPy."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from flax import serialization

import optax_lbfgs
from optax_lbfgs import Status, least_squares
from tests.test_trust import plant

TIMES = np.linspace(0, 4e5, 40)
COUNTS = 5e3 * np.exp(-8e-6 * TIMES) + 40 + 20 * np.random.default_rng(0).normal(size=40)
START = np.array([1e3, 1e-6, 0.0])
TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "x_scale": [1e3, 1e-6, 10]}


def decay(p, counts=COUNTS):
    return p[0] * jnp.exp(-p[1] * TIMES) + p[2] - counts


def scipy_s(counts=COUNTS, **options):
    def fun(p):
        return p[0] * np.exp(-p[1] * TIMES) + p[2] - counts

    return scipy.optimize.least_squares(fun, [5e3, 8e-6, 1], "cs", **TIGHT, **options)


@pytest.mark.parametrize("x64_mode", [False, True])
def test_a_curve_in_raw_units_from_far_and_from_zeros(x64_mode):
    expected = scipy_s()
    with jax.enable_x64(x64_mode):
        for start in (START, np.zeros(3), expected.x):
            result = least_squares(decay, start, max_steps=200)
            assert result.success
            np.testing.assert_allclose(result.params, expected.x, rtol=1e-7 if x64_mode else 2e-3)
            assert result.value == pytest.approx(expected.cost, rel=1e-4)


@pytest.mark.parametrize("x64_mode", [False, True])
def test_planted_minima(x64_mode):
    def bent(x, p):
        return jnp.sinh(p["mix"] @ (x / p["units"] - p["centre"]))

    def solve(start, p):
        def fun(x):
            return p["scale"] ** 0.5 * jnp.append(bent(x, p), p["offset"] / 10)

        result = least_squares(fun, start * p["units"], max_steps=300)
        return result.success, jnp.sum(bent(result.params, p) ** 2)

    starts, plants = plant(3, seed=2)
    with jax.enable_x64(x64_mode):
        success, left = jax.device_get(jax.jit(jax.vmap(solve))(starts, plants))
    is_right = left <= (1e-10 if x64_mode else 2e-5) * (1 + abs(plants["offset"]))
    assert is_right[success].all()
    assert success.mean() >= 0.9


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
def test_a_robust_loss_is_scipy_s(loss, x64):
    counts, options = COUNTS + 900 * (np.arange(40) % 9 == 4), {"loss": loss, "f_scale": 30.0}
    expected = scipy_s(counts, **options)
    result = least_squares(decay, np.array([5e3, 8e-6, 1]), data=counts, max_steps=200, **options)
    assert result.success
    np.testing.assert_allclose(result.params, expected.x, rtol=1e-5)
    assert result.value == pytest.approx(expected.cost, rel=1e-9)


def test_robust_errors_match_the_scatter_of_repeated_fits(x64):
    def fit(y):
        options = {"data": y, "loss": "huber", "f_scale": 1.5}
        mean = least_squares(lambda m, y: m - y, 0.0, max_steps=50, **options).params
        return mean, optax_lbfgs.standard_errors(
            lambda m, y: m - y, mean, kind="residuals", **options
        )

    means, errors = jax.vmap(fit)(np.random.default_rng(0).standard_t(2, (1500, 60)))
    assert abs(errors.mean() / means.std() - 1) < 0.06


def test_bounds_and_their_derivative(x64):
    def fit(most):
        bounds = optax_lbfgs.Bounds(None, jnp.array([jnp.inf, jnp.inf, most]))
        return least_squares(decay, START, bounds=bounds, max_steps=100)

    def expected(most):
        return scipy_s(bounds=(-np.inf, [np.inf, np.inf, most])).x

    slopes, result = jax.jacfwd(lambda most: ((x := fit(most)).params, x), has_aux=True)(10.0)
    assert (result.success, result.params[2], result.active.upper[2]) == (True, 10, True)
    np.testing.assert_allclose(result.params, expected(10), rtol=1e-7)
    np.testing.assert_allclose(slopes, (expected(11) - expected(9)) / 2, rtol=1e-3)


@pytest.mark.parametrize(
    ("fun", "start"),
    [
        (lambda x: jnp.array([x @ x - 1]), np.arange(1.0, 4)),
        (lambda x: jnp.arange(5.0) * (x[0] + x[1] - 3), np.zeros(3)),
        (lambda x: jnp.exp(1j * x[0] * jnp.arange(4.0)) - 1j ** jnp.arange(4.0), np.ones(1) * 1.3),
        (lambda z: {"a": z**2 - 2j, "b": z[0] - 1 - 1j}, np.ones(2) * (2 + 0.5j)),
        (lambda x: jnp.log(x) + 8, np.ones(2) * 30),
        (lambda x: jnp.array([x[0] * x[1] - 4, x[0] - x[1]]), np.zeros(2)),
    ],
    ids=["wide", "rank one", "complex", "complex tree", "a wall", "a saddle"],
)
def test_awkward_problems_are_solved(fun, start):
    result = least_squares(fun, start, max_steps=100)
    assert (result.success, result.value < 1e-10) == (True, True)


def test_a_stored_solve_goes_on_bit_for_bit(x64):
    whole, half = (least_squares(decay, START, max_steps=steps) for steps in (6, 3))
    template = least_squares(decay, START, max_steps=0).state
    state = serialization.from_bytes(template, serialization.to_bytes(half.state))
    rest = least_squares(decay, state.params, state=state, max_steps=3)
    chex.assert_trees_all_equal(rest.params, whole.params)


@pytest.mark.parametrize(
    ("fun", "options", "message"),
    [
        (jnp.sum, {}, "minimize"),
        (lambda x: x[:0], {}, "no residuals"),
        (lambda x: x > 0, {}, "floating-point"),
        (jnp.sin, {"loss": "l2"}, "soft_l1"),
        (jnp.sin, {"f_scale": 2.0}, "would be ignored"),
        (jnp.sin, {"loss": "huber", "f_scale": 0.0}, "f_scale"),
        (jnp.sin, {"memory_limit": 0}, "memory_limit"),
    ],
)
def test_bad_input_is_named(fun, options, message):
    with pytest.raises(ValueError, match=message):
        least_squares(fun, jnp.ones(2), max_steps=5, **options)


def test_a_start_outside_the_domain_gets_a_status():
    assert least_squares(jnp.log, -jnp.ones(2), max_steps=5).status == Status.NOT_FINITE
