"""The thesis's optimizers against its pseudocode, step by step from the same inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.flatten_util import ravel_pytree

import optax_lbfgs
from tests.literal import thesis as literal
from tests.support import flat, random_tree

pytestmark = pytest.mark.usefixtures("x64")

SHAPES = {"kernel": (3, 2, 2), "bias": (5,), "scalar": ()}
RATE = 0.05
THESIS = {"cautious_threshold": 0.01}


def compare(tx, reference, steps, noise):
    """Runs both on a bowl that is flipped or nearly flat now and then, so that pairs fail."""
    random = np.random.default_rng(1)
    params = random_tree(SHAPES, dtype=jnp.float64)
    size, unravel = len(flat(params)), ravel_pytree(params)[1]
    basis = np.linalg.qr(random.standard_normal((size, size)))[0]
    bowl = basis * np.linspace(0.5, 3, size) @ basis.T

    @jax.jit
    def update(params, state, matrix, shift):
        def loss(params):
            x = ravel_pytree(params)[0]
            return x @ matrix @ x / 2 + shift @ x

        return tx.update(jax.grad(loss)(params), state, params, value_fn=loss)

    state, period = tx.init(params), 3 * getattr(reference, "window", 1)
    for step in range(steps):
        matrix = bowl * (1, 1, -1, 1, 1e-3, 1e-3)[step // period % 6]
        shift, x = noise * random.standard_normal(size), flat(params)
        expected = -RATE * reference.direction(x, lambda x, a=matrix, b=shift: a @ x + b)
        updates, state = update(params, state, matrix, shift)
        assert np.linalg.norm(flat(updates) - expected) <= 1e-8 * np.linalg.norm(expected)
        report = optax_lbfgs.diagnostics(state)
        assert report.pairs_accepted == len(reference.pairs)
        assert report.pairs_rejected == reference.rejected
        assert report.pairs_in_use == min(len(reference.pairs), reference.history_size)
        params = unravel(x + np.clip(expected, -0.5, 0.5))
    assert len(reference.pairs) > reference.history_size, "the ring must wrap"
    assert reference.rejected > 0
    s, y = reference.pairs[-1]
    assert report.initial_scale == pytest.approx(s @ y / (y @ y), rel=1e-10)


@pytest.mark.parametrize(
    ("window", "history", "momentum"),
    [(1, 3, 0.9), (2, 1, 0.9), (2, 4, 0.0), (7, 3, 0.5), (1, 12, 0.9)],
)
def test_algorithm_4(window, history, momentum):
    tx = optax_lbfgs.stochastic_lbfgs(
        RATE, update_frequency=window, history_size=history, momentum=momentum, **THESIS
    )
    compare(tx, literal.Algorithm4(history, window, momentum), 60 * window, noise=0.01)


@pytest.mark.parametrize("history", [1, 4, 23])
def test_algorithm_3(history):
    tx = optax_lbfgs.cautious_lbfgs(RATE, history_size=history, **THESIS)
    compare(tx, literal.Algorithm3(history), 90, noise=0.01)


@pytest.mark.parametrize(("history", "convex"), [(1, False), (4, False), (4, True)])
def test_algorithm_7(history, convex):
    tx = optax_lbfgs.online_lbfgs(RATE, history_size=history, convex=convex)
    compare(tx, literal.Algorithm7(history, 0 if convex else 0.01), 60, noise=1.0)


def feed(tx, points):
    """The state after steps at the given (x, g), in two dimensions."""
    state = tx.init(jnp.full(2, 7.0))
    for x, g in points:
        _, state = tx.update(jnp.array(g, float), state, jnp.array(x, float))
    return state


def test_the_earliest_candidate_wins_a_tie():
    tx = optax_lbfgs.scale_by_stochastic_lbfgs(update_frequency=3)
    state = feed(tx, [((0, 0), (0, 0)), ((1, 0), (4, 0)), ((0, 2), (0, 2))])
    assert optax_lbfgs.diagnostics(state).initial_scale == 1 / 4


def test_a_candidate_whose_curvature_overflows_never_wins():
    tx = optax_lbfgs.scale_by_stochastic_lbfgs(update_frequency=3)
    state = feed(tx, [((0, 0), (0, 0)), ((1e300, 0), (1e100, 0)), ((0, 2), (0, 1))])
    assert optax_lbfgs.diagnostics(state).initial_scale == 2


def test_the_cosine_test_ignores_the_scale_of_the_loss():
    def accepted(scale, slant, **settings):
        tx = optax_lbfgs.cautious_lbfgs(1.0, **settings)
        state = feed(tx, [((0, 0), (0, 0)), ((1, 0), (scale, slant * scale))])
        return optax_lbfgs.diagnostics(state).pairs_accepted

    cosine = {"cautious_threshold": 0.0, "cosine_threshold": 0.1}
    assert [accepted(scale, 1, cautious_threshold=0.01) for scale in (1, 1e-3)] == [1, 0]
    for scale in (1e-9, 1, 1e9):
        assert (accepted(scale, 9, **cosine), accepted(scale, 11, **cosine)) == (1, 0)


def test_scale_by_stochastic_lbfgs_chains_to_the_same_bits():
    schedule = optax.cosine_decay_schedule(0.3, 20)
    direction = optax_lbfgs.scale_by_stochastic_lbfgs(update_frequency=3)
    ends = []
    for tx in (
        optax_lbfgs.stochastic_lbfgs(schedule, update_frequency=3),
        optax.chain(direction, optax.scale_by_learning_rate(schedule)),
    ):
        x = jnp.arange(1.0, 6.0)
        state = tx.init(x)
        for _ in range(15):
            updates, state = tx.update(jnp.arange(1.0, 6.0) * x, state, x)
            x += updates
        assert optax_lbfgs.diagnostics(state).pairs_accepted == 5
        ends.append(x)
    np.testing.assert_array_equal(*ends)
