"""Default settings, for long enough that every window closes and every factor is refreshed."""

import jax
import jax.numpy as jnp
import optax
import pytest

import optax_lbfgs
from tests.contract.table import bowl, scan, start

STEPS = 1600
RATES = {"stochastic_lbfgs": 0.3, "cautious_lbfgs": 0.1, "online_lbfgs": 0.1}
MIX = jnp.cos(jnp.outer(jnp.arange(8), jnp.arange(8) + 0.5) * jnp.pi / 8) / 2


def loss(params):
    """Its rows are coupled and unequal, so that a search needs more steps than the warm-up."""
    return bowl(params | {"kernel": jnp.logspace(0, -1.5, 8)[:, None] * (MIX @ params["kernel"])})


def test_default_settings_train_alone_and_under_vmap(entry):
    if entry.variant:
        pytest.skip("no default")
    rate = optax.cosine_decay_schedule(RATES.get(entry.name, 0.03), STEPS)
    tx = entry.factory() if entry.searches else entry.factory(rate)

    def run(params):
        params, state = scan(tx, params, tx.init(params), STEPS, loss)
        return loss(params), optax_lbfgs.diagnostics(state).pairs_accepted

    models = jax.tree.map(lambda *x: jnp.stack(x), start(seed=1), start(seed=2))
    for end, pairs in (jax.jit(run)(start()), jax.jit(jax.vmap(run))(models)):
        assert end.max() < 1e-3 * loss(start())
        assert pairs.min() >= {"lbfgs": 30, "soap": 0, "shampoo": 0}.get(entry.name, 3)
