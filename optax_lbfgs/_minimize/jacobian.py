"""The Jacobian J of the residuals, and J^T J, each by the cheapest way that is right.

Where a residual depends on one example of the data, its row is the gradient on that example
alone, and all of J costs a few gradients. That is tested at each point, never assumed.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs._tree import algebra, flat
from optax_lbfgs._tree.algebra import Tree, matmul
from optax_lbfgs._tree.cost import cost_of
from optax_lbfgs._tree.program import Program
from optax_lbfgs._tree.shares import Shares, undealt

# Maps flat parameters and a batch to real vectors.
Residuals = Callable[[jax.Array, Tree], list[jax.Array]]
Entries = tuple[list[jax.Array], jax.Array]
Rows = Callable[[Entries], tuple[jax.Array, jax.Array]]

FEW_WEIGHTS = 32  # Up to here, forward mode is as cheap as any.
_DIRECTIONS = 2  # Random ones: one to fit each row's scale, and one to test it.
_BLOCK = 2**21  # The entries that are worked on at once.
_PANEL = 256  # Columns. Of J^T J, only the panels on and above the diagonal are multiplied.


def _static() -> Any:
    return dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Group:
    """Arrays of the data that share their length, and the residuals that follow it.

    Attributes:
        single: Maps parameters, one example and the batch to that example's residuals.
        inputs: The places of those arrays among the batch's leaves.
        outputs: The places of those residuals among all.
    """

    single: Program
    inputs: tuple[int, ...] = _static()
    outputs: tuple[int, ...] = _static()

    @classmethod
    def of(cls, function: Residuals, x: Any, batch: Tree, sizes: list[int], length: int) -> Any:
        """None if the function takes no single example, or if no residual follows `length`."""
        leaves, structure = jax.tree.flatten(batch)
        inputs = tuple(i for i, leaf in enumerate(leaves) if leaf.shape[:1] == (length,))
        outputs: list[int] = []

        def single(x: jax.Array, example: list[jax.Array], batch: Tree) -> list[jax.Array]:
            own = dict(enumerate(jax.tree.leaves(batch)))
            own |= {i: leaf[None] for i, leaf in zip(inputs, example, strict=True)}
            parts = function(x, jax.tree.unflatten(structure, own.values()))
            rows = enumerate(zip(parts, sizes, strict=True))
            outputs.extend(i for i, (part, size) in rows if 0 < size == length * part.size)
            return [parts[i] for i in outputs]

        example = [jax.ShapeDtypeStruct(leaves[i].shape[1:], leaves[i].dtype) for i in inputs]
        try:
            program = Program.of(single, x, example, batch)
        except Exception:  # The user's function may refuse another length in any way.
            return None
        return cls(program, inputs, tuple(outputs)) if outputs else None

    def entries(self, batch: Tree, slopes: list[jax.Array]) -> Entries:
        """For each example, its arrays and the slopes of its residuals in the whole batch."""
        leaves = jax.tree.leaves(batch)
        shape = len(leaves[self.inputs[0]]), -1, _DIRECTIONS
        own = jnp.concatenate([slopes[i].T.reshape(shape) for i in self.outputs], 1)
        return [leaves[i] for i in self.inputs], own

    def rows(self, x: jax.Array, batch: Tree, entry: Entries) -> tuple[jax.Array, jax.Array]:
        """One example's rows of J, and the squares of their errors along the test directions.

        Each is scaled to fit its slopes, since the function may divide by the number of examples.
        """
        example, slopes = entry
        rows = jax.jacrev(lambda x: jnp.concatenate(self.single(x, example, batch)))(x)
        alone = matmul(rows, _directions(x).T)
        size = jnp.sum(alone**2, 1, keepdims=True)
        scale = jnp.where(size > 0, jnp.sum(alone * slopes, 1, keepdims=True) / size, 0)
        return scale * rows, jnp.sum((slopes - scale * alone) ** 2, 1)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Jacobian:
    """The residuals, as a program of flat parameters and a batch.

    Attributes:
        has_forward: False if a `custom_vjp` rules forward mode out.
        most_entries: The largest J that may be held whole.
    """

    residuals: Program
    groups: list[Group]
    shares: Shares
    weights: int = _static()
    has_forward: bool = _static()
    most_entries: int = _static()

    @classmethod
    def of(cls, function: Residuals, params: Tree, batch: Tree, most_entries: int) -> "Jacobian":
        """Traces the function as it is now."""
        x = jax.ShapeDtypeStruct((flat.size(params),), algebra.scalar_dtype(params))
        program = Program.of(function, x, batch)
        has_forward = not program.uses("custom_vjp_call")
        groups, sizes = [], [part.size for part in program.shapes]
        if x.size > FEW_WEIGHTS and has_forward:
            for length in sorted({len(leaf) for leaf in jax.tree.leaves(batch) if leaf.ndim}):
                if length > 1 and (group := Group.of(function, x, batch, sizes, length)):
                    groups.append(group)
                    sizes = [0 if i in group.outputs else size for i, size in enumerate(sizes)]
        return cls(program, groups, Shares.of(batch), x.size, has_forward, most_entries)

    @property
    def count(self) -> int:
        """The residuals."""
        return sum(part.size for part in self.residuals.shapes)

    def on(self, batch: Tree, places: list[int] | None = None) -> Callable[[jax.Array], jax.Array]:
        """The residuals as one vector, or only the leaves at these places."""

        def joined(x: jax.Array) -> jax.Array:
            parts = self.residuals(x, batch)
            return self.shares.joined(parts if places is None else [parts[i] for i in places])

        return joined

    def passes(self, is_separable: jax.Array) -> jax.Array:
        """About how many gradients J costs."""
        rest = sum(self.residuals.shapes[i].size for i in self._ungrouped())
        share = min(rest, self.weights) * rest / self.count
        return jnp.where(is_separable, 4 + share, min(self.count, self.weights))

    def is_separable(self, x: jax.Array, batch: Tree) -> jax.Array:
        """Whether the rows can come from single examples."""

        def errors(rows: Rows, entries: Entries, at_once: int, shares: Shares) -> tuple:
            return None, _sum_over(
                lambda entry: rows(entry)[1], lambda x: x.sum(0), entries, at_once, shares
            )

        return self._by_example(errors, x, batch)[1]

    def whole(self, x: jax.Array, batch: Tree) -> tuple[jax.Array, jax.Array]:
        """J, and whether its rows came from single examples."""

        def stacked(rows: Rows, entries: Entries, at_once: int, shares: Shares) -> tuple:
            own = functools.partial(jax.lax.map, rows, batch_size=at_once)
            matrix, errors = undealt(shares.map(own, shares.dealt(entries)))
            return matrix, errors.sum(0)

        def general(_: Any = None) -> jax.Array:
            return self._matrix(self.on(batch), x)

        if not self.groups:
            return general(), jnp.asarray(False)
        matrices, is_separable = self._by_example(stacked, x, batch)
        parts = {i: self._matrix(self.on(batch, [i]), x) for i in self._ungrouped()}
        for group, rows in zip(self.groups, matrices, strict=True):
            for i, part in zip(group.outputs, group.single.shapes, strict=True):
                parts[i], rows = rows[:, : part.size].reshape(-1, len(x)), rows[:, part.size :]
        matrix = self.shares.joined([parts[i] for i in sorted(parts)])
        return algebra.when(~is_separable, general, matrix), is_separable

    def gram(self, x: jax.Array, batch: Tree) -> tuple[jax.Array, jax.Array]:
        """The upper triangle of J^T J, likewise. It never holds more of J than it may."""

        def summed(rows: Rows, entries: Entries, at_once: int, shares: Shares) -> tuple:
            return _sum_over(
                rows, lambda x: (_upper_gram(x[0]), x[1].sum(0)), entries, at_once, shares
            )

        def general(_: Any = None) -> jax.Array:
            return self._gram(self.on(batch), x)

        if not self.groups:
            return general(), jnp.asarray(False)
        grams, is_separable = self._by_example(summed, x, batch)
        if rest := self._ungrouped():
            grams.append(self._gram(self.on(batch, rest), x))
        return algebra.when(~is_separable, general, sum(grams[1:], grams[0])), is_separable

    def _by_example(self, collect: Any, x: jax.Array, batch: Tree) -> tuple[list[Any], jax.Array]:
        """What `collect` makes of each group's rows, and whether those have passed the test."""
        push = jax.linearize(lambda x: self.residuals(x, batch), x)[1]
        slopes, found, passed = jax.lax.map(push, _directions(x)), [], bool(self.groups)
        for group in self.groups:
            entries = group.entries(batch, slopes)
            at_once = max(max(_BLOCK // len(x), _PANEL) // entries[1].shape[1], 1)
            shares = Shares() if len(entries[1]) % self.shares.count else self.shares
            rows = functools.partial(group.rows, x, batch)
            value, errors = collect(rows, entries, at_once, shares)
            passed &= (errors <= algebra.epsilon(x) * jnp.sum(entries[1] ** 2, (0, 2))).all()
            found.append(value)
        return found, jnp.asarray(passed)

    def _ungrouped(self) -> list[int]:
        grouped = {i for group in self.groups for i in group.outputs}
        return [i for i in range(len(self.residuals.shapes)) if i not in grouped]

    def _products_at_once(self) -> int:
        return max(int(_BLOCK // max(cost_of(self.residuals).entries, self.weights)), 1)

    def _matrix(self, function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        """By columns or by rows, whichever are fewer."""
        count = jax.eval_shape(function, x).size
        if self.has_forward and len(x) <= max(count, FEW_WEIGHTS):
            return self._images(jax.linearize(function, x)[1], len(x), x).T
        pull = jax.vjp(function, x)[1]
        placed = self.shares.placed
        return placed(self._images(lambda v: pull(placed(v))[0], count, x))

    def _gram(self, function: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
        values, pull = jax.vjp(function, x)
        if len(values) * len(x) <= self.most_entries:
            return self.shares.map(_upper_gram, self.shares.dealt(self._matrix(function, x))).sum(0)
        if self.has_forward:
            push = jax.linearize(function, x)[1]
            return self._images(lambda v: pull(push(v))[0], len(x), x)
        places = jnp.arange(len(values))
        return _sum_over(
            lambda i: pull(self.shares.placed((places == i).astype(x.dtype)))[0],
            _upper_gram,
            places,
            self._products_at_once(),
            Shares(),
        )

    def _images(self, linear: Callable[..., jax.Array], size: int, x: jax.Array) -> jax.Array:
        """A row for each unit vector of this size."""
        places, at_once = jnp.arange(size), self._products_at_once()

        def image(place: jax.Array) -> jax.Array:
            return linear((places == place).astype(x.dtype))

        if size <= at_once:
            return jax.vmap(image)(places)
        # A last, shorter batch would be compiled apart.
        padded = jnp.arange(size + -size % at_once)
        return jax.lax.map(image, padded, batch_size=at_once)[:size]


def _directions(x: jax.Array) -> jax.Array:
    return algebra.random_like(jax.random.key(0), jnp.zeros((_DIRECTIONS, len(x)), x.dtype))


def _sum_over(
    each: Callable[..., Tree], total: Any, entries: Tree, most: int, shares: Shares
) -> Tree:
    """The sum, over chunks of the entries, of the `total` of what `each` makes of them."""
    length = shares.part_of(len(jax.tree.leaves(entries)[0]))
    chunks = -(-length // most)
    size = -(-length // chunks)

    def own(entries: Tree) -> Tree:
        def part(start: jax.Array) -> Tree:
            first = jnp.minimum(start, length - size)  # The last chunk overlaps the one before.

            def masked(entry: Tree, is_new: jax.Array) -> Tree:
                return jax.tree.map(lambda x: jnp.where(is_new, x, 0), each(entry))

            chunk = Shares().rows(entries, first, size)
            return total(jax.vmap(masked)(chunk, first + jnp.arange(size) >= start))

        zeros = algebra.zeros(jax.eval_shape(part, 0))
        return jax.lax.fori_loop(0, chunks, lambda k, x: optax.tree.add(x, part(k * size)), zeros)

    return jax.tree.map(lambda x: x.sum(0), shares.map(own, shares.dealt(entries)))


def _upper_gram(rows: jax.Array) -> jax.Array:
    """rows^T rows. Only its upper triangle is to be read."""
    columns = rows.reshape(-1, rows.shape[-1]).T
    width = max(_PANEL, -(-len(columns) // 6))
    return jnp.vstack(
        [
            jnp.pad(matmul(columns[i : i + width], columns[i:].T), ((0, 0), (i, 0)))
            for i in range(0, len(columns), width)
        ]
    )
