"""The plot of a race."""

from collections.abc import Mapping
from pathlib import Path

from matplotlib.figure import Figure

from experiments.fits.race import Heat, budget


def plot_race(
    heats: Mapping[str, Heat], title: str, path: Path, seconds: float | None = None
) -> None:
    """Draws error against seconds, with a panel for each workload."""
    columns = 4 if len(heats) == 4 else min(3, len(heats))
    rows = -(-len(heats) // columns)
    figure = Figure(figsize=(max(7, 3.6 * columns), 3 * rows + 0.7), layout="constrained")
    for index, (workload, heat) in enumerate(heats.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        for name, curve in heat.items():
            width = 2.5 if name in ("lbfgs", "least_squares") else 1
            axes.semilogy(curve.seconds, curve.errors, label=name, lw=width)
        axes.set(
            title=workload, xlabel="seconds", ylabel="error", xlim=(0, seconds or budget(heat))
        )
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=min(7, 2 + 2 * columns)
    )
    figure.suptitle(title)
    figure.savefig(path, dpi=90)
