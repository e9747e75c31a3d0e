"""Types of leaves, and gradients that would break a plain L-BFGS."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optax_lbfgs
from tests.contract.table import RELATIVES, STEPS, assert_trained, bowl, scan, start, step, train
from tests.literal import thesis as literal
from tests.support import all_finite, flat

pytestmark = pytest.mark.thorough(*RELATIVES)

DTYPES = ["float64", "float32", "bfloat16", "float16", "complex64", "complex128"]


@pytest.mark.parametrize("dtype", DTYPES[:-1])  # The next test has complex128 too.
def test_each_dtype(entry, dtype, x64, strict):
    assert_trained(*train(entry(), start(dtype)))


def test_mixed_scalar_and_empty_leaves(entry, x64, strict):
    params = {dtype: start(dtype)["bias"] for dtype in DTYPES}
    params |= {"scalar": jnp.asarray(2.0), "empty": jnp.zeros((0, 3)), "none": None}
    trained, state = train(entry(), params)
    assert_trained(trained, state, params)
    assert trained["empty"].shape == (0, 3)
    if entry.searches:  # optax.value_and_grad_from_state needs a `grad` just like the parameters.
        state = optax.tree.set(state, grad=None)
    assert all(leaf.size for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize(("param", "grad"), [("bfloat16", "float32"), ("float32", "bfloat16")])
def test_updates_have_the_gradient_s_dtype(entry, param, grad, strict):
    state = entry().init(start(param))
    updates, after = entry().update(
        start(grad), state, start(param), value=bowl(start(param)), grad=start(grad), value_fn=bowl
    )
    chex.assert_trees_all_equal_dtypes((updates, after), (start(grad), state))


def test_complex_leaves_act_as_pairs_of_reals(entry, x64):
    def loss(z):
        return jnp.sum(jnp.abs(z) ** 2) + jnp.abs(z[0] - 1j * z[1]) ** 2

    z, _ = train(entry(), jnp.array([1 + 1j, 2 + 2j]), 12, loss)
    parts, _ = train(entry(), jnp.array([[1.0, 2], [1, 2]]), 12, lambda p: loss(p[0] + 1j * p[1]))
    assert loss(train(entry(), z, 200, loss)[0]) < 1e-20
    if not entry.normalises:  # There the two parts share one modulus.
        np.testing.assert_allclose(z, parts[0] + 1j * parts[1], atol=1e-9)


def test_a_bfloat16_history(history_entry, strict):
    params, state = train(history_entry(history_dtype="bfloat16"), start())
    assert_trained(params, state)
    assert optax.tree.dtype(optax.tree.get(state, "pairs")) == jnp.bfloat16
    chex.assert_trees_all_close(params, train(history_entry(), start())[0], atol=0.02)


def test_float16_with_tiny_curvature(scalar_entry):
    params = jnp.full(4, 2e-3, jnp.float16)
    params, state = train(
        scalar_entry(), params, 8, lambda x: jnp.sum(x.astype(jnp.float32) ** 2) / 2
    )
    report = optax_lbfgs.diagnostics(state)
    assert 0 < report.last_curvature < 1e-5
    assert report.pairs_accepted > 0
    assert all_finite((params, state))


@pytest.mark.usefixtures("secant_entry")
def test_negative_curvature_is_skipped_and_descent_goes_on(fixed_step_entry):
    x, state = train(fixed_step_entry(), jnp.asarray(0.1), 4, jnp.cos)
    report = optax_lbfgs.diagnostics(state)
    assert (report.pairs_accepted, report.pairs_rejected > 0) == (0, True)
    assert 0.1 < x < step(fixed_step_entry(), x, state, jnp.cos)[0]


def test_stepping_on_after_convergence(entry):
    def loss(params):
        return bowl(jax.tree.map(lambda x: x - 1 / 3, params))

    handed_over, _ = train(optax.adam(0.1), start(), 200, loss)
    params, state = train(entry(), handed_over, 3000, loss)
    assert all_finite((params, state))
    assert loss(params) <= loss(handed_over)


@pytest.fixture(scope="module")
def scaled_step(entry):
    """A step on the bowl times a factor."""
    return jax.jit(lambda p, s, factor: step(entry(), p, s, lambda p: factor * bowl(p)))


@pytest.mark.parametrize("factor", [np.nan, np.inf, 1e30])
@pytest.mark.parametrize("when", [0, 3, 6])
def test_an_isolated_bad_gradient_spoils_nothing(entry, scaled_step, factor, when):
    def run(factors):
        carry = start(), entry().init(start())
        for value in factors:
            carry = scaled_step(*carry, value)
        return carry

    params, state = run([1.0] * when + [factor] + [1.0] * (STEPS - when))
    assert optax_lbfgs.diagnostics(state).steps_skipped == 1
    state = optax.tree.set(state, total=jnp.int32(0))
    clean_params, clean = run([1.0] * STEPS)
    if entry.searches:  # Their own counts include the skipped step.
        state, clean = state.direction, clean.direction
    chex.assert_trees_all_equal((params, state), (clean_params, clean))


@pytest.mark.parametrize("limit", [0, 10])
def test_a_run_of_bad_gradients_fails_visibly(entry, limit):
    tx = entry() if limit == 10 else entry(max_consecutive_skips=limit)
    params, state = train(tx, start(), limit, lambda p: jnp.nan * bowl(p))
    chex.assert_trees_all_equal(params, start())
    assert not optax_lbfgs.diagnostics(state).diverged
    params, state = step(tx, params, state, lambda p: jnp.nan * bowl(p))
    report = optax_lbfgs.diagnostics(state)
    assert np.isnan(flat(params)).all()
    assert (report.diverged, report.consecutive_skips) == (True, limit + 1)


def test_a_finite_spike_does_not_freeze_a_clipped_run(entry):
    tx = optax.chain(optax.clip_by_global_norm(1.0), entry())
    params, state = step(tx, *train(tx, start(), 1), lambda p: 1e15 * bowl(p))
    assert_trained(*scan(tx, params, state, 1000))


def test_a_diverging_run_does_not_freeze(fixed_step_entry):
    params, state = train(fixed_step_entry(), start(), 400, lambda p: -bowl(p))
    if fixed_step_entry.normalises:  # Its steps are bounded, so it only drifts.
        assert bowl(scan(fixed_step_entry(), params, state, 400, lambda p: -bowl(p))[0]) > 2 * bowl(
            params
        )
    else:
        assert optax_lbfgs.diagnostics(state).diverged
        assert np.isnan(flat(params)).all()


FACTORS = [1.0, 1.0, 0.0, -1.0, 1e30, -1e30, 1e-30, 1e15, 1e-15, np.nan, np.inf]
HOSTILE = st.lists(st.tuples(st.sampled_from(FACTORS), st.integers(0, 3)), min_size=1, max_size=40)


@functools.cache
def hostile_step(entry, clip):
    """A step on a multiple of a bowl with one of four centres. Repeats give y = 0 or s = 0."""
    tx = entry(max_consecutive_skips=100)
    tx = optax.chain(optax.clip_by_global_norm(clip), tx) if clip else tx

    def go(params, state, factor, centre):
        return step(tx, params, state, lambda x: factor * bowl(x - centre))

    return tx, jax.jit(go), jax.jit(functools.partial(scan, tx, steps=5000))


@given(sequence=HOSTILE)
def test_hostile_gradients_leave_the_state_finite_and_h_positive_definite(entry, sequence):
    tx, go, _ = hostile_step(entry, None)
    x = start()["kernel"][:2, :2]
    state = tx.init(x)
    for factor, centre in sequence:
        x, state = go(x, state, factor, centre)
        assert all_finite((x, state.direction if entry.searches else state))
        if entry.size_name is None:
            continue
        rows, rho = (np.asarray(optax.tree.get(state, key), float) for key in ("pairs", "rho"))
        order = np.roll(np.arange(len(rho)), -1 - optax.tree.get(state, "newest"))
        pairs = [(rows[2 * i].ravel(), rows[2 * i + 1].ravel()) for i in order if rho[i]]
        assert all(s @ y > 0 for s, y in pairs)
        assert optax_lbfgs.diagnostics(state).initial_scale > 0
        assert literal.is_positive_definite(pairs, x.size)


@given(sequence=HOSTILE)
def test_with_clipping_training_recovers_from_hostile_gradients(entry, sequence):
    tx, go, recover = hostile_step(entry, 1.0)
    x = start()["kernel"][:2, :2]
    state = tx.init(x)
    for factor, centre in sequence:
        x, state = go(x, state, factor, centre)
    assert bowl(recover(x, state)[0]) < 1e-3
