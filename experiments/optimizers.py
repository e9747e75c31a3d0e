"""The optimizers that the commands offer, and the thesis's schedule."""

import dataclasses
import math
from collections.abc import Callable
from inspect import signature
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

import optax_lbfgs
from experiments.errors import UserError
from experiments.kfac import kfac
from experiments.thesis import published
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


def heavy_ball(
    learning_rate: optax.Schedule, momentum: float = 0.9
) -> optax.GradientTransformation:
    """Polyak's method."""
    return optax.sgd(learning_rate, momentum)


def nesterov(learning_rate: optax.Schedule, momentum: float = 0.9) -> optax.GradientTransformation:
    """Nesterov's method."""
    return optax.sgd(learning_rate, momentum, nesterov=True)


def muon(learning_rate: optax.Schedule, beta: float = 0.95) -> optax.GradientTransformation:
    """optax's Muon on every kernel, scaled to share one rate with the Adam of the other leaves."""

    def axes(leaf: jax.Array) -> Any:
        rows = tuple(range(leaf.ndim - 1))
        return optax.contrib.MuonDimensionNumbers(rows, leaf.ndim - 1) if rows else None

    return optax.contrib.muon(
        learning_rate,
        beta=beta,
        muon_weight_dimension_numbers=lambda params: jax.tree.map(axes, params),
        consistent_rms=0.2,
    )


class Optimizer(NamedTuple):
    """An entry of the table.

    Attributes:
        factory: Takes a learning rate, if it has one, and then the plan's options.
        rate: A learning rate to start from, or None if it has none.
        has_pairs: Whether `optax_lbfgs.diagnostics` has pairs to report.
        gradients: What a step evaluates, in batches. None if it runs through `minimize`, which
            counts for itself.
        gradients_per_window: What it evaluates beyond that, every `update_frequency` steps.
        sees_model: Whether the factory also takes the `problem` and the `batch_size`.
    """

    factory: Callable[..., Any]
    rate: float | None
    has_pairs: bool = False
    gradients: float | None = 1
    gradients_per_window: int = 0
    sees_model: bool = False


OPTIMIZERS = {
    "stochastic_lbfgs": Optimizer(optax_lbfgs.stochastic_lbfgs, 0.5, True),
    "cautious_lbfgs": Optimizer(optax_lbfgs.cautious_lbfgs, 0.1, True),
    "online_lbfgs": Optimizer(optax_lbfgs.online_lbfgs, 0.1, True, 2),
    "whitened_lbfgs": Optimizer(optax_lbfgs.whitened_lbfgs, 0.01, True),
    "sqn": Optimizer(optax_lbfgs.sqn, 0.03, True, gradients_per_window=1),
    "momentum_lbfgs": Optimizer(optax_lbfgs.momentum_lbfgs, 0.03, True),
    "shampoo": Optimizer(optax_lbfgs.shampoo, 0.003),
    "soap": Optimizer(optax_lbfgs.soap, 0.003),
    "svrg_lbfgs": Optimizer(optax_lbfgs.svrg_lbfgs, 0.01, True, None),
    "progressive_sgd": Optimizer(optax_lbfgs.progressive_sgd, 0.3, False, None),
    "progressive_lbfgs": Optimizer(optax_lbfgs.progressive_lbfgs, None, True, None),
    "newton_cg": Optimizer(optax_lbfgs.newton_cg, None, False, None),
    "lbfgs": Optimizer(optax_lbfgs.lbfgs, None, True, None),
    "bfgs": Optimizer(optax_lbfgs.bfgs, None, True, None),
    "nonlinear_cg": Optimizer(optax_lbfgs.nonlinear_cg, None, False, None),
    "sgd": Optimizer(optax.sgd, 0.3),
    "sgdm": Optimizer(sgdm, 0.3),
    "heavy_ball": Optimizer(heavy_ball, 0.03),
    "nesterov": Optimizer(nesterov, 0.03),
    "adagrad": Optimizer(optax.adagrad, 0.3),
    "adam": Optimizer(optax.adam, 0.003),
    "adamw": Optimizer(optax.adamw, 0.003),
    "muon": Optimizer(muon, 0.01),
    "kfac": Optimizer(kfac, 0.03, gradients=2, sees_model=True),
}


def build(problem: Problem, plan: Plan, rate: Any, steps: ArrayLike) -> Any:
    """The plan's optimizer. A transformation's rate follows the cosine schedule, whose
    `warm_up` is one of the options; that of any other method is constant."""
    entry, options = OPTIMIZERS[plan.optimizer], dict(plan.options)
    if entry.gradients is None:
        return entry.factory(**options) if rate is None else entry.factory(rate, **options)
    if entry.sees_model:
        options |= {"problem": problem, "batch_size": plan.batch_size}
    schedule = cosine_schedule(rate, steps, options.pop("warm_up", 0.0))
    return optax.with_extra_args_support(entry.factory(schedule, **options))


def with_defaults_of_format_1(plan: Plan) -> Plan:
    """A run goes on with the settings that it began with."""
    zoom = optax.scale_by_zoom_linesearch
    old: dict[str, dict[str, Any]] = {
        "lbfgs": {"memory_size": 10, "linesearch": zoom(20, initial_guess_strategy="one")},
        "bfgs": {"linesearch": zoom(20, initial_guess_strategy="one")},
        "nonlinear_cg": {"linesearch": zoom(30, curv_rtol=0.1, initial_guess_strategy="one")},
        "shampoo": {"layer_axes": optax_lbfgs.LayerAxes(outputs=0)},
    }
    for name in ("stochastic_lbfgs", "cautious_lbfgs", "online_lbfgs"):
        old[name] = published.THRESHOLD
    return dataclasses.replace(plan, options=old.get(plan.optimizer, {}) | plan.options)


def gradients_per_step(plan: Plan) -> float:
    """What a step of a transformation evaluates, in batches."""
    entry = OPTIMIZERS[plan.optimizer]
    if not entry.gradients_per_window:
        return entry.gradients or 0
    usual = signature(entry.factory).parameters["update_frequency"].default
    window = plan.options.get("update_frequency", usual)
    return (entry.gradients or 0) + entry.gradients_per_window / window


def check(problem: Problem, plan: Plan) -> None:
    """Refuses a plan that could not run."""
    for rate in plan.rates:
        if rate is not None and not (isinstance(rate, int | float) and 0 < rate < math.inf):
            raise UserError(f"--learning-rate must be a positive number, got {rate}.")
    if plan.batch_size > problem.size:
        raise UserError(
            f"a batch of {plan.batch_size:,} is larger than the {problem.size:,} examples: "
            "lower --batch-size."
        )
    is_solver = OPTIMIZERS[plan.optimizer].gradients is None
    if is_solver and problem.workload.is_random:
        raise UserError(
            f"{plan.optimizer} needs a loss that is a fixed mean over the examples, but "
            f"{problem.name} has augmentation and batch norm: choose a mini-batch optimizer."
        )
    try:
        build(problem, plan, plan.rates[0], plan.steps)
    except ValueError as error:
        raise UserError(str(error)) from error
