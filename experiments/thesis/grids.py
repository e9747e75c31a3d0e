"""The search behind one row of a table: a grid of rates that grows until its best is inside."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from experiments.training import search
from experiments.training.records import Curve, Plan
from experiments.workloads import Problem

_MOST_ADDED = 6


def rates_around(rate: float, neighbours: int) -> list[float | None]:
    """Neighbours in the series 1, 2.5, 5, 10, 25, ..., from which all of appendix B's are."""
    middle = round(3 * math.log10(rate))
    places = (divmod(middle + offset, 3) for offset in range(-neighbours, neighbours + 1))
    return [float(f"{(1, 2.5, 5)[digit]}e{decade}") for decade, digit in places]


class Best(NamedTuple):
    """The best of `rates`, and its curve for each seed, from the lowest final objective up."""

    rate: float
    rates: list[float]
    curves: list[Curve]

    @property
    def median(self) -> Curve:
        """The middle run, or the worse of two."""
        return self.curves[len(self.curves) // 2]

    @property
    def on_edge(self) -> bool:
        return len(self.rates) > 1 and self.rate in (self.rates[0], self.rates[-1])


def best(problem: Problem, plans: Sequence[Plan], seeds: int, root: Path, devices: int) -> Best:
    """The lowest median over `seeds` seeds, counted from the plans' own, of any plan and rate."""

    def widened(plan: Plan) -> Best:
        curves: dict[Any, list[Curve]] = {}
        for _ in range(_MOST_ADDED + 1):
            seeded = [dataclasses.replace(plan, seed=plan.seed + i) for i in range(seeds)]
            for trial in search.search(problem, seeded, root, devices):
                curves.setdefault(trial.rate, []).append(trial.curve)
            rates = sorted(curves)
            each = (Best(rate, rates, sorted(curves[rate], key=_final)) for rate in rates)
            # In a tie of diverged runs the lowest rate wins, so the grid grows downwards.
            found = min(each, key=_median)
            if not found.on_edge:
                break
            beyond = rates_around(found.rate, 1)[0 if found.rate == rates[0] else -1]
            plan = dataclasses.replace(plan, rates=[beyond])
        return found

    return min(map(widened, plans), key=_median)


def _final(curve: Curve) -> float:
    return curve.final


def _median(found: Best) -> float:
    return found.median.final
