"""What `minimize` returns."""

import enum
from typing import Any, NamedTuple

import jax


class Status(enum.IntEnum):
    """Why `minimize` stopped.

    Attributes:
        RUNNING: It has not. No result has this status.
        CONVERGED: The gradient fell to `gradient_rtol` of its first size, or the loss fell
            by at most `value_rtol` of itself in each of ten steps in a row.
        ROUNDING_FLOOR: No step lowers the loss, and none promises more than rounding could
            hide. To go further, use float64.
        MAX_STEPS: The budget of steps or passes is spent. Pass the result's `state` to go on.
        SEARCH_FAILED: No step lowers the loss, though the gradient says that one should.
            Look for a wrong gradient, a random loss, a kink, the edge of the domain, or a
            loss with no lower bound.
        NOT_FINITE: The loss or its gradient is NaN or infinite at the first point or, with
            a sampler, on more batches in a row than `max_consecutive_skips`.
    """

    RUNNING = 0
    CONVERGED = 1
    ROUNDING_FLOOR = 2
    MAX_STEPS = 3
    SEARCH_FAILED = 4
    NOT_FINITE = 5


class Result(NamedTuple):
    """A pytree of arrays.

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
    """

    params: Any
    value: jax.Array
    aux: Any
    status: jax.Array
    steps: jax.Array
    evaluations: jax.Array
    history: jax.Array
    state: Any

    @property
    def success(self) -> jax.Array:
        """Whether it converged or reached the rounding floor."""
        return (self.status == Status.CONVERGED.value) | (
            self.status == Status.ROUNDING_FLOOR.value
        )
