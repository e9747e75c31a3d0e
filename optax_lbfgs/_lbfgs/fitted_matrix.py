"""An initial matrix that is fitted to the pairs. docs/algorithms.md has the formulas."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs import _checks as checks
from optax_lbfgs._kronecker import factors as kronecker
from optax_lbfgs._kronecker.budget import Budget
from optax_lbfgs._kronecker.layers import from_layers, is_network, layer_factors, to_layers
from optax_lbfgs._kronecker.layout import Layout
from optax_lbfgs._lbfgs.block import Block, Factors
from optax_lbfgs._lbfgs.diagonal import Diagonal
from optax_lbfgs._lbfgs.history import History, Pair
from optax_lbfgs._lbfgs.scalar_matrix import ScalarMatrix, ScalarState
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree, squares

WARM_UP = 8  # Pairs seen before P leaves the identity.
_FLOOR = 1e-12  # Relative to the mean square entry, for directions that no pair has touched.
DECAY = 0.93
# The pairs that the squares remember at first, when the Hessian changes fastest.
_FIRST_SPAN, _SPAN_PER_PAIR = 3.5, 0.05
_TIE, _TIE_DECAY = 1e-4, 0.5  # See `in_eigenbases`.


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

    def guessed(self, entries: list[jax.Array]) -> "FittedState":
        """With this diagonal, which is trusted as one that many pairs have shown."""
        absorbed = jnp.full_like(self.absorbed, checks.MAX_COUNT)
        return self._replace(blocks=Diagonal.guessed(entries), absorbed=absorbed)


# Keeps some of a block's factors, and puts None for the others.
Pick = Callable[[Block], Factors]


class _Axes(NamedTuple):
    """The cheap axes are up to `longest` long. `is_awake` says if the others, if any, are used."""

    longest: float
    is_awake: jax.Array | None
    period: jax.Array | int

    @classmethod
    def of(cls, state: FittedState, budget: Budget) -> "_Axes":
        grams = [(x.gram, b.s_squares.size) for b in state.blocks for x in b.factors if x]
        weights = sum(block.s_squares.size for block in state.blocks)
        longest, delay, periods = budget.plan(weights, [(len(gram), size) for gram, size in grams])
        if not (dear := [gram for gram, _ in grams if len(gram) > longest]):
            return cls(longest, None, periods[0])
        # Once begun they go on, also in a run that is resumed on another loss.
        is_awake = jnp.stack([jnp.diagonal(gram).real.sum() > 0 for gram in dear]).any()
        if delay is not None:
            is_awake |= state.absorbed // periods[1] >= round(delay / periods[1])
        return cls(longest, is_awake, jnp.where(is_awake, periods[1], periods[0]).astype(jnp.int32))

    def run(self, change: Callable[[Pick, Tree], Tree], carry: Tree) -> Tree:
        """`change` along the cheap axes, and then along the others if they are awake."""

        def pick(is_cheap: bool, block: Block) -> Factors:
            is_kept = [x and (len(x.gram) <= self.longest) == is_cheap for x in block.factors]
            return Factors(*(x if k else None for x, k in zip(block.factors, is_kept, strict=True)))

        carry = change(functools.partial(pick, True), carry)
        if self.is_awake is None:
            return carry
        return algebra.when(
            self.is_awake, lambda x: change(functools.partial(pick, False), x), carry
        )

    def turned(self, turn: Any, blocks: list[Block], layers: list[jax.Array]) -> list[jax.Array]:
        """The layers, each rotated or unrotated."""
        return self.run(lambda pick, x: list(map(turn, map(pick, blocks), x)), layers)


class FittedMatrix(NamedTuple):
    """Per layer, P(G) = U [(U^T G V) sqrt(A / B)] V^T.

    A tree with no matrix in it gets the scalar H0 or, with `diagonal`, P = sqrt(A / B) entry by
    entry. That is right in any units, but wants a line search. Without `kronecker`, any tree is
    treated so. With a `budget`, which a line search sets, axes that are dear beside the loss wait.
    """

    diagonal: bool = False
    kronecker: bool = True
    layout: Layout = Layout()
    budget: Budget = Budget()

    @property
    def gathers(self) -> bool:
        return True

    def init(self, params: Tree, history: History) -> FittedState:
        scalar, leaves = ScalarMatrix().init(params, history), jax.tree.leaves(params)
        blocks: Any = jnp.zeros((), bool)
        if self.kronecker and is_network(params):
            blocks = _empty_blocks(params, self.layout)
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
            diagonal = state.blocks.absorb(pair, state.absorbed)
            y = algebra.scale(jax.lax.rsqrt(pair.sy), pair.y)
            return state._replace(
                scale=1 / algebra.dot(y, diagonal.times(y), pair.sy),
                blocks=diagonal,
                absorbed=optax.safe_increment(state.absorbed),
            )
        if not isinstance(state.blocks, list):
            scalar = ScalarMatrix().absorb(ScalarState(state.scale, state.yy), pair, slot, yy)
            return state._replace(**scalar._asdict())
        # With s.y = 1, a long step and a short one teach as much.
        s, y = (to_layers(algebra.scale(pair.sy**-0.5, x), self.layout) for x in (pair.s, pair.y))
        checks.same_layers([x.shape for x in y], [x.y_squares.shape for x in state.blocks])
        axes, age = _Axes.of(state, self.budget), state.absorbed.astype(pair.sy.dtype)

        def accumulate(pick: Pick, blocks: list[Block]) -> list[Block]:
            pairs = zip(blocks, y, strict=True)
            return [b.renewed(kronecker.accumulate(pick(b), matrix, DECAY)) for b, matrix in pairs]

        def refresh(pick: Pick, blocks: list[Block]) -> list[Block]:
            old = list(map(pick, blocks))
            new = kronecker.in_eigenbases(old, _TIE * _TIE_DECAY**age)
            return list(map(Block.refreshed, blocks, old, new))

        blocks, due = axes.run(accumulate, state.blocks), state.absorbed % axes.period == 1
        blocks = algebra.when(due, functools.partial(axes.run, refresh), blocks)

        # Pairs from a loss without a price may be noisy.
        span = _FIRST_SPAN + _SPAN_PER_PAIR * age if self.budget.loss else jnp.inf
        decay = jnp.minimum(1 - 1 / span, algebra.setting(DECAY, age))
        s, y = (axes.turned(kronecker.rotate, blocks, x) for x in (s, y))
        blocks = [Block.measured(*row, decay) for row in zip(blocks, s, y, strict=True)]
        mean_squares = jnp.stack([pair.ss, pair.yy]) / pair.sy / sum(layer.size for layer in y)
        floors = decay * state.floors + _FLOOR * mean_squares
        values = [b.eigenvalues(floors, state.absorbed >= WARM_UP, self.budget) for b in blocks]
        return state._replace(
            scale=1 / algebra.dot(values, list(map(squares, y)), pair.sy),
            blocks=blocks,
            floors=floors,
            absorbed=optax.safe_increment(state.absorbed),
        )

    def apply(
        self, state: FittedState, history: History, vector: Tree, yv: jax.Array, weights: jax.Array
    ) -> tuple[Tree, jax.Array]:
        if isinstance(state.blocks, Diagonal):
            r = algebra.scale(state.scale, state.blocks.times(history.add_y(vector, -weights)))
            return history.with_y_products(r)
        if not isinstance(state.blocks, list):
            scalar = ScalarState(state.scale, state.yy)
            return ScalarMatrix().apply(scalar, history, vector, yv, weights)
        axes, q = _Axes.of(state, self.budget), history.add_y(vector, -weights)
        is_warm = jnp.any(history.rho > 0) & (state.absorbed > WARM_UP)
        values = [block.eigenvalues(state.floors, is_warm, self.budget) for block in state.blocks]
        values = algebra.scale(state.scale, values)
        layers = axes.turned(kronecker.rotate, state.blocks, to_layers(q, self.layout))
        layers = [layer * x.astype(layer.dtype) for layer, x in zip(layers, values, strict=True)]
        layers = axes.turned(kronecker.unrotate, state.blocks, layers)
        return history.with_y_products(from_layers(layers, q, self.layout))


@jax.jit  # Outside `jit`, each of its operations would compile apart.
def _empty_blocks(params: Tree, layout: Layout) -> list[Block]:
    def block(matrix: jax.Array) -> Block:
        factors = Factors(*layer_factors(matrix))
        return Block(factors, *(jnp.zeros(matrix.shape, matrix.real.dtype) for _ in "sy"))

    return list(map(block, to_layers(params, layout)))
