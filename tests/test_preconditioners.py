"""Shampoo and SOAP against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_lbfgs
from tests.literal import kronecker as literal
from tests.support import random_tree

pytestmark = pytest.mark.usefixtures("x64")


def compare(tx, shapes, twins, weight_decay):
    params = random_tree(shapes, 99, jnp.float64)
    state, update = tx.init(params), jax.jit(tx.update)
    for seed in range(14):
        grads = random_tree(shapes, seed, jnp.float64)
        updates, state = update(grads, state, params)
        for key, twin in twins.items():
            direction = twin.step(np.asarray(grads[key]))
            expected = -0.1 * (direction + direction.any() * weight_decay * params[key])
            np.testing.assert_allclose(updates[key], expected, atol=1e-8, err_msg=key)


@pytest.mark.parametrize(("longest", "fold"), [(1024, False), (4, False), (12, True)])
def test_shampoo(longest, fold):
    shapes = {"matrix": (5, 7), "kernel": (2, 3, 1, 4), "bias": (5,), "gain": ()}
    settings = {"max_preconditioner_dim": longest, "fold": fold, "matrix_eps": 1e-4}
    tx = optax_lbfgs.shampoo(0.1, update_frequency=4, weight_decay=0.3, **settings)
    twins = {key: literal.Shampoo(shape, 4, longest, fold, 1e-4) for key, shape in shapes.items()}
    compare(tx, shapes, twins, 0.3)


@pytest.mark.parametrize(
    ("name", "shape", "axes", "folded"),
    [
        ("weight", (64, 64, 3, 3), None, [64, 576]),
        ("kernel", (3, 3, 64, 64), None, [576, 64]),
        ("kernel", (3, 3, 16, 32), optax_lbfgs.LayerAxes(outputs=0), [9, 512]),
        ("kernel", (32, 32), None, [1024]),
    ],
)
def test_shampoo_folds_as_in_pytorch_s_layout(name, shape, axes, folded):
    tx = optax_lbfgs.shampoo(0.1, fold=True, layer_axes=axes)
    state = jax.eval_shape(tx.init, {name: jnp.zeros(shape)})
    assert [len(x) for x in jax.tree.leaves(state[0].factors)[::2]] == folded


def test_soap():
    # Every factor has full rank from the first gradient, so its eigenvectors are unique.
    shapes = {"matrix": (5, 5), "kernel": (2, 3, 4), "one-sided": (9, 4), "bias": (5,), "gain": ()}
    tx = optax_lbfgs.soap(0.1, update_frequency=3, max_preconditioner_dim=6, weight_decay=0.3)
    compare(tx, shapes, {key: literal.Soap(shape, 3, 6) for key, shape in shapes.items()}, 0.3)


@pytest.mark.parametrize("factory", [optax_lbfgs.shampoo, optax_lbfgs.soap])
def test_default_settings_solve_a_rotated_bowl_with_dead_entries(factory):
    rotation = np.linalg.qr(np.random.default_rng(0).standard_normal((12, 12)))[0]
    inputs = jnp.asarray(np.logspace(0, -2, 12)[:, None] * rotation, jnp.float32)

    def loss(w):
        return jnp.sum((inputs @ (w[:12, :5] - 1)) ** 2)

    tx, w = factory(lambda count: 0.1 * (1 - count / 400)), jnp.zeros((15, 6), jnp.float32)

    def step(carry, _):
        updates, state = tx.update(jax.grad(loss)(carry[0]), carry[1], carry[0])
        return (carry[0] + updates, state), None

    assert loss(jax.lax.scan(step, (w, tx.init(w)), length=400)[0][0]) < 1e-3 * loss(w)


@pytest.mark.parametrize("factory", [optax_lbfgs.shampoo, optax_lbfgs.soap])
@pytest.mark.parametrize(
    "change",
    [{"b1": 1}, {"b2": -1}, {"eps": 0}, {"update_frequency": 0}, {"max_preconditioner_dim": 10**6}],
    ids=lambda change: next(iter(change)),
)
def test_a_bad_setting_is_named(factory, change):
    with pytest.raises(ValueError, match=next(iter(change))):
        factory(0.1, **change)
