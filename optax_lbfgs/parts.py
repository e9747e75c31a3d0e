"""The parts of the limited-memory engine, to combine or to add to. See docs/parts.md."""

from optax_lbfgs._lbfgs.averages import HessianProduct, WindowMeans
from optax_lbfgs._lbfgs.fitted_matrix import FittedMatrix
from optax_lbfgs._lbfgs.history import Pair
from optax_lbfgs._lbfgs.interfaces import (
    Estimate,
    InitialMatrix,
    Momentum,
    PairSource,
    Point,
    Safeguard,
)
from optax_lbfgs._lbfgs.momentum import Average, HeavyBall, Nesterov
from optax_lbfgs._lbfgs.safeguards import (
    BoundedCurvature,
    CautiousTest,
    HessianModification,
    LimitedGrowth,
    PowellDamping,
    RelativeDamping,
)
from optax_lbfgs._lbfgs.scalar_matrix import ScalarMatrix
from optax_lbfgs._lbfgs.sources import ConsecutiveSteps, RawGradients, SameBatch
from optax_lbfgs._lbfgs.transformation import scale_by_parts
from optax_lbfgs._methods.stochastic_lbfgs import HighestCurvature
from optax_lbfgs._tree.call import Call

__all__ = [
    "Average",
    "BoundedCurvature",
    "Call",
    "CautiousTest",
    "ConsecutiveSteps",
    "Estimate",
    "FittedMatrix",
    "HeavyBall",
    "HessianModification",
    "HessianProduct",
    "HighestCurvature",
    "InitialMatrix",
    "LimitedGrowth",
    "Momentum",
    "Nesterov",
    "Pair",
    "PairSource",
    "Point",
    "PowellDamping",
    "RawGradients",
    "RelativeDamping",
    "Safeguard",
    "SameBatch",
    "ScalarMatrix",
    "WindowMeans",
    "scale_by_parts",
]
