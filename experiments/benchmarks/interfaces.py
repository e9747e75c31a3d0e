"""The ways in which users call an optimizer, each as a carry and a step on it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from flax import nnx
from flax.training.train_state import TrainState

Params = dict[str, jax.Array]


class Interface(NamedTuple):
    """`step(carry, grads)` is jitted with the carry donated; `params(carry)` reads it."""

    carry: Any
    step: Any
    params: Callable[[Any], Params]


def through_update(tx: optax.GradientTransformation, params: Params) -> Interface:
    """`tx.update` and `optax.apply_updates`."""

    def step(carry: Any, grads: Params) -> Any:
        updates, state = tx.update(grads, carry[1], carry[0])
        return optax.apply_updates(carry[0], updates), state

    return Interface((params, tx.init(params)), jax.jit(step, donate_argnums=0), lambda c: c[0])


def through_linen(tx: optax.GradientTransformation, params: Params) -> Interface:
    """`TrainState.apply_gradients`."""
    state = TrainState.create(apply_fn=None, params=params, tx=tx)
    step = jax.jit(lambda state, grads: state.apply_gradients(grads=grads), donate_argnums=0)
    return Interface(state, step, lambda state: state.params)


def through_nnx(tx: optax.GradientTransformation, params: Params) -> Interface:
    """`nnx.Optimizer.update`, with the model and optimizer passed as pytrees."""

    def module(tree: Params) -> nnx.Dict:
        return nnx.Dict({name: nnx.Param(leaf) for name, leaf in tree.items()})

    def step(carry: Any, grads: Params) -> Any:
        carry[1].update(carry[0], module(grads))
        return carry

    model = module(params)
    carry = model, nnx.Optimizer(model, tx, wrt=nnx.Param)
    return Interface(
        carry, jax.jit(step, donate_argnums=0), lambda c: {k: v[...] for k, v in c[0].items()}
    )


INTERFACES = {"update": through_update, "linen": through_linen, "nnx": through_nnx}
