"""Compare minimize with SciPy, optax and Optimistix on the CUTEst problems, by evaluations.

Each solve is saved as it ends, so a second run only reads them. Delete a solver's file in the
output folder to run it again.
"""

import argparse
import sys
import warnings
from pathlib import Path

import jax
import numpy as np

from experiments.commands.options import add_output_dir
from experiments.cutest import problems, scores, solvers


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bounded", action="store_true", help="default: unconstrained")
    parser.add_argument(
        "--rescaled", action="store_true", help="give each variable a unit from 0.01 to 100"
    )
    parser.add_argument("--problem", action="append", help="default: all that are small and cheap")
    parser.add_argument(
        "--solver", action="append", choices=solvers.solvers(False), help="default: all"
    )
    add_output_dir(parser)


def run(arguments: argparse.Namespace) -> int:
    kind = "bounded" if arguments.bounded else "unconstrained"
    title = kind + "-rescaled" * arguments.rescaled
    folder: Path = arguments.output_dir / f"cutest-{title}"
    folder.mkdir(parents=True, exist_ok=True)
    table = solvers.solvers(arguments.bounded)
    table = {name: solve for name, solve in table.items() if name in (arguments.solver or table)}

    rows = []
    with jax.enable_x64(True), warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        for problem in problems.load(kind, arguments.problem):
            problem = problem.rescaled() if arguments.rescaled else problem
            records = {
                name: scores.saved(folder / name / f"{problem.name}.npz", solve, problem)
                for name, solve in table.items()
            }
            rows.append(scores.score(problem, records))
            print(rows[-1], file=sys.stderr, flush=True)
            jax.clear_caches()
    print(scores.summary(rows))
    scores.plot_profile(rows, f"CUTEst, {title}", folder / "profile.png")
    print(f"Performance profile: {folder / 'profile.png'}", file=sys.stderr)
    return 0
