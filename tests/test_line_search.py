"""`lbfgs` and `bfgs` in optax's documented loop."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_lbfgs
from experiments.fits.classical import FUNCTIONS
from experiments.fits.contestants import search_step
from tests.support import all_finite

ROSENBROCK = FUNCTIONS["rosenbrock"][0]
BACKTRACK = functools.partial(optax.scale_by_backtracking_linesearch, 30)
ZOOM = optax.scale_by_zoom_linesearch(20, initial_guess_strategy="one")
both = pytest.mark.parametrize("factory", [optax_lbfgs.lbfgs, optax_lbfgs.bfgs])


def trajectory(tx, loss, x, steps, state=None):
    """Every iterate, and the last state."""

    def body(carry, _):
        carry = search_step(tx, loss, *carry)
        return carry, carry[0]

    state = tx.init(x) if state is None else state
    (_, state), iterates = jax.jit(lambda c: jax.lax.scan(body, c, length=steps))((x, state))
    return iterates, state


@pytest.mark.parametrize(
    "arguments",
    [
        (None, 10, True, ZOOM),
        (None, 3, False, ZOOM),
        (0.5, 4, True, ZOOM),
        (None, 5, True, optax.scale_by_zoom_linesearch(30)),
        (None, 5, True, BACKTRACK(store_grad=True)),
    ],
    ids=["default", "identity", "rate", "keep", "backtracking"],
)
def test_the_scalar_matrix_gives_optax_s_iterates(arguments, x64):
    def loss(x):
        return jnp.sum(jnp.linspace(1, 50, 12).reshape(3, 4) * (x**2 + x**4))

    x = jnp.cos(jnp.arange(12.0)).reshape(3, 4)
    ours, state = trajectory(optax_lbfgs.lbfgs(*arguments, initial_matrix="scalar"), loss, x, 20)
    np.testing.assert_allclose(ours, trajectory(optax.lbfgs(*arguments), loss, x, 20)[0], atol=1e-9)
    assert optax_lbfgs.diagnostics(state).pairs_accepted == 19


@pytest.mark.parametrize("unit", [1e-7, 1.0, 1e7])
def test_a_vector_gets_a_diagonal_that_learns_its_units(unit):
    units = jnp.array([unit, 1.0])
    iterates, state = trajectory(
        optax_lbfgs.lbfgs(), lambda x: ROSENBROCK(x / units), jnp.array([-1.2, 1.0]) * units, 90
    )
    np.testing.assert_allclose(iterates[-1], units, rtol=1e-2)
    assert optax.tree.get(state, "count") == 90


@both
@pytest.mark.parametrize("steps", [1, 20], ids=["at each step", "after convergence"])
def test_a_batch_that_changes_unannounced_freezes_nothing(factory, steps):
    tx, x = factory(), jnp.zeros(2)
    step = jax.jit(
        lambda x, state, c: search_step(tx, lambda x: c + jnp.sum((x - c) ** 2), x, state)
    )
    state = tx.init(x)
    for centre in np.repeat(np.linspace(1, 9, 40 // steps), steps):
        x, state = step(x, state, centre)
    np.testing.assert_allclose(x, 9, atol=0.5 if steps == 1 else 1e-3)


def test_a_mistyped_keyword_is_refused_and_a_foreign_one_is_not():
    def loss(x, target=0.0):
        return jnp.sum((x - target) ** 2)

    tx, x = optax_lbfgs.lbfgs(), jnp.ones(2)
    update = functools.partial(tx.update, 2 * x, tx.init(x), x, value=2.0, grad=2 * x)
    with pytest.raises(ValueError, match=r"traget.*Did you mean target"):
        update(value_fn=loss, traget=5.0)
    np.testing.assert_allclose(update(value_fn=loss, colour=5.0)[0], -1, atol=1e-5)
    np.testing.assert_allclose(
        update(value_fn=functools.partial(loss, target=0.0), targets=5.0)[0], -1, atol=1e-5
    )


@pytest.mark.parametrize("search", [None, BACKTRACK()], ids=["none", "no stored gradient"])
def test_searches_that_cache_no_gradient(search, x64):
    def loss(x):
        return jnp.sum(jnp.arange(1.0, 5.0) * x**2)

    def end(tx):
        x = jnp.ones(4)
        state, update = tx.init(x), jax.jit(functools.partial(tx.update, value_fn=loss))
        for _ in range(8):
            value, grad = jax.value_and_grad(loss)(x)
            updates, state = update(
                grad, state, x, **({"value": value, "grad": grad} if search else {})
            )
            x += updates
        return x

    scalar = functools.partial(
        optax_lbfgs.lbfgs, initial_matrix="scalar" if search else "kronecker"
    )
    ours, theirs = (end(f(0.7, 10, linesearch=search)) for f in (scalar, optax.lbfgs))
    np.testing.assert_allclose(ours, theirs, atol=1e-10)


@both
@pytest.mark.parametrize("wall", [np.nan, np.inf, -np.inf])
def test_the_search_backs_off_a_wall(factory, wall):
    def loss(x):
        return jnp.where(jnp.abs(x) < 0.01, 1e4 * (x - 0.005) ** 2, wall)

    iterates, _ = trajectory(factory(), loss, jnp.asarray(-0.009), 10)
    assert iterates[-1] == pytest.approx(0.005, rel=1e-4)


@both
def test_a_failed_search_takes_no_step_says_so_and_is_not_repeated(factory):
    tx = optax.chain(optax.scale(-1.0), factory())  # Every direction now leads uphill.
    x = jnp.array([-1.2, 1.0])
    iterates, state = trajectory(tx, ROSENBROCK, x, 1)
    chex.assert_trees_all_equal(iterates[0], x)
    assert optax_lbfgs.diagnostics(state).search_failed
    cached = optax.tree.get(state, "value"), optax.tree.get(state, "grad")
    chex.assert_trees_all_close(cached, jax.value_and_grad(ROSENBROCK)(x), rtol=1e-6)
    _, later = trajectory(tx, ROSENBROCK, x, 50, state)
    assert optax.tree.get(later, "evaluations") == optax.tree.get(state, "evaluations")


@both
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.usual_emitters
def test_the_loss_never_rises_behind_clipping_in_any_precision(factory, dtype):
    def loss(x):
        return ROSENBROCK(x.astype(jnp.float32))

    x = jnp.array([-1.2, 1.0, 0.5], dtype)
    iterates, state = trajectory(optax.chain(optax.clip(1.0), factory()), loss, x, 150)
    losses = np.array([loss(x), *jax.vmap(loss)(iterates)])
    assert (np.diff(losses) <= 1e-6 * losses[1:]).all()
    assert losses[-1] < losses[0] / 20
    assert optax.tree.get(state, "value") == pytest.approx(losses[-1], rel=1e-4, abs=1e-10)
    assert all_finite(state)


@both
def test_a_schedule_that_starts_at_zero_is_no_failure(factory):
    tx = factory(optax.linear_schedule(0.0, 1.0, 3))
    iterates, _ = trajectory(tx, ROSENBROCK, jnp.array([-1.2, 1.0]), 60)
    np.testing.assert_allclose(iterates[-1], 1, atol=1e-3)


def test_the_retry_clears_a_useless_history():
    tx, x = optax_lbfgs.lbfgs(), jnp.ones(3)
    _, state = trajectory(tx, lambda x: 1e15 * jnp.sum(x**4), x, 3)
    state = optax_lbfgs.new_objective(state)
    iterates, state = trajectory(tx, lambda x: jnp.sum((x - 5) ** 2), x, 4, state)
    np.testing.assert_allclose(iterates[-1], 5, rtol=1e-5)


@both
def test_new_objective_keeps_the_pairs_and_forms_none_across_losses(factory):
    tx = optax.chain(optax.identity(), factory())
    iterates, state = trajectory(tx, ROSENBROCK, jnp.array([-1.2, 1.0]), 6)
    before = optax_lbfgs.diagnostics(state)

    def shifted(x):
        return ROSENBROCK(x) + 100 + x[0]

    iterates, state = trajectory(tx, shifted, iterates[-1], 1, optax_lbfgs.new_objective(state))
    chex.assert_trees_all_equal(optax_lbfgs.diagnostics(state), before)
    assert optax.tree.get(state, "value") == pytest.approx(shifted(iterates[-1]))
    with pytest.raises(ValueError, match="no state of lbfgs"):
        optax_lbfgs.new_objective(optax.lbfgs().init(iterates[0]))


@both
def test_descent_goes_on_through_negative_curvature(factory):
    iterates, _ = trajectory(factory(), jnp.cos, jnp.asarray(0.1), 12)
    assert jnp.cos(iterates[-1]) == pytest.approx(-1)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: optax_lbfgs.lbfgs(initial_matrix="dense"), "initial_matrix.*kronecker"),
        (lambda: optax_lbfgs.lbfgs(linesearch=optax.adam(1.0)), "linesearch must be"),
        (lambda: optax_lbfgs.bfgs(method="newton"), "method.*sr1"),
        (optax_lbfgs.bfgs, "20,000 weights.*Use lbfgs"),
    ],
)
def test_bad_settings_are_named(build, cause):
    with pytest.raises(ValueError, match=cause):
        build().init(jnp.zeros(10**6))


@pytest.mark.parametrize("factory", [optax_lbfgs.lbfgs, optax_lbfgs.bfgs, optax_lbfgs.nonlinear_cg])
def test_a_step_too_short_to_move_is_a_failure_however_the_loss_rounds(factory):
    tx, x = factory(1e-25, linesearch=ZOOM), jnp.ones(3)
    value = jnp.nextafter(jnp.sum(x**2), jnp.inf)
    _, state = tx.update(
        2 * x, tx.init(x), x, value=value, grad=2 * x, value_fn=lambda x: jnp.sum(x**2)
    )
    assert optax_lbfgs.diagnostics(state).search_failed
