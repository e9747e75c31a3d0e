"""States of `minimize` as users' checkpoints hold them. Never regenerate these files."""

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import optax_lbfgs
from tests import logistic
from tests.contract import table
from tests.support import ROOT, flat

OPTIMIZERS = {
    "lbfgs": optax_lbfgs.lbfgs(),
    "progressive_sgd": optax_lbfgs.progressive_sgd(0.5),
    "progressive_lbfgs": optax_lbfgs.progressive_lbfgs(),
    "svrg_lbfgs": optax_lbfgs.svrg_lbfgs(0.1),
    "newton_cg": optax_lbfgs.newton_cg(),
}
SAVED_AFTER = 4


def solve(name, steps, state=None):
    return optax_lbfgs.minimize(
        logistic.loss,
        logistic.START if state is None else state.params,
        data=logistic.DATA,
        optimizer=OPTIMIZERS[name],
        max_steps=steps,
        state=state,
    )


def stored(name):
    return serialization.msgpack_restore(
        (ROOT / "tests" / "data" / f"{name}.v1.msgpack").read_bytes()
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_stored_solve_opens_whole_and_goes_on(name, x64):
    old = stored(f"minimize_{name}")
    saved = optax_lbfgs.upgrade_state(old, solve(name, 0).state)
    numbers = set(flat(saved))
    if name == "lbfgs":  # The loss and gradient have moved, and so have the history's slots.
        del old["optimizer"]["direction"]["memory"]["history"]["newest"]
    assert {x for x in flat(old) if not np.isnan(x)} <= numbers
    resumed = solve(name, SAVED_AFTER, saved)
    assert resumed.steps == 2 * SAVED_AFTER
    if name in ("lbfgs", "progressive_lbfgs"):  # Their initial matrix is no longer scalar.
        assert optax_lbfgs.diagnostics(resumed).pairs_in_use >= 2 * SAVED_AFTER - 2
        np.testing.assert_allclose(solve(name, 99, saved).params, logistic.solution(), atol=1e-6)
    else:
        np.testing.assert_allclose(resumed.params, solve(name, 2 * SAVED_AFTER).params, atol=1e-8)


@pytest.mark.parametrize("kind", ["flax", "orbax"])
@pytest.mark.parametrize("matrix", ["kronecker", "scalar"])
def test_a_longer_history_gives_the_same_next_step(kind, matrix, tmp_path):
    short, long = (optax_lbfgs.lbfgs(memory_size=h, initial_matrix=matrix) for h in (3, 7))
    params, state = table.train(short, table.start(), 5)  # The ring has wrapped.
    if kind == "flax":
        raw = serialization.msgpack_restore(serialization.to_bytes(state))
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(tmp_path / "saved", state)
            checkpointer.wait_until_finished()
            raw = checkpointer.restore(tmp_path / "saved")
    upgraded = optax_lbfgs.upgrade_state(raw, jax.eval_shape(long.init, params))
    chex.assert_trees_all_equal(*map(optax_lbfgs.diagnostics, (upgraded, state)))
    # Without the last point no pair is added, which would push one out of the shorter ring.
    steps = (
        table.step(tx, params, optax_lbfgs.new_objective(own))[0]
        for tx, own in ((short, state), (long, upgraded))
    )
    chex.assert_trees_all_close(*steps, atol=1e-5)


def test_a_state_of_another_optimizer_or_model_is_named():
    old = stored("lbfgs")["state"]
    for tx, params in ((optax_lbfgs.bfgs(), table.start()), (optax_lbfgs.lbfgs(), np.ones(3))):
        with pytest.raises(ValueError, match="another optimizer"):
            optax_lbfgs.upgrade_state(old, tx.init(params))
