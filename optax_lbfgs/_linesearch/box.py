"""Bounds on the variables: as users give them, and as masks for a projected path."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.bundles import Bundled
from optax_lbfgs._tree.program import is_array


class Bounds(NamedTuple):
    """The box lower <= params <= upper.

    Each side is None, a number, an array (a plain list will do), or a tree of those that is a
    prefix of the parameters' tree. Equal sides fix a variable.

    Examples:
        >>> box = optax_lbfgs.Bounds(lower=[0, 2], upper=[1, None])
        >>> optax_lbfgs.minimize(lambda x: x @ x, jnp.ones(2), bounds=box, max_steps=9).params
        Array([0., 2.], dtype=float32)
    """

    lower: Any = None
    upper: Any = None


class Box(NamedTuple):
    """For each leaf, its two sides in its own type, or None if it has no bound."""

    sides: list[tuple[jax.Array, jax.Array] | None]

    @classmethod
    def of(cls, bounds: Any, params: Tree) -> "Box":
        """Reads and checks the user's bounds, which may be None."""
        lower, upper = _two_sides(bounds)
        rows = zip(
            jax.tree.leaves_with_path(params),
            _per_leaf(lower, params, (), -np.inf),
            _per_leaf(upper, params, (), np.inf),
            strict=True,
        )
        return cls([_checked(path, leaf, low, high) for (path, leaf), low, high in rows])

    def __bool__(self) -> bool:
        return any(side is not None for side in self.sides)

    def map(self, function: Callable[..., jax.Array], tree: Tree, *others: Tree) -> Tree:
        """`function(leaf, *others, lower, upper)` for bounded leaves. The rest stay."""
        leaves, structure = jax.tree.flatten(tree)
        rows = zip(self.sides, leaves, *map(jax.tree.leaves, others), strict=True)
        mapped = [function(*row, *sides) if sides else row[0] for sides, *row in rows]
        return jax.tree.unflatten(structure, mapped)

    def bundled(self, params: Bundled) -> "Box":
        """The same box, for the parameters in these bundles."""
        shapes, groups = params.bundles.shapes, params.bundles.groups

        def sides(group: tuple[int, ...], array: jax.Array) -> Any:
            if len(group) == 1 or not any(self.sides[i] for i in group):
                return self.sides[group[0]]
            free = jnp.asarray([-np.inf, np.inf], array.dtype)
            own = [[jnp.broadcast_to(x, shapes[i]) for x in self.sides[i] or free] for i in group]
            return tuple(jnp.concatenate(side, None) for side in zip(*own, strict=True))

        return Box(list(map(sides, groups, params.arrays)))

    def is_valid(self) -> jax.Array:
        """Whether it holds a finite point. Concrete bounds were checked when they were read."""
        flags = [_is_valid(*sides).all() for sides in self.sides if sides]
        return jnp.asarray(flags, bool).all()

    def clip(self, params: Tree) -> Tree:
        """The nearest point inside."""
        return self.map(lambda x, low, high: jnp.clip(x, low, high), params)

    def held(self, gradient: Tree, params: Tree) -> Tree:
        """Whether each variable is fixed, or at a bound with the gradient pushing it outwards."""

        def is_held(_: Any, g: jax.Array, x: jax.Array, low: jax.Array, high: jax.Array) -> Any:
            return ((x <= low) & (g > 0)) | ((x >= high) & (g < 0)) | (low == high)

        return self.map(is_held, _flags(params), gradient, params)

    def project(self, gradient: Tree, params: Tree) -> Tree:
        """With zeros for the held variables."""
        return self.map(lambda g, h, *_: jnp.where(h, 0, g), gradient, self.held(gradient, params))

    def restrict(self, direction: Tree, gradient: Tree, params: Tree) -> Tree:
        """A direction that moves no held variable, and leads no other outside at once."""

        def keep(d: jax.Array, g: jax.Array, x: jax.Array, *sides: jax.Array) -> jax.Array:
            below, above = x <= sides[0], x >= sides[1]
            return jnp.where((below & ((d < 0) | (g > 0))) | (above & ((d > 0) | (g < 0))), 0, d)

        return self.map(keep, direction, gradient, params)

    def inside(self, tree: Tree, params: Tree) -> Tree:
        """With zeros for the variables that are at a bound."""
        return self.map(lambda v, x, a, b: jnp.where((a < x) & (x < b), v, 0), tree, params)

    def active(self, params: Tree) -> Bounds:
        """For each side, whether each variable is at it."""
        none = _flags(params)
        return Bounds(
            self.map(lambda _, x, low, high: x <= low, none, params),
            self.map(lambda _, x, low, high: x >= high, none, params),
        )

    def update_to(self, target: Tree, params: Tree, like: Tree) -> Tree:
        """An update, in the types of `like`, whose rounded sum with `params` stays inside."""

        def shorten(u: jax.Array, x: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
            reached = jax.lax.optimization_barrier((x + u.astype(x.dtype)).astype(x.dtype))
            shorter = jnp.nextafter(u, jnp.zeros_like(u))
            return jnp.where((reached < low) | (reached > high), shorter, u)

        updates = self.map(shorten, jax.tree.map(jnp.subtract, target, params), params)
        return self.map(shorten, algebra.cast_like(updates, like), params)

    def snap(self, params: Tree, previous: Tree) -> Tree:
        """On their bounds, the variables that the last update left short by its rounding."""

        def land(x: jax.Array, old: jax.Array, low: jax.Array, high: jax.Array) -> jax.Array:
            rounding = 2 * jnp.finfo(x.dtype).eps * jnp.abs(x - old)
            return jnp.where(x - low <= rounding, low, jnp.where(high - x <= rounding, high, x))

        return self.map(land, params, previous)


def _flags(params: Tree) -> Tree:
    return jax.tree.map(lambda x: jnp.zeros_like(x, bool), params)


def _two_sides(bounds: Any) -> tuple[Any, Any]:
    if bounds is None or isinstance(bounds, Bounds):
        return bounds or Bounds()
    if hasattr(bounds, "lb"):  # SciPy's Bounds, which keeps a number as an array of one.
        return tuple(x.item() if x.size == 1 else x for x in (bounds.lb, bounds.ub))
    is_sequence = isinstance(bounds, tuple | list) or np.ndim(bounds) > 0

    def is_pair(side: Any) -> bool:
        if is_array(side):
            return side.shape == (2,) and not isinstance(bounds, tuple)
        return type(side) in (tuple, list) and len(side) == 2 and all(map(_is_number, side))

    if not is_sequence or len(bounds) != 2 or all(map(is_pair, bounds)):
        raise ValueError(
            "bounds must be (lower, upper), and must not read as one (low, high) pair for each "
            "variable. Name the sides: bounds=optax_lbfgs.Bounds(lower=..., upper=...). For "
            "SciPy's list of pairs, that is Bounds(*zip(*pairs))."
        )
    return bounds[0], bounds[1]


def _is_number(x: Any) -> bool:
    return x is None or isinstance(x, int | float) or (is_array(x) and x.ndim == 0)


def _per_leaf(side: Any, params: Tree, path: tuple, missing: float) -> Iterator[Any]:
    """The side's value for each leaf of `params`, or None."""
    if not (leaves := jax.tree.leaves(params)):
        return
    if _is_number(side) or is_array(side):
        yield from [side] * len(leaves)
    elif is_array(params) and isinstance(side, tuple | list):
        yield jax.tree.map(lambda x: missing if x is None else x, side, is_leaf=lambda x: x is None)
    else:
        own, theirs = (
            jax.tree.leaves_with_path(node, lambda x, node=node: x is not node)
            for node in (side, params)
        )
        if is_array(params) or [key for key, _ in own] != [key for key, _ in theirs]:
            raise ValueError(
                f"The bounds of params{jax.tree_util.keystr(path)} must be None, a number, an "
                f"array or a tree like {jax.tree.structure(params)}, got {side!r}."
            )
        for (key, part), (_, child) in zip(own, theirs, strict=True):
            yield from _per_leaf(part, child, path + key, missing)


def _checked(path: tuple, leaf: jax.Array, low: Any, high: Any) -> Any:
    if low is None and high is None:
        return None
    name = f"params{jax.tree_util.keystr(path)}"
    if jnp.iscomplexobj(leaf):
        raise ValueError(f"{name} is complex, so it can have no bounds: give None for it.")
    with jax.ensure_compile_time_eval():
        sides = [
            jnp.asarray(missing if side is None else side, leaf.dtype)
            for side, missing in ((low, -np.inf), (high, np.inf))
        ]
        for side in sides:
            ends = zip(side.shape[::-1], leaf.shape[::-1], strict=False)
            if side.ndim > leaf.ndim or any(a not in (1, b) for a, b in ends):
                raise ValueError(f"{name} has shape {leaf.shape}, but its bound has {side.shape}.")
        low, high = (x.reshape((1,) * (leaf.ndim - x.ndim) + x.shape) for x in sides)
        valid = _is_valid(low, high).all()
    if not isinstance(valid, jax.core.Tracer) and not valid:
        raise ValueError(
            f"The bounds of {name} leave no point: one is NaN, or a lower bound is above its "
            f"upper one. They are {low} and {high}."
        )
    return low, high


def _is_valid(low: jax.Array, high: jax.Array) -> jax.Array:
    return (low <= high) & (low < jnp.inf) & (high > -jnp.inf)
