"""Rerun the thesis's tables and figure, and print our results beside its own."""

import argparse
import math
import sys
from typing import Any

from experiments import plots
from experiments.commands import options
from experiments.errors import UserError
from experiments.thesis import published, tables
from experiments.training import search
from experiments.workloads import Problem

_TARGETS = {f"table-{table}": table for table in published.TITLES} | {"figure-6.1": "6.6"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", choices=[*_TARGETS, "all"])
    parser.add_argument(
        "--workload", action="append", choices=published.WORKLOADS, help="default: all three"
    )
    parser.add_argument(
        "--neighbours",
        type=options.integer(0, 6),
        default=1,
        help="the rates tried on each side of appendix B's, in Tables 6.1 to 6.5 (default: 1)",
    )
    parser.add_argument(
        "--update-frequency",
        type=int,
        nargs="+",
        choices=published.OBJECTIVES["6.1"],
        metavar="L",
        help="run only these rows of Tables 6.1 to 6.4",
    )
    parser.add_argument(
        "--unfolded",
        action="store_true",
        help="do not fold Shampoo's leaves, which takes hours on a CPU. A reduced scale implies it",
    )
    options.add_training(parser)


def run(arguments: argparse.Namespace) -> int:
    devices = options.devices(arguments)
    names = arguments.workload or published.WORKLOADS
    problems = [Problem(name, arguments.data_dir) for name in names]
    chosen = published.TITLES if arguments.target == "all" else [_TARGETS[arguments.target]]
    for table in chosen:
        for problem in problems:
            steps, batch_size = options.budget(arguments, problem)
            is_full = (steps, batch_size) == (problem.workload.steps, problem.workload.batch_size)
            scale = tables.Scale(
                steps,
                batch_size,
                arguments.neighbours,
                arguments.update_frequency if table < "6.5" else None,
                is_full and not arguments.unfolded,
                arguments.seed,
            )
            if rows := tables.rows(table, problem.name, scale):
                _reproduce(table, problem, scale, rows, arguments, devices)
            elif arguments.target != "all":
                raise UserError(f"Table {table} has rows for {list(published.OBJECTIVES[table])}.")
    return 0


def _reproduce(
    table: str,
    problem: Problem,
    scale: tables.Scale,
    rows: dict[Any, list[tables.Plan]],
    arguments: argparse.Namespace,
    devices: int,
) -> None:
    ours = {
        row: search.best(search.search(problem, plans, arguments.output_dir, devices))
        for row, plans in rows.items()
    }
    plans = [plan for row in rows.values() for plan in row]
    title = f"Table {table}, {problem.name}: {published.TITLES[table]}"
    if departures := scale.departures(problem, plans):
        title += f"\nNot the thesis's set-up ({'; '.join(departures)})"
    grid = "appendix B's" if table == "6.6" else ", ".join(f"{r:g}" for r in plans[0].rates)
    lines = [
        title,
        f"Rates: {grid}. A star marks a best rate at the grid's edge. Seed {scale.seed}.",
        "",
        "| row | rate | objective | relative | thesis | relative | ours over thesis |",
        "|---|--:|--:|--:|--:|--:|--:|",
    ]
    column = published.WORKLOADS.index(problem.name)
    thesis = {row: published.OBJECTIVES[table][row][column] for row in rows}
    least = min(trial.curve.final for trial in ours.values())
    for row, trial in ours.items():
        value = trial.curve.final
        lines.append(
            f"| {row} | {trial.rate:g}{'*' * trial.on_edge} "
            f"| {'diverged' if trial.curve.diverged else f'{value:.4g}'} | {_excess(value, least)} "
            f"| {thesis[row]:.3g} | {_excess(thesis[row], min(thesis.values()))} "
            f"| {_excess(value, thesis[row])} |"
        )
    print(*lines, sep="\n", end="\n\n", flush=True)
    path = plots.unused_path(arguments.output_dir, f"table-{table}-{problem.name}")
    plots.plot_curves({str(row): trial.curve for row, trial in ours.items()}, title, path)
    path.with_suffix(".md").write_text("\n".join(lines) + "\n", "utf-8")
    print(f"Curves: {path}", file=sys.stderr)


def _excess(value: float, reference: float) -> str:
    """The thesis's relative performance."""
    return f"{value / reference - 1:+.2%}" if math.isfinite(value) and reference > 0 else ""
