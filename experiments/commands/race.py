"""Race line-search optimizers on PINNs and fits, and plot error against seconds."""

import argparse
import json
import sys
from collections.abc import Iterable

import jax
import numpy as np
import optax

from experiments import plots
from experiments.commands.options import add_output_dir, add_precision, integer
from experiments.errors import UserError
from experiments.fits import race
from experiments.fits.contestants import CONTESTANTS, MARKS
from experiments.fits.plot import plot_race
from experiments.fits.workloads import FITS, OTHER_FITS


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workload", action="append", choices=FITS | OTHER_FITS, help="default: all networks"
    )
    parser.add_argument(
        "--optimizer",
        action="append",
        choices=CONTESTANTS,
        help="default: all. optax-10 and optax-50 always run, since they set the targets",
    )
    parser.add_argument("--seeds", type=integer(1, 100), default=3)
    parser.add_argument("--steps", type=int, choices=MARKS, default=MARKS[-1], help="optax's")
    parser.add_argument("--width", type=integer(1, 4096), help="of the hidden layers")
    parser.add_argument("--points", type=integer(1, 10**6), help="where a workload draws its own")
    add_precision(parser)
    add_output_dir(parser)


def run(arguments: argparse.Namespace) -> int:
    workloads, names = arguments.workload or list(FITS), arguments.optimizer or list(CONTESTANTS)
    if arguments.width and "logistic" in workloads:
        raise UserError("logistic has no hidden layer: with --width, choose another --workload.")
    arguments.output_dir.mkdir(parents=True, exist_ok=True)
    marks = [mark for mark in MARKS if mark <= arguments.steps]
    sooner = " | ".join(f"sooner, {mark:,}" for mark in marks)
    print(f"| workload | weights | optimizer | {sooner} | error at equal time | first call, s |")
    print("|---|--:|---|" + "--:|" * (len(marks) + 2))

    results = {}
    for workload in workloads:
        with jax.enable_x64(not arguments.float32):
            fit = (FITS | OTHER_FITS)[workload](*filter(None, [arguments.width]))
            fit = fit._replace(points=arguments.points or fit.points)
            weights = optax.tree.size(fit.init(jax.random.key(0)))
            try:
                results[workload] = heats = race.race(fit, names, arguments.seeds, arguments.steps)
            except ValueError as error:
                raise UserError(f"{error} Choose the optimizers with --optimizer.") from error
        for name, curve in heats[0].items():
            mean_error = _mean(heat[name].error_at(race.budget(heat)) for heat in heats)
            cells = (
                f"{_ratios(heats, name, marks)} | {mean_error:.1e} | {curve.compile_seconds:.1f}"
            )
            print(f"| {workload} | {weights:,} | {name} | {cells} |", flush=True)
    every = [heat for heats in results.values() for heat in heats]
    for name in every[0]:
        print(f"| all | | {name} | {_ratios(every, name, marks)} | | |")

    precision = "float32" if arguments.float32 else "float64"
    path = plots.unused_path(arguments.output_dir, f"race-{precision}")
    plot_race({key: heats[0] for key, heats in results.items()}, f"Seed 0, {precision}", path)
    curves = {
        key: [{name: curve._asdict() for name, curve in heat.items()} for heat in heats]
        for key, heats in results.items()
    }
    path.with_suffix(".json").write_text(json.dumps(curves))
    print(f"Curves: {path} and {path.with_suffix('.json')}", file=sys.stderr)
    return 0


def _mean(values: Iterable[float]) -> float:
    """The geometric mean."""
    array = np.array(list(values))
    return float(array.prod() ** (1 / len(array)))


def _ratios(heats: list[race.Heat], name: str, marks: list[int]) -> str:
    means = (_mean(race.speed_up(heat, name, mark) for heat in heats) for mark in marks)
    return " | ".join(f"{mean:.1f}" if mean else "missed" for mean in means)
