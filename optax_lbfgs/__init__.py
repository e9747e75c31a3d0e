"""Quasi-Newton optimizers for JAX, as pure, jittable Optax transformations."""

from optax_lbfgs import parts
from optax_lbfgs._diagnostics import Diagnostics, diagnostics
from optax_lbfgs._optimizers.averaged import momentum_lbfgs, sqn
from optax_lbfgs._optimizers.kronecker import shampoo, soap, whitened_lbfgs
from optax_lbfgs._optimizers.line_search import bfgs, lbfgs, nonlinear_cg
from optax_lbfgs._optimizers.sampling import (
    newton_cg,
    progressive_lbfgs,
    progressive_sgd,
    svrg_lbfgs,
)
from optax_lbfgs._optimizers.thesis import (
    cautious_lbfgs,
    online_lbfgs,
    scale_by_stochastic_lbfgs,
    stochastic_lbfgs,
)
from optax_lbfgs._search.transformation import new_objective
from optax_lbfgs._sharding import state_shardings
from optax_lbfgs._solve.minimize import minimize
from optax_lbfgs._solve.result import Result, Status

__all__ = [
    "Diagnostics",
    "Result",
    "Status",
    "bfgs",
    "cautious_lbfgs",
    "diagnostics",
    "lbfgs",
    "minimize",
    "momentum_lbfgs",
    "new_objective",
    "newton_cg",
    "nonlinear_cg",
    "online_lbfgs",
    "parts",
    "progressive_lbfgs",
    "progressive_sgd",
    "scale_by_stochastic_lbfgs",
    "shampoo",
    "soap",
    "sqn",
    "state_shardings",
    "stochastic_lbfgs",
    "svrg_lbfgs",
    "whitened_lbfgs",
]
