"""The gradient method on a batch that grows."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs import _checks as checks
from optax_lbfgs._sampling.finite_sum import FiniteSum, Sample
from optax_lbfgs._sampling.growth import Growth, checked_growth
from optax_lbfgs._sampling.interface import SamplingMethod, Step
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.program import traced_schedule


def progressive_sgd(
    learning_rate: optax.ScalarOrSchedule,
    *,
    batch_size: int | None = None,
    test: str = "inner_product",
    theta: float = 0.9,
    variance_size: int = 256,
    least_growth: float = 1.0,
) -> SamplingMethod:
    """The gradient method, on a batch that grows when its gradient gets too noisy.

        x <- x - rate g,    with a batch S such that Var(g_i.g) / |S| <= theta² |g|⁴

    Args:
        learning_rate: A number or a schedule. The growing batch does what a decay would.
        batch_size: The first batch. The default is 32.
        test: "inner_product" or "norm", the lecture's two strategies. The norm test grows
            the batch sooner.
        theta: The noise that the test allows. A smaller one grows the batch sooner.
        variance_size: The most examples that go into an estimate of the variance.
        least_growth: Each step multiplies the size by at least this, whatever the test says.

    Examples:
        >>> tx, loss = optax_lbfgs.progressive_sgd(0.4), lambda w, y: jnp.mean((w - y) ** 2)
        >>> result = optax_lbfgs.minimize(loss, 0.0, data=jnp.ones(9), optimizer=tx, max_steps=2)
        >>> bool(result.value < 0.1)
        True

    References:
        Bollapragada, Byrd and Nocedal, Adaptive Sampling Strategies, arXiv 1710.11258.
    """
    checks.learning_rate(learning_rate)
    return ProgressiveSgd(
        learning_rate,
        checks.optional_size("batch_size", batch_size, 2),
        checked_growth(test, theta, variance_size, least_growth),
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ProgressiveSgd(SamplingMethod):
    """Its state is the batch's size and the learning rate's state."""

    learning_rate: optax.ScalarOrSchedule
    batch_size: int | None
    growth: Growth

    def traced(self, join: Callable[[Tree], Tree], params: Tree, example: Tree) -> SamplingMethod:
        return dataclasses.replace(self, learning_rate=traced_schedule(self.learning_rate))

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
