"""Small programs as one kernel. XLA aborts, or fails to compile, on one that does not suit it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optax_lbfgs
from optax_lbfgs._tree.kernel import fused

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="it is for the CPU")
X = np.linspace(0.1, 1, 8192, dtype=np.float32)


def is_one_kernel(function, *arguments):
    return "xla_cpu_small_call" in jax.jit(function).lower(*arguments).as_text()


def costly(x):
    for _ in range(20):
        x = jnp.sin(x) ** x + jnp.tanh(x)
    return x


@pytest.mark.parametrize(
    ("function", "fits"),
    [
        (lambda x: jnp.sum(x[:2048] ** 2), True),
        (lambda x: x.reshape(4, -1) @ x[:2048], True),
        (lambda x: x[:2048] @ x.reshape(-1, 1)[:2048], True),
        (lambda x: x[jnp.array([5, 1, 5])], True),
        (costly, True),
        (jnp.sum, False),
        (lambda x: x @ x, False),
        (lambda x: x[:64].reshape(8, 8) @ x[:64].reshape(8, 8), False),
        (lambda x: x.at[jnp.array([5, 1, 5])].add(1), False),
        (jnp.sort, False),
    ],
)
def test_only_what_suits_is_fused_and_no_result_changes(function, fits):
    assert is_one_kernel(fused(function), X) == fits
    np.testing.assert_allclose(jax.jit(fused(function))(X), function(jnp.asarray(X)), rtol=1e-4)


def test_an_argument_may_be_constant_empty_or_of_no_use():
    def outer(x):
        flag, unused, empty = jnp.asarray(True), x + 1, x[:0]
        return fused(lambda: jnp.where(flag, 2 * x, unused) + empty.sum())()

    np.testing.assert_array_equal(jax.jit(outer)(X), 2 * X)


def test_vmap_and_derivatives_take_the_usual_way():
    square = fused(lambda x: x[:3] ** 2)
    assert not is_one_kernel(jax.vmap(square), X.reshape(2, -1))
    np.testing.assert_allclose(jax.jit(jax.grad(lambda x: square(x).sum()))(X)[:3], 2 * X[:3])


@pytest.mark.parametrize("size", [2, 100])
def test_a_small_step_is_one_kernel(size):
    tx, x = optax_lbfgs.lbfgs(), jnp.ones(size)

    def update(state):
        return tx.update(x, state, x, value=1.0, grad=x, value_fn=lambda x: jnp.sum(jnp.cosh(x)))

    assert jax.jit(update).lower(tx.init(x)).as_text().count("xla_cpu_small_call") == 1
