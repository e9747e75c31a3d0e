"""Decoupled weight decay with a mask and a schedule, as in `optax.adamw`, and with no state."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs import _checks as checks
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree


def decayed(
    direction: optax.GradientTransformationExtraArgs,
    weight_decay: optax.ScalarOrSchedule,
    mask: Any,
    idle_steps: int = 0,
) -> optax.GradientTransformationExtraArgs:
    """Adds the decay to a direction, but not on a skipped step, nor on the first `idle_steps`."""
    if not callable(weight_decay):
        checks.interval("weight_decay", weight_decay)

    def update(updates: Tree, state: Any, params: Tree = None, **extra_args: Any) -> Any:
        count = state.steps + state.skips.total
        updates, state = direction.update(updates, state, params, **extra_args)
        rate = weight_decay(count) if callable(weight_decay) else weight_decay
        moves = (state.skips.consecutive == 0) & (state.steps > idle_steps)
        rate = jnp.where(moves, algebra.setting_for(rate, updates), 0)

        def add(flag: Any, updates: Tree, params: Tree) -> Tree:
            own = jnp.where(flag, rate, 0)
            sums = algebra.add_scaled(updates, own, jax.tree.map(jnp.asarray, params))
            return algebra.cast_like(sums, updates)

        # An Equinox module of flags can be called, but is no function.
        is_function = callable(mask) and jax.tree.leaves(mask) == [mask]
        flags = True if mask is None else mask(params) if is_function else mask
        return jax.tree.map(add, flags, updates, params), state

    return optax.GradientTransformationExtraArgs(direction.init, update)
