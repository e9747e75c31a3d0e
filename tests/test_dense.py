"""`bfgs`'s rules against their textbook forms."""

import jax.numpy as jnp
import numpy as np
import pytest

import optax_lbfgs
from experiments.fits.classical import FUNCTIONS
from optax_lbfgs._methods.bfgs import RULES, scale_by_dense

pytestmark = pytest.mark.usefixtures("x64")


def literal_update(rule, h, s, y):
    inverse, outer, n, sy = np.linalg.inv, np.outer, len(s), s @ y
    v = np.eye(n) - outer(y, s) / sy
    b = s @ inverse(h) @ s / sy
    if rule == "bfgs":
        return v.T @ h @ v + outer(s, s) / sy
    if rule == "self_scaled_bfgs":
        return v.T @ h @ v / min(1, 1 / b) + outer(s, s) / sy
    if rule == "dfp":
        return inverse(v @ inverse(h) @ v.T + outer(y, y) / sy)
    if rule == "sr1":
        r = s - h @ y
        return h if abs(r @ y) < 1e-9 * sy else h + outer(r, r) / (r @ y)
    q = y @ h @ y
    k = b * q / sy - 1
    r = min(1, q / sy * (1 - np.sqrt(abs(k) / (1 + k))))
    theta = max((r - 1) / k, min(1 / r, (1 - b) / b))
    sigma = 1 + k * theta
    z, cap = abs(sigma) ** (1 / (1 - n)), min(1, 1 / b)
    tau = min(cap * z, sigma) if theta <= 0 else cap * min(z, 1 / theta)
    w = s / sy - h @ y / q
    kept = h - outer(h @ y, h @ y) / q + (1 - theta) / sigma * q * outer(w, w)
    return kept / tau + outer(s, s) / sy


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_matches_its_formula(rule):
    def gradient(x):
        return np.linspace(0.2, 2, 7) * (x + 0.05 * x**3)

    tx, x, h = scale_by_dense(rule, 10), np.cos(np.arange(7.0)), np.eye(7)
    state = tx.init(x)
    for step in range(6):
        direction, state = tx.update(gradient(x), state, x, grad=gradient(x))
        np.testing.assert_allclose(direction, h @ gradient(x), rtol=1e-7, atol=1e-12)
        s = -0.7 * h @ gradient(x)
        y = gradient(x + s) - gradient(x)
        if step == 0 and not rule.startswith("self_scaled"):
            h = h * (s @ y) / (y @ y)
        h, x = literal_update(rule, h, s, y), x + s


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("start", [[3.0], [-1.2, 1.0]], ids=["one weight", "rosenbrock"])
def test_each_rule_solves(rule, start):
    loss = FUNCTIONS["rosenbrock"][0] if len(start) == 2 else lambda x: jnp.sum(jnp.cosh(x - 1))
    optimizer = optax_lbfgs.bfgs(method=rule)
    result = optax_lbfgs.minimize(loss, jnp.array(start), max_steps=100_000, optimizer=optimizer)
    assert result.success
    np.testing.assert_allclose(result.params, 1, atol=1e-6)
