"""An initial matrix that is fitted to the pairs. docs/algorithms.md has the formulas."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs import _checks as checks
from optax_lbfgs._kronecker import factors as kronecker
from optax_lbfgs._kronecker.layers import from_layers, is_network, layer_factors, to_layers
from optax_lbfgs._kronecker.layout import Layout
from optax_lbfgs._lbfgs.diagonal import Diagonal
from optax_lbfgs._lbfgs.history import History, Pair
from optax_lbfgs._lbfgs.scalar_matrix import ScalarMatrix, ScalarState
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree

DECAY = 0.93
WARM_UP = 20  # Pairs seen before P leaves the identity.
_FLOOR = 1e-12  # Relative to the mean square entry, for directions that no pair has touched.
_SHORTEST_PERIOD, _LONGEST_PERIOD = 10, 30


class Factors(NamedTuple):
    """The factors of a matrix's rows and columns."""

    left: kronecker.Factor | None
    right: kronecker.Factor | None


class Block(NamedTuple):
    """One layer's factors, and the running squares of s and y in their eigenbases."""

    factors: Factors
    s_squares: jax.Array
    y_squares: jax.Array


class FittedState(NamedTuple):
    """H0 = scale P.

    Attributes:
        scale: s.y / y.P(y) of the newest pair.
        yy: What the scalar matrix needs.
        blocks: A `Block` per layer or, for a tree with no matrix in it, a `Diagonal`. For the
            scalar matrix a lone flag, which tells `optax.tree_map_params` to leave these alone.
        floors: What is added to all `s_squares`, and to all `y_squares`.
        absorbed: The pairs seen.
    """

    scale: jax.Array
    yy: jax.Array
    blocks: Any
    floors: jax.Array
    absorbed: jax.Array


class FittedMatrix(NamedTuple):
    """Per layer, P(G) = U [(U^T G V) sqrt(A / B)] V^T.

    A tree with no matrix in it gets the scalar H0 or, with `diagonal`, P = sqrt(A / B) entry by
    entry. That is right in any units, but wants a line search. Without `kronecker`, any tree is
    treated so.
    """

    diagonal: bool = False
    kronecker: bool = True
    layout: Layout = Layout()

    @property
    def gathers(self) -> bool:
        return True

    def init(self, params: Tree, history: History) -> FittedState:
        def block(matrix: jax.Array) -> Block:
            factors = Factors(*layer_factors(matrix))
            return Block(factors, *(jnp.zeros(matrix.shape, matrix.real.dtype) for _ in "sy"))

        scalar, leaves = ScalarMatrix().init(params, history), jax.tree.leaves(params)
        blocks: Any = jnp.zeros((), bool)
        if self.kronecker and is_network(params):
            blocks = list(map(block, to_layers(params, self.layout)))
        elif leaves and self.diagonal:
            blocks = Diagonal.identity(params)
        return FittedState(
            scale=scalar.scale,
            yy=scalar.yy,
            blocks=blocks,
            floors=jnp.zeros(2, scalar.scale.dtype),
            absorbed=jnp.zeros((), jnp.int32),
        )

    def absorb(self, state: FittedState, pair: Pair, slot: jax.Array, yy: jax.Array) -> FittedState:
        if isinstance(state.blocks, Diagonal):
            diagonal, y = state.blocks.absorb(pair), algebra.scale(jax.lax.rsqrt(pair.sy), pair.y)
            return state._replace(
                scale=1 / algebra.dot(y, diagonal.times(y), pair.sy), blocks=diagonal
            )
        if not isinstance(state.blocks, list):
            scalar = ScalarMatrix().absorb(ScalarState(state.scale, state.yy), pair, slot, yy)
            return state._replace(**scalar._asdict())
        # With s.y = 1, a long step and a short one teach as much.
        s, y = (to_layers(algebra.scale(pair.sy**-0.5, x), self.layout) for x in (pair.s, pair.y))
        checks.same_layers([x.shape for x in y], [x.y_squares.shape for x in state.blocks])
        blocks = [
            block._replace(factors=Factors(*kronecker.accumulate(block.factors, matrix, DECAY)))
            for block, matrix in zip(state.blocks, y, strict=True)
        ]
        # Not at the first pair: most eigenvectors of so thin a Gram matrix are rounding noise.
        due = state.absorbed % _refresh_period(blocks) == _SHORTEST_PERIOD - 1
        blocks = algebra.when(due, lambda blocks: list(map(_refresh, blocks)), blocks)

        def squares(layers: list[jax.Array]) -> list[jax.Array]:
            return [
                jnp.abs(kronecker.rotate(b.factors, m)) ** 2
                for b, m in zip(blocks, layers, strict=True)
            ]

        y_squares = squares(y)
        blocks = [
            Block(block.factors, DECAY * block.s_squares + a, DECAY * block.y_squares + b)
            for block, a, b in zip(blocks, squares(s), y_squares, strict=True)
        ]
        mean_squares = jnp.stack([pair.ss, pair.yy]) / pair.sy / sum(layer.size for layer in y)
        state = state._replace(
            blocks=blocks,
            floors=DECAY * state.floors + _FLOOR * mean_squares,
            absorbed=optax.safe_increment(state.absorbed),
        )
        return state._replace(scale=1 / algebra.dot(_eigenvalues(state, True), y_squares, pair.sy))

    def apply(
        self, state: FittedState, history: History, vector: Tree, yv: jax.Array, weights: jax.Array
    ) -> tuple[Tree, jax.Array]:
        if isinstance(state.blocks, Diagonal):
            r = algebra.scale(state.scale, state.blocks.times(history.add_y(vector, -weights)))
            return r, history.products(r)[1]
        if not isinstance(state.blocks, list):
            scalar = ScalarState(state.scale, state.yy)
            return ScalarMatrix().apply(scalar, history, vector, yv, weights)

        def precondition(layer: jax.Array, block: Block, values: jax.Array) -> jax.Array:
            rotated = kronecker.rotate(block.factors, layer)
            return kronecker.unrotate(block.factors, rotated * values.astype(layer.dtype))

        q = history.add_y(vector, -weights)
        values = algebra.scale(state.scale, _eigenvalues(state, jnp.any(history.rho > 0)))
        layers = list(map(precondition, to_layers(q, self.layout), state.blocks, values))
        r = from_layers(layers, q, self.layout)
        return r, history.products(r)[1]


def _refresh_period(blocks: list[Block]) -> int:
    """Pairs between two refreshes: more for long axes, whose eigenvectors cost more."""
    longest = max((len(factor.gram) for b in blocks for factor in b.factors if factor), default=0)
    return min(max(_SHORTEST_PERIOD, longest // 8), _LONGEST_PERIOD)


def _refresh(block: Block) -> Block:
    old, squares = block.factors, (block.s_squares, block.y_squares)
    new = Factors(*kronecker.rebase(old, kronecker.eigenvectors))
    return Block(new, *(kronecker.carry_variance(old, new, x) for x in squares))


def _eigenvalues(state: FittedState, has_pairs: jax.Array | bool) -> list[jax.Array]:
    """Those of P, which is the identity while it warms up and while the history is empty."""

    def values(block: Block) -> jax.Array:
        floors = state.floors.astype(block.s_squares.dtype)
        squares = block.s_squares, block.y_squares
        # Without a rotation no rounding leaks in, so a variable in its own unit needs no floor.
        is_exact = (squares[0] > 0) & (squares[1] > 0) & (not any(block.factors))
        a, b = (x + jnp.where(is_exact, 0, floors[i]) for i, x in enumerate(squares))
        fitted = jnp.sqrt(a) / jnp.sqrt(b)
        known = has_pairs & (state.absorbed > WARM_UP) & (fitted > 0) & (fitted < jnp.inf)
        return jnp.where(known, fitted, 1)

    return list(map(values, state.blocks))
