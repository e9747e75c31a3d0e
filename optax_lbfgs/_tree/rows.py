"""The two passes over a stack whose even rows are one matrix and whose odd rows are another."""

import jax
import jax.numpy as jnp

from optax_lbfgs._tree import algebra, kernel
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.fence import fenced

_BLOCK = 10  # Rows read in one pass. With many more, memory no longer streams.
_LARGE = 2**15  # Entries. A smaller leaf's rows are in the cache, and a matrix product is faster.
_RUN = 256  # Terms that are added one by one. More would lose digits.


def products(stack: Tree, vector: Tree, like: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The inner products of a tree with the even rows and with the odd, each shaped like `like`.

    On one CPU a large leaf's halves are read apart, so XLA drops a half that is not used.
    """
    halves, stacks, vectors = [jnp.zeros_like(like)] * 2, [], []
    for rows, x in zip(jax.tree.leaves(stack), jax.tree.leaves(vector), strict=True):
        if _reads_apart(rows, x):
            rows, x, end = rows.reshape(len(rows), -1), x.ravel(), x.size - x.size % _RUN
            sums = _side_by_side(rows, x[:end])
            halves = [a + b.astype(a.dtype) for a, b in zip(halves, sums, strict=True)]
            rows, x = rows[:, end:], x[end:]
        if x.size:
            stacks.append(rows)
            vectors.append(x)
    both = algebra.dots(stacks, vectors, jnp.zeros_like(like, shape=2 * len(like))).reshape(-1, 2)
    return halves[0] + both[:, 0], halves[1] + both[:, 1]


def stored(vector: Tree, stack: Tree) -> Tree:
    """`vector`, for `products` and a later use. XLA would compute it anew, slowly, in each."""
    return algebra.map_leaves(lambda x, r: fenced(x) if _reads_apart(r, x) else x, vector, stack)


def _reads_apart(rows: jax.Array, x: jax.Array) -> bool:
    gains = x.size >= _LARGE and rows.dtype.itemsize > 2  # The library is as fast on bfloat16.
    is_local = kernel.is_available() and jax.typeof(x).sharding.mesh.empty
    return gains and is_local and len(rows) <= 2 * _BLOCK


@jax.jit
def _side_by_side(rows: jax.Array, x: jax.Array) -> list[jax.Array]:
    """For an x of whole runs. XLA would copy the rows for one sum, but not for several at once."""
    x = jnp.conj(algebra.widen(x))

    def half(first: int) -> jax.Array:
        own = (rows[i, : len(x)].astype(x.dtype) for i in range(first, len(rows), 2))
        terms = [jnp.real(row * x).reshape(-1, _RUN) for row in own]
        zeros = [term.dtype.type(0) for term in terms]
        sums = jax.lax.reduce(terms, zeros, lambda a, b: list(map(jnp.add, a, b)), [1])
        return jnp.stack(sums).sum(1)

    return [half(0), half(1)]


def add(vector: Tree, weights: jax.Array, stack: Tree, first: int) -> Tree:
    """vector + sum of weights[i] * stack[first + 2i].

    The last block of terms is written out, so that it fuses with what comes next. Any
    blocks before it run in a loop, which keeps the time linear and the compile time flat.
    """

    def block(vector: Tree, start: jax.Array | int, count: int) -> Tree:
        some, row = jax.lax.dynamic_slice_in_dim(weights, start, count), first + 2 * start
        return algebra.map_leaves(lambda x, rows: _add(x, some, rows, row), vector, stack)

    vector, last = jax.tree.map(algebra.widen, vector), len(weights) - 1
    size = _BLOCK if last // _BLOCK != 1 else last // 2  # XLA would unroll a loop of one trip.
    if blocks := last // size:
        vector = jax.lax.fori_loop(0, blocks, lambda k, v: block(v, k * size, size), vector)
    return block(vector, blocks * size, len(weights) - blocks * size)


@jax.jit
def _add(x: jax.Array, weights: jax.Array, rows: jax.Array, start: jax.Array | int) -> jax.Array:
    # XLA's CPU backend slices half-precision floats by widening the whole stack, so slice bits.
    raw = rows.view(jnp.uint16) if rows.dtype.itemsize == 2 else rows
    for i, weight in enumerate(weights):
        row = jax.lax.dynamic_index_in_dim(
            raw, start + 2 * i, keepdims=False, allow_negative_indices=False
        )
        x += weight.astype(x.dtype) * row.view(rows.dtype).astype(x.dtype)
    return x
