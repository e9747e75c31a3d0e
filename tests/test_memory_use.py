"""The size of the state, and what a compiled step copies."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_lbfgs

SHAPES = [(300, 200), (3, 3, 64, 64), (50_000,), (40, 50), (64,)]
PARAMS = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in SHAPES]
WEIGHTS = sum(leaf.size for leaf in PARAMS)


@pytest.mark.parametrize(("history", "window"), [(1, 1), (5, 500), (50, 10_000)])
def test_the_state_holds_2h_plus_5_vectors(history, window):
    tx = optax_lbfgs.stochastic_lbfgs(1.0, history_size=history, update_frequency=window)
    numbers = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(tx.init, PARAMS)))
    assert 0 <= numbers - (2 * history + 5) * WEIGHTS - window <= 2 * history**2 + history + 16


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the bounds are for XLA's CPU backend")
@pytest.mark.parametrize("optimizer", [optax_lbfgs.stochastic_lbfgs, optax_lbfgs.cautious_lbfgs])
@pytest.mark.parametrize(("history", "dtype"), [(6, None), (25, None), (6, "bfloat16")])
def test_a_step_copies_no_history(optimizer, history, dtype):
    tx = optimizer(1.0, history_size=history, history_dtype=dtype)

    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = jax.eval_shape(tx.init, PARAMS)
    compiled = jax.jit(step, donate_argnums=(0, 1)).lower(PARAMS, state, PARAMS).compile()
    copied = re.findall(r"\[([\d,]+)\]\S* copy\(", compiled.as_text())
    assert "300,200" in copied, "the pattern must find the copy of the iterate"
    assert not [shape for shape in copied if shape.startswith(f"{2 * history},")]
    assert compiled.memory_analysis().temp_size_in_bytes < 4.5 * 4 * WEIGHTS
