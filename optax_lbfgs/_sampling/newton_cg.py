"""Inexact Newton steps by conjugate gradients, with the curvature of a sub-sample."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs._engine import algebra
from optax_lbfgs._engine.algebra import Tree
from optax_lbfgs._sampling.backtracking import backtrack
from optax_lbfgs._sampling.finite_sum import Batch, FiniteSum, Sample
from optax_lbfgs._sampling.growth import Growth
from optax_lbfgs._sampling.interface import SamplingMethod, Step

Function = Callable[[Tree, Tree], Tree]
_FEWEST_EXAMPLES = 256  # For the curvature, unless the batch has fewer.


class _Solve(NamedTuple):
    """CG's iterate x, its residual r and its direction p."""

    x: Tree
    r: Tree
    p: Tree
    rr: jax.Array
    products: jax.Array
    done: jax.Array


def conjugate_gradients(
    multiply: Callable[[Tree], Tree], b: Tree, most_steps: int, rtol: float
) -> tuple[Tree, jax.Array]:
    """Solves A x = b from zero, and counts the products.

    On meeting a direction whose curvature is not positive it returns its last iterate or, at
    the first step, b. JAX's own solver has no such exit.
    """
    bb = algebra.dot(b, b, jnp.zeros((), algebra.scalar_dtype(b)))

    def iterate(old: _Solve) -> _Solve:
        image = multiply(old.p)
        length = old.rr / algebra.dot(old.p, image, bb)
        bends_up = (length > 0) & (length < jnp.inf)
        x = algebra.add_scaled(old.x, jnp.where(bends_up, length, old.products == 0), old.p)
        r = algebra.add_scaled(old.r, -length, image)
        rr = algebra.dot(r, r, bb)
        p = algebra.add_scaled(r, rr / old.rr, old.p)
        return _Solve(x, r, p, rr, old.products + 1, ~(bends_up & (rr > rtol**2 * bb)))

    start = _Solve(algebra.zeros(b), b, b, bb, jnp.int32(0), ~(bb > 0))
    end = jax.lax.while_loop(lambda s: ~s.done & (s.products < most_steps), iterate, start)
    return end.x, end.products


@dataclasses.dataclass(frozen=True)
class NewtonCg(SamplingMethod):
    """Its state is the batch's size. Without a `growth`, that is all the data by default."""

    batch_size: int | None
    growth: Growth | None
    hessian_share: float
    max_cg_steps: int
    cg_rtol: float
    damping: float
    gauss_newton: tuple[Function, Function] | None

    def start(self, loss: FiniteSum, params: Tree) -> jax.Array:
        return jnp.int32(self.first_size(loss, 512 if self.growth else len(loss)))

    def step(self, loss: FiniteSum, params: Tree, state: jax.Array, start: jax.Array) -> Step:
        batch, accessed = loss.evaluate(params, Sample(start, state)), state
        if self.growth:
            batch, more = self.growth.grown(loss, params, batch, lambda vector: vector)
            accessed += more
        size = jnp.asarray(batch.sample.size)
        share = jnp.clip(jnp.int32(self.hessian_share * size), min=_FEWEST_EXAMPLES)
        few, curved = Sample(start, jnp.minimum(share, size)), self._curved(loss, params)

        def multiply(vector: Tree) -> Tree:
            damping = jnp.asarray(self.damping, batch.value.dtype)
            return algebra.add_scaled(curved.hessian_product(params, vector, few), damping, vector)

        def evaluate(trial: Tree) -> Batch:
            return batch._replace(value=loss.value(trial, batch.sample))

        step, products = conjugate_gradients(
            multiply, batch.gradient, self.max_cg_steps, self.cg_rtol
        )
        found = backtrack(evaluate, params, batch, step, jnp.ones_like(batch.value), 0.0)
        accessed += products * few.size + found.trials * size
        # A batch of all the data starts where the last one did, so move its sub-sample on.
        batch = batch._replace(
            sample=Sample(start + jnp.where(size < len(loss), 0, few.size), size)
        )
        return Step(
            found.params, size, batch, found.batch.value, accessed, found.promised, found.failed
        )

    def _curved(self, loss: FiniteSum, params: Tree) -> FiniteSum:
        """A loss with the wanted Hessian: Gauss-Newton's is that of the linearised model."""
        if self.gauss_newton is None:
            return loss
        model, criterion = self.gauss_newton

        def linearised(point: Tree, batch: Tree) -> jax.Array:
            offset = optax.tree.sub(point, params)
            outputs, change = jax.jvp(lambda p: model(p, batch), (params,), (offset,))
            return criterion(optax.tree.add(outputs, change), batch)

        return dataclasses.replace(loss, fun=linearised)
