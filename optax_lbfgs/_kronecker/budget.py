"""Which axes are worth rotating, and from when, given what the loss costs.

Rotations save the more steps the longer a run is. So those that cost little beside the loss start
at once, and the others once the run has proved long.
"""

import dataclasses
import math
from typing import NamedTuple

import jax

from optax_lbfgs._tree.cost import Cost

_ALWAYS = 32  # An axis of up to this length is rotated, whatever it costs.
_SHARE = 0.3  # Of a step without rotations, that the cheap ones may add.
_PATIENCE = 100  # The pairs to wait for rotations that would double a step's cost.
_HISTORY = 1000  # The flops for each weight that the rest of a step is worth.


class Plan(NamedTuple):
    """Axes longer than `longest` wait for `delay` pairs or, if that is None, for good."""

    longest: float
    delay: float | None


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Budget:
    """The cost of the loss and its gradient. If that is not known, nothing waits."""

    loss: Cost | None = None

    def plan(self, weights: int, axes: list[tuple[int, int]]) -> Plan:
        """For axes given by their length and by their layer's size."""

        def flops(longest: float) -> float:
            """A Gram matrix, four rotations, and a share of the eigenvectors."""
            return sum(10 * n * size + n**3 + 400 * n**2 for n, size in axes if n <= longest)

        if self.loss is None:
            return Plan(math.inf, 0)
        step = self.loss.flops + _HISTORY * weights
        longest = max([_ALWAYS, *(n for n, _ in axes if flops(n) <= _SHARE * step)])
        # A loss without a matrix product has no layers: its matrices are images or grids.
        if not self.loss.has_products:
            return Plan(longest, None)
        # In coarse steps, so that a loss in chunks waits as long as a whole one.
        return Plan(longest, _PATIENCE * 2.0 ** round(math.log2(flops(math.inf) / step or 1)))
