"""Train a workload with one or more optimizers, and plot the curves."""

import argparse
import json
import math
import sys
from inspect import signature
from pathlib import Path
from typing import Any

import optax

import optax_lbfgs
from experiments import optimizers, plots, training
from experiments.commands.options import add_output_dir, integer
from experiments.errors import UserError
from experiments.settings import DEFAULTS
from experiments.workloads import WORKLOADS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument(
        "--optimizer",
        action="append",
        choices=optimizers.OPTIMIZERS,
        help="repeat it to compare several (default: stochastic_lbfgs, sgdm and adam)",
    )
    parser.add_argument("--steps", type=integer(1), help="default: the workload's")
    parser.add_argument("--learning-rate", type=float, help="the peak of the cosine schedule")
    parser.add_argument("--update-frequency", type=integer(1), help="stochastic_lbfgs's window")
    parser.add_argument("--history-dtype", choices=["bfloat16"], help="for the stored pairs")
    parser.add_argument("--seed", type=integer(0), default=0)
    parser.add_argument("--data-dir", type=Path, help="the folder with MNIST's IDX files")
    add_output_dir(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object per optimizer")


def run(arguments: argparse.Namespace) -> int:
    workload = WORKLOADS[arguments.workload]
    steps = arguments.steps or workload.steps
    settings = _settings(arguments)
    built = {name: _build(name, steps, **settings[name]) for name in settings}
    problem = workload.load(arguments.data_dir)
    arguments.output_dir.mkdir(parents=True, exist_ok=True)

    runs = {}
    for name, optimizer in built.items():
        runs[name] = training.train(
            problem,
            optimizer,
            steps=steps,
            batch_size=workload.batch_size,
            seed=arguments.seed,
            label=name,
        )
        summary = {"workload": arguments.workload, "seed": arguments.seed}
        summary |= {"optimizer": name, "settings": settings[name]} | _outcome(name, runs[name])
        print(json.dumps(summary) if arguments.json else _sentence(summary), flush=True)
        if summary.get("pairs_accepted") == 0:
            print(
                f"warning: {name} accepted no pair, so it ran as a first-order method. "
                "Train for more steps, or lower --update-frequency.",
                file=sys.stderr,
            )

    path = plots.unused_path(arguments.output_dir, arguments.workload)
    plots.plot_curves(runs, arguments.workload, path)
    print(f"Curves: {path}", file=sys.stderr)
    return int(not all(math.isfinite(run.objectives[-1]) for run in runs.values()))


def _settings(arguments: argparse.Namespace) -> dict[str, dict[str, Any]]:
    names = arguments.optimizer or ["stochastic_lbfgs", "sgdm", "adam"]
    settings = {name: dict(DEFAULTS[arguments.workload][name]) for name in names}
    for key in ("learning_rate", "update_frequency", "history_dtype"):
        if (value := getattr(arguments, key)) is not None:
            users = [
                name for name in names if key in signature(optimizers.OPTIMIZERS[name]).parameters
            ]
            if not users:
                flag = "--" + key.replace("_", "-")
                raise UserError(f"{flag} is no setting of {' or '.join(names)}: leave it out.")
            for name in users:
                settings[name][key] = value
    return settings


def _build(
    name: str, steps: int, learning_rate: float, **others: Any
) -> optax.GradientTransformation:
    if not 0 < learning_rate < math.inf:
        raise UserError(f"--learning-rate must be a positive number, got {learning_rate}.")
    try:
        return optimizers.OPTIMIZERS[name](
            optimizers.cosine_schedule(learning_rate, steps), **others
        )
    except ValueError as error:
        raise UserError(str(error)) from error


def _outcome(name: str, run: training.Run) -> dict[str, Any]:
    finite = math.isfinite(run.objectives[-1])
    outcome = {
        "final_objective": run.objectives[-1] if finite else None,
        "diverged": not finite,
        "steps": run.steps[-1],
        "seconds": run.seconds[-1],
        "compile_seconds": run.compile_seconds,
    }
    if name in optimizers.OURS:
        report = optax_lbfgs.diagnostics(run.state)
        for field in ("pairs_accepted", "pairs_rejected", "steps_skipped"):
            outcome[field] = int(getattr(report, field))
    return outcome


def _sentence(summary: dict[str, Any]) -> str:
    if summary["diverged"]:
        return "{optimizer}: diverged by step {steps:,}. Lower --learning-rate.".format(**summary)
    text = (
        "{optimizer}: objective {final_objective:.4g} after {steps:,} steps "
        "in {seconds:.1f} s, plus {compile_seconds:.1f} s to compile"
    )
    if "pairs_accepted" in summary:
        text += "; {pairs_accepted:,} pairs accepted, {pairs_rejected:,} rejected"
    return text.format(**summary)
