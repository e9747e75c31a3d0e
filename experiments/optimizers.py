"""The optimizers that the commands offer, and the thesis's schedule. They know no workload."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

import optax_lbfgs
from experiments.errors import UserError
from experiments.training.records import Plan
from experiments.workloads import Problem


def cosine_schedule(peak: ArrayLike, steps: ArrayLike, warm_up: float = 0.0) -> optax.Schedule:
    """The thesis's eq. 4.2, down to zero, with a ramp over the first `warm_up` of the steps.

    It runs one step ahead of optax's, and its length may be traced.
    """

    def schedule(count: Any) -> Any:
        share = (count + 1) / steps
        ramp = jnp.minimum(1, share / warm_up) if warm_up else 1
        return ramp * peak * (1 + jnp.cos(jnp.pi * share)) / 2

    return schedule


def sgdm(learning_rate: optax.Schedule, momentum: float = 0.9) -> optax.GradientTransformation:
    """The thesis's Algorithm 5. Unlike optax's averages, it starts at the first gradient."""

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        weight = jnp.where(state.count == 0, 1, 1 - momentum)
        average = optax.incremental_update(grads, state.ema, weight)
        return average, optax.EmaState(optax.safe_increment(state.count), average)

    average = optax.GradientTransformation(optax.ema(momentum).init, update)
    return optax.chain(average, optax.scale_by_learning_rate(learning_rate))


class Optimizer(NamedTuple):
    """An entry of the table.

    Attributes:
        factory: Takes a learning rate, and then the plan's options.
        rate: A learning rate to start from.
        has_pairs: Whether `optax_lbfgs.diagnostics` has pairs to report.
        gradients: What a step evaluates, in gradients of one batch.
    """

    factory: Callable[..., Any]
    rate: float | None
    has_pairs: bool = False
    gradients: float = 1


OPTIMIZERS = {
    "stochastic_lbfgs": Optimizer(optax_lbfgs.stochastic_lbfgs, 0.5, True),
    "cautious_lbfgs": Optimizer(optax_lbfgs.cautious_lbfgs, 0.1, True),
    "online_lbfgs": Optimizer(optax_lbfgs.online_lbfgs, 0.1, True, 2),
    "shampoo": Optimizer(optax_lbfgs.shampoo, 0.003),
    "soap": Optimizer(optax_lbfgs.soap, 0.003),
    "sgdm": Optimizer(sgdm, 0.3),
    "adam": Optimizer(optax.adam, 0.003),
}


def build(problem: Problem, plan: Plan, rate: ArrayLike, steps: ArrayLike) -> Any:
    """The plan's optimizer, with a cosine schedule. The option `warm_up` is the schedule's."""
    options = dict(plan.options)
    schedule = cosine_schedule(rate, steps, options.pop("warm_up", 0.0))
    return optax.with_extra_args_support(OPTIMIZERS[plan.optimizer].factory(schedule, **options))


def gradients_per_step(plan: Plan) -> float:
    return OPTIMIZERS[plan.optimizer].gradients


def check(problem: Problem, plan: Plan) -> None:
    """Refuses a plan that could not run."""
    for rate in plan.rates:
        if rate is not None and not 0 < rate < math.inf:
            raise UserError(f"--learning-rate must be a positive number, got {rate}.")
    if plan.batch_size > problem.size:
        raise UserError(
            f"a batch of {plan.batch_size:,} is larger than the {problem.size:,} examples: "
            "lower --batch-size."
        )
    try:
        build(problem, plan, 1.0, plan.steps)
    except ValueError as error:
        raise UserError(str(error)) from error
