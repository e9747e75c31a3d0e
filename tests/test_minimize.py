import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import optax_lbfgs
from experiments.fits.classical import FUNCTIONS
from experiments.fits.contestants import search_step
from optax_lbfgs import Status, minimize
from tests.support import random_tree

ROSENBROCK = FUNCTIONS["rosenbrock"][0]
START = np.array([-1.2, 1.0], np.float32)


def network():
    return random_tree({"in": (2, 8), "out": (8,)})


def sample(index):
    return jax.random.normal(jax.random.fold_in(jax.random.key(0), index), (50, 2))


def fit(params, x):
    return jnp.mean((jnp.tanh(x @ params["in"]) @ params["out"] - jnp.sin(x[:, 0] + x[:, 1])) ** 2)


@pytest.mark.thorough("beale", "wood", "singular", "variably")
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_classical_functions(name, x64):
    fun, start = FUNCTIONS[name]
    result = minimize(fun, jnp.array(start), max_steps=10_000)
    assert result.success
    assert result.value < 1e-15


def test_the_result_is_consistent_and_the_budget_is_used(strict):
    seen = []
    result = minimize(
        ROSENBROCK, START, max_steps=10, callback=lambda *x: seen.append(x), callback_every=4
    )
    assert (result.status, result.steps, bool(result.success)) == (
        Status.MAX_STEPS.value,
        10,
        False,
    )
    assert result.history[0] == pytest.approx(24.2)
    assert result.history[-1] == result.value == pytest.approx(ROSENBROCK(result.params))
    assert (np.diff(result.history) < 0).all()
    jax.effects_barrier()
    assert [(step, value) for step, value, _ in seen] == [(k, result.history[k]) for k in (4, 8)]
    assert optax_lbfgs.diagnostics(result).pairs_accepted == 9


def test_stopping_does_not_depend_on_the_scale_of_the_loss():
    def scaled(x, scale):
        return scale * (1 + ROSENBROCK(x))

    for scale in (1e-12, 1e-4, 1.0, 1e12):
        result = minimize(scaled, START, data=scale, max_steps=10**9)
        assert result.success
        assert result.steps < 100
        np.testing.assert_allclose(result.params, 1, atol=3e-3)
        loose = minimize(scaled, START, data=scale, max_steps=10**9, gradient_rtol=0.05)
        assert (loose.status, loose.steps < 5) == (Status.CONVERGED, True)
        slow = minimize(scaled, START, data=scale, max_steps=10**9, value_rtol=0.9)
        assert (slow.status, slow.steps < 15) == (Status.CONVERGED, True)


def test_a_float32_fit_stops_at_the_rounding_floor():
    result = minimize(fit, network(), data=sample(0), max_steps=100_000)
    assert result.status == Status.ROUNDING_FLOOR
    assert result.value < 1e-4
    assert np.isnan(result.history[result.steps + 1 :]).all()


def test_a_wrong_gradient_is_no_success():
    result = minimize(lambda x: 2 * jax.lax.stop_gradient(x @ x) - x @ x, START, max_steps=50)
    assert result.status == Status.SEARCH_FAILED
    np.testing.assert_array_equal(result.params, START)


@pytest.mark.parametrize("fun", [lambda x: -x @ x, jnp.sum], ids=["concave", "linear"])
def test_an_unbounded_loss_is_no_success(fun):
    assert minimize(fun, START, max_steps=5000).status == Status.SEARCH_FAILED


def test_a_gradient_whose_square_underflows_is_no_false_success():
    result = minimize(lambda x: 1e-30 * ROSENBROCK(x), START, max_steps=50)
    assert not result.success or np.allclose(result.params, 1, atol=1e-2)


def test_vmap_gives_each_solve_its_status_in_silence(capfd):
    starts = np.array([START, [1, 1], [np.nan, 0], [1e20, 0]], np.float32)
    result = jax.jit(jax.vmap(lambda x: minimize(ROSENBROCK, x, max_steps=20)))(starts)
    expected = [Status.MAX_STEPS, Status.CONVERGED, Status.NOT_FINITE, Status.NOT_FINITE]
    assert (result.status.tolist(), result.steps.tolist()) == (expected, [20, 0, 0, 0])
    np.testing.assert_array_equal(result.params[1:], starts[1:])
    assert capfd.readouterr() == ("", "")


def test_extras_are_the_accepted_point_s_and_cost_no_evaluation():
    calls = []

    def with_extras(x):
        jax.debug.callback(lambda: calls.append(None))
        odd = jnp.array([jnp.nan, jnp.inf])
        return ROSENBROCK(x), {"x": x, "int": 2**30 + 1, "flag": x[0] > 0, "odd": odd, "z": 1j * x}

    result = minimize(with_extras, START, max_steps=12, has_aux=True)
    jax.effects_barrier()
    assert len(calls) == result.evaluations == minimize(ROSENBROCK, START, max_steps=12).evaluations
    chex.assert_trees_all_close(result.aux, with_extras(result.params)[1], rtol=1e-6)
    assert result.aux["int"] == 2**30 + 1


def test_the_same_solve_compiles_once(caplog):
    def solve(start):
        optimizer = optax_lbfgs.lbfgs(memory_size=7)
        return minimize(ROSENBROCK, start, max_steps=5, optimizer=optimizer)

    other = 2 * START
    with jax.log_compiles():
        solve(other)  # This one stalls, and so compiles the tests of a minimum too.
        assert "_steps" in caplog.text
        caplog.clear()
        solve(START)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize(
    "batches",
    [{"data": sample(0)}, {"sample": sample, "steps_per_sample": 7}],
    ids=["fixed", "sampled"],
)
@pytest.mark.usual_emitters
def test_a_saved_solve_resumes_exactly(batches):
    whole = minimize(fit, network(), max_steps=50, **batches)
    half = minimize(fit, network(), max_steps=25, **batches)
    template = minimize(fit, network(), max_steps=0, **batches).state
    state = serialization.from_bytes(template, serialization.to_bytes(half.state))
    rest = minimize(fit, half.params, max_steps=25, state=state, **batches)
    chex.assert_trees_all_equal(rest.state, whole.state)
    assert rest.steps == 50


@pytest.mark.parametrize("chunk_size", [25, 16, 50, 64])
def test_chunks_give_the_steps_of_one_batch(chunk_size, x64):
    def loss(params, x):
        assert len(x) <= chunk_size
        return fit(params, x), (x.mean(0), jnp.sum(x > 0))

    params, x = optax.tree.cast(network(), float), sample(0)
    result = minimize(loss, params, data=x, chunk_size=chunk_size, has_aux=True, max_steps=8)
    chex.assert_trees_all_close(result.params, minimize(fit, params, data=x, max_steps=8).params)
    chex.assert_trees_all_close(result.aux, (x.mean(0), jnp.sum(x > 0)))


def test_sampling_equals_a_loop_that_calls_new_objective(x64):
    tx, params = optax_lbfgs.lbfgs(), optax.tree.cast(network(), float)
    result = minimize(fit, params, sample=sample, steps_per_sample=6, max_steps=24)
    report = optax_lbfgs.diagnostics(result)
    assert report.pairs_accepted + report.pairs_rejected == 24 - 4, "no pair spans two batches"

    step = jax.jit(lambda params, state, x: search_step(tx, lambda p: fit(p, x), params, state))
    state = tx.init(params)
    for index in range(4):
        state = optax_lbfgs.new_objective(state)
        for _ in range(6):
            params, state = step(params, state, sample(index))
    chex.assert_trees_all_close(result.params, params, atol=1e-7)
    assert result.value == pytest.approx(float(fit(params, sample(3))))


def test_a_solved_or_broken_batch_is_redrawn_and_validation_picks_the_best():
    targets = jnp.array([1.0, jnp.nan, 2.0, 3.0, 4.0])

    def draw(index, params):
        return targets[jnp.minimum(index, 4)] + 0 * params

    options = {"sample": draw, "sample_sees_params": True, "max_steps": 30}
    last = minimize(lambda x, target: (x - target) ** 2, 0.0, **options)
    assert (last.status, last.steps, last.params) == (Status.MAX_STEPS, 30, 4)
    best = minimize(lambda x, t: (x - t) ** 2, 0.0, validation_fn=lambda x: abs(x - 2.1), **options)
    assert (best.params, best.value) == pytest.approx((2, 0.1), rel=1e-4)


def test_a_sampler_that_only_breaks_stops_the_solve():
    result = minimize(lambda x, t: (x - t) ** 2, 3.0, sample=lambda _: jnp.nan, max_steps=100)
    assert (result.status, result.steps, result.params) == (Status.NOT_FINITE, 11, 3)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"fun": lambda x: x}, "scalar"),
        ({"fun": lambda x: 1}, "floating-point"),
        ({"fun": lambda x: (x @ x, x)}, "has_aux is False"),
        ({"has_aux": True}, "has_aux is True"),
        ({"params": np.arange(2)}, "integer"),
        ({"params": {}}, "nothing to train"),
        ({"max_steps": -1}, "max_steps"),
        ({"max_steps": 1e3}, "max_steps"),
        ({"optimizer": optax_lbfgs.lbfgs}, "optimizer must be"),
        ({"optimizer": "adam"}, "optimizer must be"),
        ({"fun": lambda x: None}, "scalar"),
        ({"steps_per_sample": 5}, "steps_per_sample would be ignored"),
        ({"callback_every": 5}, "callback_every would be ignored"),
        ({"sample": sample, "seed": 1}, "seed would be ignored"),
        ({"callback": 3}, "callback must be a function"),
        ({"chunk_size": 2}, "data or sample"),
        ({"chunk_size": 2, "data": (np.ones(4), np.ones(5))}, "share a first axis"),
        ({"data": START, "sample": sample}, "not both"),
        ({"validation_fn": ROSENBROCK}, "need sample"),
        ({"state": optax_lbfgs.lbfgs().init(START)}, "state of a result"),
    ],
)
def test_bad_input_is_named(changes, cause):
    with pytest.raises(ValueError, match=cause):
        minimize(**{"fun": ROSENBROCK, "params": START, "max_steps": 5} | changes)
