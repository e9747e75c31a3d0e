"""Whole runs of one contestant on one course, remembered in a file."""

import dataclasses
import functools
import json
import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax

from experiments.training.batches import BatchStepper
from experiments.training.folder import name_of, settings_of, write_json
from experiments.training.records import Plan
from experiments.training.scores import scores
from experiments.workloads import Problem

_STRETCH = 250
_WARM_UP = 0.05


class Ending(NamedTuple):
    """The final loss on the training set, which is infinite after divergence, and the
    held-out scores."""

    loss: float
    held_out: dict[str, float]


class Trials:
    """A file keeps each run's ending, so a race can be stopped and taken up. It keeps no time."""

    def __init__(
        self,
        problem: Problem,
        batch_size: int,
        name: str,
        options: dict[str, Any],
        folder: Path,
        stride: int = 1,
    ) -> None:
        self.problem, self._stride = problem, stride
        self.plan = Plan(name, [1.0], options | {"warm_up": _WARM_UP}, 1, batch_size)
        self._folder, self.compile_seconds = folder, 0.0

    @functools.cached_property
    def _stepper(self) -> BatchStepper:
        return BatchStepper(self.problem, self.plan, 1, _STRETCH)

    def ending(self, rate: float, steps: int, seed: int) -> Ending:
        """Of a run whose schedule is this long."""
        plan = dataclasses.replace(self.plan, rates=[rate], steps=steps, seed=seed)
        path = self._folder / f"{name_of(settings_of(self.problem, plan))}.json"
        if not path.exists():
            model = jax.tree.map(lambda x: x[0], self._run(plan)[0][:2])
            scored = jax.tree.map(lambda x: x[:: self._stride], self._stepper.examples)
            loss = scores(self.problem, model, scored)["loss"]
            held_out = self.problem.data.held_out
            ending = loss, scores(self.problem, model, held_out) if held_out else {}
            self._folder.mkdir(parents=True, exist_ok=True)
            write_json(path, ending)
        loss, held_out = json.loads(path.read_bytes())
        return Ending(loss if math.isfinite(loss) else math.inf, held_out)

    def seconds(self, rate: float, steps: int) -> float:
        """The time of such a run's steps."""
        return self._run(dataclasses.replace(self.plan, rates=[rate], steps=steps))[1]

    def _run(self, plan: Plan) -> tuple[Any, float]:
        began = time.perf_counter()
        carry = jax.block_until_ready(self._stepper.init(plan))
        self.compile_seconds, seconds = self.compile_seconds or time.perf_counter() - began, 0.0
        for start in range(0, plan.steps, _STRETCH):
            inputs = self._stepper.inputs(plan, start, min(_STRETCH, plan.steps - start))
            began = time.perf_counter()
            carry = jax.block_until_ready(self._stepper.advance(carry, inputs))
            seconds += time.perf_counter() - began
        return carry, seconds
