"""Race least_squares on PINNs: the error after a fixed time, without compiling."""

import argparse
import json
import sys
from statistics import geometric_mean

import jax

from experiments import plots
from experiments.commands.options import add_output_dir, add_precision, integer
from experiments.fits import precision
from experiments.fits.plot import plot_race
from experiments.fits.race import Curve
from experiments.fits.workloads import FITS

_WORKLOADS = ["burgers", "allen-cahn", "helmholtz", "regression"]
_USUAL = list(precision.CONTESTANTS)[:4]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workload", action="append", choices=_WORKLOADS, help="default: all")
    parser.add_argument(
        "--solver", action="append", choices=precision.CONTESTANTS, help="default: the first four"
    )
    parser.add_argument("--seconds", type=integer(1, 10**5), default=60)
    parser.add_argument("--seeds", type=integer(1, 100), default=3)
    parser.add_argument("--width", type=integer(1, 4096), help="of the hidden layers")
    parser.add_argument("--points", type=integer(2, 10**6), help="default: the workload's")
    add_precision(parser)
    add_output_dir(parser)


def run(arguments: argparse.Namespace) -> int:
    arguments.output_dir.mkdir(parents=True, exist_ok=True)
    names, seconds = arguments.solver or _USUAL, arguments.seconds
    print(
        "| workload | solver | steps | fresh loss | error: at a twelfth | a quarter | the end "
        "| over the first's | the first is sooner | first call, s |\n|---|---|" + "--:|" * 8
    )
    results: dict[str, dict[str, list[Curve]]] = {}
    for workload in arguments.workload or _WORKLOADS:
        results[workload] = heats = {}
        with jax.enable_x64(not arguments.float32):
            fit = FITS[workload](*filter(None, [arguments.width]))
            fit = fit._replace(points=arguments.points or fit.points)
            for name in names:
                heats[name] = precision.curves(fit, name, arguments.seeds, seconds)
                print(f"| {workload} | {name} | {_cells(heats[name], heats[names[0]], seconds)} |")
                sys.stdout.flush()

    kind = "float32" if arguments.float32 else "float64"
    path = plots.unused_path(arguments.output_dir, f"precision-race-{kind}")
    firsts = {key: {name: x[0] for name, x in heats.items()} for key, heats in results.items()}
    plot_race(firsts, f"Seed 0, {kind}", path, seconds)
    path.with_suffix(".json").write_text(json.dumps(results))
    print(f"Curves: {path} and {path.with_suffix('.json')}", file=sys.stderr)
    return 0


def _cells(curves: list[Curve], first: list[Curve], seconds: float) -> str:
    """Geometric means over the seeds."""

    def error(curves: list[Curve], share: float = 1) -> float:
        return geometric_mean(curve.error_at(share * seconds) for curve in curves)

    def reached(curve: Curve, error: float) -> float:
        return curve._replace(losses=curve.errors).seconds_to(error)

    ends = [curve.errors[-1] for curve in curves]
    sooner = [
        reached(a, end) / (reached(b, end) or 1)
        for a, b, end in zip(curves, first, ends, strict=True)
    ]
    cells = (
        f"{geometric_mean(curve.steps[-1] or 1 for curve in curves):,.0f}",
        f"{geometric_mean(curve.losses[-1] for curve in curves):.1e}",
        *(f"{error(curves, share):.1e}" for share in (1 / 12, 1 / 4, 1)),
        f"{error(curves) / error(first):.3g}",
        f"{geometric_mean(sooner):.1f}" if all(sooner) else "-",
        f"{curves[0].compile_seconds:.1f}",
    )
    return " | ".join(cells)
