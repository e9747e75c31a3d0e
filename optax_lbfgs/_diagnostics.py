"""What an optimizer has been doing, read from its state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_lbfgs._linesearch.descent import LineSearchState


class Diagnostics(NamedTuple):
    """Scalar arrays, or one per model for a state made under `vmap`.

    Attributes:
        pairs_accepted: Pairs that have entered the history.
        pairs_rejected: Pairs that the safeguard refused.
        pairs_in_use: Pairs in the history now. At zero, a method that keeps one is first-order.
        last_curvature: s.y of the last pair offered, accepted or not. NaN reads as zero.
        initial_scale: The scale of H0.
        steps_skipped: Steps whose gradient, or its squared norm, was not finite.
        consecutive_skips: How many of those have just come in a row.
        diverged: Whether they number more than `max_consecutive_skips`, so that the last
            update was NaN.
        search_failed: Whether the last line search and its retries found no lower loss, so
            that the update was zero. Always false without a line search.

    Examples:
        >>> optax_lbfgs.Diagnostics._fields[:2]
        ('pairs_accepted', 'pairs_rejected')
    """

    pairs_accepted: jax.Array
    pairs_rejected: jax.Array
    pairs_in_use: jax.Array
    last_curvature: jax.Array
    initial_scale: jax.Array
    steps_skipped: jax.Array
    consecutive_skips: jax.Array
    diverged: jax.Array
    search_failed: jax.Array


def diagnostics(state: Any) -> Diagnostics:
    """Reports on the one optimizer of this package inside `state`. It works under `jit`.

    Args:
        state: An optimizer's state, or any pytree around it: a chain's or a wrapper's
            state, a Flax `TrainState`, or an `nnx.Optimizer`.

    Raises:
        ValueError: If `state` holds no such optimizer, or several.

    Examples:
        >>> result = optax_lbfgs.minimize(jnp.cosh, 3.0, max_steps=3)
        >>> int(optax_lbfgs.diagnostics(result).pairs_accepted)
        2
    """

    def is_ours(node: Any) -> bool:
        return isinstance(node, LineSearchState) or hasattr(node, "pair_report")

    found = [item for item in jax.tree.leaves_with_path(state, is_ours) if is_ours(item[1])]
    if not found:
        raise ValueError("diagnostics found no state of an optax_lbfgs optimizer in its argument.")
    if len(found) > 1:
        places = ", ".join("state" + jax.tree_util.keystr(path) for path, _ in found)
        raise ValueError(f"diagnostics found several optimizers. Pass one of: {places}.")
    # nnx wraps each array of the state in a variable.
    ours = jax.tree.map(
        lambda node: jax.tree.leaves(node)[0],
        found[0][1],
        is_leaf=lambda node: hasattr(node, "get_metadata"),
    )
    direction = ours.direction if isinstance(ours, LineSearchState) else ours
    failed = getattr(ours, "failed", jnp.zeros_like(direction.skips.diverged))
    # The copies outlive the donation of the state.
    return Diagnostics(*map(jnp.array, (*direction.pair_report(), *direction.skips, failed)))
