"""Shampoo with Adam grafting, by the rules of Meta's Distributed Shampoo."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._kronecker import factors as kronecker
from optax_lbfgs._kronecker.factors import Axes, Factor
from optax_lbfgs._lbfgs.transformation import descend
from optax_lbfgs._methods.preconditioned import Leaf, Step, check_moments, scale_by_rule
from optax_lbfgs._methods.weight_decay import decayed
from optax_lbfgs._tree import algebra, lapack
from optax_lbfgs._tree.sharding import as_leaf, whole

# The factors of a leaf's blocks, nested one list deep for each axis of its folded shape.
Grid = Any


def shampoo(
    learning_rate: optax.ScalarOrSchedule,
    *,
    update_frequency: int = 20,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    matrix_eps: ArrayLike = 1e-12,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    max_preconditioner_dim: int = 1024,
    fold: bool = False,
    layer_axes: Any = None,
    max_consecutive_skips: int = 10,
) -> optax.GradientTransformationExtraArgs:
    """Shampoo with Adam grafting, as in the Distributed Shampoo that the thesis used.

        L <- b2 L + (1 - b2) G G^T,    R likewise of G^T G,    direction = L^-1/4 mean(G) R^-1/4

    Each block of a leaf moves in that direction, as far as Adam would move it. So the
    learning rate is on Adam's scale.

    Args:
        learning_rate: A number or a schedule.
        update_frequency: The steps between two inverse roots. Until the first it is Adam.
        b1: The decay of the gradient's mean.
        b2: The decay of the factors, and of Adam's variance.
        eps: Adam's epsilon.
        matrix_eps: What is added to each factor's eigenvalues.
        weight_decay: Decoupled, as in `optax.adamw`. A number or a schedule.
        mask: Which leaves decay: a tree of flags, or a function of the parameters that gives one.
        max_preconditioner_dim: Longer axes are cut into blocks this long, at most 16,384.
        fold: Joins neighbouring axes while their product fits `max_preconditioner_dim`, as
            Distributed Shampoo does, from the end furthest from the outputs. A small matrix then
            gets one full, costly, factor.
        layer_axes: Overrides which axes hold separate layers: see `LayerAxes`.
        max_consecutive_skips: As in `stochastic_lbfgs`.

    Examples:
        >>> tx, w = optax_lbfgs.shampoo(0.05), jnp.ones((3, 2))
        >>> state = tx.init(w)
        >>> for _ in range(25):
        ...     updates, state = tx.update(2 * w, state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> bool(jnp.abs(w).max() < 0.3)
        True

    References:
        Gupta, Koren and Singer, arXiv 1802.09568. Shi et al., arXiv 2309.06497.
    """
    direction = scale_by_shampoo(
        update_frequency=update_frequency,
        b1=b1,
        b2=b2,
        eps=eps,
        matrix_eps=matrix_eps,
        max_preconditioner_dim=max_preconditioner_dim,
        fold=fold,
        layer_axes=layer_axes,
        max_consecutive_skips=max_consecutive_skips,
    )
    return descend(decayed(direction, weight_decay, mask), learning_rate)


def scale_by_shampoo(
    *,
    update_frequency: int = 20,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    matrix_eps: ArrayLike = 1e-12,
    max_preconditioner_dim: int = 1024,
    fold: bool = False,
    layer_axes: Any = None,
    max_consecutive_skips: int = 10,
) -> optax.GradientTransformationExtraArgs:
    """`shampoo`'s direction alone, with the gradient's sign, for your own chain.

    Examples:
        >>> tx = optax.chain(optax_lbfgs.scale_by_shampoo(), optax.scale_by_learning_rate(0.01))
        >>> int(optax_lbfgs.diagnostics(tx.init(jnp.ones(3))).steps_skipped)
        0
    """
    check_moments(b1, b2, eps, update_frequency, max_preconditioner_dim)
    checks.positive("matrix_eps", matrix_eps)
    rule = Shampoo(b1, b2, eps, matrix_eps, update_frequency, max_preconditioner_dim, fold)
    return scale_by_rule(rule, layer_axes, max_consecutive_skips)


class Shampoo(NamedTuple):
    """Each block of a leaf takes Shampoo's direction with the length of Adam's step."""

    b1: ArrayLike
    b2: ArrayLike
    eps: ArrayLike
    matrix_eps: ArrayLike
    update_frequency: int
    max_preconditioner_dim: int
    fold: bool

    @property
    def name(self) -> str:
        return "shampoo"

    def factors(self, tensor: jax.Array, outputs_first: bool) -> Grid:
        longest = checks.static("max_preconditioner_dim", self.max_preconditioner_dim)
        # PyTorch has the outputs first, and folds from the other end.
        way, folds = 1 if outputs_first else -1, checks.static("fold", self.fold)
        shape = _folded(tensor.shape[::way], longest if folds else 1)[::way]

        def grid(sizes: tuple[int, ...]) -> Grid:
            if len(sizes) == len(shape):
                return kronecker.identity(jax.ShapeDtypeStruct(sizes, tensor.dtype), longest)
            length = shape[len(sizes)]
            return [grid((*sizes, min(longest, length - i))) for i in range(0, length, longest)]

        return grid(())

    def step(
        self, leaves: list[Leaf], gradients: list[jax.Array], step: Step
    ) -> tuple[list[jax.Array], list[Leaf]]:
        leaves = [self._absorb(*row, step) for row in zip(leaves, gradients, strict=True)]
        grids = algebra.when(
            step.every(self.update_frequency),
            lambda grids: [self._take_roots(grid, step) for grid in grids],
            [leaf.factors for leaf in leaves],
        )
        leaves = [leaf._replace(factors=grid) for leaf, grid in zip(leaves, grids, strict=True)]
        return [self._direction(leaf, step) for leaf in leaves], leaves

    @jax.jit  # Leaves of one shape are traced once.
    def _absorb(self, leaf: Leaf, g: jax.Array, step: Step) -> Leaf:
        b1, b2 = step.decay(self.b1, g), step.decay(self.b2, g)
        blocks = _split(algebra.scale(jnp.sqrt(1 - b2), whole(g)), leaf.factors)
        return Leaf(
            algebra.blend(b1, leaf.mean, g),
            algebra.blend(b2, leaf.variance, algebra.squares(g)),
            _map(lambda axes: kronecker.accumulate(axes, next(blocks), b2), leaf.factors),
        )

    @jax.jit
    def _take_roots(self, grid: Grid, step: Step) -> Grid:
        def root(factor: Factor, order: int) -> jax.Array:
            values, vectors = lapack.eigh(factor.gram)
            eps = algebra.setting(self.matrix_eps, values)
            values /= 1 - algebra.setting(self.b2, values) ** step.number.astype(values.dtype)
            values = (values - jnp.minimum(values[0], 0) + eps) ** (-0.5 / order)
            return algebra.matmul(vectors * values.astype(vectors.dtype)[None], vectors.conj().T)

        return _map(lambda axes: kronecker.rebase(axes, lambda f: root(f, len(axes))), grid)

    @jax.jit
    def _direction(self, leaf: Leaf, step: Step) -> jax.Array:
        b1, b2, eps = (algebra.setting(x, leaf.variance) for x in (self.b1, self.b2, self.eps))
        t = step.number.astype(b1.dtype)
        mean = algebra.scale(1 / (1 - b1**t), leaf.mean)
        adam = mean / (jnp.sqrt(leaf.variance / (1 - b2**t)) + eps).astype(mean.dtype)
        started = step.number >= jnp.asarray(self.update_frequency).astype(step.number.dtype)
        blocks = zip(*(_split(whole(x), leaf.factors) for x in (mean, adam)), strict=True)

        def graft(axes: Axes) -> jax.Array:
            mean, adam = next(blocks)
            direction = kronecker.rotate(axes, mean)
            ratio = jnp.linalg.vector_norm(adam) / (jnp.linalg.vector_norm(direction) + 1e-16)
            return jnp.where(started, algebra.scale(ratio, direction), adam)

        return as_leaf(jnp.block(_map(graft, leaf.factors)), adam)


def _folded(shape: tuple[int, ...], longest: int) -> list[int]:
    """Drops axes of one and, from the last, joins neighbours while their product fits."""
    sizes = [1]
    for size in reversed(shape):
        if 1 in (size, sizes[0]) or size * sizes[0] <= longest:
            sizes[0] *= size
        else:
            sizes.insert(0, size)
    return sizes


def _map(function: Callable[[Axes], Any], grid: Grid) -> Any:
    return jax.tree.map(function, grid, is_leaf=lambda node: not isinstance(node, list))


def _split(tensor: jax.Array, grid: Grid) -> Iterator[jax.Array]:
    """The tensor's blocks, in the order of `_map`. Their sizes are read from the factors."""

    def corner(grid: Grid) -> Axes:
        return corner(grid[0]) if isinstance(grid, list) else grid

    edges: list[list[int]] = []
    while isinstance(grid, list):
        factors = [corner(part)[len(edges)] for part in grid]
        sizes = [len(factor.gram) if factor else 1 for factor in factors]
        edges.append([0, *itertools.accumulate(sizes)])
        grid = grid[0]
    tensor = tensor.reshape([ends[-1] for ends in edges])
    pieces = ([slice(*ends) for ends in itertools.pairwise(axis)] for axis in edges)
    return (tensor[index] for index in itertools.product(*pieces))
