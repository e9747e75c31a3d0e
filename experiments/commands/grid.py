"""Search a grid of learning rates and update frequencies for one optimizer."""

import argparse
import json

from experiments import optimizers, settings
from experiments.commands import options
from experiments.training import search
from experiments.workloads import WORKLOADS


def configure(parser: argparse.ArgumentParser) -> None:
    tunable = [name for name, entry in optimizers.OPTIMIZERS.items() if entry.rate]
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--optimizer", choices=tunable, default="stochastic_lbfgs")
    parser.add_argument("--learning-rate", type=float, nargs="+", required=True)
    parser.add_argument("--update-frequency", type=options.integer(1), nargs="+", default=[None])
    options.add_settings(parser)
    options.add_reduction(parser)
    options.add_training(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object per trial")


def run(arguments: argparse.Namespace) -> int:
    problem, plans = options.problem(arguments, arguments.workload), []
    for frequency in dict.fromkeys(arguments.update_frequency):
        changes = {
            "learning_rate": sorted({*arguments.learning_rate}),
            "update_frequency": frequency,
        } | dict(arguments.set)
        budget = options.budget(arguments, problem)
        plans += settings.plans(
            problem.name, [arguments.optimizer], changes, *budget, arguments.seed
        )
    trials = search.search(problem, plans, arguments.output_dir, options.devices(arguments))
    best = search.best(trials)

    if not arguments.json:
        print(f"{arguments.optimizer} on {problem.title}\n")
        print("| update frequency | rate | objective | |\n|--:|--:|--:|---|")
    for trial in trials:
        curve, frequency = trial.curve, trial.plan.options.get("update_frequency")
        is_best = trial is best and not curve.diverged
        if arguments.json:
            row = {"update_frequency": frequency, "learning_rate": trial.rate, "best": is_best}
            print(json.dumps(row | curve.summary() | {"subset": problem.data.is_subset}))
            continue
        result = f"diverged by step {curve.steps[-1]:,}" if curve.diverged else f"{curve.final:.4g}"
        remark = ("best, at the grid's edge" if trial.on_edge else "best") if is_best else ""
        print(f"| {frequency or ''} | {trial.rate:g} | {result} | {remark} |")
    return int(best.curve.diverged)
