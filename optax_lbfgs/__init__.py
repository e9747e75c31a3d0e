"""Quasi-Newton optimizers for JAX, as pure, jittable Optax transformations."""

from optax_lbfgs._diagnostics import Diagnostics, diagnostics
from optax_lbfgs._optimizers.thesis import (
    cautious_lbfgs,
    online_lbfgs,
    scale_by_stochastic_lbfgs,
    stochastic_lbfgs,
)
from optax_lbfgs._sharding import state_shardings

__all__ = [
    "Diagnostics",
    "cautious_lbfgs",
    "diagnostics",
    "online_lbfgs",
    "scale_by_stochastic_lbfgs",
    "state_shardings",
    "stochastic_lbfgs",
]
