"""What defines a run, and what comes of it. Both are stored as JSON."""

import dataclasses
import math
from typing import Any

_EXPLOSION = 1e6


@dataclasses.dataclass(frozen=True)
class Plan:
    """Runs that differ only in their learning rate. Several go side by side under `vmap`.

    Attributes:
        optimizer: A name in `experiments.optimizers`.
        rates: The peaks of the cosine schedule, or one None for a method that has no rate.
        options: The optimizer's other settings.
        steps: The budget.
        batch_size: For a method that chooses its own samples, what a step of the budget is worth.
        seed: Of the weights, the batches, and all that the loss draws.
    """

    optimizer: str
    rates: list[float | None]
    options: dict[str, Any]
    steps: int
    batch_size: int
    seed: int = 0


@dataclasses.dataclass
class Curve:
    """One run. It has diverged, and ends with None, once its objective is NaN or a million
    times its first.

    Attributes:
        steps: Where it was evaluated.
        seconds: In compiled steps alone. Runs that went side by side share their time equally.
        passes: The examples evaluated, over the size of the training set.
        objectives: The training objective.
        held_out: The final `loss` and `accuracy` on held-out examples, where there are such.
        counts: The optimizer's final diagnostics.
    """

    steps: list[int] = dataclasses.field(default_factory=list)
    seconds: list[float] = dataclasses.field(default_factory=list)
    passes: list[float] = dataclasses.field(default_factory=list)
    objectives: list[float | None] = dataclasses.field(default_factory=list)
    held_out: dict[str, float] = dataclasses.field(default_factory=dict)
    counts: dict[str, int] = dataclasses.field(default_factory=dict)

    @property
    def diverged(self) -> bool:
        return bool(self.objectives) and self.objectives[-1] is None

    @property
    def final(self) -> float:
        """The last objective, or infinity."""
        return math.inf if (last := self.objectives[-1]) is None else last

    def summary(self) -> dict[str, Any]:
        """How it ended."""
        ends = {name: getattr(self, name)[-1] for name in ("steps", "passes", "seconds")}
        held_out = {f"held_out_{name}": value for name, value in self.held_out.items()}
        result = {"final_objective": self.objectives[-1], "diverged": self.diverged}
        return result | ends | held_out | self.counts

    def add(self, steps: int, seconds: float, passes: float, objective: float) -> None:
        """Adds a point, unless the run has diverged."""
        if not self.diverged:
            limit = _EXPLOSION * ((self.objectives and self.objectives[0]) or math.inf)
            self.steps.append(steps)
            self.seconds.append(seconds)
            self.passes.append(passes)
            self.objectives.append(objective if objective < limit else None)


@dataclasses.dataclass
class Outcome:
    """A plan's runs so far.

    Attributes:
        curves: One for each rate.
        done: The part of the budget that is spent.
        step_seconds: The time in compiled steps.
        other_seconds: The rest of the loop's time: evaluating, saving, drawing batches.
        compile_seconds: The time to set up and compile, at the last start.
    """

    curves: list[Curve]
    done: int = 0
    step_seconds: float = 0.0
    other_seconds: float = 0.0
    compile_seconds: float = 0.0

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Outcome":
        """The inverse of `dataclasses.asdict`."""
        outcome = cls(**stored)
        outcome.curves = [Curve(**curve) for curve in stored["curves"]]
        return outcome
