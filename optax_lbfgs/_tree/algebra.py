"""Linear algebra on pytrees, leaf by leaf, so that shardings survive.

A *stack* is a tree whose leaves have one more, leading, axis than the parameters.
Complex leaves count as pairs of reals. All arithmetic is in float32 or wider.
"""

import collections
import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

Tree: TypeAlias = Any
Carry = TypeVar("Carry")

# Leaves that meet a stack in a matrix product; the rest multiply and sum. On a CPU, a matrix
# product is slower for a few entries, and copies and loses accuracy on a large leaf.
_MATRIX_PRODUCT_SIZES = range(9, 2**15)
_SMALL = 2**12
# Small leaves in one join. Like joins share a kernel, and a long one is slow to compile.
_JOINED = 24
# Up to so many entries, rare work is done at every step, and selected. Under `vmap`,
# a branch would cost many times more than it saves.
_TINY = 8


def widen(x: jax.Array) -> jax.Array:
    """Lifts half precision to float32 and leaves wider types alone."""
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def is_small(x: jax.Array) -> bool:
    """Whether the leaf is better joined to others than given kernels of its own, each of which
    takes milliseconds to compile. Joining a leaf on a mesh would gather it."""
    return x.size <= _SMALL and jax.typeof(x).sharding.mesh.size <= 1


def is_tiny(tree: Tree) -> bool:
    """Whether the tree has only a few entries in all."""
    leaves = jax.tree.leaves(tree)
    return sum(x.size for x in leaves) <= _TINY and all(map(is_small, leaves))


def _sum(x: jax.Array) -> jax.Array:
    """XLA's CPU backend hands a plain sum to a library, which for a few entries is far slower."""
    if not is_tiny(x):
        return jnp.sum(x)
    return jax.lax.reduce(x, x.dtype.type(0), lambda a, b: a - jnp.negative(b), range(x.ndim))


def _max(x: jax.Array) -> jax.Array:
    """Likewise, of entries that are not negative."""
    if not is_tiny(x):
        return jnp.max(x)
    return jax.lax.reduce(x, x.dtype.type(0), lambda a, b: -jnp.minimum(-a, -b), range(x.ndim))


def scalar_dtype(tree: Tree) -> DTypeLike:
    """The real type that holds products of this tree."""
    double = any(jnp.finfo(x.dtype).bits == 64 for x in jax.tree.leaves(tree))
    return jnp.float64 if double else jnp.float32


def setting(value: ArrayLike, like: jax.Array) -> jax.Array:
    """A float setting in the type of `like`. `inject_hyperparams` may make it complex."""
    return jnp.real(jnp.asarray(value)).astype(like.dtype)


def setting_for(value: ArrayLike, tree: Tree) -> jax.Array:
    """A float setting in the type that holds products of `tree`."""
    return setting(value, jnp.zeros((), scalar_dtype(tree)))


def zeros(tree: Tree) -> Tree:
    """Fresh, strongly typed zeros, sharded like `tree`."""
    return jax.tree.map(lambda x: jnp.zeros_like(x, x.dtype), tree)


def cast_like(tree: Tree, like: Tree) -> Tree:
    """`tree` in the leaf types of `like`, which may be a stack."""
    return map_leaves(lambda x, y: jnp.asarray(x).astype(y.dtype), tree, like)


def map_leaves(function: Callable[..., jax.Array], tree: Tree, *others: Tree) -> Tree:
    """`jax.tree.map` that ignores the structure of `others`: a stack's Flax boxes differ."""
    leaves, structure = jax.tree.flatten(tree)
    rows = zip(leaves, *map(jax.tree.leaves, others), strict=True)
    return jax.tree.unflatten(structure, [function(*row) for row in rows])


def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
    """a @ b, at full precision on accelerators too."""
    return jnp.matmul(a, b, precision="highest")


def squares(x: jax.Array) -> jax.Array:
    """The squared modulus of each entry."""
    return (x * x.conj()).real


def root_of_ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    """sqrt(a / b). Only float64 has the range for the ratio, and only there are two roots slow."""
    return jnp.sqrt(a / b) if a.dtype == jnp.float64 else jnp.sqrt(a) / jnp.sqrt(b)


def difference(a: Tree, b: Tree) -> Tree:
    """a - b."""
    return jax.tree.map(lambda x, y: widen(x) - widen(y), a, b)


def dot(a: Tree, b: Tree, like: jax.Array) -> jax.Array:
    """The inner product of two trees, as a scalar of the same kind as `like`."""
    return dots(a, b, jnp.zeros_like(like, shape=()))


def dots(stack: Tree, vector: Tree, like: jax.Array) -> jax.Array:
    """The inner product of each row of a stack with a tree, shaped like `like`."""
    terms, small = [], collections.defaultdict(list)
    for rows, x in zip(jax.tree.leaves(stack), jax.tree.leaves(vector), strict=True):
        if is_small(x):
            small[rows.dtype, x.dtype].append((rows, x))
        else:
            terms.append(_contract(rows, x))
    for group in small.values():
        if len(group) <= 2:  # Joining would save no kernel, and copy the rows.
            terms += itertools.starmap(_contract, group)
            continue
        for start in range(0, len(group), _JOINED):
            terms.append(_contract_joined(*zip(*group[start : start + _JOINED], strict=True)))
    return _total(terms, jnp.zeros_like(like))


@jax.jit
def _contract_joined(stack: tuple[jax.Array, ...], vector: tuple[jax.Array, ...]) -> jax.Array:
    kept = stack[0].shape[: stack[0].ndim - vector[0].ndim]
    rows = jnp.concatenate([rows.reshape(*kept, -1) for rows in stack], -1)
    return _contract(rows, jnp.concatenate([x.reshape(-1) for x in vector]))


@jax.jit  # Leaves of one shape are traced once.
def _contract(rows: jax.Array, x: jax.Array) -> jax.Array:
    """Sums rows * conj(x) over the axes of x, at full precision on every platform."""
    x = jnp.conj(widen(x))
    rows, kept = rows.astype(x.dtype), rows.ndim - x.ndim
    if not kept:
        return _sum(jnp.real(rows * x)) if is_tiny(x) else _sum_of_products(rows, x)
    if x.size in _MATRIX_PRODUCT_SIZES:
        sharding = jax.typeof(x).sharding
        whole = NamedSharding(sharding.mesh, PartitionSpec()) if any(sharding.spec) else None
        axes = tuple(range(kept, rows.ndim)), tuple(range(x.ndim))
        return jnp.real(
            jax.lax.dot_general(rows, x, (axes, ((), ())), "highest", out_sharding=whole)
        )
    return _sum_of_products(rows, x)


def _sum_of_products(rows: jax.Array, x: jax.Array) -> jax.Array:
    kept = rows.ndim - x.ndim
    if x.ndim == 1:  # XLA's CPU backend is four times slower without the extra axis.
        rows, x = rows[..., None, :], x[None]
    terms = jnp.real(rows * jnp.expand_dims(x, range(kept)))
    return jnp.sum(terms, tuple(range(kept, rows.ndim)))


def _total(terms: list[jax.Array], zero: jax.Array) -> jax.Array:
    """Adds the leaves' terms, and inside `shard_map` the devices' too.

    A mesh axis along which the state's scalars (`zero`) vary holds separate models.
    One along which only a term varies splits that leaf, so the term is summed over it.
    """
    separate = jax.typeof(zero).manual_axis_type.varying
    groups: dict[tuple[str, ...], list[jax.Array]] = {}
    for term in terms:
        axes = tuple(sorted(jax.typeof(term).manual_axis_type.varying - separate))
        groups.setdefault(axes, []).append(term.astype(zero.dtype))
    for axes, group in groups.items():
        zero += jax.lax.psum(sum(group[1:], group[0]), axes)
    return zero


def scale(factor: jax.Array, tree: Tree) -> Tree:
    """factor * tree."""
    return jax.tree.map(lambda x: factor.astype(widen(x).dtype) * widen(x), tree)


def add_scaled(tree: Tree, factor: jax.Array, other: Tree) -> Tree:
    """tree + factor * other."""
    return map_leaves(lambda x, y: widen(x) + y, tree, scale(factor, other))


def derivative(function: Callable[[Tree], Tree], point: Tree, vector: Tree) -> Tree:
    """The derivative of `function` at `point` along `vector`."""
    return jax.jvp(function, (point,), (cast_like(vector, point),))[1]


def blend(decay: jax.Array, old: Tree, new: Tree) -> Tree:
    """decay * old + (1 - decay) * new."""
    return map_leaves(jnp.add, scale(decay, old), scale(1 - decay, new))


def when(
    flag: jax.Array, change: Callable[[Carry], Carry], carry: Carry, is_cheap: bool = False
) -> Carry:
    """`change(carry)` if `flag`, else `carry`, without copying it.

    XLA copies what passes through a `lax.cond`, but updates a loop's carry in place, so
    this is a loop of zero or one trips. Under `vmap` it runs only if some flag is set.
    A change that `is_cheap` always runs, and is selected.
    """
    if not isinstance(flag, jax.core.Tracer):  # Outside `jit`, a loop would compile at each call.
        return change(carry) if flag else carry
    if is_cheap:
        return where(flag, change(carry), carry)
    start: tuple[jax.Array, Carry] = flag, carry
    return jax.lax.while_loop(
        lambda loop: loop[0],
        lambda loop: (jnp.zeros_like(loop[0]), change(loop[1])),
        start,
    )[1]


def branches_stall() -> bool:
    """On an accelerator the host reads each branch's flag, which costs more than a few passes."""
    return jax.default_backend() != "cpu"


def replace_if(flag: jax.Array, old: Tree, new: Tree) -> Tree:
    """`new` in the types of `old` if `flag`, else `old`, untouched."""
    return when(flag, lambda _: cast_like(new, old), old, is_tiny(old))


def largest(tree: Tree, like: jax.Array) -> jax.Array:
    """The largest modulus, which unlike a Euclidean norm neither overflows nor underflows."""
    leaves = (_max(jnp.abs(x)).astype(like.dtype) for x in _joined(tree))
    return functools.reduce(jnp.maximum, leaves, jnp.zeros_like(like, shape=()))


def total(tree: Tree, like: jax.Array) -> jax.Array:
    """The sum of all entries of a real tree."""
    return _total([_sum(x) for x in _joined(tree)], jnp.zeros_like(like, shape=()))


def equal(a: Tree, b: Tree) -> jax.Array:
    """Whether two trees have the same entries."""
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    flags = (jnp.all(x) for x in _joined([x == y for x, y in pairs]))
    return functools.reduce(jnp.logical_and, flags)


def _joined(tree: Tree) -> list[jax.Array]:
    """The leaves, with the small ones of each type as one vector."""
    large, small = [], collections.defaultdict(list)
    for x in jax.tree.leaves(tree):
        if is_small(x):
            small[x.dtype].append(x.reshape(-1))
        else:
            large.append(x)
    return large + list(map(jnp.concatenate, small.values()))


def epsilon(tree: Tree) -> float:
    """The machine epsilon of the coarsest leaf."""
    return max(float(jnp.finfo(x.dtype).eps) for x in jax.tree.leaves(tree))


def random_like(key: jax.Array, tree: Tree) -> Tree:
    """Entries of either sign, whose size is from a half to one and a half."""

    def draw(key: jax.Array, x: jax.Array) -> jax.Array:
        x = widen(x)
        parts = jax.random.uniform(key, (2, *x.shape), x.real.dtype, -1, 1)
        parts += jnp.copysign(0.5, parts)
        return jnp.zeros_like(x) + (jax.lax.complex(*parts) if jnp.iscomplexobj(x) else parts[0])

    return jax.tree.map(draw, optax.tree.split_key_like(key, tree), tree)


def moved(params: Tree, step: Tree) -> Tree:
    """params + step, rounded as `optax.apply_updates` stores it."""

    def rounded(x: jax.Array) -> jax.Array:
        """XLA would carry a half-precision leaf at a precision that it cannot store."""
        return jax.lax.optimization_barrier(x) if x.dtype.itemsize < 4 else x

    return jax.tree.map(lambda x, u: rounded(x + rounded(u.astype(x.dtype))), params, step)


def where(flag: jax.Array, new: Tree, old: Tree) -> Tree:
    """`new` if `flag`, else `old`. A leaf that they share is left alone."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(flag, a, b), new, old)


def strong(tree: Tree) -> Tree:
    """The leaves as strongly typed arrays, so that a loop's carry keeps its types."""
    return jax.tree.map(lambda x: jnp.asarray(x, jax.typeof(x).dtype), tree)


@jax.custom_batching.custom_vmap
def in_any_lane(flag: jax.Array) -> jax.Array:
    """The flag or, under `vmap`, one flag that says if it is set anywhere."""
    return flag


@in_any_lane.def_vmap
def _(size: int, batched: Any, flag: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_lane(flag.any()), False
