"""The fast two-loop recursion, turned into a matrix."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optax_lbfgs._lbfgs.history import History
from optax_lbfgs._lbfgs.memory import Memory
from optax_lbfgs._lbfgs.safeguards import CautiousTest
from optax_lbfgs._lbfgs.scalar_matrix import ScalarMatrix
from optax_lbfgs._tree import algebra, rows
from tests.literal import thesis as literal

pytestmark = pytest.mark.usefixtures("x64")
SIZE = 8


def offer(memory, s, y):
    return memory.offer(s, y, CautiousTest(0.0, 0.0), ScalarMatrix())


def multiply(memory, vector):
    return memory.multiply(vector, ScalarMatrix())


def empty(history):
    params = jnp.zeros(SIZE)
    return Memory.empty(params, History.empty(params, history, None), ScalarMatrix())


def draw_pairs(seed, count, scale=1.0):
    random = np.random.default_rng(seed)
    steps = random.standard_normal((count, SIZE))
    return [(s, scale * s * random.uniform(0.1, 10, SIZE)) for s in steps]


@given(
    seed=st.integers(0, 2**32),
    history=st.sampled_from([1, 3, 11]),
    count=st.integers(0, 25),
    exponent=st.integers(-12, 12),
)
def test_h_is_the_bfgs_matrix(seed, history, count, exponent):
    pairs, memory = draw_pairs(seed, count, 10.0**exponent), empty(history)
    for s, y in pairs:
        memory = jax.jit(offer)(memory, s, y)
    matrix = np.stack([jax.jit(multiply)(memory, unit) for unit in np.eye(SIZE)])

    kept, tolerance = pairs[-history:], 1e-10 * np.abs(matrix).max()
    loops = [literal.two_loops(kept, unit) for unit in np.eye(SIZE)]
    for expected in (literal.dense_matrix(kept, SIZE), loops, matrix.T):
        np.testing.assert_allclose(matrix, expected, rtol=0, atol=tolerance)
    assert np.linalg.eigvalsh(matrix).min() > 0
    if pairs:
        np.testing.assert_allclose(matrix @ pairs[-1][1], pairs[-1][0], atol=1e-9)


class VariantsTest(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True)
    def test_secant_equation_and_positive_curvature(self):
        memory, vector = empty(2), np.arange(SIZE) - 3.0
        for s, y in draw_pairs(0, 3):
            memory = self.variant(offer)(memory, s, y)
            np.testing.assert_allclose(self.variant(multiply)(memory, y), s, atol=1e-10)
            assert vector @ self.variant(multiply)(memory, vector) > 0


@pytest.mark.parametrize("shape", [(), (7,), (40, 50), (2**15,), (181, 191), (3, 3, 64, 64)])
@pytest.mark.parametrize("dtype", [jnp.float64, jnp.complex128, jnp.bfloat16])
def test_each_form_of_product_matches_numpy(shape, dtype):
    parts = np.random.default_rng(0).standard_normal((2, 7, *shape))
    values = parts[0] + 1j * parts[1] if dtype == jnp.complex128 else parts[0]
    stack, x = values[1:].astype(dtype), jnp.asarray(values[0])
    expected = [np.vdot(row, x).real for row in stack.astype(values.dtype)]
    np.testing.assert_allclose(algebra.dots(stack, x, jnp.zeros(6)), expected)
    even, odd = rows.products(jnp.asarray(stack), x, jnp.zeros(3))
    np.testing.assert_allclose(np.stack([even, odd], 1).ravel(), expected)


@pytest.mark.parametrize("shape", [(4_000_000,), (2000, 2000)])
def test_float32_products_of_long_leaves_do_not_drift(shape):
    stack, x = jnp.full((4, *shape), 1.1, jnp.float32), jnp.full(shape, 1.1, jnp.float32)
    whole = algebra.dots(stack, x, jnp.zeros(4, jnp.float32))
    halves = rows.products(stack, x, jnp.zeros(2, jnp.float32))
    np.testing.assert_allclose([whole, np.ravel(halves)], 1.21 * x.size, rtol=5e-4)


def test_products_of_a_large_leaf_can_be_mapped_and_differentiated():
    stack, x = np.split(np.random.default_rng(0).standard_normal((6, 2**15 + 3)), [4])

    def odd(x):
        return rows.products(jnp.asarray(stack), x, jnp.zeros(2))[1]

    np.testing.assert_allclose(jax.jit(jax.vmap(odd))(x), x @ stack[1::2].T)
    np.testing.assert_allclose(jax.jit(jax.jacrev(odd))(x[0]), stack[1::2])


@pytest.mark.parametrize("size", [1, 10, 11, 12, 20, 21, 31])
def test_each_split_into_blocks_adds_every_row_once(size):
    stack, weights = np.random.default_rng(0).standard_normal((2 * size, 3)), np.arange(size) + 1.0
    added = rows.add(jnp.ones(3), jnp.asarray(weights), stack, first=1)
    np.testing.assert_allclose(added, 1 + weights @ stack[1::2])
