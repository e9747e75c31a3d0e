"""Stretches of steps for an Optax transformation, on batches that are reshuffled each epoch."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from experiments import optimizers
from experiments.training.records import Plan
from experiments.workloads import Examples, Problem

MOST_STEPS = 2000  # In one stretch.


class Carry(NamedTuple):
    """One run's state. `recent` is the mean loss of the last stretch's batches."""

    params: Any
    statistics: Any
    state: optax.OptState
    recent: jax.Array


class Stretch(NamedTuple):
    """`count` steps from `start`, of a run of `total`, on the rows in `table`."""

    table: np.ndarray
    rates: np.ndarray
    total: int
    seed: int
    start: int
    count: int  # type: ignore[assignment]


def rows(examples: int, batch_size: int, seed: int, start: int, count: int) -> np.ndarray:
    """The batches of `count` steps from `start`. An epoch's last short batch is dropped."""
    per_epoch = examples // batch_size
    orders = [
        np.random.default_rng([seed, epoch]).permutation(examples)[: per_epoch * batch_size]
        for epoch in range(start // per_epoch, (start + count - 1) // per_epoch + 1)
    ]
    table = np.concatenate(orders, dtype=np.int32).reshape(-1, batch_size)
    return table[start % per_epoch :][:count]


def everywhere(devices: int) -> NamedSharding:
    """A copy on each of that many devices, which lie along the axis "batch"."""
    return NamedSharding(jax.make_mesh((devices,), ("batch",), (AxisType.Auto,)), PartitionSpec())


class BatchStepper:
    """One compiled program for any rates, budget and seed. Each batch is split over the devices.

    The leaves of its carry have a leading axis, with an entry for each of the plan's rates.
    """

    resuming_seconds = 0.0

    def __init__(self, problem: Problem, plan: Plan, devices: int, stretch: int) -> None:
        self.problem, self.stretch = problem, stretch
        self._optimizer = functools.partial(optimizers.build, problem, plan)
        self._everywhere = everywhere(devices)
        self._split = self._everywhere.update(spec=PartitionSpec("batch"))
        self.examples = jax.device_put(problem.data.training, self._everywhere)
        self._init = jax.jit(self._start, static_argnums=1, out_shardings=self._everywhere)
        self._jitted = jax.jit(self._steps, donate_argnums=0, out_shardings=self._everywhere)
        self._advance: Any = None

    def init(self, plan: Plan) -> Carry:
        """The carry before the first step. The steps are compiled when it returns."""
        carry = self._init(plan.seed, len(plan.rates))
        inputs = self.inputs(plan, 0, 1)
        inputs = inputs._replace(table=inputs.table[:1]) if _one_by_one(carry) else inputs
        self._advance = self._advance or self._jitted.lower(carry, self.examples, inputs).compile()
        return carry

    def inputs(self, plan: Plan, start: int, count: int) -> Stretch:
        """What `advance` needs for `count` steps, at most `stretch`."""
        table = np.zeros((self.stretch, plan.batch_size), np.int32)
        table[:count] = rows(self.problem.size, plan.batch_size, plan.seed, start, count)
        return Stretch(table, np.array(plan.rates, np.float32), plan.steps, plan.seed, start, count)

    def advance(self, carry: Carry, inputs: Stretch) -> Carry:
        """Takes the steps. The old carry is donated."""
        if not _one_by_one(carry):
            return self._advance(carry, self.examples, inputs)
        losses = []
        for index, chosen in enumerate(inputs.table[: inputs.count]):
            single = inputs._replace(table=chosen[None], start=inputs.start + index, count=1)
            carry = self._advance(carry, self.examples, single)
            losses.append(np.array(carry.recent))
        return carry._replace(recent=jax.device_put(np.mean(losses, 0), self._everywhere))

    def progress(self, carry: Carry, plan: Plan, done: int) -> tuple[int, float]:
        """The steps taken and the passes over the data."""
        gradients = optimizers.gradients_per_step(plan)
        return done, done * gradients * plan.batch_size / self.problem.size

    def _start(self, seed: int, runs: int) -> Carry:
        params, statistics = self.problem.init(jax.random.key(seed))
        state = self._optimizer(1.0, 1).init(params)
        carry = Carry(params, statistics, state, jnp.zeros((), jnp.float32))
        return jax.tree.map(lambda x: jnp.broadcast_to(x, (runs, *jnp.shape(x))), carry)

    def _steps(self, carry: Carry, examples: Examples, inputs: Stretch) -> Carry:
        (table, rates, total, seed, start, count), single = inputs, _one_by_one(carry)

        def run(carry: Carry, rate: Any) -> Carry:
            tx = self._optimizer(rate, total)

            def step(index: Any, carry: Carry) -> Carry:
                chosen = jax.lax.with_sharding_constraint(table[index], self._split)
                batch = examples[0][chosen], examples[1][chosen]
                key = jax.random.fold_in(jax.random.key(seed), start + index)

                def loss(params: Any) -> tuple[jax.Array, Any]:
                    return self.problem.loss(params, carry.statistics, batch, key)

                (value, statistics), grads = jax.value_and_grad(loss, has_aux=True)(carry.params)
                updates, state = tx.update(
                    grads,
                    carry.state,
                    carry.params,
                    grad=grads,
                    value_fn=lambda params: loss(params)[0],
                    model_inputs=(carry.statistics, batch, key),
                )
                params = optax.apply_updates(carry.params, updates)
                return Carry(params, statistics, state, carry.recent + value / count)

            carry = carry._replace(recent=jnp.zeros_like(carry.recent))
            return step(0, carry) if single else jax.lax.fori_loop(0, count, step, carry)

        if len(rates) > 1:
            return jax.vmap(run)(carry, rates)
        return jax.tree.map(lambda x: x[None], run(*jax.tree.map(lambda x: x[0], (carry, rates))))


def _one_by_one(carry: Carry) -> bool:
    """In a compiled loop, XLA's CPU backend takes 40 times as long over a convolution."""
    has_convolutions = any(x.ndim == 5 for x in jax.tree.leaves(carry.params))
    return has_convolutions and jax.default_backend() == "cpu"
