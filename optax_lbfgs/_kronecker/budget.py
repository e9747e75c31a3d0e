"""Which axes are worth rotating, from when, and how often renewed, given what the loss costs.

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
# Halving the period saves about a twelfth of the steps, which repays so much of each for `eigh`.
_REFRESH_SHARE = 0.14
_SHORTEST_PERIOD, _UNPRICED_PERIOD, _LONGEST_PERIOD = 2, 8, 32


class Plan(NamedTuple):
    """Axes longer than `longest` wait for `delay` pairs or, if that is None, for good.

    `periods` are the pairs between two refreshes, while they wait and afterwards.
    """

    longest: float
    delay: float | None
    periods: tuple[int, int]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Budget:
    """The cost of the loss and its gradient. If that is not known, nothing waits."""

    loss: Cost | None = None

    @property
    def is_grid(self) -> bool:
        """A loss without a matrix product has no layers: its matrices are images or grids."""
        return self.loss is not None and not self.loss.has_products

    def plan(self, weights: int, axes: list[tuple[int, int]]) -> Plan:
        """For axes given by their length and by their layer's size."""

        def flops(longest: float) -> float:
            """A Gram matrix, four rotations, and a share of the eigenvectors."""
            return sum(10 * n * size + _eigh_flops(n) // 10 for n, size in axes if n <= longest)

        def period(longest: float, step: float) -> int:
            cost = sum(_eigh_flops(n) for n, _ in axes if n <= longest)
            return _period(cost / (_REFRESH_SHARE * (step + flops(longest)) or 1))

        if self.loss is None:
            usual = _period(max([_UNPRICED_PERIOD, *(n / 8 for n, _ in axes)]))
            return Plan(math.inf, 0, (usual, usual))
        step = self.loss.flops + _HISTORY * weights
        longest = max([_ALWAYS, *(n for n, _ in axes if flops(n) <= _SHARE * step)])
        periods = period(longest, step), period(math.inf, step)
        if self.is_grid:
            return Plan(longest, None, periods)
        return Plan(longest, _PATIENCE * _coarse(flops(math.inf) / step or 1), periods)


def _eigh_flops(length: int) -> int:
    return 10 * length**3 + 4000 * length**2


def _period(wanted: float) -> int:
    return int(_coarse(min(max(wanted, _SHORTEST_PERIOD), _LONGEST_PERIOD)))


def _coarse(x: float) -> float:
    """The nearest power of two, so that a loss in chunks gets the plan of a whole one."""
    return 2.0 ** round(math.log2(x))
