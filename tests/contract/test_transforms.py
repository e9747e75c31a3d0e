"""JAX's transformations and modes, and lowering for accelerators."""

import functools
import re

import chex
import jax
import jax.numpy as jnp
import pytest

import optax_lbfgs
from tests.contract.table import RELATIVES, STEPS, assert_trained, scan, start, step, train

pytestmark = pytest.mark.usefixtures("strict")


@pytest.mark.thorough(*RELATIVES)
@pytest.mark.parametrize("x64_mode", [False, True])
def test_donation_and_one_trace(entry, x64_mode):
    tx, traces = entry(), []

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def donating(params, state):
        traces.append(None)
        return step(tx, params, state)

    with jax.enable_x64(x64_mode):
        params = start()
        state = tx.init(params)
        report = optax_lbfgs.diagnostics(state)
        leaves = jax.tree.leaves((params, state))
        assert len({leaf.unsafe_buffer_pointer() for leaf in leaves}) == len(leaves)
        types = jax.tree.map(jax.typeof, state)
        for _ in range(STEPS):
            params, state = donating(params, state)
        assert len(traces) == 1
        assert jax.tree.map(jax.typeof, state) == types
        assert_trained(params, state)
        assert report.pairs_accepted == 0, "a report must outlive the donated state"


@pytest.mark.thorough(*RELATIVES)
def test_vmap_over_models_and_learning_rates(entry):
    def run(params, rate):
        tx = entry(learning_rate=rate)
        return scan(tx, params, tx.init(params), 13)

    models = [start(seed=0), start(seed=1), jax.tree.map(jnp.zeros_like, start())]
    rates = jnp.array([1.0, 0.5, 1.0]) * entry.settings["learning_rate"]
    params, state = jax.jit(jax.vmap(run))(jax.tree.map(lambda *x: jnp.stack(x), *models), rates)
    for index, model in enumerate(models):
        alone, own = jax.jit(run)(model, rates[index])
        chex.assert_trees_all_close(jax.tree.map(lambda x, i=index: x[i], params), alone, atol=1e-4)
        expected = optax_lbfgs.diagnostics(own).pairs_in_use
        assert optax_lbfgs.diagnostics(state).pairs_in_use[index] == expected
    if entry.size_name:
        assert list(optax_lbfgs.diagnostics(state).pairs_in_use >= 3) == [True, True, False]


def test_nothing_prints(entry, capfd):
    jax.block_until_ready(train(entry(), start(), loss=lambda p: jnp.nan * p["gain"]))
    assert capfd.readouterr().out == ""


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_lowering_for_accelerators(entry, platform):
    params, tx = start() | {"medium": jnp.ones((32, 32))}, entry()
    if entry.size_name:
        params["large"] = jnp.ones((256, 256))
    export = jax.export.export(jax.jit(functools.partial(step, tx)), platforms=[platform])
    text = export(params, tx.init(params)).mlir_module()
    assert "callback" not in re.sub(r"(?m)^#loc.*", "", text)
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products or entry.name == "nonlinear_cg"  # Its products are sums.
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
