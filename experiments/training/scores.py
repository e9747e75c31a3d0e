"""A model's loss and accuracy on a whole set of examples."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from experiments.workloads import Examples, Problem

_CHUNK = 1000


def scores(problem: Problem, model: Any, examples: Any) -> dict[str, float]:
    """Without augmentation or dropout, and with batch norm's running statistics.

    `model` is the parameters and those statistics.
    """
    examples, length = jax.tree.map(jnp.asarray, examples), len(examples[0])
    parts = [
        _sums(problem, min(_CHUNK, length - start), model, examples, start)
        for start in range(0, length, _CHUNK)
    ]
    return jax.tree.map(lambda *sums: sum(map(float, sums)) / length, *parts)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _sums(
    problem: Problem, count: int, model: Any, examples: Examples, start: int
) -> dict[str, jax.Array]:
    batch = jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, count), examples)
    outputs, targets, _ = problem.predict(model[0], model[1], batch, None)
    sums = {"loss": problem.losses(outputs, targets).sum()}
    if problem.workload.task != "reconstruct":
        sums["accuracy"] = count * jnp.mean(outputs.argmax(-1) == targets)
    return sums
