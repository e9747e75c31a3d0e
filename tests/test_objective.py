"""What `minimize` does with the user's functions, data and trees."""

import os
import signal
import threading

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_lbfgs
from optax_lbfgs import Status, minimize

VALUES = np.linspace(1, 3, 70, dtype=np.float32)


def distance(x, target):
    return jnp.sum(jnp.cosh(x - target))


def test_captured_values_are_seen_and_new_arrays_compile_nothing(caplog):
    class Model:
        weight, buffer, target = 1.0, np.ones(2), jnp.ones(2)

        def loss(self, x):
            return distance(x, self.weight * self.buffer * self.target)

    def solved(model, state=None):
        start = jnp.zeros(2) if state is None else state.params
        return minimize(model.loss, start, max_steps=99, state=state)

    model = Model()
    state = solved(model).state
    model.weight = 2.0
    np.testing.assert_allclose(solved(model).params, 2, rtol=1e-4)
    model.buffer *= 2
    np.testing.assert_allclose(solved(model, state).params, 4, rtol=1e-4)
    model.target = jnp.full(2, 0.5, jnp.float32)
    with jax.log_compiles():
        result = solved(model)
    assert "Compiling" not in caplog.text
    np.testing.assert_allclose(result.params, 2, rtol=1e-4)


@pytest.mark.parametrize(
    "optimizer",
    [
        optax_lbfgs.lbfgs(),
        optax.sgd(0.3),
        optax_lbfgs.progressive_lbfgs(),
        optax_lbfgs.svrg_lbfgs(0.3, batch_size=10),
    ],
    ids=["lbfgs", "sgd", "progressive_lbfgs", "svrg_lbfgs"],
)
def test_a_resumed_solve_sees_new_data_and_starts_from_params(optimizer):
    def solve(start, data, steps=150, state=None):
        return minimize(
            lambda w, y: jnp.mean((y - w) ** 2),
            start,
            data=data,
            optimizer=optimizer,
            max_steps=steps,
            state=state,
        )

    first = solve(0.0, VALUES)
    assert first.params == pytest.approx(2, rel=1e-3)
    assert solve(first.params, VALUES + 5, state=first.state).params == pytest.approx(7, rel=1e-3)
    assert solve(-4.0, VALUES, 0, first.state).params == -4


def test_a_changed_schedule_is_seen():
    def end(make):
        return minimize(jnp.cosh, 1.0, optimizer=make, max_steps=1).params

    rate = 0.1
    optimizer = optax.sgd(lambda _: rate)
    assert end(optimizer) == pytest.approx(1 - 0.1 * np.sinh(1))
    rate = 0.2
    assert end(optimizer) == pytest.approx(1 - 0.2 * np.sinh(1))


def test_any_transformation_runs_and_keeps_its_frozen_parameters():
    labels = {"a": "adam", "b": "frozen"}
    tx = optax.partition({"adam": optax.adam(0.1), "frozen": optax.set_to_zero()}, labels)
    start = {"a": 0.0, "b": 0.0}
    result = minimize(
        lambda p: distance(p["a"], 1) + distance(p["b"], 1), start, optimizer=tx, max_steps=400
    )
    assert (result.status, result.params["b"]) == (Status.MAX_STEPS, 0)
    assert result.params["a"] == pytest.approx(1, abs=1e-3)
    assert result.value == np.nanmin(result.history)
    with pytest.raises(ValueError, match="another optimizer"):
        minimize(lambda p: p["a"] ** 2, result.params, max_steps=1, state=result.state)


@pytest.mark.parametrize(
    "optimizer", [optax.lbfgs(), optax_lbfgs.lbfgs(linesearch=optax.scale_by_zoom_linesearch(9))]
)
def test_optax_s_searches_run_with_extras(optimizer):
    result = minimize(
        lambda x: (distance(x, 1), 2 * x),
        jnp.zeros(2),
        optimizer=optimizer,
        has_aux=True,
        max_steps=99,
    )
    assert result.success
    chex.assert_trees_all_close(result.aux, 2 * result.params, 2 * jnp.ones(2), atol=1e-2)


def test_a_diverging_transformation_says_so_and_returns_its_best_point():
    result = minimize(jnp.cosh, 1.0, optimizer=optax.sgd(9.0), max_steps=99)
    assert (result.status, result.params) == (Status.NOT_FINITE, 1)


def test_a_transformation_takes_one_evaluation_for_each_new_batch():
    result = minimize(
        lambda x, i: (x - i) ** 2 / 2,
        0.0,
        sample=lambda i: 1.0 * i,
        steps_per_sample=1,
        optimizer=optax.sgd(1.0),
        max_steps=7,
    )
    assert (result.params, result.evaluations) == (6, 8)


@pytest.mark.parametrize(
    "options",
    [{"chunk_size": 8}, {"optimizer": optax_lbfgs.newton_cg()}],
    ids=["chunks", "samples"],
)
def test_a_loss_that_is_no_mean_is_refused_and_the_advice_works(options):
    def solve(loss):
        return minimize(loss, 0.0, data=VALUES, max_steps=50, **options)

    def summed(w, y):
        return jnp.sum((y - w) ** 2) + 70 * w**2

    for loss in (summed, lambda w, y: jnp.sqrt(jnp.mean((y - w) ** 2))):
        with pytest.raises(ValueError, match="mean"):
            solve(loss)
    assert jax.jit(lambda: solve(summed))().status == Status.NOT_A_MEAN
    assert solve(lambda w, y: jnp.mean((y - w) ** 2) + 70 * w**2 / 70).params == pytest.approx(
        1, rel=1e-4
    )


@pytest.mark.parametrize("chunk_size", [1, 7, 8])
def test_extras_with_a_row_for_each_example_are_joined(chunk_size):
    def fun(w, y):
        return jnp.mean((y - w) ** 2), {
            "rows": y - w,
            "flags": y > 2,
            "fixed": jnp.ones(chunk_size),
        }

    result = minimize(fun, 0.0, data=VALUES, chunk_size=chunk_size, has_aux=True, max_steps=1)
    chex.assert_trees_all_close(result.aux, fun(result.params, VALUES)[1], atol=1e-5)
    with pytest.raises(ValueError, match="any or all"):
        minimize(
            lambda w, y: (w, (y > 2).any()),
            0.0,
            data=VALUES,
            chunk_size=chunk_size,
            has_aux=True,
            max_steps=1,
        )


def test_an_equinox_module_keeps_its_settings():
    class Line(eqx.Module):
        slope: float
        dropout: eqx.nn.Dropout
        bend: object

    def loss(model):
        return (model.bend(model.slope) - model.dropout.p) ** 2

    result = minimize(loss, Line(0.0, eqx.nn.Dropout(0.25), jnp.sinh), max_steps=50)
    assert (result.params.dropout.p, result.params.bend) == (0.25, jnp.sinh)
    assert result.params.slope == pytest.approx(np.arcsinh(0.25), rel=1e-4)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_callback_sees_the_extras_and_the_state_and_a_bar_shows(wrap, capfd):
    seen = []

    def note(step, value, params, aux, state):
        seen.append((int(step), bool(aux == 2 * params), int(state.steps)))

    options = {"callback": note, "callback_every": 2, "progress": True, "has_aux": True}
    wrap(lambda: minimize(lambda x: (jnp.cosh(x), 2 * x), 9.0, max_steps=5, **options))()
    jax.effects_barrier()
    assert seen == [(2, True, 2), (4, True, 4)]
    assert "5/5" in capfd.readouterr().err


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_ctrl_c_ends_a_solve_that_would_not():
    def solve(steps):
        return minimize(lambda x, i: jnp.cosh(x - i), 0.0, sample=jnp.sin, max_steps=steps)

    solve(1)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(4, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        solve(2 * 10**9)
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("chosen", [None, "bfloat16"])
def test_products_are_at_full_precision_unless_the_user_chose(chosen):
    seen = set()

    def loss(x):
        seen.add(jax.config.jax_default_matmul_precision)
        return x @ x

    with jax.default_matmul_precision(chosen):
        jax.eval_shape(lambda: minimize(loss, jnp.ones(20), max_steps=1))
    assert seen == {chosen or "highest"}


def test_settings_that_a_sampling_method_would_ignore_are_refused():
    with pytest.raises(ValueError, match="progressive=True"):
        optax_lbfgs.newton_cg(theta=0.3)
    optimizer = optax_lbfgs.svrg_lbfgs(0.1, batch_size=5)
    with pytest.raises(ValueError, match="gradient_rtol would be ignored"):
        minimize(distance, 0.0, data=VALUES, optimizer=optimizer, gradient_rtol=0.1, max_steps=1)
