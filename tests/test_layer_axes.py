"""A layer gets the same steps in Flax's layout, in Equinox's, and in a stack."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import serialization

import optax_lbfgs
from optax_lbfgs import LayerAxes
from optax_lbfgs._kronecker.layers import from_layers, to_layers
from optax_lbfgs._kronecker.layout import Layout
from tests.support import random_tree

KEY = jax.random.key(0)
METHODS = {
    "whitened_lbfgs": lambda **axes: optax_lbfgs.whitened_lbfgs(0.03, **axes),
    "soap": lambda **axes: optax_lbfgs.soap(0.03, **axes),
    "shampoo": lambda **axes: optax_lbfgs.shampoo(0.03, matrix_eps=1e-6, **axes),
    "lbfgs": lambda **axes: optax_lbfgs.lbfgs(0.1, linesearch=None, **axes),
}
each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.Dense(6)(nn.MultiHeadAttention(2)(nn.LayerNorm()(x))), None


def linen(module, *inputs):
    return lambda: module.init(KEY, *inputs)


def stacked():
    axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 3}
    return nn.scan(Block, **axes)().init(KEY, jnp.ones((4, 6)), None)


MODELS = {
    "Flax dense": (linen(nn.Dense(5), jnp.ones(3)), [(4, 5)]),
    "Flax convolution": (linen(nn.Conv(5, (3, 3)), jnp.ones((8, 8, 2))), [(19, 5)]),
    "Flax attention": (linen(nn.MultiHeadAttention(2), jnp.ones((4, 6))), [(7, 6)] * 4),
    "Flax embedding": (linen(nn.Embed(9, 4), jnp.ones(1, int)), [(9, 4)]),
    "Flax scan": (stacked, [(1, 6)] * 6 + [(7, 6)] * 15),
    "Equinox dense": (lambda: eqx.nn.Linear(3, 5, key=KEY), [(4, 5)]),
    "Equinox convolution": (lambda: eqx.nn.Conv2d(2, 5, 3, key=KEY), [(19, 5)]),
    "Equinox attention": (lambda: eqx.nn.MultiheadAttention(2, 6, key=KEY), [(6, 6)] * 4),
    "Equinox embedding": (lambda: eqx.nn.Embedding(9, 4, key=KEY), [(9, 4)]),
    "Equinox stack": (
        lambda: jax.vmap(lambda key: eqx.nn.Linear(3, 5, key=key))(jax.random.split(KEY, 2)),
        [(4, 5)] * 2,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_layer_is_a_matrix_of_its_inputs_by_its_outputs(name):
    params = eqx.filter(MODELS[name][0](), eqx.is_inexact_array)
    layers = to_layers(params, Layout())
    assert sorted(layer.shape for layer in layers) == MODELS[name][1]
    chex.assert_trees_all_equal(from_layers(layers, params, Layout()), params)


def train(tx, params, as_flax, steps=25):
    """On noisy batches of one loss of two layers in Flax's layout."""

    def loss(params, key):
        layers, x = as_flax(params), jax.random.normal(key, (16, 2, 3)) * jnp.arange(1.0, 4)
        outputs = (jnp.tensordot(x, p["kernel"], 2) + p["bias"] for p in layers)
        return sum(jnp.mean((k + 1) * (y - jnp.sin(y)) ** 2 + y**2) for k, y in enumerate(outputs))

    def step(carry, key):
        updates, state = tx.update(jax.grad(loss)(carry[0], key), carry[1], carry[0])
        return (optax.apply_updates(carry[0], updates), state), None

    keys = jax.random.split(KEY, steps)
    params, state = jax.lax.scan(step, (params, tx.init(params)), keys)[0]
    return as_flax(params), state


def start():
    return [random_tree({"kernel": (2, 3, 4), "bias": (4,)}, seed, float) for seed in range(2)]


def stack():
    return {"ScanBlock_0": jax.tree.map(lambda *x: jnp.stack(x), *start())}


def unstack(params):
    return [jax.tree.map(lambda x, k=k: x[k], params["ScanBlock_0"]) for k in range(2)]


@each_method
def test_the_layout_changes_no_step(method, x64):
    usual = train(method(), start(), list)[0]
    turned = [
        {"weight": p["kernel"].transpose(2, 0, 1), "bias": p["bias"][:, None, None]}
        for p in start()
    ]

    def back(params):
        return [
            {"kernel": p["weight"].transpose(1, 2, 0), "bias": p["bias"][:, 0, 0]} for p in params
        ]

    chex.assert_trees_all_close(train(method(), turned, back)[0], usual, atol=1e-5)
    chex.assert_trees_all_close(train(method(), stack(), unstack)[0], usual, atol=1e-5)


def test_an_override_names_a_stack_that_cannot_be_told():
    params = {"blocks": {"w": jnp.ones((5, 8, 3))}, "head": jnp.ones((2, 8, 3))}
    stacks = {"blocks": LayerAxes(stacked=0), "head": None}
    for axes in (stacks, lambda _: stacks):
        assert [x.shape for x in to_layers(params, Layout.of(axes))] == [(8, 3)] * 5 + [(16, 3)]


@pytest.mark.parametrize(
    ("axes", "message"),
    [({"v": LayerAxes()}, "not in params"), (LayerAxes(3), r"\['w'\]"), (0, "must hold")],
)
def test_a_bad_override_is_named(axes, message):
    with pytest.raises(ValueError, match=message):
        optax_lbfgs.whitened_lbfgs(0.1, layer_axes=axes).init({"w": jnp.ones((2, 2))})


@each_method
def test_an_old_state_restarts_only_the_factors_whose_axes_changed(method):
    """`LayerAxes()` gives the axes of format 1."""
    params = stack() | {"other": jnp.ones((3, 2))}
    old = serialization.to_state_dict(train(method(layer_axes=LayerAxes()), params, unstack)[1])
    old.get("0", {}).pop("peaks", None)
    kept = optax_lbfgs.upgrade_state(old, method(layer_axes=LayerAxes()).init(params))
    with pytest.warns(UserWarning, match="ScanBlock_0") as caught:
        new = optax_lbfgs.upgrade_state(old, method().init(params))
    assert "other" not in str(caught[0].message).partition("start again")[0]
    chex.assert_trees_all_equal(optax_lbfgs.diagnostics(new), optax_lbfgs.diagnostics(kept))
    updates = method().update(params, new, params)[0]
    assert np.isfinite(optax.tree.norm(updates))
