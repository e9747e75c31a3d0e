"""The runs behind each row of the thesis's tables. A row's result is the best of its runs."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from experiments.thesis import published
from experiments.training.records import Plan
from experiments.workloads import Problem


class Scale(NamedTuple):
    """How much of the thesis's work to do.

    Attributes:
        steps: Of each run.
        batch_size: Likewise.
        neighbours: The rates tried on each side of appendix B's, in Tables 6.1 to 6.5.
        frequencies: The rows of Tables 6.1, 6.2 and 6.4 to run. None is all of them.
        folded: Whether Shampoo folds its leaves as the thesis's did.
        seed: Of every run.
    """

    steps: int
    batch_size: int
    neighbours: int
    frequencies: Sequence[int] | None
    folded: bool
    seed: int

    def departures(self, problem: Problem, plans: Sequence[Plan]) -> list[str]:
        """Each way in which these plans fall short of the thesis's."""
        full, notes = problem.workload, []
        if (self.steps, self.batch_size) != (full.steps, full.batch_size):
            notes.append(f"reduced scale: {self.steps:,} steps of batch {self.batch_size:,}")
        if problem.data.is_subset:
            notes.append(f"a subset of {problem.size:,} examples")
        if self.frequencies:
            notes.append(f"update frequencies narrowed to {sorted(self.frequencies)}")
        if not self.folded and any(plan.optimizer == "shampoo" for plan in plans):
            has_rate = problem.name in published.UNFOLDED
            notes.append("Shampoo unfolded, at its own rate" if has_rate else "Shampoo unfolded")
        return notes


def rates_around(rate: float, neighbours: int) -> list[float | None]:
    """Neighbours in the series 1, 2.5, 5, 10, 25, ..., from which all of appendix B's are."""
    middle = round(3 * math.log10(rate))
    places = (divmod(middle + offset, 3) for offset in range(-neighbours, neighbours + 1))
    return [float(f"{(1, 2.5, 5)[digit]}e{decade}") for decade, digit in places]


def rows(table: str, workload: str, scale: Scale) -> dict[Any, list[Plan]]:
    """The plans of each row."""

    def plan(name: str, like: str | None = None, **changes: Any) -> Plan:
        options = published.SETTINGS[workload][like or name] | changes
        if name == "shampoo":
            options |= published.FOLDED if scale.folded else published.UNFOLDED.get(workload, {})
        rates = rates_around(options.pop("learning_rate"), scale.neighbours * (table != "6.6"))
        if name == "cautious_lbfgs":
            del options["convex"]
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
        case "6.5":
            return {name: [plan(name, "online_lbfgs")] for name in published.OBJECTIVES[table]}
        case _:
            return {name: [plan(name)] for name in published.OBJECTIVES[table]}
