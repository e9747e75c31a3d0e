"""A mean loss and its gradient, accumulated over chunks of the data."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs._engine.algebra import Tree, widen

Loss = Callable[[Tree, Tree], tuple[jax.Array, Tree]]


def in_chunks(loss: Loss, size: int) -> Loss:
    """`loss`, holding the activations of only `size` examples at a time.

    Chunks count by their share of the examples, in the value and in floating-point extras.
    Integer extras are taken for counts, and summed.
    """

    def accumulate(params: Tree, data: Tree) -> tuple[tuple[jax.Array, Tree], Tree]:
        length = count_examples(data)

        def part(start: Any, count: int) -> Tree:
            chunk = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, count), data)
            outputs = jax.value_and_grad(loss, has_aux=True)(params, chunk)
            return jax.tree.map(lambda x: _weigh(x, count / length), outputs)

        def add(index: jax.Array, total: Tree) -> Tree:
            return optax.tree.add(total, part(index * size, size))

        whole, rest = divmod(length, size)
        if rest:
            total = part(whole * size, rest)
        else:
            total = optax.tree.zeros_like(jax.eval_shape(lambda: part(0, size)))
        outputs, gradient = jax.lax.fori_loop(0, whole, add, total) if whole else total
        return outputs, optax.tree.cast_like(gradient, params)

    @jax.custom_vjp
    def chunked(params: Tree, data: Tree) -> tuple[jax.Array, Tree]:
        return accumulate(params, data)[0]

    def backward(gradient: Tree, seeds: tuple[jax.Array, Tree]) -> tuple[Tree, None]:
        return jax.tree.map(lambda x: seeds[0].astype(x.dtype) * x, gradient), None

    chunked.defvjp(accumulate, backward)
    return chunked


def _weigh(x: jax.Array, share: float) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return x
    return share * widen(x)


def count_examples(data: Tree) -> int:
    """The length that all arrays of `data` must share."""
    lengths = {jnp.shape(leaf)[:1] for leaf in jax.tree.leaves(data)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(data)]
        raise ValueError(
            "The data's arrays must share a first axis of examples, of the same length, "
            f"but have shapes {shapes}."
        )
    return lengths.pop()[0]
