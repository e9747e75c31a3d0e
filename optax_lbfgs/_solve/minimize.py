"""The arguments of `minimize`."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._engine.call import trainable
from optax_lbfgs._optimizers.line_search import lbfgs
from optax_lbfgs._sampling.interface import SamplingMethod
from optax_lbfgs._solve.loop import solve
from optax_lbfgs._solve.plan import Limits, Plan
from optax_lbfgs._solve.result import Result


def minimize(
    fun: Callable[..., Any],
    params: Any,
    *,
    max_steps: int,
    optimizer: optax.GradientTransformationExtraArgs | SamplingMethod | None = None,
    max_passes: ArrayLike | None = None,
    has_aux: bool = False,
    data: Any = None,
    chunk_size: int | None = None,
    sample: Callable[..., Any] | None = None,
    sample_sees_params: bool = False,
    steps_per_sample: int = 100,
    validation_fn: Callable[[Any], jax.Array] | None = None,
    gradient_rtol: ArrayLike | None = None,
    value_rtol: ArrayLike = 0.0,
    callback: Callable[[Any, Any, Any], None] | None = None,
    callback_every: int = 100,
    seed: ArrayLike = 0,
    state: Any = None,
) -> Result:
    """Minimizes `fun` from `params` in one compiled loop. It works under `jit` and `vmap`.

    By default it goes on until the budget is spent or rounding allows no more. A second
    call with the same functions, `max_steps` and shapes compiles nothing.

    Args:
        fun: The loss, `fun(params)`, or `fun(params, batch)` with `data` or `sample`.
        params: Where to start: any pytree of floating-point or complex arrays.
        max_steps: The most steps that this call takes.
        optimizer: `lbfgs(...)`, `bfgs(...)` or `nonlinear_cg(...)`; the default is `lbfgs()`.
            Or, with `data`, a method that chooses its own samples: `progressive_lbfgs(...)`,
            `progressive_sgd(...)`, `svrg_lbfgs(...)` or `newton_cg(...)`. Then `fun` must be a
            mean over the examples, and takes them one at a time, under `vmap`.
        max_passes: It starts no step once the result's `evaluations` have reached this.
        has_aux: Whether `fun` returns `(loss, extras)`, with a pytree of arrays as extras.
        data: A fixed batch. Unlike arrays that `fun` closes over, it is not compiled in.
        chunk_size: Evaluates the batch this many examples (along the first axis) at a time.
            The loss must be a mean over them. Float extras are averaged, integers summed.
            For a method that chooses its own samples, the default is 256.
        sample: A jittable `sample(index)` that returns batch 0, 1, 2, ... Each is held for
            `steps_per_sample` steps, or until it has no more to give. The history carries
            over, but no pair spans two batches.
        sample_sees_params: Calls `sample(index, params)`, as sampling by residual needs.
        steps_per_sample: See `sample`.
        validation_fn: With `sample`, scores the parameters at each redraw and at the end,
            and the lowest score's are returned.
        gradient_rtol: Stops when the gradient's largest entry is at most this share of its
            first. The default is the machine epsilon.
        value_rtol: Stops when ten steps in a row each gain at most this share of the loss.
        callback: Called on the host as `callback(step, value, params)`.
        callback_every: The steps between two calls of `callback`.
        seed: Of the order in which such a method samples.
        state: A result's `state`, to go on exactly where that solve stopped, with the same
            loss and optimizer. `params` then only has to have the same shapes.

    Returns:
        A `Result`. Failure is a `Status` in it, not an exception.
    """
    checks.integer("max_steps", max_steps, 0, checks.MAX_COUNT)
    checks.integer("steps_per_sample", steps_per_sample, 1, checks.MAX_COUNT)
    checks.integer("callback_every", callback_every, 1, checks.MAX_COUNT)
    checks.interval("value_rtol", value_rtol)
    checks.integer("seed", seed, 0, checks.MAX_COUNT)
    if not callable(fun):
        raise ValueError(f"fun must be the loss function, got {fun!r}.")
    if isinstance(optimizer, SamplingMethod) and (data is None or has_aux):
        raise ValueError(
            "This optimizer chooses its own samples: pass all the examples as data, not a "
            "sampler, and a fun(params, batch) that returns their mean loss, without has_aux."
        )
    if max_passes is not None:
        checks.interval("max_passes", max_passes)
    if gradient_rtol is not None:
        checks.interval("gradient_rtol", gradient_rtol)
    if chunk_size is not None:
        checks.integer("chunk_size", chunk_size, 1, checks.MAX_COUNT)
        if data is None and sample is None:
            raise ValueError("chunk_size needs examples to split: pass data or sample.")
    if sample is not None and data is not None:
        raise ValueError(
            "Pass data (one fixed batch) or sample (a new one now and then), not both."
        )
    if sample is None and (validation_fn is not None or sample_sees_params):
        raise ValueError("validation_fn and sample_sees_params need sample.")
    if not jax.tree.leaves(trainable(params)):
        raise ValueError("params holds nothing to train.")
    if state is not None and _shapes(params) != _shapes(getattr(state, "params", None)):
        raise ValueError("state must be the state of a result, with params of these shapes.")

    plan = Plan(
        fun,
        optimizer or lbfgs(),
        checks.static("max_steps", max_steps),
        has_aux,
        chunk_size,
        sample,
        sample_sees_params,
        validation_fn,
        callback,
    )
    limits = Limits(gradient_rtol, value_rtol, steps_per_sample, callback_every, max_passes, seed)
    return solve(plan, limits, params, data, state)


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [jax.numpy.shape(leaf) for leaf in jax.tree.leaves(tree)]
