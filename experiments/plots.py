"""Plots of training curves."""

import itertools
from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from experiments.fits.race import Heat, budget
from experiments.training import Run


def unused_path(folder: Path, stem: str) -> Path:
    """The first of stem-1.png, stem-2.png, ... that would overwrite nothing."""
    paths = (folder / f"{stem}-{number}.png" for number in itertools.count(1))
    return next(path for path in paths if not path.exists())


def plot_curves(runs: Mapping[str, Run], title: str, path: Path) -> None:
    """Draws the objective against steps and against seconds."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    by_step, by_time = figure.subplots(1, 2, sharey=True)
    for name, run in runs.items():
        by_step.semilogy(run.steps, run.objectives, label=name)
        by_time.semilogy(run.seconds, run.objectives)
    by_step.set(xlabel="steps", ylabel="training objective")
    by_time.set(xlabel="seconds, without compiling")
    by_step.legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=120)


def plot_race(heats: Mapping[str, Heat], title: str, path: Path) -> None:
    """Draws error against seconds, with a panel for each workload."""
    columns = min(3, len(heats))
    rows = -(-len(heats) // columns)
    figure = Figure(figsize=(max(7, 3.6 * columns), 3 * rows + 0.7), layout="constrained")
    for index, (workload, heat) in enumerate(heats.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        for name, curve in heat.items():
            axes.semilogy(curve.seconds, curve.errors, label=name, lw=2.5 if name == "lbfgs" else 1)
        axes.set(title=workload, xlabel="seconds", ylabel="error", xlim=(0, budget(heat)))
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=min(7, 2 + 2 * columns)
    )
    figure.suptitle(title)
    figure.savefig(path, dpi=90)
