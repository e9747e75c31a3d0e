"""Races optimizers on one workload, and scores the curves."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from experiments.fits.contestants import BASELINES, CONTESTANTS
from experiments.fits.workloads import Fit

# A loss counts as reached within this share of it, so that a converged run's noise is no target.
_SLACK = 1e-5


class Curve(NamedTuple):
    """One optimizer's run from one seed."""

    steps: list[int]
    seconds: list[float]
    losses: list[float]
    errors: list[float]
    compile_seconds: float

    def seconds_to(self, loss: float) -> float:
        """When it first reached this loss: infinity if never."""
        rows = zip(self.seconds, self.losses, strict=True)
        return next((t for t, value in rows if value <= loss * (1 + _SLACK)), math.inf)

    def error_at(self, seconds: float) -> float:
        """Its error at the last snapshot taken by then."""
        return self.errors[np.searchsorted(self.seconds, seconds, side="right") - 1]


Heat = dict[str, Curve]


def race(fit: Fit, names: Sequence[str], seeds: int, steps: int) -> list[Heat]:
    """One heat per seed. The baselines take `steps` steps, and the rest get optax-10's time."""
    measure = jax.jit(lambda params, examples: (fit.loss(params, examples), fit.error(params)))
    starts = [
        (fit.init(key), fit.draw(other, fit.points))
        for key, other in (jax.random.split(jax.random.key(seed)) for seed in range(seeds))
    ]
    runners, compile_seconds = {}, {}
    for name in dict.fromkeys([*BASELINES, *names]):
        runners[name], began = CONTESTANTS[name](fit.loss), time.perf_counter()
        runners[name](*starts[0], lambda done, _: done > 0)
        compile_seconds[name] = time.perf_counter() - began

    def heat(params: object, examples: object) -> Heat:
        curves: Heat = {}
        for name, run in runners.items():
            if name in BASELINES:
                snapshots = run(params, examples, lambda done, _: done >= steps)
            else:
                snapshots = run(params, examples, lambda _, seconds: seconds >= budget(curves))
            scores = np.array([measure(snapshot.params, examples) for snapshot in snapshots]).T
            done, seconds, _ = map(list, zip(*snapshots, strict=True))
            curves[name] = Curve(
                done, seconds, scores[0].tolist(), scores[1].tolist(), compile_seconds[name]
            )
        return curves

    return [heat(*start) for start in starts]


def budget(heat: Heat) -> float:
    """The "equal time" of a heat."""
    return heat[BASELINES[0]].seconds[-1]


def speed_up(heat: Heat, name: str, steps: int) -> float:
    """How much sooner `name` had the loss of `steps` optax steps, against the better history.

    optax's own time is when it first had that loss. Zero means never, within the budget.
    """

    def against(baseline: Curve) -> float:
        loss = np.nanmin(baseline.losses[: baseline.steps.index(steps) + 1])
        return baseline.seconds_to(loss) / heat[name].seconds_to(loss)

    return min(against(heat[baseline]) for baseline in BASELINES)
