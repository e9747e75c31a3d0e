"""Weight decay as in `optax.adamw`, and the directions alone in a user's chain."""

import chex
import jax
import jax.numpy as jnp
import optax
import pytest

import optax_lbfgs
from tests.support import random_tree

SHAPES = {"kernel": (3, 3), "bias": (3,)}
MASK = {"kernel": True, "bias": False}


def run(tx):
    params = random_tree(SHAPES)
    state, update = tx.init(params), jax.jit(tx.update)
    for seed in range(5):
        updates, state = update(random_tree(SHAPES, seed), state, params)
    return updates


@pytest.mark.parametrize("mask", [MASK, lambda _: MASK], ids=["tree", "function"])
@pytest.mark.parametrize(
    ("whole", "direction"),
    [
        (optax_lbfgs.whitened_lbfgs, optax_lbfgs.scale_by_whitening),
        (optax_lbfgs.soap, optax_lbfgs.scale_by_soap),
        (optax_lbfgs.shampoo, optax_lbfgs.scale_by_shampoo),
    ],
)
def test_it_is_optax_s_decay_between_the_direction_and_the_rate(whole, direction, mask):
    schedule = optax.linear_schedule(0.1, 0.9, 8)
    decay = optax.add_decayed_weights(float(schedule(jnp.asarray(4))), mask)
    chain = optax.chain(direction(), decay, optax.scale_by_learning_rate(0.1))
    found = run(whole(0.1, weight_decay=schedule, mask=mask))
    chex.assert_trees_all_close(found, run(chain), atol=1e-6)
