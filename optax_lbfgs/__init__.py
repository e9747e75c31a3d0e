"""Quasi-Newton optimizers for JAX, as pure, jittable Optax transformations."""

from optax_lbfgs import parts
from optax_lbfgs._diagnostics import Diagnostics, diagnostics
from optax_lbfgs._kronecker.layout import LayerAxes
from optax_lbfgs._linesearch.box import Bounds
from optax_lbfgs._linesearch.transformation import new_objective
from optax_lbfgs._methods.bfgs import bfgs
from optax_lbfgs._methods.cautious_lbfgs import cautious_lbfgs
from optax_lbfgs._methods.lbfgs import lbfgs
from optax_lbfgs._methods.momentum_lbfgs import momentum_lbfgs
from optax_lbfgs._methods.newton_cg import newton_cg
from optax_lbfgs._methods.nonlinear_cg import nonlinear_cg
from optax_lbfgs._methods.online_lbfgs import online_lbfgs
from optax_lbfgs._methods.progressive_lbfgs import progressive_lbfgs
from optax_lbfgs._methods.progressive_sgd import progressive_sgd
from optax_lbfgs._methods.shampoo import scale_by_shampoo, shampoo
from optax_lbfgs._methods.soap import scale_by_soap, soap
from optax_lbfgs._methods.sqn import sqn
from optax_lbfgs._methods.stochastic_lbfgs import scale_by_stochastic_lbfgs, stochastic_lbfgs
from optax_lbfgs._methods.svrg_lbfgs import svrg_lbfgs
from optax_lbfgs._methods.whitened_lbfgs import scale_by_whitening, whitened_lbfgs
from optax_lbfgs._minimize.least_squares import least_squares
from optax_lbfgs._minimize.minimize import minimize
from optax_lbfgs._minimize.redraw import sample_by_residual
from optax_lbfgs._minimize.result import Result, Status
from optax_lbfgs._minimize.uncertainty import covariance, standard_errors
from optax_lbfgs._tree.sharding import state_shardings
from optax_lbfgs._upgrade.states import upgrade_state

__all__ = [
    "Bounds",
    "Diagnostics",
    "LayerAxes",
    "Result",
    "Status",
    "bfgs",
    "cautious_lbfgs",
    "covariance",
    "diagnostics",
    "lbfgs",
    "least_squares",
    "minimize",
    "momentum_lbfgs",
    "new_objective",
    "newton_cg",
    "nonlinear_cg",
    "online_lbfgs",
    "parts",
    "progressive_lbfgs",
    "progressive_sgd",
    "sample_by_residual",
    "scale_by_shampoo",
    "scale_by_soap",
    "scale_by_stochastic_lbfgs",
    "scale_by_whitening",
    "shampoo",
    "soap",
    "sqn",
    "standard_errors",
    "state_shardings",
    "stochastic_lbfgs",
    "svrg_lbfgs",
    "upgrade_state",
    "whitened_lbfgs",
]
