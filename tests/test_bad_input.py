"""Settings particular to one optimizer. tests/contract has what all of them must refuse."""

import jax.numpy as jnp
import optax
import pytest

import optax_lbfgs


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("update_frequency", value) for value in (0, -1, 2.5, 10**9, None, "5")),
        *(("momentum", value) for value in (1, 1.5, -0.1, float("nan"), None, (0.9, 0.99))),
        *(("cautious_threshold", value) for value in (-1, float("inf"))),
        *(("cosine_threshold", value) for value in (-0.1, 1)),
        *(("history_dtype", value) for value in (jnp.int8, "complex64", "half-ish")),
        ("max_consecutive_skips", -1),
        ("learning_rate", -1.0),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        optax_lbfgs.stochastic_lbfgs(**{"learning_rate": 1.0, name: value})


@pytest.mark.parametrize("window", [3, 5])
def test_a_state_with_another_window_is_refused(window):
    x = jnp.ones(2)
    state = optax_lbfgs.stochastic_lbfgs(1.0, update_frequency=4).init(x)
    with pytest.raises(ValueError, match=f"update_frequency={window}.*update_frequency=4"):
        optax_lbfgs.stochastic_lbfgs(1.0, update_frequency=window).update(x, state, x)


def test_a_momentum_rounded_to_one_names_hyperparam_dtype():
    tx = optax.inject_hyperparams(optax_lbfgs.stochastic_lbfgs)(1.0, momentum=0.999)
    with pytest.raises(ValueError, match="hyperparam_dtype"):
        tx.init(jnp.ones(2, jnp.bfloat16))


def test_a_history_dtype_taken_for_a_schedule_names_the_fix():
    inject, x = optax.inject_hyperparams(optax_lbfgs.stochastic_lbfgs), jnp.ones(2)
    with pytest.raises(ValueError, match="static_args"):
        inject(1.0, history_dtype=jnp.bfloat16).init(x)
    state = inject(1.0, history_dtype="bfloat16").init(x)
    assert optax.tree.get(state, "pairs").dtype == jnp.bfloat16


def test_diagnostics_needs_exactly_one_optimizer():
    x = jnp.ones(2)
    with pytest.raises(ValueError, match="no state"):
        optax_lbfgs.diagnostics(optax.adam(1.0).init(x))
    state = optax_lbfgs.cautious_lbfgs(1.0).init(x)
    with pytest.raises(ValueError, match=r"several.*state\['a'\].*state\['b'\]"):
        optax_lbfgs.diagnostics({"a": state, "b": state})
