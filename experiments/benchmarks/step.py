"""Times optimizers side by side on one tree."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from experiments.benchmarks.counts import counts_of
from experiments.benchmarks.interfaces import Interface, Params, curvature_of
from experiments.benchmarks.subjects import Subject
from experiments.benchmarks.trees import Shapes


class Cost(NamedTuple):
    """What one optimizer costs. Bytes are summed over the devices."""

    step_seconds: float
    compile_seconds: float
    state_bytes: int
    temporary_bytes: int
    branches: int
    kernels: int


def _draw(shapes: Shapes, seed: int, devices: int) -> Params:
    """Random leaves, each split over the devices along its last axis that divides evenly."""
    random, mesh = np.random.default_rng(seed), Mesh(jax.devices()[:devices], ("devices",))

    def leaf(shape: tuple[int, ...]) -> jax.Array:
        values = random.standard_normal(shape, np.float32)
        if devices == 1:
            return jnp.array(values)
        even = [axis for axis, length in enumerate(shape) if length % devices == 0]
        spec = PartitionSpec(*[None] * even[-1], "devices") if even else PartitionSpec()
        return jax.device_put(values, NamedSharding(mesh, spec))

    return {f"leaf{index:04}": leaf(shape) for index, shape in enumerate(shapes)}


@jax.jit
def _gradient(params: Params, noise: Params, index: int, curvature: Params | None) -> Params:
    """A bowl's gradient plus noise. Its pairs are accepted, and most candidates lead."""
    if curvature is not None:  # It must be the gradient of the loss that the optimizer gets.
        return optax.tree.mul(curvature, params)
    return optax.tree.add_scale(params, 1e-3 * jnp.cos(index), noise)


class _Runner:
    def __init__(self, interface: Interface, noise: Params, needs_loss: bool) -> None:
        self.params, self.noise, self.index = interface.params, noise, 0
        self.curvature = curvature_of(noise) if needs_loss else None
        # optax's S and Y start as one buffer, which could not be donated.
        self.carry = jax.tree.map(jnp.copy, interface.carry)
        jax.clear_caches()
        began = time.perf_counter()
        self.step = interface.step.lower(self.carry, noise, self.curvature).compile()
        self.compile_seconds = time.perf_counter() - began

    def seconds_per_step(self, steps: int) -> float:
        total = 0.0
        for _ in range(steps):
            self.index += 1
            grads = _gradient(self.params(self.carry), self.noise, self.index, self.curvature)
            jax.block_until_ready(grads)
            began = time.perf_counter()
            self.carry = jax.block_until_ready(self.step(self.carry, grads, self.curvature))
            total += time.perf_counter() - began
        return total / steps


def measure(
    optimizers: Mapping[str, Subject],
    shapes: Shapes,
    interface: Callable[[Any, Params], Interface],
    *,
    steps: int,
    rounds: int,
    devices: int,
) -> dict[str, Cost]:
    """The optimizers take turns, `steps` at a time. A step's time is the median round's mean."""
    noise = _draw(shapes, 1, devices)
    jax.block_until_ready(jax.jit(jnp.cos)(0.0))  # The compiler's own start-up is nobody's cost.
    runners = {
        name: _Runner(
            interface(subject.optimizer, _draw(shapes, 0, devices)), noise, subject.needs_loss
        )
        for name, subject in optimizers.items()
    }
    for runner in runners.values():
        runner.seconds_per_step(2)
    times = [
        {name: r.seconds_per_step(steps) for name, r in runners.items()} for _ in range(rounds)
    ]

    def size(tree: object) -> int:
        return sum(jnp.asarray(leaf).nbytes for leaf in jax.tree.leaves(tree))

    return {
        name: Cost(
            step_seconds=statistics.median(round_[name] for round_ in times),
            compile_seconds=runner.compile_seconds,
            state_bytes=size(runner.carry) - size(noise),
            temporary_bytes=runner.step.memory_analysis().temp_size_in_bytes * devices,
            **counts_of(runner.step.as_text())._asdict(),
        )
        for name, runner in runners.items()
    }
