"""Which axes of a leaf form a matrix, and which bias belongs to it. Only here is that decided.

A wrong guess costs speed, never correctness: any choice gives a positive definite matrix.
"""

import collections
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from jax.tree_util import DictKey, GetAttrKey

from optax_lbfgs._tree.algebra import Tree, widen

Path = tuple[str, ...]
Shape = tuple[int, ...]

_BIAS_OF = {"kernel": "bias", "w": "b", "weight": "bias"}  # Flax's, Haiku's and Equinox's.
_PROJECTIONS = ("query", "key", "value")  # Flax gives their outputs an axis of heads.


@dataclasses.dataclass(frozen=True)
class LayerAxes:
    """What the axes of a layer's weights mean. Those not named here are its inputs.

    The Kronecker methods tell this from the names and shapes that Flax, Haiku and Equinox give.
    Their `layer_axes=` overrides that: it is one `LayerAxes`, a tree of them that is a prefix of
    the parameters' (with None for the default), or a function from the parameters to such a tree.

    Attributes:
        outputs: The axes that form the matrix's columns.
        stacked: The axes along which separate layers are stacked. Each gets its own factors.

    Examples:
        >>> axes = {"blocks": optax_lbfgs.LayerAxes(stacked=0)}
        >>> tx = optax_lbfgs.whitened_lbfgs(0.01, layer_axes=axes)
        >>> tx.init({"blocks": jnp.ones((5, 8, 3))})[0].log_scales[0].shape
        (5,)
    """

    outputs: int | tuple[int, ...] = -1
    stacked: int | tuple[int, ...] = ()


class Layer(NamedTuple):
    """The places of a kernel and of its bias among the leaves, and the kernel's axes by role."""

    kernel: int
    bias: int | None
    stacked: Shape
    inputs: Shape
    outputs: Shape

    @property
    def order(self) -> Shape:
        """All the axes."""
        return self.stacked + self.inputs + self.outputs


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Layout:
    """The user's `layer_axes`, in a form that crosses `jit`."""

    given: tuple[tuple[Path, LayerAxes], ...] | Callable[[Tree], Tree] = ()

    @classmethod
    def of(cls, layer_axes: Any) -> "Layout":
        """Checks the user's setting."""
        is_function = callable(layer_axes) and jax.tree.leaves(layer_axes) == [layer_axes]
        return cls(layer_axes if is_function else _entries(layer_axes))

    def layers(self, tree: Tree) -> list[Layer]:
        """A layer for each leaf, but that a bias is part of its kernel's."""
        found = jax.tree.leaves_with_path(tree)
        shapes = {_names(path): leaf.shape for path, leaf in found}
        places = {_names(path): i for i, (path, _) in enumerate(found)}
        given, stacks = self._given(tree), _stacks(shapes)

        def layer(i: int) -> Layer:
            keys, kernel = _unboxed(found[i][0]), found[i][1]
            path = _names(keys)
            prefixes = [path[:k] for k in range(len(path), -1, -1)]
            axes = next((given[p] for p in prefixes if p in given), None)
            axes = axes or _usual(path, shapes, any(p in stacks for p in prefixes))
            own = _checked(i, axes, kernel.shape, keys)
            j = places.get(_bias_of(path), i)
            fits = j != i and widen(found[j][1]).dtype == widen(kernel).dtype
            joins = fits and _joins(own, keys[-1], kernel.shape, found[j][1].shape)
            return own._replace(bias=j) if joins else own

        kernels = {i: layer(i) for path, i in places.items() if _bias_of(path)}
        biases = {own.bias for own in kernels.values()}
        return [kernels.get(i) or layer(i) for i in range(len(found)) if i not in biases]

    def _given(self, tree: Tree) -> dict[Path, LayerAxes]:
        given = dict(_entries(self.given(tree)) if callable(self.given) else self.given)
        nodes = jax.tree.leaves_with_path(tree, lambda x: isinstance(x, optax.MaskedNode | None))
        paths = [_names(path) for path, _ in nodes] if given else []
        for prefix in given:
            if not any(path[: len(prefix)] == prefix for path in paths):
                raise ValueError(f"layer_axes names {'/'.join(prefix)}, which is not in params.")
        return given


def _entries(layer_axes: Tree) -> tuple[tuple[Path, LayerAxes], ...]:
    entries = tuple((_names(path), x) for path, x in jax.tree.leaves_with_path(layer_axes))
    if others := [x for _, x in entries if not isinstance(x, LayerAxes)]:
        raise ValueError(f"layer_axes must hold LayerAxes or None, got {others[0]!r}.")
    return entries


def _unboxed(keys: tuple) -> tuple:
    """A Flax box, which `init` may see and `update` not, adds an attribute to the path."""
    return keys[:-1] if keys[-1:] == (GetAttrKey("value"),) else keys


def _names(keys: tuple) -> Path:
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in _unboxed(keys))


def _bias_of(path: Path) -> Path:
    return (*path[:-1], _BIAS_OF[path[-1]]) if path and path[-1] in _BIAS_OF else ()


def _is_projection(path: Path) -> bool:
    return path[-2:] in [(name, "kernel") for name in _PROJECTIONS]


def _stacks(shapes: dict[Path, Shape]) -> set[Path]:
    """The subtrees whose leaves all share a first axis, which one of them shows to be layers."""
    firsts: dict[Path, set[Shape]] = collections.defaultdict(set)
    for path, shape in shapes.items():
        for k in range(len(path)):
            firsts[path[:k]].add(shape[:1] if len(shape) > 1 else ())

    def shows_stack(path: Path, shape: Shape) -> bool:
        bias = shapes.get(_bias_of(path), ()) if path else ()
        if _is_projection(path) and len(shape) > 2:
            return len(shape) > 3
        if path[-1:] == ("weight",):  # A convolution's bias has the shape (outputs, 1, ...).
            return len(bias) > 1 and bias[:2] == shape[:2] and bias[1] > 1
        is_norm = path[-1:] == ("scale",) and len(shape) == 2
        return is_norm or (len(shape) > len(bias) > 1 and bias == (shape[0], shape[-1]))

    stacks = set()
    for path, shape in shapes.items():
        names = [k + 1 for k, name in enumerate(path[:-1]) if name.startswith("Scan")]
        for k in range(len(path)) if shows_stack(path, shape) else names:
            if firsts[path[:k]] == {shape[:1]}:
                stacks.add(path[:k])
    return stacks


def _usual(path: Path, shapes: dict[Path, Shape], is_stacked: bool) -> LayerAxes:
    stacked, shape = (0,) * is_stacked, shapes[path][is_stacked:]
    bias = shapes.get(_bias_of(path), ())[is_stacked:] if path else ()
    if path[-1:] == ("weight",) and (bias[:1] == shape[:1] or (len(shape) > 2 and not bias)):
        return LayerAxes(len(stacked), stacked)
    count = len(bias) if 0 < len(bias) < len(shape) and bias == shape[-len(bias) :] else 1
    count = 2 if _is_projection(path) and len(shape) == 3 else count
    return LayerAxes(tuple(range(-count, 0)), stacked)


def _checked(place: int, axes: LayerAxes, shape: Shape, keys: tuple) -> Layer:
    every = tuple(range(len(shape)))
    if len(shape) < 2:
        return Layer(place, None, (), (), every)
    stacked, outputs = ((x,) if isinstance(x, int) else x for x in (axes.stacked, axes.outputs))
    named = [axis % len(shape) for axis in (*stacked, *outputs) if -len(shape) <= axis < len(shape)]
    if len(set(named)) < len(stacked) + len(outputs):
        raise ValueError(
            f"params{jax.tree_util.keystr(keys)} has shape {shape}, which {axes} does not fit."
        )
    inputs = tuple(axis for axis in every if axis not in named)
    return Layer(place, None, tuple(named[: len(stacked)]), inputs, tuple(named[len(stacked) :]))


def _joins(layer: Layer, key: Any, kernel: Shape, bias: Shape) -> bool:
    wanted = tuple(kernel[axis] for axis in layer.stacked + layer.outputs)
    if not layer.inputs:
        return False
    if _names((key,)) == ("weight",):
        is_first = layer.outputs < layer.inputs
        return is_first and bias == wanted + (1,) * (len(bias) - len(wanted))
    return isinstance(key, DictKey) and bias == wanted
