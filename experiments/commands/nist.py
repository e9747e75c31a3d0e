"""Check least_squares and standard_errors against NIST's certified regressions, in float64."""

import argparse
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy.optimize

import optax_lbfgs
from experiments.commands.options import integer
from experiments.errors import UserError
from experiments.fits import nist

_MOST_STEPS, _DIGITS = 5000, 6


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data-dir", type=Path, required=True, help="the folder of .dat files")
    parser.add_argument(
        "--moved", type=integer(0, 100), default=2, help="copies of each start, moved by up to 20%%"
    )
    parser.add_argument("--seed", type=integer(0), default=0)


def _digits(found: Any, certified: np.ndarray) -> float:
    """The least number of correct digits, of the eleven that are certified."""
    return float(np.nan_to_num(-np.log10(np.abs(found / certified - 1).max() + 1e-11)))


def _fits(problem: nist.Regression, starts: np.ndarray) -> tuple[np.ndarray, Any]:
    """For each start: our digits, Jacobians and success, then the first two of SciPy's `trf`."""
    residuals, jacobian = jax.jit(problem.residuals), jax.jit(jax.jacfwd(problem.residuals))
    tolerances = dict.fromkeys(("ftol", "xtol", "gtol"), 1e-15)
    rows, ends = [], []
    for start in starts:
        ours = optax_lbfgs.least_squares(problem.residuals, start, max_steps=_MOST_STEPS)
        theirs = scipy.optimize.least_squares(
            residuals, start, jacobian, max_nfev=_MOST_STEPS, **tolerances
        )
        # The exact Hessian that tests the minimum costs about two Jacobians.
        own = _digits(ours.params, problem.certified), ours.steps + 2, ours.success
        rows.append([*own, _digits(theirs.x, problem.certified), theirs.njev])
        ends.append(ours.params)
    return np.array(rows), ends[1]


def run(arguments: argparse.Namespace) -> int:
    if not (paths := sorted(arguments.data_dir.glob("*.dat"))):
        raise UserError(f"{arguments.data_dir} holds no .dat file.")
    print(
        "| data | digits (Jacobians): start 1 | start 2 | trf: start 1 | start 2 "
        "| digits of the errors: at the certified values | at fit 2 |\n|---|" + "--:|" * 6
    )
    random, tables = np.random.default_rng(arguments.seed), []
    with jax.enable_x64(True), np.errstate(all="ignore"):
        for path in paths:
            problem = nist.read(path)
            starts = np.tile(problem.starts, (1 + arguments.moved, 1))
            starts[2:] *= random.uniform(0.8, 1.2, starts[2:].shape)
            table, end = _fits(problem, starts)
            tables.append(table)
            cells = [f"{row[i]:.1f} ({row[i + 1]:.0f})" for i in (0, 3) for row in table[:2]]
            for params in (problem.certified, end):
                errors = optax_lbfgs.standard_errors(problem.residuals, params, kind="residuals")
                cells.append(f"{_digits(errors, problem.deviations):.1f}")
            print(f"| {path.stem} | {' | '.join(cells)} |", flush=True)
    print()
    for name, part in zip(("NIST's", "moved"), np.split(np.array(tables), [2], 1), strict=True):
        digits, jacobians, success, their_digits, their_jacobians = part.reshape(-1, 5).T
        is_right = digits >= _DIGITS
        print(
            f"From {len(digits)} of {name} starts, to {_DIGITS} digits: least_squares solves "
            f"{is_right.sum()} with {jacobians.sum():.0f} Jacobians, and reports success on "
            f"{success[is_right].sum():.0f} of those. trf solves {np.sum(their_digits >= _DIGITS)} "
            f"with {their_jacobians.sum():.0f}."
        )
    return 0
