"""Compare methods on equal numbers of examples accessed, as in J. Nocedal's lecture."""

import argparse
import dataclasses
import sys
from typing import Any

from experiments import optimizers, plots, settings, tuning
from experiments.commands import options
from experiments.errors import MissingExtra
from experiments.training import loop
from experiments.training.records import Curve, Plan
from experiments.workloads import WORKLOADS, Problem

_SCALAR = {"initial_matrix": "scalar"}
_LECTURE: dict[str, tuple[str, dict[str, Any]]] = {
    "sgd": ("sgd", {}),
    "lbfgs, scalar": ("lbfgs", _SCALAR),
    "progressive_lbfgs, scalar": ("progressive_lbfgs", _SCALAR),
    "progressive_lbfgs": ("progressive_lbfgs", {}),
    "newton_cg, progressive": ("newton_cg", {"progressive": True}),
}
# A dense matrix takes gigabytes here, and AdamW's default decay makes it Adam.
_ALL: dict[str, tuple[str, dict[str, Any]]] = _LECTURE | {
    name: (name, {}) for name in optimizers.OPTIMIZERS if name not in ("bfgs", "adamw")
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workload", choices=[k for k, w in WORKLOADS.items() if not w.is_random])
    parser.add_argument("--all", action="store_true", help="every method, not only the lecture's")
    parser.add_argument("--passes", type=options.integer(1, 10_000), default=20, help="default: 20")
    options.add_training(parser, steps=False)


def run(arguments: argparse.Namespace) -> int:
    problem, devices = Problem(arguments.workload, arguments.data_dir), options.devices(arguments)
    _, batch_size = options.budget(arguments, problem)

    def best(name: str, changes: dict[str, Any]) -> tuple[float | None, Curve]:
        (plan,) = settings.plans(problem.name, [name], changes, 1, batch_size, arguments.seed)
        cost = batch_size * (optimizers.gradients_per_step(plan) or 1)
        plan = dataclasses.replace(
            plan, steps=max(1, round(arguments.passes * problem.size / cost))
        )

        def curve(rate: float | None) -> Curve:
            tried: Plan = dataclasses.replace(plan, rates=[rate])
            return loop.train(problem, tried, arguments.output_dir, devices).curves[0]

        rate = optimizers.OPTIMIZERS[name].rate
        rate = rate and tuning.rate_at(tuning.tune(lambda rate: curve(rate).final, rate))
        return rate, curve(rate)

    results = {}
    for label, entry in (_ALL if arguments.all else _LECTURE).items():
        try:
            results[label] = best(*entry)
        except MissingExtra as error:
            print(f"Left out: {error}", file=sys.stderr)
    print(f"{problem.title}, {arguments.passes} passes, seed {arguments.seed}\n")
    print("| rank | method | rate | objective | passes | seconds |\n|--:|---|--:|--:|--:|--:|")
    for rank, label in enumerate(sorted(results, key=lambda label: results[label][1].final), 1):
        rate, curve = results[label]
        print(
            f"| {rank} | {label} | {rate or ''} | {curve.final:.4g} | {curve.passes[-1]:.1f} "
            f"| {curve.seconds[-1]:.2f} |"
        )
    path = plots.unused_path(arguments.output_dir, f"compare-{problem.name}")
    plots.plot_curves({k: results[k][1] for k in _LECTURE}, problem.title, path, first="passes")
    print(f"Curves: {path}", file=sys.stderr)
    return 0
