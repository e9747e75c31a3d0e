"""The loop over stretches of steps: it evaluates, saves, resumes and stops."""

import dataclasses
import functools
import math
import pickle
import sys
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

import optax_lbfgs
from experiments import optimizers
from experiments.errors import UserError
from experiments.training import folder as folders
from experiments.training.batches import MOST_STEPS, BatchStepper
from experiments.training.records import Curve, Outcome, Plan
from experiments.training.samples import SampleStepper
from experiments.training.scores import scores
from experiments.workloads import Problem

CHECKPOINT_SECONDS = 30.0  # Between two checkpoints, at the least.
CHECKPOINT_SHARE = 0.01  # Of the time, at the most.
_CURVE_POINTS = 50
_COUNTS = ("pairs_accepted", "pairs_rejected", "steps_skipped")


def train(
    problem: Problem, plan: Plan, root: Path, devices: int, path: Path | None = None
) -> Outcome:
    """Carries out a plan in the folder `path`, or else in one of its own under `root`.

    An unfinished run goes on from its checkpoint, and a finished one is only read.
    """
    optimizers.check(problem, plan)
    folder = folders.RunFolder.of(folders.settings_of(problem, plan), root, path)
    if folder.settings["format"] == 1:
        plan = optimizers.with_defaults_of_format_1(plan)
    with folder.claimed():
        if outcome := folder.finished():
            print(f"{plan.optimizer} has already finished in {folder.path}.", file=sys.stderr)
            return outcome
        outcome = _run(problem, plan, folder, devices)
        folder.finish(outcome)
        return outcome


def _run(problem: Problem, plan: Plan, folder: folders.RunFolder, devices: int) -> Outcome:
    began = time.perf_counter()
    stretch = min(math.ceil(plan.steps / _CURVE_POINTS), MOST_STEPS)
    stepper: Any
    if optimizers.OPTIMIZERS[plan.optimizer].gradients is None:
        stepper = SampleStepper(problem, plan, devices)
    else:
        shape = dataclasses.replace(plan, rates=[None] * len(plan.rates), seed=0)
        stepper = _batch_stepper(problem, pickle.dumps(shape), devices, stretch)
    try:
        carry, outcome = stepper.init(plan), Outcome([Curve() for _ in plan.rates])
    except ValueError as error:  # The optimizer does not fit the model or the data.
        raise UserError(str(error)) from error

    def note() -> None:
        steps, passes = stepper.progress(carry, plan, outcome.done)
        seconds = outcome.step_seconds / len(plan.rates)
        for run, curve in enumerate(outcome.curves):
            if problem.workload.is_random:
                objective = carry.recent[run]
            else:
                objective = scores(problem, _model(carry, run), stepper.examples)["loss"]
            curve.add(steps, seconds, passes, float(objective))

    if saved := folder.resume(carry, devices):
        carry, outcome = saved
    elif not problem.workload.is_random:
        note()
    clock = time.perf_counter()
    outcome.compile_seconds, save_at = clock - began, clock + CHECKPOINT_SECONDS

    def lap() -> float:
        nonlocal clock
        clock, before = time.perf_counter(), clock
        return clock - before

    title = f"{plan.optimizer} on {jax.devices()[0].device_kind}"
    with tqdm(total=plan.steps, initial=outcome.done, desc=title, unit="step") as bar:
        while outcome.done < plan.steps and not all(c.diverged for c in outcome.curves):
            if clock >= save_at:
                folder.save(carry, outcome)
                save_at = clock + max(
                    CHECKPOINT_SECONDS, (time.perf_counter() - clock) / CHECKPOINT_SHARE
                )
            count = min(stretch, plan.steps - outcome.done)
            inputs = stepper.inputs(plan, outcome.done, count)
            outcome.other_seconds += lap()
            carry = jax.block_until_ready(stepper.advance(carry, inputs))
            outcome.step_seconds += max(lap() - stepper.resuming_seconds, 0)
            outcome.done += count
            note()
            bar.set_postfix(objective=f"{min(c.final for c in outcome.curves):.4g}", refresh=False)
            bar.update(count)
    folder.save(carry, outcome)
    outcome.other_seconds += lap()

    for run, curve in enumerate(outcome.curves):
        if problem.data.held_out and not curve.diverged:
            held_out = scores(problem, _model(carry, run), problem.data.held_out)
            curve.held_out = {k: v for k, v in held_out.items() if np.isfinite(v)}
        if optimizers.OPTIMIZERS[plan.optimizer].has_pairs:
            report = optax_lbfgs.diagnostics(carry.state)
            curve.counts = {name: int(np.ravel(getattr(report, name))[run]) for name in _COUNTS}
    return outcome


@functools.lru_cache(maxsize=1)
def _batch_stepper(problem: Problem, plan: bytes, devices: int, stretch: int) -> BatchStepper:
    """Plans in a row that differ only in their rates and seed compile once."""
    return BatchStepper(problem, pickle.loads(plan), devices, stretch)


@jax.jit
def _model(carry: Any, run: int) -> tuple[Any, Any]:
    return jax.tree.map(lambda x: x[run], (carry.params, carry.statistics))
