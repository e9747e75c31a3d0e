"""NIST's Statistical Reference Datasets for nonlinear regression."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.numpy import arctan, cos, exp, pi, polyval, sin

from experiments.errors import UserError

Model = Callable[[Any, Any], jax.Array]


def _ratio(degree: int) -> Model:
    return lambda b, x: polyval(b[degree::-1], x) / (1 + x * polyval(b[:degree:-1], x))


def _enso(b: Any, x: Any) -> jax.Array:
    waves = ((12, b[1], b[2]), b[3:6], b[6:9])
    return b[0] + sum(c * cos(2 * pi * x / t) + s * sin(2 * pi * x / t) for t, c, s in waves)


# A data set's model is that of the first entry with which its name starts.
_MODELS: dict[Any, Model] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    ("BoxBOD", "Misra1a"): lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Chwirut": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss": lambda b, x: (
        b[0] * exp(-b[1] * x) + sum(a * exp(-(((x - c) / w) ** 2)) for a, c, w in (b[2:5], b[5:]))
    ),
    ("Hahn1", "Thurber"): _ratio(3),
    "Kirby2": _ratio(2),
    "Lanczos": lambda b, x: exp(-x[:, None] * b[1::2]) @ b[::2],
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[0] * exp(-b[2] * x[1]),  # Of log y.
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
}


class Regression(NamedTuple):
    """One data set, with its two starts and its certified values and deviations."""

    residuals: Callable[[Any], jax.Array]
    starts: np.ndarray
    certified: np.ndarray
    deviations: np.ndarray


def read(path: Path) -> Regression:
    """Reads one of NIST's .dat files."""
    text = path.read_text("utf-8-sig")
    models = [model for names, model in _MODELS.items() if path.stem.startswith(names)]
    rows = re.findall(r"^\s*b\d+\s*=(.*)", text, re.MULTILINE)
    if not (models and rows and "Data:" in text):
        raise UserError(f"{path} is none of NIST's 27 regressions.")
    table = np.loadtxt(rows).T
    y, *x = np.loadtxt(text.rpartition("Data:")[2].splitlines()[1:]).T
    y = np.log(y) if path.stem == "Nelson" else y
    return Regression(lambda b: models[0](b, np.squeeze(x)) - y, table[:2], table[2], table[3])
