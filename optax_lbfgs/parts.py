"""The parts of the limited-memory engine, to combine or to add to. See docs/parts.md."""

from optax_lbfgs._engine.call import Call
from optax_lbfgs._engine.history import Pair
from optax_lbfgs._engine.interfaces import (
    Estimate,
    InitialMatrix,
    Momentum,
    PairSource,
    Point,
    Safeguard,
)
from optax_lbfgs._engine.transformation import scale_by_parts
from optax_lbfgs._parts.averages import HessianProduct, WindowMeans
from optax_lbfgs._parts.fitted_matrix import FittedMatrix
from optax_lbfgs._parts.momentum import Average, HeavyBall, Nesterov
from optax_lbfgs._parts.safeguards import (
    BoundedCurvature,
    CautiousTest,
    HessianModification,
    LimitedGrowth,
    PowellDamping,
    RelativeDamping,
)
from optax_lbfgs._parts.scalar_matrix import ScalarMatrix
from optax_lbfgs._parts.sources import ConsecutiveSteps, HighestCurvature, RawGradients, SameBatch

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
