"""The Kronecker initial matrix."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_lbfgs
from optax_lbfgs._kronecker import layers as matrices
from optax_lbfgs._kronecker.budget import Budget, Plan
from optax_lbfgs._kronecker.layout import Layout
from optax_lbfgs._lbfgs import fitted_matrix
from optax_lbfgs._lbfgs.history import History
from optax_lbfgs._lbfgs.memory import Memory
from optax_lbfgs._lbfgs.safeguards import CautiousTest
from optax_lbfgs._tree.cost import Cost
from tests.contract.test_sharding import make_mesh
from tests.literal import thesis as literal
from tests.support import all_finite, flat, random_tree

pytestmark = pytest.mark.usefixtures("x64")


class LiteralBlock:
    """One matrix's P, with the Kronecker product of its eigenbases written out."""

    def __init__(self, rows, columns):
        self.shape, self.basis = (rows, columns), np.eye(rows * columns)
        self.left = self.right = 0
        self.a, self.b = np.zeros((2, rows * columns))

    def absorb(self, s, y, count, is_priced):
        decay = min(1 - 1 / (3.5 + 0.05 * count), 0.93) if is_priced else 0.93
        matrix = y.reshape(self.shape)
        self.left = 0.93 * self.left + matrix @ matrix.T
        self.right = 0.93 * self.right + matrix.T @ matrix
        if count % (2 if is_priced else 8) == 1:
            basis = np.kron(eigenvectors(self.left, count), eigenvectors(self.right, count))
            change = (basis.T @ self.basis) ** 2
            self.basis, self.a, self.b = basis, change @ self.a, change @ self.b
        self.a = decay * self.a + (self.basis.T @ s) ** 2
        self.b = decay * self.b + (self.basis.T @ y) ** 2

    def matrix(self):
        return self.basis * np.sqrt(self.a / self.b) @ self.basis.T


def eigenvectors(gram, count):
    coupling = np.diag(1e-4 * 0.5**count * np.sqrt(np.diag(gram)[1:] * np.diag(gram)[:-1]), 1)
    return np.linalg.eigh(gram + coupling + coupling.T)[1]


@pytest.mark.parametrize("is_priced", [False, True])
def test_h_matches_dense_matrices(is_priced):
    shapes = [(2, 2, 3), (3, 3), ()]
    part = fitted_matrix.FittedMatrix(budget=Budget(Cost(1e9, 0, True) if is_priced else None))
    blocks, ends = [LiteralBlock(4, 3), LiteralBlock(3, 3), LiteralBlock(1, 1)], [12, 21]

    def tree(vector):
        return [
            jnp.reshape(x, shape) for x, shape in zip(np.split(vector, ends), shapes, strict=True)
        ]

    offer = jax.jit(lambda memory, s, y: memory.offer(s, y, CautiousTest(0.0, 0.0), part))
    multiply = jax.jit(lambda memory, vector: memory.multiply(vector, part))
    random, pairs, params = np.random.default_rng(0), [], tree(np.zeros(22))
    root = random.standard_normal((22, 22))
    memory = Memory.empty(params, History.empty(params, 4, None), part)
    for count in range(45):
        s, vector = random.standard_normal((2, 22))
        y = root @ root.T @ s
        pairs.append((s, y))
        memory = offer(memory, tree(s), tree(y))
        parts = (np.split(x / np.sqrt(s @ y), ends) for x in (s, y))
        for block, s_part, y_part in zip(blocks, *parts, strict=True):
            block.absorb(s_part, y_part, count, is_priced)
        warm = len(pairs) > fitted_matrix.WARM_UP
        shape = scipy.linalg.block_diag(*(block.matrix() for block in blocks)) if warm else None
        expected = literal.dense_matrix(pairs[-4:], 22, shape) @ vector
        np.testing.assert_allclose(flat(multiply(memory, tree(vector))), expected, atol=1e-8)


def test_a_bias_joins_its_kernel_and_comes_back():
    layer = random_tree({"kernel": (2, 3, 4), "bias": (4,), "scale": (4,)})
    tree = {"joined": layer, "apart": random_tree({"kernel": (3, 4), "bias": (3,)})}
    layers = matrices.to_layers(tree, Layout())
    assert [layer.shape for layer in layers] == [(1, 3), (3, 4), (7, 4), (1, 4)]
    np.testing.assert_array_equal(flat(matrices.from_layers(layers, tree, Layout())), flat(tree))


def test_long_axes_stay_unrotated():
    params = [
        jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(50_000, 8), (1000,), (9999, 1)]
    ]
    blocks = jax.eval_shape(optax_lbfgs.lbfgs().init, params).direction.memory.initial.blocks
    assert [len(factor.gram) for block in blocks for factor in block.factors if factor] == [8]


def kronecker_bowl(dtype=float):
    """A quadratic whose Hessian is a Kronecker product, of condition number 1e8."""
    random = np.random.default_rng(0)

    def root(size):
        entries = random.standard_normal((2, size, size))
        basis = np.linalg.qr(entries[0] + (1j if dtype is complex else 0) * entries[1])[0]
        return basis * np.logspace(-2, 0, size) @ basis.conj().T

    left, right = root(16), root(8)
    return lambda x: jnp.sum(jnp.abs(left @ (x - 1) @ right) ** 2)


@pytest.mark.parametrize("dtype", [float, complex])
def test_it_learns_a_kronecker_hessian(dtype):
    loss, x = kronecker_bowl(dtype), jnp.zeros((16, 8), dtype)
    fitted, scalar = (
        optax_lbfgs.minimize(
            loss, x, max_steps=200, optimizer=optax_lbfgs.lbfgs(initial_matrix=kind)
        )
        for kind in ("kronecker", "scalar")
    )
    assert fitted.value < 1e-6 * scalar.value


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_dead_units_constant_inputs_and_unused_leaves_are_harmless(dtype):
    inputs = np.random.default_rng(0).standard_normal((100, 5)).astype(dtype)
    inputs[:, 3:] = 0, 1
    params = random_tree({"in": (5, 12), "out": (12, 2), "unused": (3, 3)}, dtype=dtype)

    def loss(params):
        hidden = jnp.tanh(inputs @ params["in"]).at[:, :4].set(0)
        return jnp.mean((hidden @ params["out"] - np.sin(inputs[:, :2])) ** 2)

    result = optax_lbfgs.minimize(loss, params, max_steps=300)
    assert result.value < 1e-4
    assert all_finite(result.state)
    np.testing.assert_array_equal(result.params["unused"], params["unused"])
    np.testing.assert_allclose(result.params["in"][:, :4], params["in"][:, :4], atol=1e-3)
    np.testing.assert_allclose(result.params["in"][3], params["in"][3], atol=1e-3)


@pytest.mark.thorough("bfgs")
@pytest.mark.parametrize("mode", ["automatic", "explicit"])
@pytest.mark.parametrize("factory", [optax_lbfgs.lbfgs, optax_lbfgs.bfgs])
def test_a_sharded_solve_matches_past_the_warm_up_and_gathers_no_history(mode, factory):
    weights = np.outer(np.logspace(-1, 0, 16), np.logspace(-1, 0, 8))

    def solve(x):
        return optax_lbfgs.minimize(
            lambda x: jnp.sum(weights * (x**2 + x**4)), x, max_steps=28, optimizer=factory()
        )

    x, mesh = random_tree({"x": (16, 8)}, dtype=float)["x"], make_mesh(mode)
    with jax.set_mesh(mesh):
        placed = jax.device_put(x, NamedSharding(mesh, P("a", "b")))
        compiled = jax.jit(solve).lower(placed).compile()
        result = jax.device_get(compiled(placed))
    np.testing.assert_allclose(result.params, solve(x).params, atol=1e-6)
    assert optax.tree.get(result.state.optimizer, "count") == 28
    assert not re.search(r"\[20,\d+,\d+\]\S* all-gather", compiled.as_text())


def test_an_axis_that_waits_is_as_if_it_had_no_factor_until_it_wakes():
    params, random = jnp.zeros((12, 8)), np.random.default_rng(0)
    hessian = (lambda root: root @ root.T)(random.normal(size=(96, 150)))

    class Planned(Budget):
        is_grid = False

        def plan(self, weights, axes):
            return self.loss

    jax.tree_util.register_static(Planned)
    waiting, eager = (
        fitted_matrix.FittedMatrix(budget=Planned(Plan(longest, 40, (8, 8)))) for longest in (8, 12)
    )
    offer = jax.jit(lambda memory, part, s, y: memory.offer(s, y, CautiousTest(0.0, 0.0), part))

    def after(pairs, memory, part, seed):
        for s in np.random.default_rng(seed).normal(size=(pairs, 96)):
            memory = offer(memory, part, s.reshape(12, 8), (hessian @ s).reshape(12, 8))
        return memory

    def with_left(memory, left):
        block = memory.initial.blocks[0]
        block = block._replace(factors=block.factors._replace(left=left))
        return memory._replace(initial=memory.initial._replace(blocks=[block]))

    start = Memory.empty(params, History.empty(params, 3, None), eager)
    unused = start.initial.blocks[0].factors.left
    ours, literal_one = after(40, start, waiting, 1), after(40, with_left(start, None), eager, 1)
    assert not ours.initial.blocks[0].factors.left.gram.any()
    for pairs in (0, 25):
        ours = after(pairs, ours, waiting, 2)
        theirs = after(pairs, with_left(literal_one, unused), eager, 2)
        np.testing.assert_allclose(
            ours.multiply(params + 1, waiting), theirs.multiply(params + 1, eager), 1e-6
        )
    assert ours.initial.blocks[0].factors.left.gram.any()


@pytest.mark.parametrize(("examples", "is_rotated"), [(0, False), (3, False), (3000, True)])
def test_a_long_axis_is_rotated_at_once_only_if_the_loss_is_dear(examples, is_rotated):
    inputs = jax.random.normal(jax.random.key(0), (examples, 50))

    def loss(w):
        return jnp.sum(jnp.cosh((inputs @ w if examples else w) - 1))

    tx, w = optax_lbfgs.lbfgs(), jnp.zeros((50, 50))

    def step(carry, _):
        w, state = carry
        value, grad = jax.value_and_grad(loss)(w)
        updates, state = tx.update(grad, state, w, value=value, grad=grad, value_fn=loss)
        return (w + updates, state), None

    state = jax.lax.scan(step, (w, tx.init(w)), length=3)[0][1]
    assert state.direction.memory.initial.blocks[0].factors.left.gram.any() == is_rotated


def test_bases_are_renewed_the_more_often_the_dearer_the_loss():
    axes = [(32, 1024)] * 4
    plans = [Budget(Cost(flops, 0, True)).plan(2048, axes) for flops in (1e4, 2e7, 1e10)]
    assert [plan.periods[1] for plan in plans] == [32, 4, 2]
