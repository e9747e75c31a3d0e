"""What the Kronecker initial matrix knows of one layer. docs/algorithms.md has the formulas."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_lbfgs._kronecker import factors as kronecker
from optax_lbfgs._kronecker.layers import layer_factors
from optax_lbfgs._tree import algebra

_MOST_LIFT = 10
_CLEAR = 30  # How far above its floor y must be for any lift.


class Factors(NamedTuple):
    """The factors of a matrix's rows and columns."""

    left: kronecker.Factor | None
    right: kronecker.Factor | None


class Block(NamedTuple):
    """One layer's factors, and the running squares of s and y in their eigenbases."""

    factors: Factors
    s_squares: jax.Array
    y_squares: jax.Array

    @classmethod
    def empty(cls, layer: jax.Array) -> "Block":
        """Before any pair."""
        squares = (jnp.zeros(layer.shape, layer.real.dtype) for _ in "sy")
        return cls(Factors(*layer_factors(layer)), *squares)

    def renewed(self, factors: kronecker.Axes) -> "Block":
        """With those of these factors that are not None."""
        both = zip(factors, self.factors, strict=True)
        return self._replace(factors=Factors(*(new or old for new, old in both)))

    def refreshed(self, old: kronecker.Axes, new: kronecker.Axes) -> "Block":
        """With these factors in new bases, and the squares carried over."""
        squares = (kronecker.carry_variance(old, new, x) for x in (self.s_squares, self.y_squares))
        return Block(self.renewed(new).factors, *squares)

    def eigenvalues(self, floors: jax.Array) -> jax.Array:
        """D. Where the pairs have gained less than their share, it is above sqrt(A / B)."""
        floors, squares = floors.astype(self.s_squares.dtype), (self.s_squares, self.y_squares)
        # Without a rotation no rounding leaks in, so a variable in its own unit needs no floor.
        is_exact = (squares[0] > 0) & (squares[1] > 0) & (not any(self.factors))
        a, b = (jnp.sqrt(x + jnp.where(is_exact, 0, floors[i])) for i, x in enumerate(squares))
        fitted = a / b
        if any(self.factors):
            shares = jnp.sqrt(a * b)
            usual = jnp.sqrt(jnp.sum(shares**3) / jnp.sum(shares))
            # Near its floor y is rounding, and a lift would send weights that do nothing adrift.
            most = jnp.clip(b / (_CLEAR * jnp.sqrt(floors[1])), 1, _MOST_LIFT)
            fitted *= jnp.minimum(usual / shares, most)
        return jnp.where((fitted > 0) & (fitted < jnp.inf), fitted, 1)

    def measured(
        self, s: jax.Array, y: jax.Array, decay: jax.Array, floors: jax.Array
    ) -> tuple[tuple[jax.Array, jax.Array], jax.Array, list[jax.Array]]:
        """The squares with a rotated pair in them, its y.Dy, and its y for each side's factor.

        Each side sees what the other has whitened, as in KL-Shampoo.
        """
        a, b = (
            decay.astype(old.dtype) * old + algebra.squares(new)
            for old, new in ((self.s_squares, s), (self.y_squares, y))
        )
        values = Block(self.factors, a, b).eigenvalues(floors)
        means = (jnp.log(values).mean(axis, keepdims=True) for axis in range(2))
        seen = [y * jnp.exp((x - x.mean()) / 2).astype(y.dtype) for x in means]
        return (a, b), jnp.sum(values * algebra.squares(y)).astype(decay.dtype), seen

    def accumulated(self, factors: Factors, seen: list[jax.Array], decay: jax.Array) -> "Block":
        """With each of these factors' Gram matrices given its own rotated y."""
        sides = zip(([factors.left, None], [None, factors.right]), seen, strict=True)
        left, right = (kronecker.accumulate(x, kronecker.unrotate(x, y), decay) for x, y in sides)
        return self.renewed([left[0], right[1]])
