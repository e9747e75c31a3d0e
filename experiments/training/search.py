"""A grid search: plans in, one trial for each of their rates out."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import jax
import optax

from experiments import optimizers
from experiments.training import loop
from experiments.training.records import Curve, Plan
from experiments.workloads import Problem

# Smaller models go side by side under vmap, where they share the reading of each batch.
# On an accelerator so do narrowed ones, each of which would leave it mostly idle.
_MOST_WEIGHTS_SIDE_BY_SIDE = 10_000


class Trial(NamedTuple):
    """One point of a grid. `on_edge` says that its rate is the lowest or highest of several."""

    plan: Plan
    rate: float | None
    on_edge: bool
    curve: Curve


def search(problem: Problem, plans: Iterable[Plan], root: Path, devices: int) -> list[Trial]:
    """Trains at every rate of every plan, in folders under `root`."""
    plans, trials = list(plans), []
    for plan in plans:
        optimizers.check(problem, plan)
    weights = optax.tree.size(jax.eval_shape(problem.init, jax.random.key(0))[0])
    is_small = weights <= _MOST_WEIGHTS_SIDE_BY_SIDE
    is_small |= problem.narrowing > 1 and jax.default_backend() != "cpu"
    for plan in plans:
        is_plain = optimizers.OPTIMIZERS[plan.optimizer].gradients and not plan.options.get("fold")
        together = is_small and is_plain
        edges = (plan.rates[0], plan.rates[-1]) if len(plan.rates) > 1 else ()
        for rates in [plan.rates] if together else [[rate] for rate in plan.rates]:
            outcome = loop.train(problem, dataclasses.replace(plan, rates=rates), root, devices)
            pairs = zip(rates, outcome.curves, strict=True)
            trials += [Trial(plan, rate, rate in edges, curve) for rate, curve in pairs]
    return trials


def best(trials: Iterable[Trial]) -> Trial:
    """The trial with the lowest final objective."""
    return min(trials, key=lambda trial: trial.curve.final)
