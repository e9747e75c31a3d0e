"""Check standard_errors and minimize against NIST's certified regressions, in float64."""

import argparse
from pathlib import Path
from typing import Any

import jax
import numpy as np

import optax_lbfgs
from experiments.errors import UserError
from experiments.fits import nist


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data-dir", type=Path, required=True, help="the folder of .dat files")


def _digits(found: Any, certified: np.ndarray) -> str:
    """The least number of correct digits, of the eleven that are certified."""
    return f"{-np.log10(np.abs(found / certified - 1).max() + 1e-11):.1f}"


def _row(problem: nist.Regression) -> list[str]:
    def error_digits(params: Any) -> str:
        errors = optax_lbfgs.standard_errors(problem.residuals, params, kind="residuals")
        return _digits(errors, problem.deviations)

    cells = [error_digits(problem.certified)]
    for start in problem.starts:
        fit = optax_lbfgs.minimize(
            lambda b: (problem.residuals(b) ** 2).sum(), start, max_steps=5000
        )
        cells.append(
            f"{_digits(fit.params, problem.certified)}, {optax_lbfgs.Status(int(fit.status)).name}"
        )
    return [*cells, error_digits(fit.params)]


def run(arguments: argparse.Namespace) -> int:
    if not (paths := sorted(arguments.data_dir.glob("*.dat"))):
        raise UserError(f"{arguments.data_dir} holds no .dat file.")
    print("| correct digits | errors, at the certified values | fit 1 | fit 2 | errors, at fit 2 |")
    print("|---|--:|---|---|--:|")
    with jax.enable_x64(True):
        for path in paths:
            print(f"| {path.stem} | {' | '.join(_row(nist.read(path)))} |", flush=True)
    return 0
