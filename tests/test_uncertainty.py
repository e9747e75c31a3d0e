"""Error bars, against the textbook's formulas for a straight line."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

from optax_lbfgs import covariance, minimize, standard_errors

pytestmark = pytest.mark.usefixtures("x64")
TIMES = np.linspace(0, 1e6, 30)
VALUES = 1e8 * np.exp(-3e-6 * TIMES) + 1e6 * np.random.default_rng(0).normal(size=30)


def residuals(p, data=(TIMES, VALUES)):
    return p[0] * jnp.exp(-p[1] * data[0]) - data[1]


@pytest.mark.parametrize("absolute", [False, True])
def test_residuals_match_curve_fit_in_raw_units(absolute):
    def jacobian(t, a, b):
        return np.stack([np.exp(-b * t), -a * t * np.exp(-b * t)], 1)

    scales = np.array([1e8, 1e-6])
    best, expected = scipy.optimize.curve_fit(
        lambda t, a, b: 1e8 * a * np.exp(-1e-6 * b * t),
        TIMES,
        VALUES,
        [1, 3],
        absolute_sigma=absolute,
        jac=lambda t, *p: jacobian(t, *(scales * p)) * scales,
    )
    matrix = covariance(residuals, best * scales, kind="residuals", absolute_sigma=absolute)
    np.testing.assert_allclose(matrix, expected * np.outer(scales, scales), rtol=1e-6)


@pytest.mark.parametrize("reduce", [jnp.sum, lambda terms: terms], ids=["sum", "terms"])
def test_a_normal_likelihood(reduce):
    def fun(p, y):
        return reduce(jnp.log(p["sigma"]) + ((y - p["mean"]) / p["sigma"]) ** 2 / 2), y

    best = {"mean": VALUES.mean(), "sigma": VALUES.std()}
    errors = standard_errors(fun, best, kind="likelihood", data=VALUES, has_aux=True)
    assert errors == pytest.approx(
        {"mean": best["sigma"] / 30**0.5, "sigma": best["sigma"] / 60**0.5}
    )


@pytest.mark.parametrize("kind", ["likelihood", "residuals"])
@pytest.mark.parametrize("x64_mode", [False, True])
def test_what_the_data_do_not_determine_is_infinite_and_a_bound_is_nan(kind, x64_mode):
    t = np.linspace(-1, 1, 21)

    def misfit(p):  # Only the product of the first two counts, and the fourth not at all.
        return p[0] * p[1] * t + p[2] + p[4] * t**2 - (3 * t + np.cos(5 * t))

    with jax.enable_x64(x64_mode):
        box = [None] * 4 + [0], None
        fit = minimize(lambda p: jnp.sum(misfit(p) ** 2), jnp.ones(5), bounds=box, max_steps=99)
        fun, options = (
            (misfit, {"absolute_sigma": True})
            if kind == "residuals"
            else (lambda p: misfit(p) ** 2 / 2, {})
        )
        errors = standard_errors(fun, fit.params, kind=kind, bounds=box, **options)
    np.testing.assert_allclose(errors, [np.inf, np.inf, 21**-0.5, np.inf, np.nan], rtol=1e-3)


def test_a_maximum_has_no_errors():
    assert np.isnan(standard_errors(jnp.cos, 0.0, kind="likelihood"))


@pytest.mark.parametrize(
    ("fun", "params", "options", "cause"),
    [
        (residuals, np.ones(2), {"kind": "squares"}, "kind must be"),
        (lambda p: jnp.sum(residuals(p) ** 2), np.ones(2), {"kind": "residuals"}, "sum of squares"),
        (
            lambda p, y: jnp.mean((y - p) ** 2),
            1.0,
            {"kind": "likelihood", "data": TIMES},
            "is a mean",
        ),
        (jnp.sum, 1.0, {"kind": "likelihood", "absolute_sigma": True}, "would be ignored"),
        (jnp.sum, np.ones(10**5), {"kind": "likelihood"}, "at most 10,000"),
        (lambda p: jnp.tile(p, 100), np.ones(5000), {"kind": "residuals"}, "too large"),
    ],
)
def test_bad_input_is_named(fun, params, options, cause):
    with pytest.raises(ValueError, match=cause):
        covariance(fun, params, **options)
