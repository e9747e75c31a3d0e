"""Functions as values: traced afresh at each call, and compiled once for each program.

`jax.jit` knows a function by its identity, so it misses a changed closure, attribute or global,
and compiles a new lambda again. A `Program` is known by what it computes.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.convolutions import with_channels_last

Function = TypeVar("Function", bound=Callable[..., Any])

# Their rules are new functions at each trace. A traced gradient has them written out.
_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")


@dataclasses.dataclass(frozen=True)
class _Code:
    key: frozenset  # Of one element. Unlike a tuple, it keeps its hash.
    outputs: Any
    jaxpr: Any = dataclasses.field(compare=False, repr=False)
    shapes: Tree = dataclasses.field(compare=False, repr=False)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Program:
    """A traced function, as a pytree whose leaves are the arrays that it captured."""

    captured: list[jax.Array]
    code: _Code = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, function: Callable[..., Tree], *arguments: Tree) -> "Program":
        """Traces `function` on arguments like these."""
        closed, shapes = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*arguments)
        jaxpr, key = closed.jaxpr, frozenset([_key(closed.jaxpr)])
        if jax.default_backend() == "cpu" and _uses(jaxpr, "conv_general_dilated"):
            jaxpr = with_channels_last(jaxpr)
        code = _Code(key, jax.tree.structure(shapes), jaxpr, shapes)
        return cls(list(map(jnp.asarray, closed.consts)), code)

    @property
    def shapes(self) -> Tree:
        """Those of its outputs."""
        return self.code.shapes

    def uses(self, primitive: str) -> bool:
        """Whether an operation of this name is anywhere in it."""
        return _uses(self.code.jaxpr, primitive)

    def __call__(self, *arguments: Tree) -> Tree:
        outputs = jax.core.eval_jaxpr(self.code.jaxpr, self.captured, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self.code.outputs, map(jnp.asarray, outputs))


def _uses(jaxpr: Any, primitive: str) -> bool:
    names = (equation.primitive.name for equation in jaxpr.eqns)
    return primitive in names or any(_uses(x, primitive) for x in core.subjaxprs(jaxpr))


def _key(jaxpr: Any) -> Hashable:
    numbers: dict[Any, int] = {}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, core.Literal):
            return atom.aval, _setting(np.asarray(atom.val))
        return atom.aval, numbers.setdefault(atom, len(numbers))

    def equation(eqn: Any) -> Hashable:
        settings = eqn.params
        if eqn.primitive.name in _CUSTOM_RULES:
            settings = {"call_jaxpr": settings["call_jaxpr"]}
        return eqn.primitive, _setting(settings), *map(name, (*eqn.invars, *eqn.outvars))

    inputs = tuple(map(name, (*jaxpr.constvars, *jaxpr.invars)))
    return inputs, tuple(map(equation, jaxpr.eqns)), tuple(map(name, jaxpr.outvars))


def _setting(value: Any) -> Hashable:
    if hasattr(value, "eqns"):  # An inner program, which may hold arrays of its own.
        return _key(getattr(value, "jaxpr", value)), _setting(getattr(value, "consts", ()))
    if isinstance(value, dict):
        return _setting(sorted(value.items()))
    if isinstance(value, tuple | list):
        return tuple(map(_setting, value))
    if hasattr(value, "__array__") and not isinstance(value, type):
        is_key = jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        return value.shape, np.asarray(jax.random.key_data(value) if is_key else value).tobytes()
    return value


def is_array(leaf: Any) -> bool:
    """Whether the leaf is JAX's or NumPy's, or traced."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic)


def is_traced(tree: Tree) -> bool:
    """Whether any leaf is a tracer."""
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(tree))


@dataclasses.dataclass(frozen=True)
class Static:
    """A tree without its arrays. Each other leaf has its type beside it, since 1 == 1.0."""

    structure: Any
    leaves: tuple[tuple[type, Any] | None, ...]

    def join(self, arrays: list[Any]) -> Tree:
        """The tree."""
        given = iter(arrays)
        return jax.tree.unflatten(self.structure, [x[1] if x else next(given) for x in self.leaves])


def partition(tree: Tree) -> tuple[list[Any], Static]:
    """A tree's arrays, and the rest of it."""
    leaves, structure = jax.tree.flatten(tree)
    rest = tuple(None if is_array(x) else (type(x), x) for x in leaves)
    return [x for x, other in zip(leaves, rest, strict=True) if not other], Static(structure, rest)


def compiled(function: Function) -> Function:
    """`jax.jit`, with every leaf that is no array as a static argument."""

    def joined(arrays: list[Any], static: Static) -> Any:
        return function(*static.join(arrays))

    joined.__name__ = function.__name__
    jitted = jax.jit(joined, static_argnums=1)
    return functools.wraps(function)(lambda *x: jitted(*partition(x)))  # type: ignore[return-value]


def traced_schedule(rate: optax.ScalarOrSchedule) -> Any:
    """A learning rate that `compiled` can take: a schedule as a `Program`, a number as an array."""
    if not callable(rate):
        return jnp.asarray(rate)
    return Program.of(lambda count: rate(count), jax.ShapeDtypeStruct((), jnp.int32))
