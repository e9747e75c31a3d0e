"""What a solve returns."""

import enum
from typing import Any, NamedTuple

import jax
import numpy as np


class Status(enum.IntEnum):
    """Why a solve stopped. `message` says what each one means.

    Examples:
        >>> optax_lbfgs.Status(3).name
        'MAX_STEPS'
    """

    RUNNING = 0
    CONVERGED = 1
    ROUNDING_FLOOR = 2
    MAX_STEPS = 3
    SEARCH_FAILED = 4
    NOT_FINITE = 5
    NOT_A_MEAN = 6
    BAD_BOUNDS = 7

    @property
    def message(self) -> str:
        """What it means, and what to do."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.RUNNING: "The solve has not stopped.",
    Status.CONVERGED: (
        "Converged: the gradient is zero and nothing nearby is lower, or gradient_rtol or "
        "value_rtol was met."
    ),
    Status.ROUNDING_FLOOR: "Converged: nothing nearby is lower by more than rounding.",
    Status.MAX_STEPS: "The budget is spent. To go on, pass this result's params and state.",
    Status.SEARCH_FAILED: (
        "No step lowers the loss, but this point could not be shown to be a minimum. Look for a "
        "wrong gradient, a random loss, a kink, a plateau, the edge of the domain, or a loss with "
        "no lower bound. If the loss's own rounding is the cause, use float64."
    ),
    Status.NOT_FINITE: (
        "The loss or its gradient is NaN or infinite: at the start, after a step without a line "
        "search, or on too many batches in a row."
    ),
    Status.NOT_A_MEAN: (
        "chunk_size and the methods that choose their own samples need a loss that is a mean over "
        "the examples, and this one is not. In place of a sum take the mean, and divide any "
        "penalty beside it by the number of examples in all the data."
    ),
    Status.BAD_BOUNDS: "A bound is NaN, or a lower bound is above its upper one.",
}


class Result(NamedTuple):
    """A pytree of arrays, but for any leaves of `params` that are none.

    Attributes:
        params: The best point seen. On samples, the last point, or the best under
            `validation_fn`.
        value: The loss there. On samples, on the last batch, or `validation_fn`'s.
        aux: The loss's extras there, with `has_aux`.
        status: A `Status`, as an integer array.
        steps: The steps taken, with those of the solve that this one resumed.
        evaluations: The evaluations of the loss and its gradient, likewise. For a method that
            chooses its samples: all the examples evaluated, over the number that there are.
        history: The loss after 0, 1, 2, ... steps of this call, up to a million, then NaN.
        state: Pass it as `state=` to go on. `diagnostics` reads it.
        active: With bounds, its `lower` and `upper` say which variables are at that bound.

    Examples:
        >>> optax_lbfgs.minimize(jnp.cosh, 1.0, max_steps=1).message
        "The budget is spent. To go on, pass this result's params and state."
    """

    params: Any
    value: jax.Array
    aux: Any
    status: jax.Array
    steps: jax.Array
    evaluations: jax.Array
    history: jax.Array
    state: Any
    active: Any = None

    @property
    def success(self) -> jax.Array:
        """Whether it converged or reached the rounding floor."""
        return (self.status == Status.CONVERGED.value) | (
            self.status == Status.ROUNDING_FLOOR.value
        )

    @property
    def message(self) -> Any:
        """The status in words, or for mapped solves an array of them. Read it outside `jit`."""
        return np.array([status.message for status in Status], object)[np.asarray(self.status)]
