"""One call of a line search of optax's, on a problem of a form that it handles well.

The search sees a displacement from the current point, as real arrays of one type. That
keeps half-precision losses wide, leaves no doubt about conjugation, and makes the point
that it evaluates the very point that `optax.apply_updates` will give.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.evaluation import Evaluate, Evaluation, as_loss


def init(search: optax.GradientTransformation, zero: jax.Array) -> Any:
    """optax's state, with scalars that are wide and strongly typed."""
    state: Any = search.init(zero)
    if not all(hasattr(state, name) for name in ("learning_rate", "value", "grad", "info")):
        raise ValueError(
            "linesearch must be 'wolfe', None, optax.scale_by_zoom_linesearch(...) or "
            "optax.scale_by_backtracking_linesearch(...)."
        )
    return jax.tree.map(
        lambda x: jnp.array(x, zero.dtype if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int32),
        state,
    )


def search_line(
    search: optax.GradientTransformation,
    state: Any,
    evaluate: Evaluate,
    params: Tree,
    here: Evaluation,
    direction: Tree,
) -> tuple[Tree, Evaluation, Any]:
    """The point that the search reaches, the evaluation there, and the search's new state.

    That has no extras, and no gradient if the search keeps none. `state.grad` is left as it was.
    """
    dtype, keeps_gradient = here.loss.dtype, search.init(here.loss).grad is not None  # type: ignore[union-attr]

    def to_real(x: jax.Array) -> jax.Array:
        return (jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x).astype(dtype)

    def from_real(view: Tree) -> Tree:
        return jax.tree.map(
            lambda x, leaf: (jax.lax.complex(*x) if jnp.iscomplexobj(leaf) else x).astype(
                leaf.dtype
            ),
            view,
            params,
        )

    def line(view: Tree) -> jax.Array:
        value = as_loss(evaluate)(algebra.moved(params, from_real(view)))
        # Minus infinity would pass for progress. As a wall, it makes the search back off.
        return jnp.where(jnp.isfinite(value), value, jnp.inf)

    gradient = jax.tree.map(to_real, here.gradient)
    with jax.numpy_dtype_promotion("standard"):  # With x64 on, optax mixes in float64 scalars.
        new: Any
        step, new = optax.with_extra_args_support(search).update(
            jax.tree.map(to_real, direction),
            state._replace(grad=gradient if keeps_gradient else None),
            algebra.zeros(gradient),
            value=here.loss,
            grad=gradient,
            value_fn=line,
        )
    there = Evaluation(new.value.astype(dtype), from_real(new.grad) if keeps_gradient else None)
    new = algebra.cast_like(new._replace(grad=state.grad), state)
    return algebra.moved(params, from_real(step)), there, new
