"""The user's callback and the progress bar."""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import jax
from tqdm import tqdm

from optax_lbfgs._minimize.solver import SolveState
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.program import is_traced


@dataclasses.dataclass(unsafe_hash=True)
class Watcher:
    """Runs on the host. Two that are equal can share a compiled solve.

    Attributes:
        join: With a callback, puts back the leaves of the parameters that the solve holds.
        length: That of the bar, if there is to be one.
    """

    callback: Callable[..., None] | None
    join: Callable[[Tree], Tree] | None
    length: int | None
    bar: Any = dataclasses.field(default=None, compare=False)

    def show(self, steps: Any, loss: jax.Array) -> None:
        """Moves the bar to so many steps of this call."""
        if self.length is not None:
            self.bar = tqdm(total=self.length, unit="step") if self.bar is None else self.bar
            self.bar.set_postfix(loss=f"{float(loss):.6g}", refresh=False)
            self.bar.update(max(int(steps) - self.bar.n, 0))

    def finish(self, steps: jax.Array, loss: jax.Array) -> None:
        """Moves the bar for the last time."""
        self.show(steps, loss)
        self.close()

    def close(self) -> None:
        """Ends the bar."""
        if self.bar is not None:
            self.bar.close()
            self.bar = None

    def report(self, is_due: Any, began: jax.Array, state: SolveState) -> None:
        """Calls the callback. Under `vmap`, `is_due` says for which solves."""
        if is_traced(is_due):
            jax.debug.callback(
                self.report, is_due, began, state if self.callback else _brief(state)
            )
        elif is_due:
            self.show(state.steps - began, state.here.loss)
            if self.callback and self.join:
                seen = {"aux": state.here.extras, "state": state}
                named = {name: seen[name] for name in _keywords(self.callback) if name in seen}
                self.callback(state.steps, state.here.loss, self.join(state.params), **named)


def _brief(state: SolveState) -> SolveState:
    """What a bar needs, so that no large array goes to the host."""
    return jax.tree.map(lambda x: None if x.ndim else x, state)


def _keywords(callback: Callable[..., None]) -> list[str]:
    """Its parameters beyond the three that it always gets."""
    try:
        parameters = list(inspect.signature(callback).parameters.values())
    except ValueError:  # A builtin, such as `print`.
        return []
    return [x.name for i, x in enumerate(parameters) if i >= 3 or x.kind == x.KEYWORD_ONLY]
