"""Time minimize on many small fits, on large ones with bounds, and under a gradient."""

import argparse
import importlib.util

import jax
import numpy as np

from experiments.commands.options import add_precision, integer
from experiments.errors import UserError
from experiments.fits import bounded, curves


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "race", choices=("many", "many-bounded", "many-squares", "bounded", "gradient")
    )
    parser.add_argument("--fits", type=integer(1, 10**6), default=2000, help="in the first three")
    parser.add_argument("--points", type=integer(5, 10**6), default=50, help="in each of those")
    parser.add_argument("--seed", type=integer(0), default=0)
    add_precision(parser)


def run(arguments: argparse.Namespace) -> int:
    random = np.random.default_rng(arguments.seed)
    with jax.enable_x64(not arguments.float32):
        if arguments.race == "bounded":
            if not importlib.util.find_spec("jaxopt"):
                raise UserError("this race needs jaxopt: .venv/bin/python -m pip install jaxopt")
            print("| fit | solver | seconds to SciPy's loss | over ours |\n|---|---|--:|--:|")
            for name, make in bounded.FITS.items():
                times = bounded.race(make(random))
                for solver, seconds in times.items():
                    ratio = seconds / times["minimize"]
                    print(
                        f"| {name} | {solver} | {seconds:.3g} | {ratio:.2f} |",
                        flush=True,
                    )
        elif arguments.race == "gradient":
            print("| solver | solve, s | with its gradient, s | the gradient |\n|---|--:|--:|--:|")
            for solver, (solve, both, slope) in bounded.gradient_race(random).items():
                print(f"| {solver} | {solve:.3g} | {both:.3g} | {slope:.7g} |")
        else:
            entries = curves.race(arguments.race, arguments.fits, arguments.points, arguments.seed)
            print("| solver | ms | over ours | first call, s | solved |\n|---|--:|--:|--:|--:|")
            for solver, (seconds, first, solved) in entries.items():
                ratio = seconds / next(iter(entries.values())).seconds
                print(
                    f"| {solver} | {seconds * 1e3:.1f} | {ratio:.2f} | {first:.1f} | {solved:.2%} |"
                )
    return 0
