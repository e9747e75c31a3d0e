"""One call of an optax line search, on a problem of a form that it handles well.

The search sees a displacement from the current point, as real arrays of one type. That
keeps half-precision losses wide, leaves no doubt about conjugation, and makes the point
that it evaluates the very point that `optax.apply_updates` will give.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from optax_lbfgs._engine import algebra
from optax_lbfgs._engine.algebra import Tree


class Evaluation(NamedTuple):
    """A loss, its gradient conjugated as updates are, and its extras (None if it has none)."""

    loss: jax.Array
    gradient: Tree
    extras: Tree


def search_line(
    search: optax.GradientTransformationExtraArgs,
    state: Any,
    loss: Callable[[Tree], Any],
    params: Tree,
    here: Evaluation,
    direction: Tree,
) -> tuple[Tree, Evaluation, Any]:
    """The step that the search takes, the evaluation at its end, and the search's new state.

    `loss` returns a pair if `here` has extras. The gradient at the end is None if the search
    keeps none, and `state.grad` is left as it was.
    """
    dtype, keeps_gradient = here.loss.dtype, state.grad is not None

    def line(view: Tree) -> jax.Array:
        step, carrier = view
        value = loss(_rounded(optax.apply_updates(params, _rounded(_from_real(step, params)))))
        if here.extras is not None:
            value, extras = value
            value = _with_gradient(value, carrier, _encode(extras, dtype))
        # Minus infinity would pass for progress. As a wall, it makes the search back off.
        return jnp.where(jnp.isfinite(value), value, jnp.inf).astype(dtype)

    gradient = _to_real(here.gradient, dtype, params), _encode(here.extras, dtype)
    origin = algebra.zeros(gradient)
    with jax.numpy_dtype_promotion("standard"):  # With x64 on, optax mixes in float64 scalars.
        (step, _), new = search.update(
            (_to_real(direction, dtype, params), origin[1]),
            state._replace(grad=gradient if keeps_gradient else None),
            origin,
            value=here.loss,
            grad=gradient,
            value_fn=line,
        )
    there = Evaluation(new.value, None, None)
    if keeps_gradient:
        there = Evaluation(
            new.value, _from_real(new.grad[0], params), _decode(new.grad[1], here.extras)
        )
    return (
        _rounded(_from_real(step, params)),
        there,
        algebra.cast_like(new._replace(grad=state.grad), state),
    )


def _rounded(tree: Tree) -> Tree:
    """Keeps XLA from carrying half-precision leaves at a precision that they cannot store."""
    return jax.tree.map(
        lambda x: jax.lax.optimization_barrier(x) if x.dtype.itemsize < 4 else x, tree
    )


def _to_real(tree: Tree, dtype: DTypeLike, like: Tree) -> Tree:
    """The leaves that are small in `like` as one vector, and a list of the others."""

    def convert(x: jax.Array) -> jax.Array:
        return (jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x).astype(dtype)

    leaves = list(zip(jax.tree.leaves(tree), jax.tree.leaves(like), strict=True))
    small = [convert(x).ravel() for x, leaf in leaves if algebra.is_small(leaf)]
    large = [convert(x) for x, leaf in leaves if not algebra.is_small(leaf)]
    return jnp.concatenate(small) if small else None, large


def _from_real(view: Tree, like: Tree) -> Tree:
    sizes = [
        x.size * (1 + jnp.iscomplexobj(x)) for x in jax.tree.leaves(like) if algebra.is_small(x)
    ]
    small, large = iter(jax.lax.split(view[0], sizes) if sizes else ()), iter(view[1])

    def take(leaf: jax.Array) -> jax.Array:
        x = next(small if algebra.is_small(leaf) else large)
        if jnp.iscomplexobj(leaf):
            x = jax.lax.complex(*x.reshape(2, *leaf.shape))
        return x.reshape(leaf.shape).astype(leaf.dtype)

    return jax.tree.map(take, like)


# A search keeps nothing of the point that it accepts but the loss and the gradient. So the
# extras travel as the gradient of a dummy parameter that never moves, one float per byte:
# always finite, and exact for any type.


def _encode(extras: Tree, dtype: DTypeLike) -> Tree:
    return jax.tree.map(lambda x: jnp.ravel(x).view(jnp.uint8).astype(dtype), extras)


def _decode(code: Tree, like: Tree) -> Tree:
    return jax.tree.map(
        lambda x, leaf: x.astype(jnp.uint8).view(leaf.dtype).reshape(leaf.shape), code, like
    )


@jax.custom_vjp
def _with_gradient(value: jax.Array, carrier: Tree, code: Tree) -> jax.Array:
    """`value`, with `code` as its gradient in `carrier`."""
    return value


_with_gradient.defvjp(
    lambda value, carrier, code: (value, code), lambda code, seed: (seed, code, None)
)
