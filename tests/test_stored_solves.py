"""States of `minimize` as users' checkpoints hold them. Never regenerate these files."""

import chex
import numpy as np
import pytest
from flax import serialization

import optax_lbfgs
from tests import logistic
from tests.support import ROOT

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
        logistic.START,
        data=logistic.DATA,
        optimizer=OPTIMIZERS[name],
        max_steps=steps,
        state=state,
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_stored_solve_goes_on(name, x64):
    first, path = solve(name, SAVED_AFTER), ROOT / "tests" / "data" / f"minimize_{name}.v1.msgpack"
    saved = serialization.from_bytes(first.state, path.read_bytes())
    chex.assert_trees_all_equal_shapes_and_dtypes(saved, first.state)
    resumed, expected = (solve(name, SAVED_AFTER, state) for state in (saved, first.state))
    assert resumed.steps == 2 * SAVED_AFTER
    np.testing.assert_allclose(resumed.params, expected.params, atol=1e-8)
