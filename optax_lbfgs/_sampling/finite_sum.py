"""A mean loss over examples, evaluated on samples of any size in chunks of one shape."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.shares import Shares

_GRADIENTS_AT_ONCE = 32
_WEIGHTS_PER_SHARER = 2**15  # One more example shares a gradient for every so many weights.


class Sample(NamedTuple):
    """`size` examples from `start` on, in a ring of all the examples in a random order.

    Both are integers, traced or not.
    """

    start: Any
    size: Any


class Batch(NamedTuple):
    """A sample's mean loss and its gradient, conjugated as updates are."""

    sample: Sample
    value: jax.Array
    gradient: Tree

    def joined(self, other: "Batch") -> "Batch":
        """With the sample that follows this one."""
        size = self.sample.size + other.sample.size
        share = (self.sample.size / jnp.maximum(size, 1)).astype(self.value.dtype)
        return Batch(Sample(self.sample.start, size), *algebra.blend(share, self[1:], other[1:]))


class Ring(NamedTuple):
    """The ring of examples, as each share of the data sees it.

    Attributes:
        rows: For each share, its own rows in the ring's order.
        places: Where in the ring those are, or None for a lone share.
    """

    rows: jax.Array
    places: jax.Array | None

    @classmethod
    def of(cls, order: jax.Array, shares: Shares) -> "Ring":
        """From the order of all the examples."""
        if shares.count == 1:
            return cls(order[None], None)
        places = jnp.argsort(order).astype(order.dtype).reshape(shares.count, -1)
        return cls(jnp.argsort(places).astype(order.dtype), jnp.sort(places))

    def before(self, place: jax.Array) -> jax.Array:
        """How many examples of each share come before a place, which may be laps ahead."""
        if self.places is None:
            return place[None]
        laps, rest = jnp.divmod(place, self.places.size)
        found = jax.vmap(jnp.searchsorted, (0, None))(self.places, rest).astype(place.dtype)
        return laps * self.places.shape[1] + found


@dataclasses.dataclass(frozen=True)
class FiniteSum:
    """The loss `fun(params, batch)` on `data`.

    A sample's size is an array, so that growing compiles nothing and takes no more memory.
    Each example goes through `fun` as a batch of one, under `vmap`, and has its own weight.
    Each device evaluates those examples of a sample that it holds.
    """

    fun: Callable[[Tree, Tree], jax.Array]
    data: Tree
    ring: Ring
    chunk_size: int
    shares: Shares

    def __len__(self) -> int:
        return self.ring.rows.size

    def value(self, params: Tree, sample: Sample) -> jax.Array:
        """The sample's mean loss."""
        return self._mean(lambda *chunk: self._weighted(params, *chunk), sample, params)

    def evaluate(self, params: Tree, sample: Sample) -> Batch:
        """The sample's mean loss and gradient."""
        both = jax.value_and_grad(self._weighted)
        value, gradient = self._mean(lambda *chunk: both(params, *chunk), sample, params)
        return Batch(Sample(*map(jnp.int32, sample)), value, optax.tree.conj(gradient))

    def hessian_product(self, params: Tree, vector: Tree, sample: Sample) -> Tree:
        """The Hessian of the sample's mean loss, times a vector."""

        def product(*chunk: Tree) -> Tree:
            return algebra.derivative(lambda p: jax.grad(self._weighted)(p, *chunk), params, vector)

        return optax.tree.conj(self._mean(product, sample, params))

    def slope_variance(
        self, params: Tree, vector: Tree, mean: jax.Array, sample: Sample
    ) -> jax.Array:
        """The variance of g_i . vector about `mean`. It forms no example's gradient."""

        def squares(chunk: Tree, weights: jax.Array) -> jax.Array:
            slopes = algebra.derivative(lambda p: self._losses(p, chunk), params, vector)
            return jnp.sum(weights * (slopes.astype(mean.dtype) - mean) ** 2)

        return _unbiased(self._mean(squares, sample, params), sample)

    def gradient_variance(self, params: Tree, mean: Tree, sample: Sample) -> jax.Array:
        """The mean square of g_i - mean. It holds a few gradients at a time.

        Each costs a pass over the weights, so in a large model a few examples share one. Their
        deviations are independent, so the square of their sum estimates the sum of their squares.
        """
        length = self._length(sample)
        count = min(length, _GRADIENTS_AT_ONCE)
        group = max(1, min(length // count, optax.tree.size(params) // _WEIGHTS_PER_SHARER))

        def square(examples: Tree, weights: jax.Array) -> jax.Array:
            gradient = optax.tree.conj(jax.grad(self._weighted)(params, examples, weights))
            deviation = algebra.add_scaled(gradient, -weights.sum(), mean)
            return algebra.dot(deviation, deviation, weights)

        def squares(chunk: Tree, weights: jax.Array) -> jax.Array:
            present = (weights > 0).astype(weights.dtype)
            dealt = jax.tree.map(lambda x: x.reshape(group, count, *x.shape[1:]), (chunk, present))
            return weights[0] * jnp.sum(jax.vmap(square, 1)(*dealt))

        few = dataclasses.replace(self, chunk_size=group * count * self.shares.count)
        sharing = jnp.clip(-(-sample.size // (count * self.shares.count)), 1, group)
        return _unbiased(few._mean(squares, sample, params), sample, sharing)

    def _single(self, params: Tree, example: Tree) -> jax.Array:
        return self.fun(params, jax.tree.map(lambda x: x[None], example))

    def _losses(self, params: Tree, chunk: Tree) -> jax.Array:
        return jax.vmap(self._single, (None, 0))(params, chunk)

    def _weighted(self, params: Tree, chunk: Tree, weights: jax.Array) -> jax.Array:
        return jnp.sum(weights * self._losses(params, chunk).astype(weights.dtype))

    def _length(self, sample: Sample) -> int:
        """Of a share's chunk."""
        most = sample.size if isinstance(sample.size, int) else len(self)
        return self.shares.part_of(min(self.chunk_size, most))

    def _mean(self, term: Callable[[Tree, jax.Array], Tree], sample: Sample, like: Tree) -> Tree:
        """Sums `term(chunk, weights)`. An example weighs 1 / size, and padding nothing."""
        length, start, size = self._length(sample), jnp.int32(sample.start), jnp.int32(sample.size)
        weight = 1 / jnp.maximum(size, 1).astype(algebra.scalar_dtype(like))
        firsts = self.ring.before(start)
        counts = self.ring.before(start + size) - firsts

        def part(index: jax.Array) -> Tree:
            places = index * length + jnp.arange(length, dtype=jnp.int32)

            def own(data: Tree, order: jax.Array, first: jax.Array, count: jax.Array) -> Tree:
                # Padding repeats an example of the sample, so that no other's NaN can get in.
                rows = order[(first + jnp.minimum(places, count - 1)) % len(order)]
                chunk = jax.tree.map(lambda x: x[rows], data)
                terms = term(chunk, jnp.where(places < count, weight, 0))
                return jax.tree.map(lambda x: jnp.where(count > 0, algebra.widen(x), 0), terms)

            return self.shares.map(
                own, self.shares.dealt(self.data), self.ring.rows, firsts, counts
            )

        zero = self.shares.placed(optax.tree.zeros_like(jax.eval_shape(part, start)))
        chunks = (counts.max() + length - 1) // length
        sums = jax.lax.fori_loop(
            jnp.int32(0), chunks, lambda i, s: optax.tree.add(s, part(i)), zero
        )
        return jax.tree.map(lambda x: x.sum(0), sums)


def _unbiased(mean_square: jax.Array, sample: Sample, sharing: Any = 1) -> jax.Array:
    size = jnp.asarray(sample.size, mean_square.dtype)
    return mean_square * size / jnp.maximum(size - jnp.asarray(sharing, size.dtype), 1)
