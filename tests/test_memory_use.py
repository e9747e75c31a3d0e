"""The size of the state, and what a compiled step copies and waits for."""

import re

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import optax_lbfgs
from experiments.benchmarks.counts import counts_of
from optax_lbfgs._tree import algebra

SHAPES = [(300, 200), (3, 3, 64, 64), (50_000,), (40, 50), (64,)]
PARAMS = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in SHAPES]
WEIGHTS = sum(leaf.size for leaf in PARAMS)


@pytest.mark.parametrize(("history", "window"), [(1, 1), (5, 500), (50, 10_000)])
def test_the_state_holds_2h_plus_5_vectors(history, window):
    tx = optax_lbfgs.stochastic_lbfgs(1.0, history_size=history, update_frequency=window)
    numbers = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(tx.init, PARAMS)))
    assert 0 <= numbers - (2 * history + 5) * WEIGHTS - window <= 2 * history**2 + history + 16


def compiled_step(tx, like):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    state = jax.eval_shape(tx.init, like)
    return jax.jit(step, donate_argnums=(0, 1)).lower(like, state, like).compile()


@pytest.mark.parametrize(
    ("tx", "branches"),
    [
        (optax.adam(1.0), 0),
        (optax.apply_if_finite(optax.adam(1.0), 1), 1),
        (optax_lbfgs.stochastic_lbfgs(1.0), 1),
        (optax_lbfgs.momentum_lbfgs(1.0), 1),
        (optax_lbfgs.whitened_lbfgs(1.0), 1),
    ],
)
def test_an_ordinary_step_reaches_one_branch(tx, branches):
    counts = counts_of(compiled_step(tx, PARAMS[3:]).as_text())
    assert counts.branches == branches
    assert counts.kernels > 1


def test_an_accelerator_s_way_gives_the_same_steps(monkeypatch):
    def run(stalls):
        monkeypatch.setattr(algebra, "branches_stall", lambda: stalls)
        tx = optax_lbfgs.stochastic_lbfgs(0.1, update_frequency=4)

        def step(carry, noise):
            updates, state = tx.update(carry[0] + noise, carry[1], carry[0])
            return (carry[0] + updates, state), None

        noises = jax.random.normal(jax.random.key(0), (21, 20)).at[9].set(jnp.nan)
        # With `jit` off, neither way can be served from the other's cache.
        with jax.disable_jit():
            return jax.lax.scan(step, (jnp.ones(20), tx.init(jnp.ones(20))), noises)[0]

    ends = run(False)
    assert optax_lbfgs.diagnostics(ends[1]).pairs_accepted > 3
    chex.assert_trees_all_equal(run(True), ends)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="the bounds are for XLA's CPU backend")
@pytest.mark.parametrize("optimizer", [optax_lbfgs.stochastic_lbfgs, optax_lbfgs.cautious_lbfgs])
@pytest.mark.parametrize(("history", "dtype"), [(6, None), (25, None), (6, "bfloat16")])
def test_a_step_copies_no_history(optimizer, history, dtype):
    compiled = compiled_step(optimizer(1.0, history_size=history, history_dtype=dtype), PARAMS)
    copied = re.findall(r"\[([\d,]+)\]\S* copy\(", compiled.as_text())
    assert "300,200" in copied, "the pattern must find the copy of the iterate"
    assert not [shape for shape in copied if shape.startswith(f"{2 * history},")]
    assert compiled.memory_analysis().temp_size_in_bytes < 4.5 * 4 * WEIGHTS
