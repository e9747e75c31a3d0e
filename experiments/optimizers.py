"""The optimizers that `train` offers, and the thesis's schedule. They know no workload."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax

import optax_lbfgs


def cosine_schedule(peak: float, steps: int) -> optax.Schedule:
    """The thesis's eq. 4.2, down to zero. It runs one step ahead of optax's."""
    schedule = optax.cosine_decay_schedule(peak, steps)
    return lambda count: schedule(count + 1)


def sgdm(learning_rate: optax.Schedule, momentum: float = 0.9) -> optax.GradientTransformation:
    """The thesis's Algorithm 5. Unlike optax's averages, it starts at the first gradient."""

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        weight = jnp.where(state.count == 0, 1, 1 - momentum)
        average = optax.incremental_update(grads, state.ema, weight)
        return average, optax.EmaState(optax.safe_increment(state.count), average)

    average = optax.GradientTransformation(optax.ema(momentum).init, update)
    return optax.chain(average, optax.scale_by_learning_rate(learning_rate))


FIRST_ORDER: dict[str, Callable[..., optax.GradientTransformation]] = {
    "sgdm": sgdm,
    "adam": optax.adam,
}
OURS: dict[str, Callable[..., optax.GradientTransformation]] = {
    "stochastic_lbfgs": optax_lbfgs.stochastic_lbfgs,
    "cautious_lbfgs": optax_lbfgs.cautious_lbfgs,
    "online_lbfgs": optax_lbfgs.online_lbfgs,
}
OPTIMIZERS = OURS | FIRST_ORDER
