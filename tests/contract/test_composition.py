"""Chains and wrappers."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import optax_lbfgs
from tests.contract.table import (
    RELATIVES,
    STEPS,
    assert_learned,
    assert_trained,
    bowl,
    start,
    step,
    train,
)

pytestmark = pytest.mark.thorough(*RELATIVES)

LINKS = {
    "clip": lambda: optax.clip_by_global_norm(8.0),
    "decay": lambda: optax.add_decayed_weights(-1e-3),
}
FROZEN_BIAS = {"kernel": True, "bias": False, "gain": True}


@pytest.mark.parametrize("link", LINKS)
@pytest.mark.parametrize("order", [1, -1], ids=["before", "after"])
def test_chain(entry, link, order):
    assert_trained(*train(optax.chain(*[LINKS[link](), entry()][::order]), start(), 2 * STEPS))


def test_s_is_a_difference_of_parameters_whatever_follows(secant_entry):
    def curvature_two(x):
        return jnp.sum(x**2)

    _, state = train(optax.chain(secant_entry(), optax.scale(0.1)), jnp.ones(3), 8, curvature_two)
    assert optax_lbfgs.diagnostics(state).initial_scale == pytest.approx(0.5, rel=1e-4)


@pytest.mark.parametrize("wrapper", ["decay", "clip", "trace", "accumulate"])
@pytest.mark.parametrize("pass_grad", [False, True])
@pytest.mark.usefixtures("fixed_step_entry")
def test_nothing_ahead_bends_same_batch_curvature(loss_entry, wrapper, pass_grad):
    ours = loss_entry(learning_rate=0.01)
    tx = {
        "decay": optax.chain(optax.add_decayed_weights(10.0), ours),
        "clip": optax.chain(optax.clip_by_global_norm(0.1), ours),
        "trace": optax.chain(optax.trace(0.9), ours),
        "accumulate": optax.MultiSteps(ours, 3),
    }[wrapper]

    @jax.jit
    def noisy_step(x, state, target):
        def loss(x):
            return jnp.sum((x - target) ** 2) / 2

        grads = jax.grad(loss)(x)
        extra = {"grad": grads} if pass_grad else {}
        updates, state = tx.update(grads, state, x, value_fn=loss, **extra)
        return x + updates, state

    x = jnp.ones(4)
    state = tx.init(x)
    for target in 3 * jax.random.normal(jax.random.key(0), (12, 4)):
        x, state = noisy_step(x, state, target)
    report = optax_lbfgs.diagnostics(state)
    windows = (4 if wrapper == "accumulate" else 12) // loss_entry.settings.get(
        "update_frequency", 1
    )
    assert (report.pairs_accepted, report.pairs_rejected) == (windows - 1, 0)
    assert report.initial_scale == pytest.approx(1, rel=1e-2)


def test_a_schedule(entry):
    rate = entry.settings["learning_rate"]
    schedule = optax.piecewise_constant_schedule(rate, {3: 0.0})
    stopped = train(entry(learning_rate=schedule), start())[0]
    chex.assert_trees_all_close(stopped, train(entry(), start(), 3)[0], atol=1e-5)


@pytest.mark.thorough("complex64")
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.complex64])
def test_inject_hyperparams(entry, dtype):
    tx = optax.inject_hyperparams(entry.factory)(**entry.settings)
    params, state = train(tx, start(dtype))
    chex.assert_trees_all_close(params, train(entry(), start(dtype))[0], atol=1e-4)
    state.hyperparams["learning_rate"] *= 0
    chex.assert_trees_all_equal(step(tx, params, state)[0], params)


def test_a_traced_init_names_static_args(history_entry):
    with pytest.raises(ValueError, match="static_args"):
        jax.jit(optax.inject_hyperparams(history_entry.factory)(**history_entry.settings).init)(
            start()
        )
    sizes = {history_entry.size_name, "update_frequency"} & set(history_entry.settings)
    tx = optax.inject_hyperparams(history_entry.factory, static_args=sizes)(
        **history_entry.settings
    )
    chex.assert_trees_all_equal(jax.jit(tx.init)(start()), tx.init(start()))


def test_multi_steps_equals_fewer_whole_steps(entry):
    tx = optax.MultiSteps(entry(), 3, should_skip_update_fn=optax.skip_not_finite)
    params, state = train(tx, start(), 3 * STEPS)
    chex.assert_trees_all_close(params, train(entry(), start())[0], atol=1e-4)
    assert_trained(params, state)


def test_apply_if_finite(entry):
    tx = optax.apply_if_finite(entry(), 3)
    params, state = train(tx, start())
    assert_trained(params, state)
    after, spoiled = step(tx, params, state, lambda p: jnp.nan * bowl(p))
    chex.assert_trees_all_equal((after, spoiled.inner_state), (params, state.inner_state))


def coupled(params):
    return bowl(params) + jnp.sum((params["kernel"][0] - params["bias"]) ** 2)


def freeze_bias(how, tx):
    if how == "masked":
        frozen = jax.tree.map(lambda trained: not trained, FROZEN_BIAS)
        return optax.chain(optax.masked(tx, FROZEN_BIAS), optax.masked(optax.set_to_zero(), frozen))
    labels = jax.tree.map(str, FROZEN_BIAS)
    return optax.partition({"True": tx, "False": optax.set_to_zero()}, labels)


@pytest.mark.parametrize("how", ["masked", "partition"])
def test_frozen_parameters(entry, how):
    params = start()
    trained, state = train(freeze_bias(how, entry()), params, loss=coupled, full_params=params)
    bias = {"bias": params.pop("bias")}
    alone, _ = train(entry(), params, loss=lambda rest: coupled(rest | bias))
    chex.assert_trees_all_close(trained, alone | bias, atol=1e-4)
    assert_learned(state)


@pytest.mark.parametrize("how", ["masked", "partition"])
def test_a_loss_on_a_partial_tree_names_full_params(loss_entry, how):
    with pytest.raises(ValueError, match="full_params=params"):
        train(freeze_bias(how, loss_entry()), start())


def test_an_empty_share_of_the_tree(entry):
    tx = optax.partition({"ours": entry(), "sgd": optax.sgd(0.1)}, dict.fromkeys(start(), "sgd"))
    chex.assert_trees_all_close(train(tx, start())[0], train(optax.sgd(0.1), start())[0], atol=1e-6)


def test_tree_map_params_reaches_the_buffers_alone(entry):
    tx = entry()
    params, state = train(tx, start(), 8)
    wiped = optax.tree_map_params(tx, lambda leaf, param: 0 * leaf * param, state, params)
    chex.assert_trees_all_equal(optax_lbfgs.diagnostics(wiped), optax_lbfgs.diagnostics(state))
    buffer = entry.buffer or "grad"
    assert optax.tree.norm(optax.tree.get(state, buffer)) > 0
    assert optax.tree.norm(optax.tree.get(wiped, buffer)) == 0
