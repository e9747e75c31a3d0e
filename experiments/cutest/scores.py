"""What counts as solved, and as a false success, and the tables and the profile of those."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure

from experiments.cutest.problems import Problem
from experiments.cutest.solvers import Record, l_bfgs_b


class Row(NamedTuple):
    """One problem.

    Attributes:
        needed: Each solver's evaluations to come within 1e-6 of the best loss found, plus 1e-8.
            It is infinite if it never did.
        is_claimed: Whether `minimize` reported success.
        is_false: Whether SciPy, from that point, lowers the loss by over 1e-4 of it, plus 1e-7.
    """

    name: str
    half: str
    needed: dict[str, float]
    is_claimed: bool
    is_false: bool


def saved(path: Path, solve: Callable[[Problem], Record], problem: Problem) -> Record:
    """The record in this file, which is made if it is missing."""
    if not path.exists():
        arrays = {k: v for k, v in solve(problem)._asdict().items() if v is not None}
        path.parent.mkdir(exist_ok=True)
        np.savez(path.with_suffix(".draft.npz"), **arrays)
        path.with_suffix(".draft.npz").replace(path)
    with np.load(path) as arrays:
        return Record(**arrays)


def score(problem: Problem, records: dict[str, Record]) -> Row:
    """Compares the solvers' records."""
    curves = {name: record.within_budget() for name, record in records.items()}
    best = min(losses.min(initial=np.inf) for _, losses in curves.values())
    target = best + 1e-6 * abs(best) + 1e-8
    needed = {
        name: float(evaluations[losses <= target].min()) if (losses <= target).any() else np.inf
        for name, (evaluations, losses) in curves.items()
    }
    claimed = records["minimize"].claimed if "minimize" in records else None
    is_false = False
    if claimed is not None:
        losses = l_bfgs_b(problem._replace(start=claimed)).losses
        is_false = bool(losses[0] - np.nanmin(losses) > 1e-4 * abs(losses[0]) + 1e-7)
    return Row(problem.name, problem.half, needed, claimed is not None, is_false)


def summary(rows: list[Row]) -> str:
    """A table for each half of the problems, and for both."""
    lines = [
        "| half | problems | solver | solved | evaluations over the first's: mean | median |",
        "|---|--:|---|--:|--:|--:|",
    ]
    for half in [*sorted({row.half for row in rows}), "both"]:
        needed = _counts([row for row in rows if half in (row.half, "both")])
        for name, counts in zip(rows[0].needed, needed.T, strict=True):
            both = np.isfinite(counts + needed[:, 0])
            ratios = counts[both] / needed[both, 0]
            means = (
                f"{np.exp(np.log(ratios).mean()):.2f} | {np.median(ratios):.2f}"
                if len(ratios)
                else "|"
            )
            lines.append(
                f"| {half} | {len(counts)} | {name} | {np.isfinite(counts).sum()} | {means} |"
            )
    solved = [row for row in rows if np.isfinite(row.needed.get("minimize", np.inf))]
    false = ", ".join(row.name for row in rows if row.is_false) or "none"
    claims = f"{sum(row.is_claimed for row in solved)} of the {len(solved)} that it solved"
    return "\n".join(
        [*lines, "", f"minimize reported success on {claims}. False successes: {false}."]
    )


def plot_profile(rows: list[Row], title: str, path: Path) -> None:
    """Dolan and Moré's performance profile."""
    needed, factors = _counts(rows), np.geomspace(1, 32, 200)
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots()
    for name, counts in zip(rows[0].needed, needed.T, strict=True):
        shares = [np.mean(np.isfinite(counts) & (counts <= x * needed.min(1))) for x in factors]
        axes.semilogx(factors, shares, label=name, base=2)
    axes.set(title=title, ylim=(0, 1), xlabel="Evaluations, over the fewest of any solver")
    axes.set_ylabel("Share of the problems solved")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def _counts(rows: list[Row]) -> np.ndarray:
    return np.array([list(row.needed.values()) for row in rows])
