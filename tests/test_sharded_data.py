"""Solves on examples that are split over eight devices."""

import functools
import math
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_lbfgs
from tests.contract.test_sharding import make_mesh

RANDOM = np.random.default_rng(0)
WEIGHTS = 33
DATA = RANDOM.normal(size=(4008, WEIGHTS)) / 6, np.sort(RANDOM.uniform(-0.5, 0.5, 4008))


def errors(w, data):
    return jnp.tanh(data[0] @ w) - data[1]


def mean(w, data):
    return jnp.mean(errors(w, data) ** 2)


def with_extras(w, data):
    return mean(w, data), (errors(w, data), jnp.sum(data[1] > 0))


def with_a_ridge(w, data):
    return errors(w, data), w / 3


SOLVES = {
    "whole": functools.partial(optax_lbfgs.minimize, mean),
    "chunks": functools.partial(optax_lbfgs.minimize, with_extras, has_aux=True, chunk_size=900),
    "samples": functools.partial(
        optax_lbfgs.minimize, mean, optimizer=optax_lbfgs.progressive_sgd(0.3, test="norm")
    ),
    "qr": functools.partial(optax_lbfgs.least_squares, with_a_ridge),
    "gram": functools.partial(optax_lbfgs.least_squares, with_a_ridge, memory_limit=10**6),
}


def fit(name, data):
    result = SOLVES[name](jnp.zeros(WEIGHTS), data=data, max_steps=3)
    return result.params, result.aux


def split(mode):
    return jax.device_put(DATA, jax.NamedSharding(make_mesh(mode), jax.P(("a", "b"))))


@pytest.mark.thorough("qr", "chunks")
@pytest.mark.parametrize("name", SOLVES)
def test_eight_devices_match_one_and_gather_no_examples(name, x64):
    expected = jax.device_get(fit(name, DATA))
    data = split("automatic")
    compiled = jax.jit(fit, static_argnums=0).lower(name, data).compile()
    chex.assert_trees_all_close(jax.device_get(compiled(data)), expected, atol=1e-10)
    moves = r"(?:all-gather|all-reduce|all-to-all|collective-permute)\("
    shapes = re.findall(rf"f64\[([\d,]+)\][^=]* {moves}", compiled.as_text())
    # The largest is a triangle from each device.
    sizes = [math.prod(map(int, shape.split(","))) for shape in shapes]
    assert 0 < max(sizes) <= (8 * WEIGHTS**2 if name in ("qr", "gram") else WEIGHTS)

    data = split("explicit")
    with jax.set_mesh(make_mesh("explicit")):
        ends = jax.eval_shape(functools.partial(fit, name), data)
    chex.assert_trees_all_equal_shapes(ends, expected)


def test_a_loss_that_is_no_mean_over_sorted_shares_is_refused():
    def centred(w, data):
        return jnp.var(errors(w, data))

    with pytest.raises(ValueError, match="mean"):
        optax_lbfgs.minimize(
            centred, jnp.zeros(WEIGHTS), data=split("automatic"), chunk_size=64, max_steps=1
        )
