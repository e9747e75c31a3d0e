"""The textbook initial matrix: a multiple of the identity."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_lbfgs._lbfgs.history import History, Pair
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree


class ScalarState(NamedTuple):
    """H0 = scale I, and the products `yy[i, j]` = y_i . y_j of the history's slots."""

    scale: jax.Array
    yy: jax.Array


class ScalarMatrix(NamedTuple):
    """H0 = (s.y / y.y) I from the newest pair (the thesis's eq. 3.5), and I before it.

    Without `rescale` it is always I.
    """

    rescale: bool = True

    @property
    def gathers(self) -> bool:
        return False

    def init(self, params: Tree, history: History) -> ScalarState:
        return ScalarState(jnp.ones((), history.sy.dtype), jnp.zeros_like(history.sy))

    def absorb(self, state: ScalarState, pair: Pair, slot: jax.Array, yy: jax.Array) -> ScalarState:
        new = jnp.arange(len(yy), dtype=slot.dtype) == slot
        row = jnp.where(new, pair.yy, yy)
        yy = jnp.where(new[:, None], row[None], jnp.where(new[None], row[:, None], state.yy))
        return ScalarState(jnp.where(self.rescale, pair.sy / pair.yy, 1), yy)

    def apply(
        self, state: ScalarState, history: History, vector: Tree, yv: jax.Array, weights: jax.Array
    ) -> tuple[Tree, jax.Array]:
        # Y^T r does not read r, so r is never stored: it fuses into the direction's one pass.
        yq = yv - jnp.sum(state.yy * weights[None], 1)
        return algebra.scale(state.scale, history.add_y(vector, -weights)), state.scale * yq
