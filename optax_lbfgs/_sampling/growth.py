"""Progressive batching: the tests that say when a batch is too small, and its growth."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_lbfgs import _checks as checks
from optax_lbfgs._sampling.finite_sum import Batch, FiniteSum, Sample
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree

TESTS = ("inner_product", "norm")
_MOST_GROWTH = 5  # In one step: one unlucky variance cannot be taken back.


class Growth(NamedTuple):
    """The lecture's two strategies, with variances from the first `variance_size` examples.

    The norm test asks that Var(g_i) / |S| <= theta^2 |g|^2. The inner-product test asks that
    Var(H g_i . H g) / |S| <= theta^2 |H g|^4, with H = I unless the method has its own.
    Whatever they say, each step multiplies the size by `least_growth` or more.
    """

    test: str
    theta: float
    variance_size: int
    least_growth: float

    def subset(self, loss: FiniteSum, batch: Batch) -> Sample:
        """The examples for a variance. A batch of all the data has none, and needs none."""
        start, size = batch.sample
        return Sample(start, jnp.where(size < len(loss), jnp.minimum(size, self.variance_size), 0))

    def noise(self, loss: FiniteSum, params: Tree, batch: Batch) -> jax.Array:
        """Var(g_i) / |g|^2."""
        variance = loss.gradient_variance(params, batch.gradient, self.subset(loss, batch))
        return variance / algebra.dot(batch.gradient, batch.gradient, variance)

    def grown(
        self, loss: FiniteSum, params: Tree, batch: Batch, multiply: Callable[[Tree], Tree]
    ) -> tuple[Batch, jax.Array]:
        """The batch with as many more examples as the test asks, and the examples accessed."""
        subset, (start, size) = self.subset(loss, batch), batch.sample

        def measure(_: jax.Array) -> jax.Array:
            if self.test == "norm":
                return self.noise(loss, params, batch)
            u = multiply(batch.gradient)
            # With a mean slope of one, no fourth power can underflow.
            z = multiply(algebra.scale(1 / algebra.dot(u, u, batch.value), u))
            return loss.slope_variance(params, z, jnp.ones_like(batch.value), subset)

        ratio = algebra.when(subset.size > 0, measure, jnp.zeros_like(batch.value))
        needed = jnp.ceil(jnp.nan_to_num(ratio) / self.theta**2)
        now = jnp.asarray(size, needed.dtype)
        wanted = jnp.maximum(jnp.minimum(needed, _MOST_GROWTH * now), self.least_growth * now)
        wanted = jnp.ceil(jnp.minimum(wanted, 2.0**30)).astype(jnp.int32)
        more = jnp.clip(wanted, size, len(loss)) - size
        extra = loss.evaluate(params, Sample(start + size, more))
        return batch.joined(extra), subset.size + more


def checked_growth(test: str, theta: float, variance_size: int, least_growth: float) -> Growth:
    """A `Growth` with valid settings."""
    checks.choice("test", test, TESTS)
    checks.positive("theta", theta)
    checks.interval("least_growth", least_growth, low=1)
    checks.integer("variance_size", variance_size, 2, checks.MAX_COUNT)
    return Growth(test, float(theta), int(variance_size), float(least_growth))
