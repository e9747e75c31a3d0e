"""Solves on examples that are split over eight devices."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_lbfgs
from tests.contract.test_sharding import make_mesh

RANDOM = np.random.default_rng(0)
DATA = RANDOM.normal(size=(808, 40)) / 6, RANDOM.uniform(-0.5, 0.5, 808)


def residuals(w, data):
    return jnp.tanh(data[0] @ w) - data[1]


@pytest.mark.parametrize(
    ("solve", "fun"),
    [
        (optax_lbfgs.minimize, lambda w, data: jnp.mean(residuals(w, data) ** 2)),
        (optax_lbfgs.least_squares, residuals),
    ],
    ids=["minimize", "least_squares"],
)
def test_eight_devices_match_one(solve, fun, x64):
    def fit(data):
        return solve(fun, jnp.zeros(40), data=data, max_steps=3).params

    split = jax.device_put(DATA, jax.NamedSharding(make_mesh(), jax.P(("a", "b"))))
    np.testing.assert_allclose(fit(split), fit(DATA), atol=1e-10)
    if solve is optax_lbfgs.minimize:
        assert not re.search(r"\[808[,\]]", jax.jit(fit).lower(split).compile().as_text())
