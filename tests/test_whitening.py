"""`whitened_lbfgs` against dense matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optax_lbfgs

pytestmark = pytest.mark.usefixtures("x64")

WINDOW, DAMPING, TRUST = 4, 0.4, 0.1


class Literal:
    """One square matrix, flattened by rows. `matrix` is H0 and `inverse_hessian` is H."""

    def __init__(self):
        self.xs, self.gs, self.pairs, self.grams, self.variance, self.due = [], [], [], 0, 0, 1

    def direction(self, x, g):
        self.xs.append(x.ravel())
        self.gs.append(g.ravel())
        t = len(self.xs)
        if self.due - t < 10:
            self.grams = 0.95 * self.grams + 0.05 * np.array([g @ g.T, g.T @ g])
        if t == self.due:
            self.basis, self.due = np.kron(*np.linalg.eigh(self.grams)[1]), t + max(2, t // 8)
        self.variance = 0.95 * self.variance + 0.05 * (self.basis.T @ g.ravel()) ** 2
        values = np.sqrt(self.variance / (1 - 0.95**t)) + 1e-3
        norm = np.sqrt(self.variance.sum() / (1 - 0.95**t)) + 1e-3
        self.matrix = norm * self.basis / values @ self.basis.T

        if t % WINDOW == 0 and t > WINDOW:
            s, y = (
                np.mean(v[-WINDOW:], 0) - np.mean(v[-2 * WINDOW : -WINDOW], 0)
                for v in (self.xs, self.gs)
            )
            bs = np.linalg.solve(self.matrix, s)
            if s @ y > 0:
                self.pairs.append(
                    (s, DAMPING * bs + TRUST * np.sqrt(s @ bs / (y @ self.matrix @ y)) * y)
                )
        self.inverse_hessian = self.matrix
        for s, y in self.pairs[-2:]:
            v = np.eye(len(s)) - np.outer(y, s) / (s @ y)
            self.inverse_hessian = v.T @ self.inverse_hessian @ v + np.outer(s, s) / (s @ y)
        self.mean = self.gs[0] if t == 1 else 0.9 * self.mean + 0.1 * self.gs[-1]
        return (self.inverse_hessian @ (0.9 * self.mean + 0.1 * self.gs[-1])).reshape(
            g.shape
        ) / norm


def test_it_matches_dense_matrices():
    tx, twin = optax_lbfgs.whitened_lbfgs(1.0, update_frequency=WINDOW, eps=1e-3), Literal()
    points = np.random.default_rng(0).standard_normal((120, 2, 3, 3))
    state, update = tx.init(points[0, 0]), jax.jit(tx.update)
    for x, noise in points:
        updates, state = update(x + 2 * noise, state, x)
        np.testing.assert_allclose(updates, -twin.direction(x, x + 2 * noise), rtol=1e-6, atol=1e-8)
    report = optax_lbfgs.diagnostics(state)
    assert report.pairs_accepted == len(twin.pairs) > 10
    assert report.pairs_rejected > 0


def final(tx, scale):
    inputs = jax.random.normal(jax.random.key(0), (300, 32, 6)) * jnp.logspace(0, -2, 6)[None, None]

    def step(carry, x):
        grads = jax.grad(lambda w: scale * jnp.mean(jnp.tanh(x @ (w - 1)) ** 2))(carry[0])
        updates, state = tx.update(grads, carry[1], carry[0])
        return (carry[0] + updates, state), None

    w = jax.random.normal(jax.random.key(1), (6, 6))
    return jax.lax.scan(step, (w, tx.init(w)), inputs)[0][0]


def test_the_scale_of_the_loss_does_not_matter():
    schedule = optax.cosine_decay_schedule(0.2, 300)
    ends = [
        final(optax_lbfgs.whitened_lbfgs(schedule, update_frequency=50, eps=1e-8 * scale), scale)
        for scale in (1.0, 2.0**-40)
    ]
    np.testing.assert_allclose(*ends, atol=1e-6)
    assert jnp.abs(ends[0] - 1).max() < 0.01


def test_an_old_pair_keeps_its_proportion_when_the_gradients_grow():
    tx, x = optax_lbfgs.whitened_lbfgs(0.01, update_frequency=5), jnp.ones((3, 3)) + jnp.eye(3)
    state, update = tx.init(x), jax.jit(tx.update)
    for _ in range(20):
        updates, state = update(x, state, x)
        x += updates
    assert optax_lbfgs.diagnostics(state).pairs_in_use == 2
    assert jnp.linalg.norm(update(1e9 * x, state, x)[0]) < 30 * jnp.linalg.norm(updates)
