"""Convolutions in a solve keep their values, and get the layout that XLA's CPU kernel needs."""

import re

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn

import optax_lbfgs
from optax_lbfgs._tree.program import Program

KEY = jax.random.key(0)
IMAGES = jax.random.normal(KEY, (3, 6, 6, 4))


def linen(module):
    return module.init(KEY, IMAGES), lambda p: jax.checkpoint(module.apply)(p, IMAGES)


def equinox(layer):
    return layer, lambda p: jax.vmap(p)(IMAGES)


MODELS = {
    "strided": lambda: linen(nn.Sequential([nn.Conv(4, (3, 2), 2), nn.tanh, nn.Conv(2, (2, 2))])),
    "grouped": lambda: linen(nn.Conv(4, (3,), feature_group_count=2)),
    "transposed": lambda: linen(nn.ConvTranspose(2, (3, 3), (2, 1))),
    "channels first": lambda: equinox(eqx.nn.Conv2d(6, 2, 3, key=KEY)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_program_has_the_same_derivatives(name):
    params, apply = MODELS[name]()
    gradient = jax.grad(lambda p: jnp.sum(jnp.sin(apply(p))))

    def twice(function):
        return jax.jit(lambda p: jax.jvp(function, (p,), (p,)))(params)

    with jax.default_matmul_precision("highest"):
        found, expected = twice(Program.of(gradient, params)), twice(gradient)
    chex.assert_trees_all_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="other backends choose their layouts")
def test_every_convolution_in_a_search_has_its_channels_last():
    (params, apply), tx = MODELS["strided"](), optax_lbfgs.lbfgs()

    def step(p, state):
        return tx.update(p, state, p, value=1.0, grad=p, value_fn=lambda p: jnp.sum(apply(p) ** 2))

    text = jax.jit(step).lower(params, tx.init(params)).compile().as_text()
    assert set(re.findall(r"dim_labels=([\w>-]+)", text)) == {"b01f_01io->b01f"}
