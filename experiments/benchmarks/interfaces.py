"""The ways in which users call an optimizer, each as a carry and a step on it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from flax.training.train_state import TrainState

import optax_lbfgs

Params = dict[str, jax.Array]
_EXAMPLES = 4096


class Interface(NamedTuple):
    """`step(carry, grads, curvature)` is jitted with the carry donated; `params(carry)` reads it.

    With a `curvature`, the optimizer also gets the loss `bowl`, whose gradient `grads` is.
    """

    carry: Any
    step: Any
    params: Callable[[Any], Params]


def bowl(params: Any, curvature: Params) -> jax.Array:
    """A loss that costs as little as one can: a pass over the parameters."""
    pairs = zip(jax.tree.leaves(params), jax.tree.leaves(curvature), strict=True)
    return jnp.stack([jnp.sum(c * x**2) for x, c in pairs]).sum() / 2


def _keywords(params: Any, grads: Any, curvature: Params | None) -> dict[str, Any]:
    if curvature is None:
        return {}
    return {
        "value": bowl(params, curvature),
        "grad": grads,
        "value_fn": lambda p: bowl(p, curvature),
    }


def through_update(tx: Any, params: Params) -> Interface:
    """`tx.update` and `optax.apply_updates`."""

    def step(carry: Any, grads: Params, curvature: Params | None) -> Any:
        updates, state = tx.update(
            grads, carry[1], carry[0], **_keywords(carry[0], grads, curvature)
        )
        return optax.apply_updates(carry[0], updates), state

    return Interface((params, tx.init(params)), jax.jit(step, donate_argnums=0), lambda c: c[0])


def through_linen(tx: Any, params: Params) -> Interface:
    """`TrainState.apply_gradients`, with the keywords bound first, since it forwards none."""

    def step(state: TrainState, grads: Params, curvature: Params | None) -> TrainState:
        update = functools.partial(tx.update, **_keywords(state.params, grads, curvature))
        return (
            state.replace(tx=tx._replace(update=update)).apply_gradients(grads=grads).replace(tx=tx)
        )

    state = TrainState.create(apply_fn=None, params=params, tx=tx)
    return Interface(state, jax.jit(step, donate_argnums=0), lambda state: state.params)


def through_nnx(tx: Any, params: Params) -> Interface:
    """`nnx.Optimizer.update`, with the model and optimizer passed as pytrees."""

    def module(tree: Params) -> nnx.Dict:
        return nnx.Dict({name: nnx.Param(leaf) for name, leaf in tree.items()})

    def step(carry: Any, grads: Params, curvature: Params | None) -> Any:
        boxed = nnx.state(module(grads))
        carry[1].update(carry[0], boxed, **_keywords(carry[0], boxed, curvature))
        return carry

    model = module(params)
    carry = model, nnx.Optimizer(model, tx, wrt=nnx.Param)
    return Interface(
        carry, jax.jit(step, donate_argnums=0), lambda c: {k: v[...] for k, v in c[0].items()}
    )


def through_minimize(optimizer: Any, params: Params) -> Interface:
    """One step of `minimize`, resumed. Each example scales the bowl by its own factor."""
    data = 1 + jnp.cos(jnp.arange(_EXAMPLES, dtype=jnp.float32)) / 2

    def solve(params: Params, curvature: Params, **options: Any) -> Any:
        def loss(params: Params, batch: jax.Array) -> jax.Array:
            return batch.mean() * bowl(params, curvature)

        return optax_lbfgs.minimize(loss, params, data=data, optimizer=optimizer, **options).state

    def step(state: Any, grads: Params, curvature: Params) -> Any:
        return solve(state.params, curvature, max_steps=1, state=state)

    start = jax.jit(functools.partial(solve, max_steps=0))(params, curvature_of(params))
    return Interface(start, jax.jit(step, donate_argnums=0), lambda state: state.params)


def curvature_of(params: Params) -> Params:
    """Spread over three decades, so that no method is done within the timing."""

    def spread(x: jax.Array) -> jax.Array:
        return 10 ** (-3 * jnp.cos(jnp.arange(x.size, dtype=x.dtype)).reshape(x.shape) ** 2)

    return jax.tree.map(lambda x: jax.device_put(spread(x), x.sharding), params)


INTERFACES = {
    "update": through_update,
    "linen": through_linen,
    "nnx": through_nnx,
    "minimize": through_minimize,
}
