"""Arguments of `init` and `update`, good and bad."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_lbfgs
from tests.contract.table import RELATIVES, assert_trained, bowl, scan, start, step, train


@pytest.mark.thorough(*RELATIVES)
def test_unknown_keywords_are_ignored(entry):
    assert isinstance(entry(), optax.GradientTransformationExtraArgs)
    chex.assert_trees_all_equal(train(entry(), start(), colour=3.0), train(entry(), start()))


@pytest.mark.thorough(*RELATIVES)
def test_it_trains_outside_jit_from_numpy_and_python_numbers(entry):
    params = jax.tree.map(np.asarray, start()) | {"gain": 1.0}
    tx = entry()
    state = tx.init(params)
    for _ in range(2):
        params, state = step(tx, params, state)
    assert_trained(*scan(tx, params, state))


def test_missing_params_are_named(entry):
    with pytest.raises(ValueError, match=r"update\(grads, state, params\)"):
        entry().update(start(), entry().init(start()), value_fn=bowl)


def test_a_missing_loss_is_named(loss_entry):
    with pytest.raises(ValueError, match=r"value_fn=.*TrainState"):
        loss_entry().update(start(), loss_entry().init(start()), params=start())


def test_the_loss_gets_the_keywords_that_it_names(loss_entry):
    tx, params = loss_entry(), start()
    state = tx.init(params)
    for _ in range(2):
        grads = jax.grad(lambda p: 3 * bowl(p))(params)
        last = state
        updates, state = tx.update(
            grads,
            state,
            params,
            value=3 * bowl(params),
            grad=grads,
            value_fn=lambda p, weight: weight * bowl(p),
            weight=3.0,
            other=1,
        )
        before, params = params, optax.apply_updates(params, updates)
    expected = step(tx, before, last, lambda p: 3 * bowl(p))[0]
    chex.assert_trees_all_close(params, expected, atol=1e-5)


@pytest.mark.parametrize("size", [0, -1, 2.0, 10**6])
def test_a_bad_history_size_is_named(history_entry, size):
    with pytest.raises(ValueError, match=history_entry.size_name):
        history_entry(**{history_entry.size_name: size})


@pytest.mark.parametrize("leaf", [jnp.arange(3), np.ones(2, bool), 3, jax.nn.relu])
def test_parameters_that_cannot_be_trained_are_named(entry, leaf):
    with pytest.raises(ValueError, match=r"params\['odd'\].*integer"):
        entry().init(start() | {"odd": leaf})


def test_a_gradient_of_another_shape_is_named(entry):
    grads = start() | {"bias": jnp.ones(1)}
    with pytest.raises(ValueError, match=r"params\['bias'\] has shape \(16,\)"):
        entry().update(grads, entry().init(start()), start(), value_fn=bowl)


def test_no_field_shadows_one_that_optax_looks_up(entry):
    # A line-search optimizer has its own count and learning_rate, as optax.lbfgs has.
    tx = entry() if entry.searches else optax.chain(entry(), optax.scale_by_schedule(lambda _: 1))
    _, state = train(tx, start(), steps=3)
    assert optax.tree.get(state, "count") == 3
    assert (optax.tree.get(state, "learning_rate") is not None) == entry.searches
    assert jax.jit(optax_lbfgs.diagnostics)(state).steps_skipped == 0
