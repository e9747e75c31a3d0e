"""The arguments of a solve that concern no one method: their checks, and their use."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from optax_lbfgs import _checks as checks
from optax_lbfgs._linesearch.box import Box
from optax_lbfgs._minimize import chunks, loop, structure
from optax_lbfgs._minimize.derivatives import differentiable
from optax_lbfgs._minimize.objective import Objective
from optax_lbfgs._minimize.result import Result
from optax_lbfgs._minimize.solver import Solver, SolveState
from optax_lbfgs._minimize.stopping import Limits
from optax_lbfgs._minimize.watcher import Watcher
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.program import is_array, is_traced

Join = Callable[[Tree], Tree]


@dataclasses.dataclass(frozen=True)
class Options:
    """`minimize` explains them."""

    max_steps: int
    max_passes: Any = None
    data: Tree = None
    sample: Callable[..., Tree] | None = None
    sample_sees_params: bool = False
    steps_per_sample: int = 100
    validation_fn: Callable[[Tree], jax.Array] | None = None
    gradient_rtol: Any = None
    value_rtol: Any = 0.0
    callback: Callable[..., None] | None = None
    callback_every: int = 100
    progress: bool = False
    approximate_derivatives: bool = False
    seed: Any = 0

    def __post_init__(self) -> None:
        checks.integer("max_steps", self.max_steps, 0, checks.MAX_COUNT)
        checks.static("max_steps", self.max_steps)
        checks.integer("steps_per_sample", self.steps_per_sample, 1, checks.MAX_COUNT)
        checks.integer("callback_every", self.callback_every, 1, checks.MAX_COUNT)
        checks.integer("seed", self.seed, 0, checks.MAX_COUNT)
        for name in ("max_passes", "gradient_rtol", "value_rtol"):
            if self.gives(name):
                checks.interval(name, getattr(self, name))
        for name in ("sample", "validation_fn", "callback"):
            if self.gives(name) and not callable(getattr(self, name)):
                raise ValueError(f"{name} must be a function, got {getattr(self, name)!r}.")
        if self.gives("sample") and self.gives("data"):
            raise ValueError(
                "Pass data (one fixed batch) or sample (a new one now and then), not both."
            )
        for name in ("validation_fn", "sample_sees_params", "steps_per_sample"):
            if self.gives(name) and not self.gives("sample"):
                raise ValueError(f"{name} would be ignored: it and its like need sample.")
        if self.gives("callback_every") and not (self.gives("callback") or self.progress):
            raise ValueError("callback_every would be ignored: it needs callback.")
        if self.gives("seed") and self.gives("sample"):
            raise ValueError("seed would be ignored: sample draws its own batches.")

    def gives(self, name: str) -> bool:
        """Whether this option differs from its default."""
        value, usual = getattr(self, name), getattr(type(self), name)
        return value is not None and (usual is None or is_traced(value) or bool(value != usual))

    def split(self, fun: Any, params: Tree) -> tuple[Tree, Join]:
        """As `structure.split`."""
        if not callable(fun):
            raise ValueError(f"fun must be the loss function, got {fun!r}.")
        return structure.split(params)

    def objective(
        self,
        loss: chunks.Loss,
        params: Tree,
        join: Join,
        bounds: Any,
        chunk_size: int | None = None,
        singly: bool = False,
    ) -> Objective:
        """Traces the user's functions."""
        if chunk_size is not None:
            checks.integer("chunk_size", chunk_size, 1, checks.MAX_COUNT)
            if self.data is None and self.sample is None:
                raise ValueError("chunk_size needs examples to split: pass data or sample.")
        sees_params = self.sample_sees_params or hasattr(self.sample, "sees_params")
        sample: Any = self.sample and (
            lambda index, x: self.sample(index, *[join(x)][:sees_params])  # type: ignore[misc]
        )
        validate: Any = self.validation_fn and (lambda x: self.validation_fn(join(x)))  # type: ignore[misc]
        box = Box.of(bounds, params)
        return Objective.of(loss, params, self.data, box, chunk_size, singly, sample, validate)

    def solve(
        self, objective: Objective, solver: Solver, params: Tree, join: Join, state: Any
    ) -> Result:
        """Runs the loop, and gives its result derivatives and the user's own tree."""
        is_watched = self.callback is not None or self.progress
        limits = Limits(
            self.max_steps,
            self.max_passes,
            self.gradient_rtol,
            self.value_rtol if self.gives("value_rtol") else None,
            self.steps_per_sample,
            self.callback_every if is_watched else None,
            self.seed,
        )
        limits = jax.tree.map(_as_number, limits)
        problem, params, state = jax.tree.map(
            lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x,
            (loop.Problem(objective, solver, limits), params, state),
        )
        if state is not None:
            _check_state(state, params)
        length = int(self.max_steps) if self.progress else None
        watcher = Watcher(self.callback, self.callback and join, length)
        result = loop.solve(problem, params, state, watcher)
        if is_traced(objective):
            result = differentiable(objective, problem.solver, result, self.approximate_derivatives)
        return result._replace(params=join(result.params))


def _as_number(value: Any) -> Any:
    """An array, so that another value compiles nothing."""
    if is_array(value):
        return value
    return np.asarray(value, np.int32 if isinstance(value, int) and value < 2**31 else float)


def _check_state(state: Any, params: Tree) -> None:
    def shapes(tree: Tree) -> list[tuple[int, ...]]:
        return list(map(np.shape, jax.tree.leaves(tree)))

    if not isinstance(state, SolveState) or shapes(params) != shapes(state.params):
        raise ValueError("state must be the state of a result, with params of these shapes.")
