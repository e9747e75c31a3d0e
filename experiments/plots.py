"""Plots of training curves."""

import itertools
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from experiments.training.records import Curve

_AXES = {
    "steps": "steps",
    "passes": "passes over the data",
    "seconds": "seconds, without compiling",
}


def unused_path(folder: Path, stem: str) -> Path:
    """The first of stem-1.png, stem-2.png, ... that would overwrite nothing, with any suffix."""
    folder.mkdir(parents=True, exist_ok=True)
    stems = (f"{stem}-{number}" for number in itertools.count(1))
    return next(folder / f"{stem}.png" for stem in stems if not any(folder.glob(f"{stem}.*")))


def plot_curves(curves: Mapping[str, Curve], title: str, path: Path, first: str = "steps") -> None:
    """Draws the objective against `first`, "steps" or "passes", and against seconds."""
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, field in zip(figure.subplots(1, 2, sharey=True), (first, "seconds"), strict=True):
        for name, curve in curves.items():
            axes.semilogy(getattr(curve, field), np.array(curve.objectives, float), label=name)
        axes.set(xlabel=_AXES[field])
    figure.axes[0].set(ylabel="training objective")
    figure.axes[0].legend()
    figure.suptitle(title)
    figure.savefig(path, dpi=100)
