"""Rerun the thesis's tables and figure, and print our results beside its own."""

import argparse
import math
import sys
from typing import Any

from experiments import plots
from experiments.commands import options
from experiments.errors import UserError
from experiments.thesis import grids, published, tables
from experiments.training.records import Curve, Plan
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
        help="the rates tried on each side of appendix B's, before a grid grows (default: 1)",
    )
    parser.add_argument(
        "--seeds", type=options.integer(1, 100), default=1, help="rank rates by the median of these"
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
    options.add_reduction(parser)
    options.add_training(parser)


def run(arguments: argparse.Namespace) -> int:
    devices = options.devices(arguments)
    names = arguments.workload or published.WORKLOADS
    problems = [options.problem(arguments, name) for name in names]
    chosen = published.TITLES if arguments.target == "all" else [_TARGETS[arguments.target]]
    for table in chosen:
        for problem in problems:
            steps, batch_size = options.budget(arguments, problem)
            is_full = (steps, batch_size) == (problem.workload.steps, problem.workload.batch_size)
            is_full &= problem.narrowing == 1
            scale = tables.Scale(
                steps,
                batch_size,
                arguments.neighbours,
                arguments.update_frequency if table < "6.5" else None,
                is_full and not arguments.unfolded,
                arguments.seed,
                problem.narrowing > 1,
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
    rows: dict[Any, list[Plan]],
    arguments: argparse.Namespace,
    devices: int,
) -> None:
    ours = {
        row: grids.best(problem, plans, arguments.seeds, arguments.output_dir, devices)
        for row, plans in rows.items()
    }
    plans = [plan for row in rows.values() for plan in row]
    title = f"Table {table}, {problem.name}: {published.TITLES[table]}"
    if departures := scale.departures(problem, plans):
        title += f"\nNot the thesis's set-up ({'; '.join(departures)})"
    seeds = ", ".join(str(scale.seed + i) for i in range(arguments.seeds))
    lines = [
        title,
        f"The median over seeds {seeds}. A star marks a best rate at its grid's edge.",
        "",
        "| row | rate | grid | objective | range | relative | thesis | relative | over thesis |",
        "|---|" + "--:|" * 8,
    ]
    column = published.WORKLOADS.index(problem.name)
    thesis = {row: published.OBJECTIVES[table][row][column] for row in rows}
    least = min(best.median.final for best in ours.values())
    for row, best in ours.items():
        value, rates = best.median.final, dict.fromkeys((best.rates[0], best.rates[-1]))
        ends = (best.curves[0], best.curves[-1]) if arguments.seeds > 1 else ()
        lines.append(
            f"| {row} | {best.rate:g}{'*' * best.on_edge} | {' to '.join(f'{r:g}' for r in rates)} "
            f"| {_objective(best.median)} | {' to '.join(map(_objective, ends))} "
            f"| {_excess(value, least)} "
            f"| {thesis[row]:.3g} | {_excess(thesis[row], min(thesis.values()))} "
            f"| {_excess(value, thesis[row])} |"
        )
    print(*lines, sep="\n", end="\n\n", flush=True)
    path = plots.unused_path(arguments.output_dir, f"table-{table}-{problem.name}")
    plots.plot_curves({str(row): best.median for row, best in ours.items()}, title, path)
    path.with_suffix(".md").write_text("\n".join(lines) + "\n", "utf-8")
    print(f"Curves: {path}", file=sys.stderr)


def _objective(curve: Curve) -> str:
    return "diverged" if curve.diverged else f"{curve.final:.4g}"


def _excess(value: float, reference: float) -> str:
    """The thesis's relative performance."""
    return f"{value / reference - 1:+.2%}" if math.isfinite(value) and reference > 0 else ""
