"""A model's loss and accuracy on a whole set of examples."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from experiments.workloads import Examples, Problem

_CHUNK = 500


@functools.partial(jax.jit, static_argnums=0)
def scores(problem: Problem, params: Any, statistics: Any, examples: Examples) -> dict[str, Any]:
    """Without augmentation or dropout, and with batch norm's running statistics."""

    def one(example: Examples) -> dict[str, jax.Array]:
        batch = example[0][None], example[1][None]
        outputs, targets, _ = problem.predict(params, statistics, batch, None)
        result = {"loss": problem.losses(outputs, targets)}
        if problem.workload.task != "reconstruct":
            result["accuracy"] = jnp.mean(outputs.argmax(-1) == targets)
        return result

    return jax.tree.map(jnp.mean, jax.lax.map(one, examples, batch_size=_CHUNK))
