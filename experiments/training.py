"""The mini-batch training loop: many steps per compiled call, with the data on the device."""

import functools
import itertools
import math
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from tqdm import tqdm

from experiments.workloads import Examples, Problem

_CURVE_POINTS = 50
_MOST_STEPS_PER_CALL = 2000


class Run(NamedTuple):
    """A finished run. `seconds` count training alone, not compiling or evaluating."""

    steps: list[int]
    seconds: list[float]
    objectives: list[float]
    compile_seconds: float
    state: optax.OptState


def batches(examples: int, batch_size: int, seed: int) -> Iterator[np.ndarray]:
    """Row numbers, batch by batch, reshuffled in each epoch. A last short batch is dropped."""
    random = np.random.default_rng(seed)
    while True:
        order = random.permutation(examples)
        yield from order[: examples - examples % batch_size].reshape(-1, batch_size)


def train(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    steps: int,
    batch_size: int,
    seed: int,
    label: str,
) -> Run:
    """Trains, and records the loss on all the data.

    It stops early if that loss is no longer finite.
    """
    tx = optax.with_extra_args_support(optimizer)
    examples = problem.examples
    batch_size = min(batch_size, len(examples[0]))
    per_call = min(math.ceil(steps / _CURVE_POINTS), _MOST_STEPS_PER_CALL)
    stream = batches(len(examples[0]), batch_size, seed)

    @functools.partial(jax.jit, donate_argnums=0)
    def advance(carry: Any, examples: Examples, table: jax.Array, count: int) -> Any:
        def step(index: jax.Array, carry: Any) -> Any:
            (params, state), rows = carry, table[index]
            batch = examples[0][rows], examples[1][rows]

            def loss(params: Any) -> jax.Array:
                return problem.loss(params, batch)

            grads = jax.grad(loss)(params)
            updates, state = tx.update(grads, state, params, grad=grads, value_fn=loss)
            return optax.apply_updates(params, updates), state

        return jax.lax.fori_loop(0, count, step, carry)

    params = problem.init(jax.random.key(seed))
    carry, objective = (params, tx.init(params)), jax.jit(problem.loss)
    began = time.perf_counter()
    table_type = jax.ShapeDtypeStruct((per_call, batch_size), np.int32)
    compiled = advance.lower(carry, examples, table_type, 0).compile()
    compile_seconds = time.perf_counter() - began

    done, seconds, objectives = [0], [0.0], [float(objective(params, examples))]
    with tqdm(total=steps, desc=label, unit="step") as bar:
        while done[-1] < steps and math.isfinite(objectives[-1]):
            began, count = time.perf_counter(), min(per_call, steps - done[-1])
            table = np.array(list(itertools.islice(stream, per_call)), np.int32)
            carry = jax.block_until_ready(compiled(carry, examples, table, count))
            seconds.append(seconds[-1] + time.perf_counter() - began)
            objectives.append(float(objective(carry[0], examples)))
            done.append(done[-1] + count)
            bar.set_postfix(objective=f"{objectives[-1]:.4g}", refresh=False)
            bar.update(count)
    return Run(done, seconds, objectives, compile_seconds, carry[1])
