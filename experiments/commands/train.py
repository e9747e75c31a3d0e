"""Train a workload with one or more optimizers, and plot the curves."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from experiments import optimizers, plots, settings
from experiments.commands import options
from experiments.errors import UserError
from experiments.training import loop
from experiments.training.records import Outcome, Plan
from experiments.workloads import WORKLOADS, Problem


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument(
        "--optimizer",
        action="append",
        choices=optimizers.OPTIMIZERS,
        help="repeat it to compare several (default: stochastic_lbfgs, sgdm and adam)",
    )
    parser.add_argument("--learning-rate", type=float, help="the peak of the cosine schedule")
    parser.add_argument("--update-frequency", type=options.integer(1), help="the window, or period")
    parser.add_argument("--history-dtype", choices=["bfloat16"], help="for the stored pairs")
    options.add_settings(parser)
    options.add_reduction(parser)
    options.add_training(parser)
    parser.add_argument("--run-dir", type=Path, help="default: a new one in --output-dir")
    parser.add_argument("--json", action="store_true", help="print one JSON object per optimizer")


def run(arguments: argparse.Namespace) -> int:
    names = list(dict.fromkeys(arguments.optimizer or ["stochastic_lbfgs", "sgdm", "adam"]))
    if arguments.run_dir and len(names) > 1:
        raise UserError("--run-dir holds one run: choose one --optimizer.")
    flags = ("learning_rate", "update_frequency", "history_dtype")
    changes = {key: getattr(arguments, key) for key in flags} | dict(arguments.set)
    problem, devices = options.problem(arguments, arguments.workload), options.devices(arguments)
    budget = options.budget(arguments, problem)
    plans = settings.plans(problem.name, names, changes, *budget, arguments.seed)
    for plan in plans:
        optimizers.check(problem, plan)

    curves = {}
    for plan in plans:
        outcome = loop.train(problem, plan, arguments.output_dir, devices, arguments.run_dir)
        summary, curves[plan.optimizer] = _summary(problem, plan, outcome), outcome.curves[0]
        print(json.dumps(summary) if arguments.json else _sentence(summary), flush=True)
        if summary.get("pairs_accepted") == 0:
            print(
                f"warning: {plan.optimizer} accepted no pair. "
                "Train for more steps, or lower --update-frequency.",
                file=sys.stderr,
            )

    path = plots.unused_path(arguments.output_dir, problem.name)
    plots.plot_curves(curves, problem.title, path)
    print(f"Curves: {path}", file=sys.stderr)
    return int(any(curve.diverged for curve in curves.values()))


def _summary(problem: Problem, plan: Plan, outcome: Outcome) -> dict[str, Any]:
    return {
        "workload": problem.name,
        "subset": problem.data.is_subset,
        "narrowing": problem.narrowing,
        "seed": plan.seed,
        "optimizer": plan.optimizer,
        "settings": {"learning_rate": plan.rates[0]} | plan.options,
        "batch_size": plan.batch_size,
        **outcome.curves[0].summary(),
        "compile_seconds": outcome.compile_seconds,
        "other_seconds": outcome.other_seconds,
    }


def _sentence(summary: dict[str, Any]) -> str:
    if summary["diverged"]:
        return "{optimizer}: diverged by step {steps:,}. Lower --learning-rate.".format(**summary)
    text = (
        "{optimizer}: objective {final_objective:.4g} after {steps:,} steps "
        "in {seconds:.1f} s, plus {compile_seconds:.1f} s to compile"
    )
    if "pairs_accepted" in summary:
        text += "; {pairs_accepted:,} pairs accepted, {pairs_rejected:,} rejected"
    if summary["narrowing"] > 1:
        text += "; at 1/{narrowing} width"
    if "held_out_accuracy" in summary:
        text += "; held-out accuracy {held_out_accuracy:.1%}"
    return text.format(**summary) + " (on a subset)" * summary["subset"]
