"""The gradient method on a batch that grows."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs._engine.algebra import Tree
from optax_lbfgs._sampling.finite_sum import FiniteSum, Sample
from optax_lbfgs._sampling.growth import Growth
from optax_lbfgs._sampling.interface import SamplingMethod, Step


@dataclasses.dataclass(frozen=True)
class ProgressiveSgd(SamplingMethod):
    """Its state is the batch's size and the learning rate's state."""

    learning_rate: optax.ScalarOrSchedule
    batch_size: int | None
    growth: Growth

    def start(self, loss: FiniteSum, params: Tree) -> Any:
        rate = optax.scale_by_learning_rate(self.learning_rate).init(params)
        return {"size": jnp.int32(self.first_size(loss, 32)), "rate": rate}

    def step(self, loss: FiniteSum, params: Tree, state: Any, start: jax.Array) -> Step:
        batch = loss.evaluate(params, Sample(start, state["size"]))
        batch, accessed = self.growth.grown(loss, params, batch, lambda vector: vector)
        descend = optax.scale_by_learning_rate(self.learning_rate)
        updates, rate = descend.update(batch.gradient, state["rate"])
        after = {"size": batch.sample.size, "rate": rate}
        params = optax.apply_updates(params, updates)
        return Step(params, after, batch, batch.value, state["size"] + accessed)
