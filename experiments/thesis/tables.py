"""The runs behind each row of the thesis's tables. A row's result is the best of its runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from experiments.optimizers import OPTIMIZERS
from experiments.thesis import published
from experiments.thesis.grids import rates_around
from experiments.training.records import Plan
from experiments.workloads import Problem

_FEWEST_WINDOWS, _SHORTEST_WINDOW = 20, 100
# Appendix B has no rate for cLBFGS, which is unstable at oLBFGS's.
_UNPUBLISHED = {"cautious_lbfgs": {"learning_rate": 0.1} | published.THRESHOLD}


class Scale(NamedTuple):
    """How much of the thesis's work to do.

    Attributes:
        steps: Of each run.
        batch_size: Likewise.
        neighbours: The rates tried on each side of appendix B's, to begin with.
        frequencies: The rows of Tables 6.1, 6.2 and 6.4 to run. None is all of them.
        folded: Whether Shampoo folds its leaves as the thesis's did.
        seed: Of every run.
        is_narrowed: Whether the network is. Appendix B's rates do not suit it, so each grid
            starts at its optimizer's usual rate, and Table 6.6 has grids too.
    """

    steps: int
    batch_size: int
    neighbours: int
    frequencies: Sequence[int] | None
    folded: bool
    seed: int
    is_narrowed: bool = False

    def departures(self, problem: Problem, plans: Sequence[Plan]) -> list[str]:
        """Each way in which these plans fall short of the thesis's."""
        full, notes = problem.workload, []
        if (self.steps, self.batch_size) != (full.steps, full.batch_size):
            notes.append(f"reduced scale: {self.steps:,} steps of batch {self.batch_size:,}")
        if problem.narrowing > 1:
            notes.append(f"1/{problem.narrowing} width")
        if problem.data.is_subset:
            notes.append(f"a subset of {problem.size:,} examples")
        if self.frequencies:
            notes.append(f"update frequencies narrowed to {sorted(self.frequencies)}")
        if not self.folded and any(plan.optimizer == "shampoo" for plan in plans):
            has_rate = problem.name in published.UNFOLDED
            notes.append("Shampoo unfolded, at its own rate" if has_rate else "Shampoo unfolded")
        return notes

    def window(self, usual: int) -> int:
        """Appendix B's update frequency, or the longest of Table 6.1 that the budget allows."""
        room = max(self.steps // _FEWEST_WINDOWS, _SHORTEST_WINDOW)
        return min(usual, max(length for length in published.OBJECTIVES["6.1"] if length <= room))


def rows(table: str, workload: str, scale: Scale) -> dict[Any, list[Plan]]:
    """The plans of each row."""

    def plan(name: str, **changes: Any) -> Plan:
        options: dict[str, Any] = (published.SETTINGS[workload] | _UNPUBLISHED)[name] | changes
        if "update_frequency" in options.keys() - changes.keys():
            options["update_frequency"] = scale.window(options["update_frequency"])
        if name == "shampoo":
            options |= published.FOLDED if scale.folded else published.UNFOLDED.get(workload, {})
        if scale.is_narrowed:
            options["learning_rate"] = OPTIMIZERS[name].rate
        has_grid = table != "6.6" or scale.is_narrowed
        rates = rates_around(options.pop("learning_rate"), scale.neighbours * has_grid)
        return Plan(name, rates, options, scale.steps, scale.batch_size, scale.seed)

    def by_frequency(name: str, **changes: Any) -> dict[Any, list[Plan]]:
        every = published.OBJECTIVES[table]
        chosen = (f for f in every if not scale.frequencies or f in scale.frequencies)
        return {f: [plan(name, update_frequency=f, **changes)] for f in chosen}

    def all_of(other: str) -> list[Plan]:
        return [plan for row in rows(other, workload, scale).values() for plan in row]

    match table:
        case "6.1":
            return by_frequency("stochastic_lbfgs")
        case "6.2":
            return by_frequency("stochastic_lbfgs", momentum=0.0)
        case "6.3":
            return {"with momentum": all_of("6.1"), "without": all_of("6.2")}
        case "6.4":
            return by_frequency("shampoo")
        case _:
            return {name: [plan(name)] for name in published.OBJECTIVES[table]}
