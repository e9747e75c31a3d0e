"""Factorizations side by side, of which batched ones can hang a CPU."""

import re

import chex
import jax
import jax.numpy as jnp
import pytest

import optax_lbfgs
from optax_lbfgs._tree import lapack
from tests.support import random_tree


@pytest.mark.parametrize("name", ["whitened_lbfgs", "soap", "shampoo", "lbfgs"])
def test_no_lapack_call_is_batched(name):
    if jax.default_backend() != "cpu":
        pytest.skip("only a CPU uses LAPACK")
    tx = getattr(optax_lbfgs, name)(0.1)

    def step(params):
        def loss(params):
            return jnp.sum(params["kernel"] ** 4)

        value, grad = jax.value_and_grad(loss)(params)
        return tx.update(grad, tx.init(params), params, value=value, grad=grad, value_fn=loss)

    text = jax.jit(jax.vmap(step)).lower({"kernel": jnp.ones((3, 900, 20))}).as_text()
    shapes = re.findall(r"custom_call @lapack.* : \(tensor<([\dx]+)xf32>", text)
    assert shapes
    assert {shape.count("x") for shape in shapes} == {1}


def test_loops_give_the_batched_values_and_derivatives():
    tree = random_tree({"a": (2, 3, 4, 4), "b": (4, 2)})

    def total(cholesky, solve, a):
        def one(a):
            return solve(cholesky(a @ a.T + jnp.eye(4)), tree["b"])

        return jnp.sum(jnp.sin(jax.vmap(jax.vmap(one))(a)))

    ours, plain = (lapack.cholesky, lapack.solve_lower), (jnp.linalg.cholesky, jnp.linalg.solve)
    for function in (total, jax.grad(total, 2)):
        found, expected = (
            jax.jit(function, static_argnums=(0, 1))(*x, tree["a"]) for x in (ours, plain)
        )
        chex.assert_trees_all_close(found, expected, atol=1e-4)


def test_a_split_batch_is_factored():
    mesh = jax.make_mesh(
        (2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2]
    )
    matrices = jnp.eye(3) * jnp.array([1.0, 4, 9, 16])[:, None, None]
    with jax.set_mesh(mesh):
        found = jax.jit(jax.vmap(lapack.cholesky))(jax.device_put(matrices, jax.P("x")))
    chex.assert_trees_all_close(found, jnp.sqrt(matrices))
