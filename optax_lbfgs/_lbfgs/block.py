"""What the Kronecker initial matrix knows of one layer."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_lbfgs._kronecker import factors as kronecker
from optax_lbfgs._kronecker.budget import Budget
from optax_lbfgs._lbfgs.diagonal import shrunk
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import squares

_GRID_SHRINKAGE = 2  # On a grid most entries of P differ only by chance.


class Factors(NamedTuple):
    """The factors of a matrix's rows and columns."""

    left: kronecker.Factor | None
    right: kronecker.Factor | None


class Block(NamedTuple):
    """One layer's factors, and the running squares of s and y in their eigenbases."""

    factors: Factors
    s_squares: jax.Array
    y_squares: jax.Array

    def renewed(self, factors: kronecker.Axes) -> "Block":
        """With those of these factors that are not None."""
        both = zip(factors, self.factors, strict=True)
        return self._replace(factors=Factors(*(new or old for new, old in both)))

    def refreshed(self, old: kronecker.Axes, new: kronecker.Axes) -> "Block":
        """With these factors in new bases, and the squares carried over."""
        carried = (kronecker.carry_variance(old, new, x) for x in (self.s_squares, self.y_squares))
        return Block(self.renewed(new).factors, *carried)

    def measured(self, s: jax.Array, y: jax.Array, decay: jax.Array) -> "Block":
        """With a rotated pair in the squares."""
        both = (self.s_squares, s), (self.y_squares, y)
        return Block(self.factors, *(decay.astype(x.dtype) * x + squares(v) for x, v in both))

    def eigenvalues(self, floors: jax.Array, is_warm: jax.Array, budget: Budget) -> jax.Array:
        """Those of P: sqrt(A / B), or one."""
        a, b, floors = self.s_squares, self.y_squares, floors.astype(self.s_squares.dtype)
        # Without a rotation no rounding leaks in, so a variable in its own unit needs no floor.
        is_exact = (a > 0) & (b > 0) & (not any(self.factors))
        a, b = (x + jnp.where(is_exact, 0, floors[i]) for i, x in enumerate((a, b)))
        fitted = algebra.root_of_ratio(a, b)
        if budget.is_grid:  # The floors' ratio is that of the mean squares.
            fitted = shrunk(fitted, algebra.root_of_ratio(*floors), _GRID_SHRINKAGE)
        return jnp.where(is_warm & (fitted > 0) & (fitted < jnp.inf), fitted, 1)
