"""SQN, mL-BFGS, nonlinear CG and the safeguards, against NumPy and against what they promise."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_lbfgs
from optax_lbfgs import parts
from tests import logistic
from tests.contract.table import bowl, start, step, train
from tests.literal import others as literal
from tests.literal.thesis import dense_matrix

pytestmark = pytest.mark.usefixtures("x64")

SOURCES = [
    parts.ConsecutiveSteps(),
    parts.SameBatch(),
    parts.HighestCurvature(3),
    parts.WindowMeans(3),
    parts.WindowMeans(3, 0.5),
    parts.HessianProduct(3),
]


@pytest.mark.parametrize(
    ("factory", "settings", "twin"),
    [
        (optax_lbfgs.sqn, {}, lambda: literal.Sqn(3, 4)),
        (optax_lbfgs.momentum_lbfgs, {"smoothing": 0.8}, lambda: literal.MomentumLbfgs(3, 4, 0.8)),
    ],
    ids=["sqn", "momentum_lbfgs"],
)
def test_it_matches_numpy(factory, settings, twin):
    tx, twin = factory(0.05, history_size=3, update_frequency=4, **settings), twin()

    @jax.jit
    def update(g, state, x, other):
        return tx.update(g, state, x, value_fn=lambda x: logistic.loss(x, other))

    x, state = logistic.START, tx.init(logistic.START)
    for rows, other in np.random.default_rng(0).integers(0, logistic.SIZE, (30, 2, 50)):
        g = logistic.gradients(x)[rows].mean(0)
        updates, state = update(g, state, x, [array[other] for array in logistic.DATA])
        expected = twin.direction(x, g, lambda u, other=other: logistic.hessians(u)[other].mean(0))
        np.testing.assert_allclose(updates, -0.05 * expected, atol=1e-10)
        x = x - 0.05 * expected
    assert optax_lbfgs.diagnostics(state).pairs_accepted == 6


def scale_of(pairs):
    return next((s @ y / (y @ y) for s, y in reversed(pairs)), 1)


def test_sqn_takes_any_curvature_and_asks_once_per_window():
    calls, tx, x = [], optax_lbfgs.sqn(0.1, update_frequency=3), jnp.ones(2)
    state = tx.init(x)
    for _ in range(12):
        updates, state = tx.update(
            x, state, x, hessian_product=lambda x, v: calls.append(x) or 4 * v
        )
        x += updates
    assert (len(calls), optax_lbfgs.diagnostics(state).initial_scale) == (3, pytest.approx(0.25))


@pytest.mark.parametrize(
    ("safeguard", "rule"),
    [
        (
            parts.PowellDamping(0.3),
            lambda s, y, pairs: literal.powell(s, y, dense_matrix(pairs, 4), 0.3),
        ),
        (parts.HessianModification(0.7), lambda s, y, pairs: (s, y + 0.7 * s)),
        (
            parts.LimitedGrowth(1.0, parts.CautiousTest()),
            lambda s, y, pairs: (s, y * max(1, s @ y / (y @ y) / scale_of(pairs))),
        ),
        (parts.BoundedCurvature(), lambda s, y, pairs: literal.bounded(s, y)),
        (
            parts.RelativeDamping(),
            lambda s, y, pairs: (s, (s @ y > 0) * (0.4 * s + 0.1 * np.sqrt(s @ s / (y @ y)) * y)),
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_safeguard_matches_numpy_on_random_pairs(safeguard, rule):
    tx = parts.scale_by_parts(
        parts.ConsecutiveSteps(), safeguard, parts.ScalarMatrix(), history_size=3
    )
    points = np.random.default_rng(0).standard_normal((20, 2, 4)) * [[1], [3]]
    pairs, update = [], jax.jit(tx.update)
    _, state = update(points[0, 1], tx.init(points[0, 0]), points[0, 0])
    for (x, g), (s, y) in zip(points[1:], np.diff(points, axis=0), strict=True):
        before = dense_matrix(pairs[-3:], 4)
        s, y = rule(s, y, pairs[-3:])
        pairs += [(s, y)] * int(s @ y > 0)
        direction, state = update(g, state, x)
        np.testing.assert_allclose(direction, dense_matrix(pairs[-3:], 4) @ g, rtol=1e-7)

        history = state.memory.history
        s, y = np.asarray(history.pairs).reshape(3, 2, 4)[history.newest]
        if isinstance(safeguard, parts.PowellDamping):
            assert s @ y >= 0.3 * (y @ before @ y) * (1 - 1e-9)
        if isinstance(safeguard, parts.BoundedCurvature):
            assert 0.01 - 1e-9 <= s @ y / (s @ s) <= 1.5 + 1e-9


@pytest.mark.parametrize("source", SOURCES, ids=repr)
@pytest.mark.parametrize(
    "safeguard", [parts.PowellDamping(), parts.HessianModification(0.1)], ids=str
)
def test_any_safeguard_guards_any_source(source, safeguard):
    direction = parts.scale_by_parts(source, safeguard, parts.ScalarMatrix(), history_size=2)
    params, state = train(optax.chain(direction, optax.scale(-0.2)), start())
    assert bowl(params) < 0.01 * bowl(start())
    assert optax_lbfgs.diagnostics(state).pairs_accepted > 3


@pytest.mark.parametrize(
    ("source", "safeguard", "cause"),
    [
        (parts.WindowMeans(0), parts.CautiousTest(), "update_frequency"),
        (parts.WindowMeans(5, 1.0), parts.CautiousTest(), "smoothing"),
        (parts.SameBatch(), parts.PowellDamping(1.5), "damping"),
        (parts.SameBatch(), parts.HessianModification(-1), "shift"),
        (parts.SameBatch(), parts.BoundedCurvature(most_curvature=0.5), "most_curvature"),
        (parts.SameBatch, parts.CautiousTest(), "source must be a NamedTuple"),
        (parts.SameBatch(), parts.ScalarMatrix(), "safeguard must be"),
    ],
    ids=range(7),
)
def test_a_bad_part_is_named(source, safeguard, cause):
    with pytest.raises(ValueError, match=cause):
        parts.scale_by_parts(source, safeguard, parts.ScalarMatrix())


def test_nonlinear_cg_moves_along_polak_and_ribiere_s_directions():
    tx, x, last = optax_lbfgs.nonlinear_cg(), logistic.START, None
    state = tx.init(x)
    go = jax.jit(lambda x, state: step(tx, x, state, lambda x: logistic.loss(x, logistic.DATA)))
    for _ in range(10):
        g = logistic.gradients(x).mean(0)
        p = -g if last is None else -g + max(0, g @ (g - last[0]) / (last[0] @ last[0])) * last[1]
        new, state = go(x, state)
        s = np.asarray(new - x)
        np.testing.assert_allclose(s / np.linalg.norm(s), p / np.linalg.norm(p), atol=1e-7)
        x, last = x + s, (g, p)
        assert abs(logistic.gradients(x).mean(0) @ p) <= 0.1 * abs(g @ p)


def test_nonlinear_cg_ends_a_quadratic_within_its_dimension():
    exact = optax.scale_by_zoom_linesearch(30, curv_rtol=1e-9, initial_guess_strategy="one")
    result = optax_lbfgs.minimize(
        lambda x: jnp.sum(jnp.array([1.0, 3, 10, 30, 50]) * x**2),
        jnp.ones(5),
        optimizer=optax_lbfgs.nonlinear_cg(linesearch=exact),
        max_steps=5,
    )
    assert result.history[4] > 1e-3
    assert result.history[5] < 1e-16
