"""Race minimize, with redrawn points, against tuned SOAP and Adam at equal time."""

import argparse

import jax

from experiments.commands.options import add_precision, integer
from experiments.fits import redrawn
from experiments.fits.workloads import FITS

_WORKLOADS = ["burgers", "regression", "allen-cahn", "helmholtz"]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workload", action="append", choices=_WORKLOADS, help="default: the first two"
    )
    parser.add_argument(
        "--steps", type=integer(2), default=1000, help="minimize's (default: 1,000)"
    )
    parser.add_argument("--seeds", type=integer(1, 100), default=3)
    add_precision(parser)


def run(arguments: argparse.Namespace) -> int:
    print("| workload | optimizer | points | rate | steps | seconds | fresh loss | over ours |")
    print("|---|---|" + "--:|" * 6)
    for workload in arguments.workload or _WORKLOADS[:2]:
        with jax.enable_x64(not arguments.float32):
            entries = redrawn.race(FITS[workload](), arguments.steps, arguments.seeds)
        for name, entry in entries.items():
            print(
                f"| {workload} | {name} | {entry.points:,} | {entry.rate or ''} | {entry.steps:,} "
                f"| {entry.seconds:.1f} | {entry.loss:.1e} "
                f"| {entry.loss / entries['lbfgs'].loss:.1f} |",
                flush=True,
            )
    return 0
