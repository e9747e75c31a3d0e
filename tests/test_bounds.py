"""Bounds, in `minimize` and in optax's loop."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_lbfgs
from optax_lbfgs import Bounds, Status, minimize
from tests.contract.test_sharding import make_mesh
from tests.test_line_search import trajectory


@pytest.mark.parametrize("shape", [(5,), (30,), (6, 4)], ids=str)
def test_random_boxes_match_scipy_and_the_loss_stays_inside(shape, x64):
    random, size, outside = np.random.default_rng(0), int(np.prod(shape)), []
    matrices, targets = random.normal(size=(12, 2 * size, size)), random.normal(size=(12, 2 * size))
    units = 10 ** random.uniform(-3, 3, (12, size))
    lower = np.where(
        random.random((12, size)) < 0.2, -np.inf, random.normal(size=(12, size)) / 9 - 0.1
    )
    upper = np.where(random.random((12, size)) < 0.2, np.inf, np.maximum(lower, -0.1) + 0.2)

    def solve(matrix, target, unit, low, high):
        low, high = (low * unit).reshape(shape), (high * unit).reshape(shape)

        def loss(x):
            jax.debug.callback(outside.append, ((x < low) | (x > high)).any())
            return jnp.sum((matrix @ (x.ravel() / unit) - target) ** 2)

        return minimize(loss, unit.reshape(shape), bounds=(low, high), max_steps=2000)

    result = jax.jit(jax.vmap(solve))(matrices, targets, units, lower, upper)
    jax.effects_barrier()
    assert result.success.all()
    assert outside
    assert not any(outside)
    for i in range(12):
        best = scipy.optimize.lsq_linear(
            matrices[i], targets[i], (lower[i], upper[i]), "bvls", 1e-14
        )
        np.testing.assert_allclose(result.params[i].ravel() / units[i], best.x, atol=1e-5)
        np.testing.assert_array_equal(result.active.lower[i].ravel(), best.active_mask < 0)
        np.testing.assert_array_equal(result.active.upper[i].ravel(), best.active_mask > 0)


def bowl(tree):
    return sum(jnp.sum((x - 2) ** 2) for x in jax.tree.leaves(tree))


@pytest.mark.parametrize("where", ["minimize", "lbfgs", "adam"])
def test_sides_may_be_prefixes_lists_and_equal(where):
    start = {"layer": {"w": jnp.zeros((2, 2)), "b": jnp.zeros(2)}, "v": jnp.zeros(3), "fixed": 0.0}
    box = (
        {"layer": None, "v": [3, None, 0], "fixed": 5},
        {"layer": {"w": 1, "b": None}, "v": None, "fixed": 5},
    )
    options = {
        "minimize": {"bounds": box},
        "lbfgs": {"optimizer": optax_lbfgs.lbfgs(bounds=box)},
        "adam": {"bounds": box, "optimizer": optax.adam(0.1)},
    }[where]
    result = minimize(bowl, start, max_steps=500, **options)
    expected = {
        "layer": {"w": np.ones((2, 2)), "b": np.full(2, 2.0)},
        "v": np.array([3.0, 2, 2]),
        "fixed": 5.0,
    }
    chex.assert_trees_all_close(result.params, expected, atol=1e-2 if where == "adam" else 1e-4)
    assert result.active.upper["layer"]["w"].all()
    assert result.active.lower["v"].tolist() == [True, False, False]


def test_a_saddle_at_a_bound_and_an_infinite_slope_there():
    def loss(x):
        return (x[0] * x[1] - 1) ** 2 + (x[0] - x[1]) ** 2 + jnp.sqrt(x[2])

    result = minimize(loss, jnp.array([0.0, 0, 1]), bounds=(0, None), max_steps=200)
    np.testing.assert_allclose(result.params, [1, 1, 0], atol=1e-3)
    assert result.success


def test_chunks_samples_and_resuming_keep_the_box():
    def loss(x, y):
        return jnp.mean(jnp.sum(jnp.cosh(x - y), 1))

    options = {
        "sample": lambda i: jnp.full((8, 3), 2.0) + i % 2,
        "chunk_size": 4,
        "steps_per_sample": 5,
    }
    first = minimize(loss, jnp.zeros(3), bounds=(None, [1, 1, 9]), max_steps=12, **options)
    rest = minimize(
        loss, first.params, bounds=(None, 0.5), max_steps=3, state=first.state, **options
    )
    assert (first.params[:2].tolist(), rest.params.tolist()) == ([1, 1], [0.5] * 3)


def test_a_sharded_solve_takes_bounds():
    mesh = make_mesh("explicit")
    with jax.set_mesh(mesh):
        x = jax.device_put(jnp.zeros(32), NamedSharding(mesh, P(("a", "b"))))
        result = jax.device_get(minimize(bowl, x, bounds=(None, np.arange(32.0) / 8), max_steps=50))
    np.testing.assert_allclose(result.params, np.minimum(np.arange(32) / 8, 2), atol=1e-4)
    assert result.success


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.usual_emitters
def test_updates_never_leave_the_box_and_land_on_it(dtype):
    random = np.random.default_rng(0)
    low = jnp.asarray(10 ** random.uniform(-4, 0, 200), dtype)
    x = low + jnp.asarray(10 ** random.uniform(-1, 2, 200), dtype)
    tx = optax_lbfgs.lbfgs(bounds=(low, None))
    iterates, _ = trajectory(tx, lambda x: jnp.sum((x.astype(jnp.float32) + 1) ** 2), x, 12)
    assert (iterates >= low[None]).all()
    np.testing.assert_array_equal(iterates[-1], low)


@pytest.mark.parametrize(
    ("params", "bounds", "cause"),
    [
        ({"a": np.ones(2)}, (2, 1), r"params\['a'\].*above"),
        ({"a": np.ones(2)}, (np.nan, None), r"params\['a'\].*NaN"),
        ({"a": np.ones(2)}, (np.zeros(3), None), r"params\['a'\] has shape"),
        ({"a": np.ones(2)}, ({"b": 0}, None), "a tree like"),
        ({"a": np.ones(2, complex)}, (0, 1), r"params\['a'\] is complex"),
        (np.ones(2), [(0, 1), (0, 1)], "Bounds"),
        (np.ones(2), ([0, 0], [1, None]), "Bounds"),
        (np.ones(2), np.array([[0, 1], [0, 1]]), "Bounds"),
        (np.ones(3), [(0, 1)] * 3, "Bounds"),
        (np.ones(1), [(0, 1)], "Bounds"),
    ],
)
def test_bad_bounds_are_named(params, bounds, cause):
    with pytest.raises(ValueError, match=cause):
        minimize(bowl, params, bounds=bounds, max_steps=1)


def test_the_advice_for_scipy_s_pairs_works_and_traced_bad_bounds_get_a_status():
    def solve(high):
        pairs = [(None, high), (3, 4)]
        return minimize(bowl, jnp.zeros(2), bounds=Bounds(*zip(*pairs, strict=True)), max_steps=9)

    result = jax.vmap(solve)(jnp.array([1.0, jnp.nan]))
    assert (result.params[0].tolist(), result.status[1]) == ([1, 3], Status.BAD_BOUNDS)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax_lbfgs.bfgs(),
        optax_lbfgs.nonlinear_cg(),
        optax_lbfgs.newton_cg(),
        optax_lbfgs.lbfgs(bounds=(0, 1)),
    ],
)
def test_other_methods_and_a_second_box_are_refused(optimizer):
    with pytest.raises(ValueError, match="bounds"):
        minimize(
            lambda x, y: y.mean() * x,
            0.0,
            data=np.ones(3),
            bounds=(0, 1),
            optimizer=optimizer,
            max_steps=1,
        )
