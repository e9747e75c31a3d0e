"""The CUTEst problems (Gould, Orban and Toint), as the sif2jax package ports them."""

import functools
import importlib
import importlib.util
import re
import sys
import timeit
import types
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from experiments.errors import UserError

_MOST_VARIABLES, _MOST_SECONDS = 10_000, 1e-3
# Names that match one of these are near copies, and the first in the alphabet stands for them.
_FAMILY = re.compile(
    "ARGLIN(?=[BC])|BIGGS|CHNR|CHWIRUT|S?CURLY|DIAG[INP]Q|DIXMAAN(?!A1)|DMN|DRCAV|EIGEN|EXPLIN"
    r"|FMINS|GAUSS(?=\d)|HS3(?!8)|LANCZOS|LEVYMONT|MGH1[07]|MISRA|MSQRT|NONCVXU|OBSTCL[AB]"
    r"|PFIT|VESUVI"
)
_COPIES = {"QUARTC": "DQRTIC", "HATFLDFLS": "HATFLDFL"}


class Problem(NamedTuple):
    """A loss, its start and its bounds, all in the same units.

    Attributes:
        half: "development" if settings were chosen on it, and else "held out".
    """

    name: str
    half: str
    loss: Callable[[Any], jax.Array]
    start: np.ndarray
    bounds: tuple[np.ndarray, np.ndarray] | None

    def compiled(self) -> Callable[[np.ndarray], tuple[jax.Array, jax.Array]]:
        """The loss and its gradient."""
        return _compiled(self.loss)

    def rescaled(self) -> "Problem":
        """With each variable in a random unit from 0.01 to 100."""
        random = np.random.default_rng(zlib.crc32(self.name.encode()))
        units = 10 ** random.uniform(-2, 2, len(self.start))
        return self._replace(
            loss=lambda x: self.loss(x * units),
            start=self.start / units,
            bounds=self.bounds and (self.bounds[0] / units, self.bounds[1] / units),
        )


def load(kind: str, names: Sequence[str] | None = None) -> Iterator[Problem]:
    """The "unconstrained" or "bounded" problems that are small and cheap, or those named."""
    members: dict[str, Any] = {}
    for source in sorted(_sources(kind), key=lambda source: source.name):
        if source.num_variables() <= _MOST_VARIABLES:
            members.setdefault(_family(source.name), source)
    if unknown := set(names or ()) - {source.name for source in members.values()}:
        raise UserError(f"{', '.join(sorted(unknown))} is not among the {kind} problems.")
    for index, source in enumerate(members.values()):
        if names and source.name not in names:
            continue
        problem = _convert(source, kind, "held out" if index % 2 else "development")
        if names or _gradient_seconds(problem) < _MOST_SECONDS:
            yield problem


def _family(name: str) -> str:
    if name.startswith("PALMER"):  # The digit names a data set, and the letter a model.
        return re.sub(r"\d", "", name)
    return match[0] if (match := _FAMILY.match(name)) else _COPIES.get(name, name)


def _convert(source: Any, kind: str, half: str) -> Problem:
    start, bounds = np.asarray(source.y0, float), None
    if kind == "bounded":
        bounds = np.asarray(source.bounds[0], float), np.asarray(source.bounds[1], float)
        start = np.clip(start, *bounds)
    return Problem(source.name, half, lambda x: source.objective(x, source.args), start, bounds)


@functools.lru_cache(maxsize=1)
def _compiled(loss: Callable[[Any], jax.Array]) -> Any:
    return jax.jit(jax.value_and_grad(loss))


def _gradient_seconds(problem: Problem) -> float:
    both = problem.compiled()
    return min(
        timeit.repeat(lambda: jax.block_until_ready(both(problem.start)), number=1, repeat=20)
    )


def _sources(kind: str) -> Sequence[Any]:
    """Imports one folder of sif2jax. Its own `__init__` imports all, which takes a minute."""
    if "sif2jax" not in sys.modules:
        if (spec := importlib.util.find_spec("sif2jax")) is None:
            raise UserError("cutest needs sif2jax: .venv/bin/python -m pip install sif2jax==0.0.8")
        root = Path(str(spec.origin)).parent
        for name, folder in (("sif2jax", str(root)), ("sif2jax.cutest", f"{root}/cutest")):
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [folder]
    module = importlib.import_module(f"sif2jax.cutest._{kind}_minimisation")
    return getattr(module, f"{kind}_minimisation_problems")
