"""Format 1 took every leaf's last axis for its outputs. Where a default now takes others, or finds
stacked layers, those factors start again. All others are kept."""

import math
import warnings
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optax_lbfgs._kronecker import factors as kronecker
from optax_lbfgs._kronecker.layers import stack_members
from optax_lbfgs._kronecker.layout import LayerAxes, Layout
from optax_lbfgs._methods.preconditioned import PreconditionerState, tensor_axes
from optax_lbfgs._methods.whitened_lbfgs import WhiteningState
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._upgrade.stored import children, filled

_OLD, _NEW = Layout.of(LayerAxes()), Layout()

# Each layer's factors, under a key whose first entry is the place of its leaf.
Factors = dict[tuple, Any]


def blocks(stored: Any, template: list[Any], params: Tree) -> Any:
    """Those of a `FittedState`."""

    def keys(layout: Layout) -> list[tuple]:
        members = [member for stack in stack_members(params, layout) for member in stack]
        return [(*layer, k) for layer, k in sorted(members, key=lambda x: (x[0].kernel, x[1]))]

    if _fits(stored, template):
        return stored
    old = dict(zip(keys(_OLD), children(stored).values(), strict=False))
    return _merged(old, keys(_NEW), template, params)


def whitening(fields: dict[str, Any], template: WhiteningState) -> dict[str, Any]:
    """Its layers of one shape share an axis, behind any that `vmap` has added."""
    if _fits(fields["sides"], template.sides):
        return fields
    axis, params = template.steps.ndim, one_model(template.average, template.steps.ndim)

    def members(stacks: Any) -> list[Any]:
        return [
            jax.tree.map(lambda x, k=k: np.asarray(x).take(k, axis), stack)
            for stack in stacks
            for k in range(stack[1].shape[axis])
        ]

    def keys(layout: Layout) -> list[tuple]:
        return [(*layer, k) for stack in stack_members(params, layout) for layer, k in stack]

    stored = zip(
        *(children(fields[name]).values() for name in ("sides", "log_scales")), strict=True
    )
    fresh = _fresh(list(zip(template.sides, template.log_scales, strict=True)))
    old = dict(zip(keys(_OLD), members(stored), strict=False))
    rest = iter(_merged(old, keys(_NEW), members(fresh), params))
    stacks = [
        jax.tree.map(lambda *x: np.stack(x, axis), *(next(rest) for _ in range(x.shape[axis])))
        for x in template.log_scales
    ]
    return fields | dict(zip(("sides", "log_scales"), zip(*stacks, strict=True), strict=True))


def preconditioner(fields: dict[str, Any], template: PreconditionerState) -> dict[str, Any]:
    """SOAP's moments are in the bases of its factors, so they leave any that start again."""
    ((name, fresh),) = template.factors.items()
    stored = children(fields["factors"]).get(name)
    if stored is None or _fits(stored, fresh):
        return fields
    params, own = one_model(template.mean, template.steps.ndim), list(children(stored).values())
    leaves, axes = jax.tree.leaves(params), tensor_axes(params, _NEW)
    keys = [
        (i, layer.stacked, k)
        for i, (leaf, layer) in enumerate(zip(leaves, axes, strict=True))
        for k in range(math.prod(leaf.shape[axis] for axis in layer.stacked))
    ]
    moments = filled([fields["mean"], fields["variance"]], [template.mean, template.variance], "")
    merged = _merged({(i, (), 0): x for i, x in enumerate(own)}, keys, fresh, params)
    if name == "soap" and not template.steps.ndim:
        (means, variances), structure = map(jax.tree.leaves, moments), jax.tree.structure(params)
        for i in (i for i, layer in enumerate(axes) if layer.stacked):
            bases = [x and kronecker.Factor(**children(x)) for x in children(own[i]).values()]
            identity = [
                x and x._replace(basis=jnp.eye(len(x.gram), dtype=x.gram.dtype)) for x in bases
            ]
            means[i] = kronecker.unrotate(bases, means[i])
            variances[i] = kronecker.carry_variance(bases, identity, variances[i])
        moments = [jax.tree.unflatten(structure, x) for x in (means, variances)]
    return fields | {"mean": moments[0], "variance": moments[1], "factors": {name: merged}}


def one_model(tree: Tree, leading: int) -> Tree:
    """The shapes of the parameters, from a tree that has more axes in front."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[leading:], x.dtype), tree)


def _merged(old: Factors, keys: list[Any], fresh: list[Any], params: Tree) -> list[Any]:
    names = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(params)]
    merged: list[Any] = []
    restarted: dict[str, None] = {}
    is_usual = len(keys) == len(fresh)  # If not, the template has `layer_axes` of its own.
    for place, own in enumerate(fresh):
        key: Hashable = keys[place] if is_usual else None
        if key in old and _fits(old[key], own):
            merged.append(filled(old[key], own, ""))
        else:
            merged.append(_fresh(own))
            restarted |= dict.fromkeys([names[keys[place][0]]] if is_usual else names)
    warnings.warn(
        f"The Kronecker factors of {', '.join(restarted)} start again, since they now have other "
        "axes. To keep them, pass the layer_axes that the changelog gives.",
        stacklevel=2,
    )
    return merged


def _fits(stored: Any, template: Tree) -> bool:
    try:
        filled(stored, template, "")
    except ValueError:
        return False
    return not isinstance(template, list) or len(children(stored)) == len(template)


def _fresh(template: Tree) -> Tree:
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(template)):
        raise ValueError("Parts of this state start again, so the template must come from init.")
    return template
