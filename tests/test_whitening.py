"""`whitened_lbfgs` against dense matrices, and against what it promises."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_lbfgs
from optax_lbfgs._kronecker import roots
from tests.literal import whitening as literal
from tests.support import all_finite


def draw(random, shape, dtype):
    values = random.standard_normal((2, *shape))
    return (values[0] + 1j * values[1] if dtype is complex else values[0]).astype(dtype)


@pytest.mark.parametrize("dtype", [float, complex])
def test_it_matches_dense_matrices(dtype, x64, monkeypatch):
    """Two layers share a shape, two have a long axis, and one is a kernel with its bias."""
    monkeypatch.setattr(roots, "_ACCURACY", 1 - 1e-12)
    shapes, random = [(4, 3), (4, 3), (20, 3), (1, 19), (6, 2)], np.random.default_rng(0)
    tx = optax_lbfgs.whitened_lbfgs(1.0, rank=2, update_frequency=3, eps=0.3)
    twin = literal.Whitening(shapes, 2, 3, 0.3)

    def tree(layers):
        dense = {"kernel": layers[4][:5].reshape(1, 5, 2), "bias": layers[4][5]}
        return [*layers[:3], layers[3][0], dense]

    state, update = tx.init(tree([np.zeros(shape, dtype) for shape in shapes])), jax.jit(tx.update)
    for _ in range(100):
        xs = [draw(random, shape, dtype) for shape in shapes]
        gs = [np.cumsum(x + draw(random, x.shape, dtype), 0) for x in xs]
        gs[0] = gs[0] * np.outer([1, 30, 1, 1], [1, 1, 20])
        updates, state = update(tree(gs), state, tree(xs))
        expected = tree(twin.direction(xs, gs))
        jax.tree.map(lambda a, b: np.testing.assert_allclose(-a, b, atol=1e-7), updates, expected)
    assert optax_lbfgs.diagnostics(state).pairs_accepted == 33
    assert np.ptp(twin.log_scales) > 0.5


@pytest.mark.parametrize("most_trace", [8, 400, 100_000])
@pytest.mark.parametrize("decades", [0, 2, 12])
def test_an_inverse_root_is_as_accurate_as_it_says(most_trace, decades):
    vectors = np.linalg.qr(np.random.default_rng(0).standard_normal((8, 8)))[0]
    values = np.logspace(0, -decades, 8)
    values *= most_trace / values.sum()
    matrix = jnp.asarray(vectors * values @ vectors.T)
    found = np.diag(vectors.T @ roots.inverse_root(matrix, most_trace) @ vectors)
    # Rounding the matrix to float32 moves its eigenvalues by this share of the damping.
    rounding = 1e-7 * values[0] / roots.DAMPING
    np.testing.assert_allclose(found, (values + roots.DAMPING) ** -0.5, rtol=0.015 + rounding)


@pytest.mark.parametrize("shape", [(785, 16), (1201, 32), (9001, 2), (300, 64)], ids=str)
@pytest.mark.parametrize("dtype", [float, complex])
def test_qr_in_blocks_is_a_qr(shape, dtype, x64):
    matrix = draw(np.random.default_rng(0), shape, dtype) * np.logspace(0, -8, shape[1])[None]
    matrix[: shape[0] // 2] = 0
    q, r = roots.tall_qr(jnp.asarray(matrix))
    np.testing.assert_allclose(q.conj().T @ q, np.eye(shape[1]), atol=1e-12)
    np.testing.assert_allclose(q @ np.triu(r), matrix, atol=1e-12)


@pytest.mark.parametrize("kind", ["zero", "constant", "one_row", "noise"])
@pytest.mark.parametrize(("shape", "rank"), [((50_000, 4), 16), ((200_000,), None)])
def test_a_very_long_axis_descends(kind, shape, rank):
    x = jnp.zeros(shape)
    gradient = {
        "zero": x,
        "constant": x + 1,
        "one_row": x.at[7].set(1),
        "noise": jax.random.normal(jax.random.key(0), x.shape),
    }[kind]
    tx = optax_lbfgs.whitened_lbfgs(1.0, rank=rank)
    state, update = tx.init(x), jax.jit(tx.update)
    for _ in range(8):
        updates, state = update(gradient, state, x)
        assert all_finite((updates, state))
        assert jnp.vdot(updates, gradient) < 0 or (kind == "zero" and not updates.any())


@pytest.mark.parametrize("shape", [(200_000,), (50_000, 3), (16, 50_000), (2000, 2000)], ids=str)
def test_the_state_of_a_long_layer_is_in_proportion_to_it(shape):
    x = jax.ShapeDtypeStruct(shape, jnp.float32)
    state = jax.eval_shape(optax_lbfgs.whitened_lbfgs(1.0).init, x)
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) < 12.1 * x.size


def test_a_vector_of_correlated_features_gains_from_its_default_rank():
    keys = jax.random.split(jax.random.key(0), 3)
    mixing = jax.random.normal(keys[0], (32, 2000)) / jnp.arange(1.0, 33)[:, None]
    inputs = jax.random.normal(keys[1], (300, 32, 32))
    best = jax.random.normal(keys[2], (2000,)) / 45

    def loss(w, x):
        return jnp.mean((x @ (mixing @ (w - best))) ** 2)

    def end(rank):
        tx = optax_lbfgs.whitened_lbfgs(optax.cosine_decay_schedule(0.002, 300), rank=rank)

        def step(carry, x):
            updates, state = tx.update(jax.grad(loss)(carry[0], x), carry[1], carry[0])
            return (carry[0] + updates, state), None

        return loss(jax.lax.scan(step, (0 * best, tx.init(best)), inputs)[0][0], inputs)

    assert end(None) < end(1) / 2


def final(tx, scale):
    inputs = jax.random.normal(jax.random.key(0), (300, 32, 6)) * jnp.logspace(0, -1, 6)[None, None]

    def step(carry, x):
        grads = jax.grad(lambda w: scale * jnp.mean(jnp.tanh(x @ (w - 1)) ** 2))(carry[0])
        updates, state = tx.update(grads, carry[1], carry[0])
        return (carry[0] + updates, state), None

    w = jax.random.normal(jax.random.key(1), (6, 6))
    return jax.lax.scan(step, (w, tx.init(w)), inputs)[0][0]


@pytest.mark.parametrize("history_size", [None, 2])
def test_the_scale_of_the_loss_does_not_matter(history_size):
    schedule = optax.cosine_decay_schedule(0.2, 300)
    ends = [
        final(
            optax_lbfgs.whitened_lbfgs(schedule, history_size=history_size, eps=1e-8 * scale), scale
        )
        for scale in (1.0, 2.0**-30)
    ]
    np.testing.assert_allclose(*ends, atol=1e-6)
    assert jnp.abs(ends[0] - 1).max() < 0.01


def test_pairs_lengthen_the_step_of_the_layer_that_has_further_to_go():
    tx, x = optax_lbfgs.whitened_lbfgs(0.01), {"far": jnp.full(3, 9.0), "near": jnp.full(3, 0.01)}
    state, update = tx.init(x), jax.jit(tx.update)
    for _ in range(100):
        updates, state = update(x, state, x)
        x = optax.apply_updates(x, updates)
    assert literal.rms(updates["far"]) == pytest.approx(0.004 * np.exp(0.8), rel=1e-3)
    assert literal.rms(updates["near"]) == pytest.approx(0.004 * np.exp(-0.8), rel=1e-3)


def test_a_step_stays_bounded_when_the_gradients_grow():
    tx = optax_lbfgs.whitened_lbfgs(0.01, update_frequency=5, history_size=2)
    x = jnp.ones((3, 3)) + jnp.eye(3)
    state, update = tx.init(x), jax.jit(tx.update)
    for _ in range(40):
        updates, state = update(x, state, x)
        x += updates
    assert optax_lbfgs.diagnostics(state).pairs_in_use == 2
    assert jnp.linalg.norm(update(1e9 * x, state, x)[0]) < 3 * jnp.linalg.norm(updates)


@pytest.mark.parametrize("history_size", [None, 2])
def test_weight_decay_is_decoupled_and_skipped_with_its_step(history_size):
    x = jnp.arange(6.0).reshape(2, 3)
    plain, decayed = (
        optax_lbfgs.whitened_lbfgs(0.1, weight_decay=decay, history_size=history_size)
        for decay in (0.0, 0.3)
    )
    first, second = (tx.update(jnp.cos(x), tx.init(x), x)[0] for tx in (plain, decayed))
    np.testing.assert_allclose(second - first, -0.03 * x, atol=1e-6)
    assert not decayed.update(jnp.nan * x, decayed.init(x), x)[0].any()


@pytest.mark.parametrize(
    "setting",
    [{"rank": 0}, {"momentum": 1}, {"eps": 0}, {"weight_decay": -1}, {"history_dtype": "bfloat16"}],
    ids=str,
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        optax_lbfgs.whitened_lbfgs(0.01, **setting)
