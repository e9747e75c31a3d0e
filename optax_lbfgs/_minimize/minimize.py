"""The arguments of `minimize`."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from jax.typing import ArrayLike

from optax_lbfgs._linesearch.transformation import searcher_of
from optax_lbfgs._methods.lbfgs import lbfgs
from optax_lbfgs._minimize import objective as objectives
from optax_lbfgs._minimize.options import Options
from optax_lbfgs._minimize.result import Result
from optax_lbfgs._minimize.sampling import SamplingSolver
from optax_lbfgs._minimize.searching import SearchSolver
from optax_lbfgs._minimize.transforming import TransformationSolver
from optax_lbfgs._sampling.interface import SamplingMethod


def minimize(
    fun: Callable[..., Any],
    params: Any,
    *,
    max_steps: int,
    optimizer: optax.GradientTransformation | SamplingMethod | None = None,
    bounds: Any = None,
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
    callback: Callable[..., None] | None = None,
    callback_every: int = 100,
    progress: bool = False,
    approximate_derivatives: bool = False,
    seed: ArrayLike = 0,
    state: Any = None,
) -> Result:
    """Minimizes `fun` from `params`. It works under `jit` and `vmap`, and can be differentiated.

    By default it goes on until the budget is spent or nothing nearby is lower. `fun` is traced
    at each call, so nothing that it captures goes stale, and the same program compiles once.

    Args:
        fun: The loss, `fun(params)`, or `fun(params, batch)` with `data` or `sample`.
        params: Where to start: any pytree of floating-point or complex arrays, or an Equinox
            module.
        max_steps: The most steps that this call takes.
        optimizer: `lbfgs(...)`, which is the default, `bfgs(...)`, `nonlinear_cg(...)`, or any
            other Optax transformation. Or, with `data`, a method that chooses its own samples:
            `progressive_lbfgs(...)`, `progressive_sgd(...)`, `svrg_lbfgs(...)` or
            `newton_cg(...)`. Then `fun` must be a mean over the examples, and takes them one at
            a time, under `vmap`.
        bounds: `(lower, upper)` or a `Bounds`. The loss is never evaluated outside them.
        max_passes: It starts no step once the result's `evaluations` have reached this.
        has_aux: Whether `fun` returns `(loss, extras)`, with a pytree of arrays as extras.
        data: A fixed batch.
        chunk_size: Evaluates the batch this many examples (along the first axis) at a time.
            The loss must be a mean over them. Extras with a row for each example are joined,
            other floats are averaged, and integers are summed. For a method that chooses its
            own samples, the default is 256.
        sample: A jittable `sample(index)` that returns batch 0, 1, 2, ... Each is held for
            `steps_per_sample` steps, or until it has no more to give. The history carries
            over, but no pair spans two batches.
        sample_sees_params: Calls `sample(index, params)`, as sampling by residual needs.
        steps_per_sample: See `sample`.
        validation_fn: With `sample`, scores the parameters at each redraw and at the end,
            and the lowest score's are returned.
        gradient_rtol: If given, it also stops, with success, when the gradient's largest entry
            is at most this share of its first. After a bad start, that can be far too soon.
        value_rtol: If positive, likewise when ten steps in a row each gain at most this share
            of the loss.
        callback: Called on the host as `callback(step, value, params)`. If it has further
            parameters named `aux` or `state`, it gets the extras or the solve's state.
        callback_every: The steps between two calls of `callback`.
        progress: Whether to show a progress bar.
        approximate_derivatives: Whether to differentiate a solve that did not succeed as if it
            had. By default such a derivative is NaN.
        seed: Of the nudge that tests a minimum, and of the order in which a method samples.
        state: A result's `state`, with all that its optimizer has learned. From that result's
            `params`, on the same loss, the solve goes on exactly as if it had not stopped.

    Returns:
        A `Result`. Failure is a `Status` in it, not an exception.

    Examples:
        >>> result = optax_lbfgs.minimize(lambda x: jnp.cosh(x - 2), 0.0, max_steps=100)
        >>> bool(result.success), round(float(result.params), 3)
        (True, 2.0)
    """
    options = Options(
        max_steps,
        max_passes,
        data,
        sample,
        sample_sees_params,
        steps_per_sample,
        validation_fn,
        gradient_rtol,
        value_rtol,
        callback,
        callback_every,
        progress,
        approximate_derivatives,
        seed,
    )
    optimizer = lbfgs() if optimizer is None else optimizer
    searcher, samples = searcher_of(optimizer), isinstance(optimizer, SamplingMethod)
    if not (samples or (hasattr(optimizer, "init") and hasattr(optimizer, "update"))):
        raise ValueError(
            f"optimizer must be an Optax transformation, such as lbfgs(), got {optimizer!r}."
        )
    if searcher is not None and searcher.bounds is not None:
        if bounds is not None:
            raise ValueError("Pass bounds to minimize or to lbfgs, not to both.")
        bounds = searcher.bounds
    if samples:
        SamplingSolver.check(options, has_aux, bounds)
        chunk_size = SamplingSolver.usual_chunk_size if chunk_size is None else chunk_size

    def loss(params: Any, batch: Any) -> Any:
        output, extras = objectives.called(fun, join, has_aux, params, batch)
        return objectives.scalar_loss(output), extras

    with objectives.full_precision():
        arrays, join = options.split(fun, params)
        objective = options.objective(loss, arrays, join, bounds, chunk_size, samples)
        solver: Any
        if isinstance(optimizer, SamplingMethod):
            solver = SamplingSolver.of(optimizer, objective, options, arrays, join, chunk_size)
        elif searcher is not None and searcher.linesearch is not None:
            solver = SearchSolver.of(searcher, objective)
        else:
            solver = TransformationSolver.of(optimizer, objective, arrays)
        return options.solve(objective, solver, arrays, join, state)
