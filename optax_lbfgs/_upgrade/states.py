"""What has changed in each state since format 1. docs/checkpoints.md has the layouts."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_lbfgs._lbfgs.diagonal import Diagonal
from optax_lbfgs._lbfgs.history import OrderedHistory
from optax_lbfgs._lbfgs.memory import Memory
from optax_lbfgs._lbfgs.transformation import ScaledState
from optax_lbfgs._methods.preconditioned import PreconditionerState
from optax_lbfgs._methods.whitened_lbfgs import WhiteningState
from optax_lbfgs._minimize.sampling import SamplingState
from optax_lbfgs._minimize.solver import SolveState
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._upgrade import factors
from optax_lbfgs._upgrade.stored import children, filled


def upgrade_state(stored: Any, template: Tree) -> Tree:
    """A stored state of any released format, in today's.

    Pairs, factors, momentum and counters are all kept. A history may grow, and it shrinks to
    its newest pairs only if the template's is shorter. New fields start as `init` sets them.
    Kronecker factors whose axes have changed start again, and a warning names their leaves.

    Args:
        stored: What `flax.serialization.msgpack_restore` has read, or Orbax without a target.
        template: A fresh state of the same optimizer and parameters, or any tree around it that
            was stored with it. For `minimize`, the state of a solve with `max_steps=0`.

    Returns:
        A tree like `template`.

    Raises:
        ValueError: If `stored` is of another optimizer or model.

    Examples:
        >>> from flax import serialization
        >>> old = serialization.to_bytes(optax_lbfgs.lbfgs(memory_size=10).init(jnp.ones(50)))
        >>> template = optax_lbfgs.lbfgs().init(jnp.ones(50))
        >>> state = optax_lbfgs.upgrade_state(serialization.msgpack_restore(old), template)
        >>> optax.tree.get(state, "rho").shape
        (30,)
    """
    return filled(stored, template, "state", _migrated)


def _migrated(fields: dict[str, Any], template: Any) -> dict[str, Any]:
    if isinstance(template, SolveState) and "first_gradient" in fields:
        return _solve_of_format_1(fields, template)
    if isinstance(template, Memory) and {"history", "initial"} <= fields.keys():
        return _fitted_memory(fields, template)
    if isinstance(template, ScaledState) and "memory" in fields:
        # A run that has accepted pairs under the old threshold keeps it.
        return {"threshold": 0.01 * (children(fields["memory"])["pairs_accepted"] > 0)} | fields
    if isinstance(template, WhiteningState) and "sides" in fields and "peaks" not in fields:
        return factors.whitening(fields, template) | {"peaks": _concrete(template.peaks)}
    if isinstance(template, PreconditionerState) and "factors" in fields:
        return factors.preconditioner(fields, template)
    return fields


def _concrete(tree: Tree) -> Tree:
    """A template may come from `jax.eval_shape`."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), tree)


def _fitted_memory(fields: dict[str, Any], template: Memory) -> dict[str, Any]:
    """With the template's number of slots, and its diagonal where a scalar matrix was stored."""
    history, initial = children(fields["history"]), children(fields["initial"])
    blocks = getattr(template.initial, "blocks", None)
    if isinstance(blocks, Diagonal) and not children(initial.get("blocks")):
        initial["blocks"] = Diagonal.identity(_concrete(blocks.entries))
    if isinstance(blocks, list) and "blocks" in initial:
        params = factors.one_model(template.history.pairs, template.history.rho.ndim)
        initial["blocks"] = factors.blocks(initial["blocks"], blocks, params)
    old, size = np.shape(history["rho"])[-1], template.history.rho.shape[-1]
    newest = np.asarray(history["newest"])
    if old != size or (isinstance(template.history, OrderedHistory) and (newest != old - 1).any()):
        # The old slot of each new one, oldest first. An empty one has none.
        ages = np.arange(size)[::-1]
        slots, is_kept = (newest[..., None] - ages) % old, ages < old

        def moved(array: Any, places: np.ndarray, kept: np.ndarray, axis: int) -> np.ndarray:
            """`axis` counts from behind any leading axes that `vmap` has added."""
            array, lanes = np.asarray(array), newest.shape
            shape = (1,) * axis + (len(kept),) + (1,) * (array.ndim - len(lanes) - axis - 1)
            taken = np.take_along_axis(array, places.reshape(lanes + shape), len(lanes) + axis)
            return np.where(kept.reshape(shape), taken, np.zeros((), array.dtype))

        def square(array: Any) -> np.ndarray:
            return moved(moved(array, slots, is_kept, 0), slots, is_kept, 1)

        rows = (2 * slots[..., None] + np.arange(2)).reshape(*newest.shape, -1)
        history = {
            "pairs": jax.tree.map(lambda x: moved(x, rows, is_kept.repeat(2), 0), history["pairs"]),
            "rho": moved(history["rho"], slots, is_kept, 0),
            "sy": square(history["sy"]),
            "newest": np.full_like(newest, size - 1),
        }
        if "yy" in initial:
            initial["yy"] = square(initial["yy"])
    return fields | {"history": history, "initial": initial}


def _solve_of_format_1(old: dict[str, Any], template: SolveState) -> dict[str, Any]:
    """It had one layout for line-search methods, and another for those that sample."""
    zero, here = np.zeros_like(old["slow_steps"]), _concrete(template.here)
    stopping = old | {"first_loss": zero + np.nan, "stalls": zero}
    if "order" in old:
        own = {name: old[name] for name in SamplingState._fields}
        counts = {"samples": zero + 1, "held": old["steps"], "evaluations": zero}
        return (
            old
            | counts
            | {"here": here._replace(loss=old["value"]), "optimizer": own, "stopping": stopping}
        )
    own = children(old["optimizer"])
    search = children(own["search"])
    gradient = jax.tree.map(np.conj, search["grad"])
    extras = children(own.get("extras")).get("0", here.extras)
    counts = {"steps": own["count"], "evaluations": own["evaluations"]}
    return (
        old
        | counts
        | {"here": here._make((search["value"], gradient, extras)), "stopping": stopping}
    )
