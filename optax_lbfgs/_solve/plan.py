"""The arguments of `minimize`, as its loop takes them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_lbfgs._engine import algebra
from optax_lbfgs._engine.algebra import Tree


class Plan(NamedTuple):
    """Those that shape the program. Equal plans compile once."""

    fun: Callable[..., Any]
    optimizer: Any
    max_steps: int
    has_aux: bool
    chunk_size: int | None
    sample: Callable[..., Tree] | None
    sample_sees_params: bool
    validation_fn: Callable[[Tree], jax.Array] | None
    callback: Callable[..., None] | None

    def loss(self, params: Tree, batch: Tree) -> tuple[jax.Array, Tree]:
        """`fun`, checked, with its extras in a tuple: empty without `has_aux`."""
        output = self.fun(params) if batch is None else self.fun(params, batch)
        is_pair = isinstance(output, tuple | list) and len(output) == 2
        if self.has_aux != is_pair:
            raise ValueError(
                f"has_aux is {self.has_aux}, but fun returns {'a' if is_pair else 'no'} "
                "pair (loss, extras)."
            )
        value, extras = (output[0], (output[1],)) if is_pair else (output, ())
        value = jnp.asarray(value)
        if value.shape != () or not jnp.issubdtype(value.dtype, jnp.floating):
            raise ValueError(
                f"fun must return a real floating-point scalar, got {jax.typeof(value)}."
            )
        return algebra.widen(value), jax.tree.map(jnp.asarray, extras)


class Limits(NamedTuple):
    """Those that are only numbers."""

    gradient_rtol: Any
    value_rtol: Any
    steps_per_sample: Any
    callback_every: Any
    max_passes: Any
    seed: Any
