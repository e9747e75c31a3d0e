"""Stretches of steps through `minimize`, for methods that choose their own samples."""

import timeit
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import optax_lbfgs
from experiments import optimizers
from experiments.training.batches import everywhere
from experiments.training.records import Plan
from experiments.workloads import Examples, Problem

_MOST_STEPS = 100_000  # In one stretch.


class Carry(NamedTuple):
    """As `batches.Carry`, for one run. `state` is the solve's."""

    params: Any
    statistics: Any
    state: Any
    steps: jax.Array
    passes: jax.Array


class SampleStepper:
    """A step of the plan's budget is worth one batch of evaluated examples.

    Attributes:
        resuming_seconds: What a stretch spends on checking the loss anew, and not on steps.
    """

    resuming_seconds = 0.0

    def __init__(self, problem: Problem, plan: Plan, devices: int) -> None:
        self.problem = problem
        self._optimizer = optimizers.build(problem, plan, plan.rates[0], plan.steps)
        self._everywhere = everywhere(devices)
        self.examples = self._split = jax.device_put(problem.data.training, self._everywhere)
        if problem.size % devices == 0:
            rows = self._everywhere.update(spec=jax.P("batch"))
            self._split = jax.device_put(self.examples, rows)

    def init(self, plan: Plan) -> Carry:
        """The carry before the first step. The steps are compiled when it returns."""

        def start(examples: Examples) -> Carry:
            params, _ = self.problem.init(jax.random.key(plan.seed))
            return self._solve(params, examples, max_steps=0, seed=plan.seed)

        def steps(carry: Carry, examples: Examples, passes: jax.Array) -> Carry:
            limits = {"max_steps": _MOST_STEPS, "max_passes": passes, "state": carry.state}
            return self._solve(carry.state.params, examples, **limits)

        carry = jax.jit(start, out_shardings=self._everywhere)(self._split)
        jitted = jax.jit(steps, out_shardings=self._everywhere)
        self._advance = jitted.lower(carry, self._split, np.float32(0)).compile()

        def resume() -> None:
            jax.block_until_ready(self.advance(carry, np.float32(0)))

        self.resuming_seconds = min(timeit.repeat(resume, number=1, repeat=2))
        return carry

    def inputs(self, plan: Plan, start: int, count: int) -> np.float32:
        """The passes over the data at which the stretch ends."""
        return np.float32((start + count) * plan.batch_size / self.problem.size)

    def advance(self, carry: Carry, inputs: np.float32) -> Carry:
        """Takes steps until those passes are spent, or the solve has ended."""
        return self._advance(carry, self._split, inputs)

    def progress(self, carry: Carry, plan: Plan, done: int) -> tuple[int, float]:
        """The steps taken and the passes over the data."""
        return int(carry.steps), float(carry.passes)

    def _loss(self, params: Any, batch: Examples) -> jax.Array:
        return self.problem.loss(params, {}, batch, None)[0]

    def _solve(self, params: Any, examples: Examples, **limits: Any) -> Carry:
        result = optax_lbfgs.minimize(
            self._loss, params, data=examples, optimizer=self._optimizer, **limits
        )
        # The loop finds a diverged run by its objective.
        mark = jnp.where(result.status == optax_lbfgs.Status.NOT_FINITE.value, jnp.nan, 0)
        params = jax.tree.map(lambda x: x[None] + mark, result.params)
        return Carry(params, {}, result.state, result.steps, result.evaluations.astype(jnp.float32))
