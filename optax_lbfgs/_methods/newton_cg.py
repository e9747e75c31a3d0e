"""Inexact Newton steps by conjugate gradients, with the curvature of a sub-sample."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs import _checks as checks
from optax_lbfgs._sampling.backtracking import backtrack
from optax_lbfgs._sampling.finite_sum import Batch, FiniteSum, Sample
from optax_lbfgs._sampling.growth import Growth, checked_growth
from optax_lbfgs._sampling.interface import SamplingMethod, Step
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.program import Program

Function = Callable[[Tree, Tree], Tree]
_FEWEST_EXAMPLES = 256  # For the curvature, unless the batch has fewer.


def newton_cg(
    *,
    progressive: bool = False,
    batch_size: int | None = None,
    theta: float = 0.5,
    variance_size: int = 256,
    least_growth: float = 1.1,
    hessian_share: float = 0.1,
    max_cg_steps: int = 10,
    cg_rtol: float = 0.1,
    damping: float = 0.0,
    gauss_newton: tuple[Function, Function] | None = None,
) -> SamplingMethod:
    """Newton's method by conjugate gradients, with a sub-sampled Hessian and backtracking.

        (Hessian on a sample + damping I) p = -g,    x <- x + t p

    CG stops at a direction of negative curvature, so every step descends.

    Args:
        progressive: Whether the batch grows, by the norm test.
        batch_size: The default is all the data or, if it grows, 512 at first.
        theta: As in `progressive_sgd`.
        variance_size: Likewise.
        least_growth: Likewise.
        hessian_share: The share of the batch for the curvature, but at least 256 examples.
        max_cg_steps: The most products in a step.
        cg_rtol: CG stops when its residual is this share of the gradient.
        damping: Adds this multiple of the identity to the curvature.
        gauss_newton: `(model, criterion)`, to use the Gauss-Newton matrix of the loss
            `criterion(model(params, batch), batch)` in place of the Hessian.

    Examples:
        >>> tx, loss = optax_lbfgs.newton_cg(), lambda w, y: jnp.mean((w - y) ** 2)
        >>> result = optax_lbfgs.minimize(loss, 0.0, data=jnp.ones(9), optimizer=tx, max_steps=1)
        >>> bool(result.value < 0.1)
        True

    References:
        Byrd, Chin, Neveitt and Nocedal, SIAM Journal on Optimization 21(3), 2011.
    """
    checks.positive("hessian_share", hessian_share)
    checks.integer("max_cg_steps", max_cg_steps, 1, checks.MAX_COUNT)
    checks.interval("cg_rtol", cg_rtol, 1)
    checks.interval("damping", damping)
    if hessian_share > 1:
        raise ValueError(f"hessian_share must be at most 1, got {hessian_share}.")
    is_pair = isinstance(gauss_newton, tuple) and list(map(callable, gauss_newton)) == [True] * 2
    if gauss_newton is not None and not is_pair:
        raise ValueError("gauss_newton must be a tuple of two functions, (model, criterion).")
    growth = checked_growth("norm", theta, variance_size, least_growth)
    if not progressive and growth != Growth("norm", 0.5, 256, 1.1):
        raise ValueError(
            "theta, variance_size and least_growth would be ignored: they need progressive=True."
        )
    return NewtonCg(
        checks.optional_size("batch_size", batch_size, 2),
        growth if progressive else None,
        float(hessian_share),
        int(max_cg_steps),
        float(cg_rtol),
        float(damping),
        gauss_newton,
    )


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


@jax.tree_util.register_dataclass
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

    def traced(self, join: Callable[[Tree], Tree], params: Tree, example: Tree) -> SamplingMethod:
        if self.gauss_newton is None:
            return self
        model, criterion = self.gauss_newton
        outputs = Program.of(lambda params, batch: model(join(params), batch), params, example)
        programs = outputs, Program.of(criterion, outputs.shapes, example)
        return dataclasses.replace(self, gauss_newton=programs)

    def reaches(self, length: int) -> bool:
        return self.growth is not None or (self.batch_size or length) >= length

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
            found.params, size, batch, found.batch.value, accessed, found.predicted, found.failed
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
