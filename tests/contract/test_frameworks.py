"""Flax and Equinox, for the whole table. tests/test_docs.py runs the documented recipes."""

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import linen as nn
from flax import nnx
from jax.sharding import PartitionSpec as P

from tests.contract.table import RELATIVES, assert_learned, train
from tests.contract.test_sharding import make_mesh

pytestmark = pytest.mark.thorough(*RELATIVES)

INPUTS = jnp.sin(jnp.arange(64.0 * 8).reshape(64, 8) ** 2)
TARGETS = jnp.tile(INPUTS, 2)


def error(outputs):
    return jnp.mean(jnp.sum((outputs - TARGETS) ** 2, 1))


def assert_fitted(outputs, state):
    assert error(outputs) < 0.02 * error(0)
    assert_learned(state)


def test_linen_boxes_name_the_history_axis(history_entry):
    model = nn.Dense(16, kernel_init=nn.with_partitioning(nn.initializers.normal(), (None, "b")))
    params = model.init(jax.random.key(0), INPUTS)
    params, state = train(history_entry(), params, 60, lambda p: error(model.apply(p, INPUTS)))
    assert_fitted(model.apply(params, INPUTS), state)
    specs = nn.get_partition_spec(optax.tree.get(state, "pairs"))
    assert specs["params"]["kernel"] == P(None, None, "b")


@pytest.mark.thorough("automatic")
@pytest.mark.parametrize("mode", ["automatic", "explicit"])
def test_an_nnx_optimizer_on_a_mesh(sharded_entry, mode):
    @nnx.jit
    def step(model, optimizer):
        graph = nnx.graphdef(model)
        value, grads = nnx.value_and_grad(lambda model: error(model(INPUTS)))(model)
        optimizer.update(
            model,
            grads,
            value=value,
            grad=grads,
            value_fn=lambda p: error(nnx.merge(graph, p)(INPUTS)),
        )

    with jax.set_mesh(make_mesh(mode)):
        metadata = {"out_sharding": (None, "b")}
        model = nnx.Linear(8, 16, kernel_metadata=metadata, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, sharded_entry(), wrt=nnx.Param)
        for _ in range(60):
            step(model, optimizer)
            # Virtual devices can deadlock when many steps with collectives are queued at once.
            jax.block_until_ready(nnx.state(model))
        assert_fitted(model(INPUTS), optimizer)
        rows = optax.tree.get(nnx.as_pure(optimizer.opt_state), sharded_entry.buffer)["kernel"]
        assert rows.addressable_shards[0].data.shape == (*rows.shape[:-1], 4)


def test_an_equinox_model(entry):
    model = eqx.nn.MLP(8, 16, 32, 1, jnp.tanh, key=jax.random.key(0))
    params, static = eqx.partition(model, eqx.is_inexact_array)

    def outputs(params):
        return jax.vmap(eqx.combine(params, static))(INPUTS)

    params, state = train(
        entry(learning_rate=entry.settings["learning_rate"] / 4),
        params,
        400,
        lambda p: error(outputs(p)),
    )
    assert_fitted(outputs(params), state)
    with pytest.raises(ValueError, match=r"eqx\.filter"):
        entry().init(model)
