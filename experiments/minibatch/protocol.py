"""The rules of the race. docs/results/training.md states them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from experiments.minibatch.trials import Ending
from experiments.tuning import rate_at

# Maps a rate, a schedule's length and a seed to a run's ending.
Train = Callable[[float, int, int], Ending]

# For each workload and batch size, the steps that Adam gets.
COURSES = {
    "mlp-mnist": {64: 4000, 1024: 1000},
    "autoencoder-mnist": {64: 4000, 1024: 1000},
    "transformer-text": {8: 2000, 48: 600},
    "cnn-cifar10": {32: 2000, 256: 600},
    "lin-mnist": {64: 4000, 1024: 1000},
    "mlp-tumours": {64: 4000},
    "embedding-words": {128: 4000},
}
LARGE_COURSES = {"large-transformer-text": {8: 400}}  # Only raced if named.
LARGE_STRIDE = 16  # Their loss is that of one example in so many: all would cost another run.
BASELINE, OURS = "adamw", "whitened_lbfgs"
VARIANTS = (OURS, "no-pairs", "history")
CONTESTANTS: dict[str, tuple[str, dict[str, Any]]] = {
    BASELINE: ("adamw", {}),
    OURS: ("whitened_lbfgs", {}),
    "no-pairs": ("whitened_lbfgs", {"update_frequency": 10_000_000}),
    "history": ("whitened_lbfgs", {"history_size": 2}),
    "soap": ("soap", {}),
    "soap-50": ("soap", {"update_frequency": 50}),
    "muon": ("muon", {}),
    "shampoo": ("shampoo", {}),
    "kfac": ("kfac", {}),
    "sgdm": ("sgdm", {}),
    "stochastic_lbfgs": ("stochastic_lbfgs", {"update_frequency": 100}),
}

_SHORTEST, _LONGEST = -8, 2  # Rungs: a sixteenth of Adam's steps, and twice them.


class Arrival(NamedTuple):
    """The shortest schedule that ends at a target, or infinity, and the run just past it."""

    steps: float
    rung: int
    ending: Ending


def arrival(train: Train, rate: float, budget: int, seed: int, target: float, rung: int) -> Arrival:
    """Tries lengths a factor of root two apart, from `rung`, and interpolates in logarithms."""

    def run(rung: int) -> Ending:
        return train(rate, max(1, round(budget * 2 ** (rung / 2))), seed)

    while run(rung).loss > target:
        if rung >= _LONGEST:
            return Arrival(math.inf, rung, run(rung))
        rung += 1
    while rung > _SHORTEST and run(rung - 1).loss <= target:
        rung -= 1
    place, reached = float(rung), max(run(rung).loss, 1e-30)
    if rung > _SHORTEST:
        place -= math.log(target / reached) / math.log(run(rung - 1).loss / reached)
    return Arrival(budget * 2 ** (place / 2), rung, run(rung))


def around(train: Train, best: int, steps: int) -> list[float]:
    """The losses at the seven rates within tenfold of the best."""
    return [train(rate_at(place), steps, 0).loss for place in range(best - 3, best + 4)]


def good_rates(losses: list[float], standard: list[float]) -> int:
    """How many of the losses are within a quarter of the standard's lowest."""
    return sum(loss <= 1.25 * min(standard) for loss in losses)
