"""Safeguards: which pairs may enter the history."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_lbfgs._engine import algebra
from optax_lbfgs._engine.history import Pair


class CautiousTest(NamedTuple):
    """Keeps a pair if s.y > threshold s.s (the thesis's eq. 4.10) and s.y > cosine |s| |y|.

    The first bound has the units of the loss. The second does not depend on its scale.
    """

    threshold: ArrayLike
    cosine: ArrayLike

    def review(self, pair: Pair) -> tuple[Pair, jax.Array]:
        absolute = algebra.setting(self.threshold, pair.sy) * pair.ss
        relative = algebra.setting(self.cosine, pair.sy) * jnp.sqrt(pair.ss) * jnp.sqrt(pair.yy)
        return pair, pair.sy > jnp.maximum(absolute, relative)
