"""Gains that lift a layer's rows and columns whose gradients are small only by their units.

Rare is not small. The gradient of a rare word is large when it comes, so each row is judged by
its running peak, and not by its mean.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_lbfgs._tree import algebra

FLOOR = 0.1  # A peak is lifted to this share of the mean peak.
DECAY = 0.999  # Of a peak, at each step on which its row's gradient is not zero.


class Peaks(NamedTuple):
    """Of each row's and each column's mean square, relative to the layer's. Zero until seen."""

    rows: jax.Array
    columns: jax.Array

    @classmethod
    def none(cls, layer: jax.Array) -> "Peaks":
        """Before any gradient."""
        return cls(*(jnp.zeros(length, layer.real.dtype) for length in layer.shape))

    def after(self, gradient: jax.Array, eps: jax.Array) -> "Peaks":
        """With this gradient seen. Its columns are judged once its rows are lifted."""
        squares = algebra.squares(gradient)
        rows = _raised(self.rows, squares.mean(1), eps)
        lifted = algebra.matmul(_squared_gains(rows) / len(rows), squares)
        return Peaks(rows, _raised(self.columns, lifted, eps))

    def lift(self, layer: jax.Array) -> jax.Array:
        """The layer, times the gains."""
        rows, columns = (jnp.sqrt(_squared_gains(x)).astype(layer.dtype) for x in self)
        return rows[:, None] * layer * columns[None]


def _raised(peaks: jax.Array, squares: jax.Array, eps: jax.Array) -> jax.Array:
    floor = algebra.setting(eps, squares) ** 2
    shares = (squares + floor) / (squares.mean() + floor)
    return jnp.where((squares > 0) & (shares < jnp.inf), jnp.maximum(DECAY * peaks, shares), peaks)


def _squared_gains(peaks: jax.Array) -> jax.Array:
    return jnp.where(peaks > 0, jnp.clip(FLOOR * peaks.mean() / peaks, 1, 1e24), 1)
