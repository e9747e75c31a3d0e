"""The methods that choose their own samples."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import optax_lbfgs
from optax_lbfgs import Status, newton_cg, progressive_lbfgs, progressive_sgd, svrg_lbfgs
from optax_lbfgs._methods.newton_cg import conjugate_gradients
from optax_lbfgs._sampling.finite_sum import FiniteSum, Ring, Sample
from optax_lbfgs._tree.shares import Shares
from tests import logistic
from tests.contract.test_sharding import make_mesh
from tests.literal import others as literal
from tests.logistic import DATA, SIZE, START

pytestmark = pytest.mark.usefixtures("x64")

METHODS = {
    "progressive_sgd": lambda **options: progressive_sgd(0.5, **options),
    "progressive_lbfgs": progressive_lbfgs,
    "multi_batch": functools.partial(progressive_lbfgs, overlap=0.25),
    "svrg_lbfgs": lambda **options: svrg_lbfgs(0.1, **options),
    "newton_cg": newton_cg,
    "progressive_newton_cg": functools.partial(newton_cg, progressive=True),
}
each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
variants_on_request = pytest.mark.thorough("multi_batch", "progressive_newton_cg")


def solve(optimizer, steps, **options):
    options = {"data": DATA, "chunk_size": 37} | options  # No sample is a whole number of chunks.
    start = options["state"].params if "state" in options else START
    return optax_lbfgs.minimize(
        logistic.loss, start, optimizer=optimizer, max_steps=steps, **options
    )


def ring(result):
    return literal.Ring(logistic, result.state.optimizer.order)


@pytest.mark.parametrize("size", [1, 36, 37, 100, 700])
@pytest.mark.parametrize(
    "shares", [Shares(), Shares(4, jax.NamedSharding(make_mesh(), jax.P("b")))]
)
def test_a_last_chunk_that_is_not_full_is_weighted_correctly(size, shares):
    order, x = jnp.asarray(np.random.default_rng(0).permutation(700), jnp.int32), jnp.asarray(START)
    rows = np.asarray(order)[(690 + np.arange(size)) % 700]
    spoiled = np.full_like(logistic.INPUTS, np.nan)
    spoiled[rows] = logistic.INPUTS[rows]
    data = jnp.asarray(spoiled[:700]), jnp.asarray(logistic.SIGNS[:700])
    loss = FiniteSum(logistic.loss, data, Ring.of(order, shares), 37, shares)
    sample = Sample(690, jnp.int32(size))
    batch = loss.evaluate(x, sample)
    np.testing.assert_allclose(batch.value, logistic.losses(START)[rows].mean())
    np.testing.assert_allclose(batch.gradient, logistic.gradients(START)[rows].mean(0))
    expected = logistic.hessians(START)[rows].mean(0) @ START
    np.testing.assert_allclose(loss.hessian_product(x, x, sample), expected)


@pytest.mark.parametrize("size", [20, 70, 256, 300])
def test_examples_that_share_a_gradient_still_give_its_variance(size):
    points = np.random.default_rng(0).standard_normal((400, 2**9))
    x = jnp.zeros((2**9, 2**9))  # Large enough for eight to share one.

    def fun(x, batch):
        return jnp.mean(batch @ x[0]) + jnp.sum(x[1])

    loss = FiniteSum(fun, jnp.asarray(points), Ring.of(jnp.arange(400), Shares()), 256, Shares())
    sample = Sample(0, jnp.int32(size))
    variance = loss.gradient_variance(x, loss.evaluate(x, sample).gradient, sample)
    expected = points[:size].var(0, ddof=1).sum()
    assert variance == pytest.approx(expected, rel=1e-9 if size <= 32 else 0.03)


@pytest.mark.parametrize("test", ["norm", "inner_product"])
def test_progressive_sgd_matches_numpy_and_grows_as_the_gradient_shrinks(test):
    optimizer = progressive_sgd(0.5, batch_size=8, test=test, theta=0.5, variance_size=50)
    result = solve(optimizer, 40)
    growth = {"test": test, "theta": 0.5, "subset": 50, "least": 1}
    x, size = literal.progressive_sgd(ring(result), START, 40, 0.5, 8, **growth)
    np.testing.assert_allclose(result.params, x, atol=1e-10)
    later = solve(optimizer, 40, state=result.state)
    assert 8 < result.state.batch_size == size <= later.state.batch_size
    assert later.state.batch_size > 80


@pytest.mark.parametrize("overlap", [1, 0.25])
def test_progressive_lbfgs_matches_numpy(overlap):
    settings = {"batch_size": 40, "theta": 0.5, "variance_size": 50, "least_growth": 1.25}
    optimizer = progressive_lbfgs(
        history_size=3, overlap=overlap, initial_matrix="scalar", **settings
    )
    result = solve(optimizer, 16)
    growth = {"test": "inner_product", "theta": 0.5, "subset": 50, "least": 1.25}
    x, size = literal.progressive_lbfgs(ring(result), START, 16, 40, 3, overlap, **growth)
    np.testing.assert_allclose(result.params, x, atol=1e-9)
    assert result.state.batch_size == size == SIZE


def test_svrg_matches_numpy_and_converges_linearly():
    settings = {"batch_size": 20, "hessian_batch_size": 90, "update_frequency": 5}
    optimizer = svrg_lbfgs(0.05, epoch_length=30, history_size=3, **settings)
    result = solve(optimizer, 120)
    expected = literal.svrg_lbfgs(ring(result), START, 120, 0.05, 20, 90, 30, 5, 3)
    np.testing.assert_allclose(result.params, expected, atol=1e-10)
    errors = []
    for _ in range(4):
        errors.append(np.linalg.norm(result.params - logistic.solution()))
        result = solve(optimizer, 120, state=result.state)
    assert max(np.divide(errors[1:], errors[:-1])) < 0.05


def test_newton_cg_matches_numpy():
    result = solve(
        newton_cg(batch_size=600, hessian_share=0.5, max_cg_steps=3, cg_rtol=0, damping=0.1), 4
    )
    expected = literal.newton_cg(ring(result), START, 4, 600, 300, 3, 0.1)
    np.testing.assert_allclose(result.params, expected, atol=1e-9)


def test_cg_ends_within_the_dimension_and_exits_on_negative_curvature():
    def cg(diagonal, b):
        return conjugate_gradients(lambda v: jnp.array(diagonal) * v, jnp.array(b), 50, 1e-10)

    x, products = cg([1.0, 4, 9, 30], [1.0, 1, 1, 1])
    np.testing.assert_allclose(x, [1, 1 / 4, 1 / 9, 1 / 30])
    assert products == 4
    np.testing.assert_array_equal(cg([-3.0, 1], [1.0, 1])[0], [1, 1])
    x, products = cg([-1.0, 3], [1.0, 2])
    np.testing.assert_allclose(x, np.array([1, 2]) * 5 / 11)
    assert products == 2


def test_gauss_newton_takes_the_step_of_the_linearised_model():
    def model(x, batch):
        return jnp.tanh(batch[0] @ x)

    def criterion(outputs, batch):
        return jnp.mean((outputs - batch[1]) ** 2)

    x = jnp.asarray(START) / 10
    optimizer = newton_cg(gauss_newton=(model, criterion), hessian_share=1, cg_rtol=1e-12)
    result = optax_lbfgs.minimize(
        lambda x, batch: criterion(model(x, batch), batch),
        x,
        data=DATA,
        optimizer=optimizer,
        max_steps=1,
    )
    step = np.linalg.lstsq(jax.jacobian(model)(x, DATA), DATA[1] - model(x, DATA))[0]
    np.testing.assert_allclose(result.params, x + step, atol=1e-8)


@each_method
@variants_on_request
def test_defaults_converge_and_resume_exactly_from_bytes(method):
    template, first = solve(method(), 0), solve(method(), 3000, max_passes=9.0)
    assert first.status == Status.MAX_STEPS
    assert 9 <= first.evaluations < 20
    state = serialization.from_bytes(template.state, serialization.to_bytes(first.state))
    whole = solve(method(), 3000, max_passes=900.0, state=template.state)
    chex.assert_trees_all_equal(
        solve(method(), 3000, max_passes=900.0, state=state).params, whole.params
    )
    tolerance = 0.1 if method is METHODS["progressive_sgd"] else 1e-6
    np.testing.assert_allclose(whole.params, logistic.solution(), atol=tolerance)
    assert whole.success or method in (METHODS["progressive_sgd"], METHODS["svrg_lbfgs"])
    assert optax_lbfgs.diagnostics(whole).steps_skipped == 0


@each_method
def test_every_evaluation_is_counted(method):
    seen = []

    @jax.custom_batching.custom_vmap
    def tap(rows):
        jax.debug.callback(lambda rows: seen.append(len(np.unique(rows))), rows)
        return rows

    @tap.def_vmap  # Under any number of vmaps, one call sees a whole chunk, padding and all.
    def tap_chunk(size, batched, rows):
        return tap(rows), True

    def loss(x, batch):
        return logistic.loss(x, batch) + 0 * tap(batch[2]).sum()

    data, optimizer = (*DATA, np.arange(SIZE)), method(batch_size=90)
    result = optax_lbfgs.minimize(loss, START, data=data, optimizer=optimizer, max_steps=8)
    jax.effects_barrier()
    checked = 2 * 2 * 256  # That the loss is a mean: at both ends, whole and in parts.
    assert sum(seen) - checked == round(float(result.evaluations) * SIZE)


def test_memory_does_not_depend_on_the_batch():
    def temporaries(size):
        data = jax.ShapeDtypeStruct((size, 2000), float), jax.ShapeDtypeStruct((size,), float)
        optimizer = progressive_lbfgs(batch_size=size // 2)
        run = functools.partial(
            optax_lbfgs.minimize, logistic.loss, optimizer=optimizer, max_steps=5
        )
        return (
            jax.jit(run)
            .lower(jnp.ones(2000), data=data)
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert temporaries(20_000) < 1.1 * temporaries(2000)


@each_method
@variants_on_request
def test_a_nan_example_never_reaches_the_parameters(method):
    data = logistic.INPUTS.copy(), logistic.SIGNS
    data[0][5] = np.nan
    result = solve(method(batch_size=50), 200, data=data)
    assert np.isfinite(result.params).all()
    assert optax_lbfgs.diagnostics(result).steps_skipped > 0
    assert not result.success


@each_method
@variants_on_request
def test_a_tree_of_mixed_types(method):
    def loss(p, batch):
        outputs = (
            batch[0] @ p["w"].astype(jnp.float32) + jnp.abs(p["z"] - 1j) ** 2 + p["none"].sum()
        )
        return jnp.mean((outputs - batch[1][:, None]) ** 2) / 8 + jnp.abs(p["z"] - 1j) ** 2 / 4

    params = {"w": jnp.ones((6, 2), jnp.bfloat16), "z": jnp.complex64(0.5), "none": jnp.ones(0)}
    result = optax_lbfgs.minimize(loss, params, data=DATA, optimizer=method(), max_steps=60)
    chex.assert_trees_all_equal_shapes_and_dtypes(result.params, params)
    assert loss(result.params, DATA) < 0.2 * loss(params, DATA)


@each_method
def test_bad_input_is_named(method):
    with pytest.raises(ValueError, match="pass all the examples as data"):
        solve(method(), 1, data=None, chunk_size=None)
    with pytest.raises(ValueError, match="fun must be the loss function"):
        optax_lbfgs.minimize(None, START, data=DATA, optimizer=method(), max_steps=1)
    with pytest.raises(ValueError, match=r"minimize\(fun"):
        method().init(START)
    with pytest.raises(ValueError, match="batch_size is 702, which is larger than the data"):
        solve(method(batch_size=SIZE + 1), 1)
    with pytest.raises(ValueError, match=r"same length.*\(701, 6\), \(700,\)"):
        solve(method(), 1, data=(DATA[0], DATA[1][1:]))
    with pytest.raises(ValueError, match="batch_size"):
        method(batch_size=0)
