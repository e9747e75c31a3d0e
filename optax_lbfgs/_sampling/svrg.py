"""SQN's pairs with SVRG's gradient (Moritz, Nishihara and Jordan)."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs._engine import algebra
from optax_lbfgs._engine.algebra import Tree
from optax_lbfgs._sampling.finite_sum import FiniteSum, Sample
from optax_lbfgs._sampling.interface import SamplingMethod, Step


class SvrgState(NamedTuple):
    """The anchor, the gradient of all the data there, the steps since, and `sqn`'s state."""

    anchor: Tree
    mean: Tree
    position: jax.Array
    sqn: optax.OptState


@dataclasses.dataclass(frozen=True)
class Svrg(SamplingMethod):
    """Each epoch's anchor is the last iterate of the one before."""

    sqn: optax.GradientTransformationExtraArgs
    batch_size: int | None
    hessian_batch_size: int | None
    epoch_length: int | None

    def start(self, loss: FiniteSum, params: Tree) -> SvrgState:
        if (self.hessian_batch_size or 0) > len(loss):
            raise ValueError(
                f"hessian_batch_size is larger than the data's {len(loss):,} examples."
            )
        mean = algebra.zeros(jax.tree.map(algebra.widen, params))
        return SvrgState(params, mean, jnp.int32(0), self.sqn.init(params))

    def step(self, loss: FiniteSum, params: Tree, state: SvrgState, start: jax.Array) -> Step:
        size = self.first_size(loss, 100)
        hessian_size = self.hessian_batch_size or min(10 * size, len(loss))

        def anchor(_: Tree) -> Tree:
            return params, loss.evaluate(params, Sample(0, len(loss))).gradient

        def product(point: Tree, vector: Tree) -> Tree:
            return loss.hessian_product(point, vector, Sample(start + size, hessian_size))

        opens = state.position == 0
        centre, mean = algebra.when(opens, anchor, (state.anchor, state.mean))
        here, there = (loss.evaluate(x, Sample(start, size)) for x in (params, centre))
        gradient = optax.tree.add(algebra.difference(here.gradient, there.gradient), mean)
        updates, sqn = self.sqn.update(gradient, state.sqn, params, hessian_product=product)

        products = _pairs_offered(sqn) - _pairs_offered(state.sqn)
        accessed = 2 * size + jnp.where(opens, len(loss), 0) + products * hessian_size
        position = (state.position + 1) % (self.epoch_length or len(loss) // size)
        return Step(
            optax.apply_updates(params, updates),
            SvrgState(centre, mean, position, sqn),
            here._replace(gradient=gradient),
            here.value,
            accessed,
        )


def _pairs_offered(state: optax.OptState) -> jax.Array:
    return optax.tree.get(state, "pairs_accepted") + optax.tree.get(state, "pairs_rejected")
