"""What the engine asks of its parts.

A part is a NamedTuple of settings, so that it is a pytree and crosses `jit`. Its state is
a NamedTuple of arrays whose types never change. Settings that fix a shape are read in
`init` alone: under `optax.inject_hyperparams` they are tracers everywhere else. A part
may have a method `check()`, which raises a `ValueError` for bad settings.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax

from optax_lbfgs._lbfgs.history import History, Pair
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.call import Call


class Point(NamedTuple):
    """One step, as a pair source sees it.

    Attributes:
        params: The iterate.
        measured: What the source's `measure` returned.
        usable: False on a skipped step, which must leave the source's state as it was.
        first: Whether this is the first usable step.
    """

    params: Tree
    measured: Tree
    usable: jax.Array
    first: jax.Array


class Estimate(NamedTuple):
    """H as it stands before a pair, as a safeguard sees it.

    Attributes:
        multiply: Maps v to H v.
        initial: The state of the initial matrix.
    """

    multiply: Callable[[Tree], Tree]
    initial: Any


class PairSource(Protocol):
    """Where pairs come from. The engine calls the methods in the order given."""

    @property
    def same_loss(self) -> bool:
        """Whether both ends of y are gradients of one loss, so that y holds no batch noise."""

    def init(self, params: Tree) -> Any:
        """The state before the first step."""

    def measure(self, state: Any, call: Call) -> Tree:
        """The gradients that the source needs. Only here may it evaluate the user's loss."""

    def observe(self, state: Any, point: Point) -> tuple[Any, jax.Array]:
        """Takes note of a point, and says whether a pair is ready."""

    def pair(self, state: Any, point: Point) -> tuple[Tree, Tree]:
        """The pair (s, y). It runs only when one is ready."""

    def advance(self, state: Any, point: Point, taken: jax.Array) -> Any:
        """Moves on. `taken` says whether this step gave a pair, accepted or not."""


@runtime_checkable
class RareSource(Protocol):
    """A pair source whose work after `observe` is rare, so the engine puts it behind one branch."""

    def is_due(self, state: Any, point: Point) -> jax.Array:
        """Whether `prepare` or `advance` has work, even if no pair is ready.

        They may also run on a step that is not due, and must then change nothing.
        """

    def prepare(self, state: Any, point: Point) -> Any:
        """The rare work that must come before `pair`."""


class Safeguard(Protocol):
    """What guards the history. The engine itself refuses any pair that is not sound."""

    def review(self, pair: Pair, estimate: Estimate) -> tuple[Pair, jax.Array]:
        """The pair to store, changed or not, and whether to store it."""


class InitialMatrix(Protocol):
    """The matrix H0 from which each recursion starts. Its state has a field `scale`."""

    @property
    def gathers(self) -> bool:
        """Whether it needs each leaf whole, which inside `shard_map` it cannot have."""

    def init(self, params: Tree, history: History) -> Any:
        """The state before the first pair."""

    def absorb(self, state: Any, pair: Pair, slot: jax.Array, yy: jax.Array) -> Any:
        """Learns from a pair that enters `slot`. `yy` is the old Y^T times its y."""

    def apply(
        self, state: Any, history: History, vector: Tree, yv: jax.Array, weights: jax.Array
    ) -> tuple[Tree, jax.Array]:
        """r = H0 (vector - Y weights), and Y^T r. `yv` is Y^T vector."""


class Momentum(Protocol):
    """How one buffer, shaped like the parameters, carries the steps on."""

    def apply(
        self, buffer: Tree, updates: Tree, multiply: Callable[[Tree], Tree], point: Point
    ) -> tuple[Tree, Tree]:
        """The direction, from one product with H, and the new buffer."""
