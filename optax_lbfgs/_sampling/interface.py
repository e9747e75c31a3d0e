"""What `minimize` asks of a method that chooses its own samples."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax

from optax_lbfgs._sampling.finite_sum import Batch, FiniteSum
from optax_lbfgs._tree.algebra import Tree


class Step(NamedTuple):
    """What a step did.

    Attributes:
        params: Where it ended.
        state: The method's new state.
        batch: The loss and gradient that it went by. If they are not finite, the driver keeps
            the old parameters, and the state must be fit to go on from there.
        value: The batch's loss where it ended, or where it began if that is all it knows.
        accessed: The examples that it evaluated, each as often as it did.
        predicted: With a line search, the decrease that its first trial predicted.
        failed: Whether that search found no step.
    """

    params: Tree
    state: Any
    batch: Batch
    value: jax.Array
    accessed: jax.Array
    predicted: jax.Array | float = 0.0
    failed: jax.Array | bool = False


class SamplingMethod(abc.ABC):
    """A dataclass of settings and a pytree, to pass to `minimize` as `optimizer`, with `data`."""

    batch_size: int | None

    @abc.abstractmethod
    def start(self, loss: FiniteSum, params: Tree) -> Any:
        """The state before the first step."""

    @abc.abstractmethod
    def step(self, loss: FiniteSum, params: Tree, state: Any, start: jax.Array) -> Step:
        """One step. `start` is the first example that the last batch did not hold."""

    def traced(self, join: Callable[[Tree], Tree], params: Tree, example: Tree) -> "SamplingMethod":
        """With any functions among its settings as `Program`s. `join` completes the parameters."""
        return self

    def refreshed(self, loss: FiniteSum, params: Tree, state: Any) -> Any:
        """The state with what it keeps of the loss computed again, since that may be another."""
        return state

    def reaches(self, length: int) -> bool:
        """Whether its batch can come to be all of so many examples."""
        return True

    def first_size(self, loss: FiniteSum, usual: int) -> int:
        """`batch_size`, or by default the usual size if there are that many examples."""
        if self.batch_size is not None and self.batch_size > len(loss):
            raise ValueError(
                f"batch_size is {self.batch_size:,}, which is larger than the data: it has "
                f"{len(loss):,} examples."
            )
        return self.batch_size or min(usual, len(loss))

    def init(self, *args: Any, **kwargs: Any) -> NoReturn:
        """It is no Optax transformation."""
        raise ValueError(
            "This method chooses its own samples, so it needs the loss function and the data: "
            "call minimize(fun, params, data=data, optimizer=it, max_steps=...)."
        )

    update = init
