"""The last h curvature pairs, and the two-loop recursion over them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from optax_lbfgs._tree import algebra, rows, stacks
from optax_lbfgs._tree.algebra import Tree


class Pair(NamedTuple):
    """A step s and the change y of the gradient along it, with their products."""

    s: Tree
    y: Tree
    ss: jax.Array
    sy: jax.Array
    yy: jax.Array

    @classmethod
    def of(cls, s: Tree, y: Tree, like: jax.Array) -> "Pair":
        """Takes the products, as scalars of the same kind as `like`."""
        return cls(s, y, *(algebra.dot(a, b, like) for a, b in ((s, s), (s, y), (y, y))))

    def changed(self, s: Tree = None, y: Tree = None) -> "Pair":
        """With a new s or y, rounded as the history will store it."""
        s = self.s if s is None else algebra.cast_like(s, self.s)
        y = self.y if y is None else algebra.cast_like(y, self.y)
        return Pair.of(s, y, self.sy)

    def is_sound(self) -> jax.Array:
        """Whether the pair keeps H finite and positive definite."""
        needed = (self.ss, self.sy, self.yy, 1 / self.sy, self.sy / self.yy)
        return functools.reduce(jnp.logical_and, ((x > 0) & (x < jnp.inf) for x in needed))


class History(NamedTuple):
    """A ring of h slots.

    Attributes:
        pairs: A stack of 2h rows, with slot i's s in row 2i and its y in row 2i + 1. One
            buffer for both lets one product take all of a small leaf's.
        rho: 1 / (s_i . y_i), and zero in an empty slot.
        sy: `sy[i, j]` is s_i . y_j if slot i is older than slot j, and zero otherwise.
        newest: The slot written last.
    """

    pairs: Tree
    rho: jax.Array
    sy: jax.Array
    newest: jax.Array

    @classmethod
    def empty(cls, params: Tree, size: int, dtype: DTypeLike | None) -> "History":
        """A history of `size` empty slots."""
        scalar = algebra.scalar_dtype(params)
        return cls(
            pairs=stacks.zeros(params, 2 * size, dtype),
            rho=jnp.zeros(size, scalar),
            sy=jnp.zeros((size, size), scalar),
            newest=jnp.asarray(size - 1, jnp.int32),
        )

    def slot_after(self, steps: jax.Array | int) -> jax.Array:
        """The slot from 1 to h steps past the newest: 1 is the oldest and h the newest."""
        slot, size = self.newest + steps, len(self.rho)
        return jnp.where(slot < size, slot, slot - size)

    def products(self, vector: Tree) -> tuple[jax.Array, jax.Array]:
        """S^T v and Y^T v."""
        return rows.products(self.pairs, vector, self.rho)

    def with_y_products(self, vector: Tree) -> tuple[Tree, jax.Array]:
        """v and Y^T v."""
        vector = rows.stored(vector, self.pairs)
        return vector, self.products(vector)[1]

    def add_y(self, vector: Tree, weights: jax.Array) -> Tree:
        """v + Y weights."""
        return rows.add(vector, weights, self.pairs, first=1)

    def push(self, pair: Pair, sy: jax.Array) -> "History":
        """Writes a sound pair over the oldest one. `sy` is the old S^T y."""
        slot = self.slot_after(1)

        def write(stack: jax.Array, s: jax.Array, y: jax.Array) -> jax.Array:
            both = jnp.stack([s, y]).astype(stack.dtype)
            return jax.lax.dynamic_update_slice_in_dim(
                stack, both, 2 * slot, 0, allow_negative_indices=False
            )

        pairs = algebra.map_leaves(write, self.pairs, pair.s, pair.y)
        new = jnp.arange(len(self.rho), dtype=slot.dtype) == slot
        sy = jnp.where(new[:, None], 0, jnp.where(new[None], sy[:, None], self.sy))
        return History(pairs, jnp.where(new, 1 / pair.sy, self.rho), sy, slot)

    def multiply(
        self, vector: Tree, initial: Callable[[Tree, jax.Array, jax.Array], tuple[Tree, jax.Array]]
    ) -> Tree:
        """H v by the thesis's Algorithm 1, with both loops run on h coefficients.

        The loops never touch a parameter-sized vector: q stands as v - Y a and r as
        H0 q + S c, and each product with them comes from cached ones.

        Args:
            vector: v.
            initial: Maps v, Y^T v and a to r = H0 (v - Y a) and Y^T r.
        """
        size, rho, sy = len(self.rho), self.rho, self.sy

        def newest_first(k: jax.Array, sq: jax.Array) -> jax.Array:
            i = self.slot_after(size - k)  # q <- q - a_i y_i, seen by the older s.
            return sq - rho[i] * sq[i] * sy[:, i]

        def oldest_first(k: jax.Array, yr: jax.Array) -> jax.Array:
            i = self.slot_after(1 + k)  # r <- r + (a_i - b) s_i, seen by the newer y.
            return yr + (a[i] - rho[i] * yr[i]) * sy[i]

        bounds = np.int32(0), np.int32(size)  # Known bounds, so that no trip asks the host.
        sv, yv = self.products(vector)
        a = rho * jax.lax.fori_loop(*bounds, newest_first, sv)
        r, yr = initial(vector, yv, a)
        b = rho * jax.lax.fori_loop(*bounds, oldest_first, yr)
        return rows.add(r, a - b, self.pairs, first=0)


class OrderedHistory(History):
    """For a few variables: the slots are in order of age, and no product is cached.

    So nothing is indexed by an array, which under `vmap` would be a gather or a scatter.
    """

    def push(self, pair: Pair, sy: jax.Array) -> "OrderedHistory":
        def write(stack: jax.Array, s: jax.Array, y: jax.Array) -> jax.Array:
            return jnp.concatenate([stack[2:], jnp.stack([s, y]).astype(stack.dtype)])

        pairs = algebra.map_leaves(write, self.pairs, pair.s, pair.y)
        return self._replace(pairs=pairs, rho=jnp.append(self.rho[1:], 1 / pair.sy))

    def two_loops(self, vector: Tree, initial: Callable[[Tree], Tree]) -> Tree:
        """H v by Algorithm 1 as it is printed. `initial` maps q to H0 q."""
        size = len(self.rho)

        def slot(i: jax.Array) -> tuple[Tree, Tree, jax.Array]:
            s, y = (
                jax.tree.map(lambda x, row=row: x[row], self.pairs) for row in (2 * i, 2 * i + 1)
            )
            return s, y, self.rho[i]

        def newest_first(q: Tree, i: jax.Array) -> tuple[Tree, jax.Array]:
            s, y, rho = slot(i)
            a = rho * algebra.dot(s, q, rho)
            return algebra.add_scaled(q, -a, y), a

        def oldest_first(r: Tree, entry: tuple[jax.Array, jax.Array]) -> tuple[Tree, None]:
            s, y, rho = slot(entry[0])
            return algebra.add_scaled(r, entry[1] - rho * algebra.dot(y, r, rho), s), None

        slots = jnp.arange(size, dtype=jnp.uint32)
        q, a = jax.lax.scan(newest_first, jax.tree.map(algebra.widen, vector), slots, reverse=True)
        return jax.lax.scan(oldest_first, initial(q), (slots, a))[0]
