"""A loss at one point."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import optax

from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree


class Evaluation(NamedTuple):
    """A loss, its gradient conjugated as updates are, and its extras (None if it has none)."""

    loss: jax.Array
    gradient: Tree
    extras: Tree = None


Evaluate: TypeAlias = Callable[[Tree], Evaluation]


def evaluation_of(loss: Callable[[Tree], tuple[jax.Array, Tree]], params: Tree) -> Evaluation:
    """Differentiates a function that returns a loss and its extras."""
    (value, extras), gradient = jax.value_and_grad(loss, has_aux=True)(params)
    return Evaluation(value.astype(algebra.scalar_dtype(params)), optax.tree.conj(gradient), extras)


def as_loss(evaluate: Evaluate) -> Callable[..., jax.Array]:
    """The loss alone, for optax to differentiate. Its gradient costs no second evaluation."""

    def with_slope(primals: tuple[Tree], tangents: tuple[Tree]) -> tuple[jax.Array, jax.Array]:
        value, gradient, _ = evaluate(*primals)
        # Not `algebra.dot`, whose sums of few entries cannot be transposed.
        pairs = zip(jax.tree.leaves(tangents), jax.tree.leaves(gradient), strict=True)
        slopes = ((algebra.widen(t) * algebra.widen(g).conj()).real.sum() for t, g in pairs)
        return value, sum((x.astype(value.dtype) for x in slopes), value.dtype.type(0))

    loss = jax.custom_jvp(lambda params: evaluate(params).loss)
    loss.defjvp(with_slope)
    # optax's searches refuse a keyword of `update` that `value_fn` does not name.
    return lambda params, full_params=None: loss(params)
