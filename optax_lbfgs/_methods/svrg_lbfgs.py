"""SQN's pairs with SVRG's gradient (Moritz, Nishihara and Jordan)."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from optax_lbfgs import _checks as checks
from optax_lbfgs._methods.sqn import sqn
from optax_lbfgs._sampling.finite_sum import FiniteSum, Sample
from optax_lbfgs._sampling.interface import SamplingMethod, Step
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.program import traced_schedule


def svrg_lbfgs(
    learning_rate: optax.ScalarOrSchedule,
    *,
    batch_size: int | None = None,
    hessian_batch_size: int | None = None,
    epoch_length: int | None = None,
    update_frequency: int = 10,
    history_size: int = 10,
    cosine_threshold: float = 0.01,
) -> SamplingMethod:
    """`sqn` with SVRG's gradient (Moritz, Nishihara and Jordan).

        x <- x - rate H (g_S(x) - g_S(anchor) + g(anchor))

    On a strongly convex sum it converges linearly, with a constant learning rate.

    Args:
        learning_rate: A number or a schedule. Start from 0.01.
        batch_size: The examples in a step. The default is 100.
        hessian_batch_size: Those in a Hessian product. The default is ten batches.
        epoch_length: The steps between two gradients of all the data. The default is one pass.
        update_frequency: As in `sqn`.
        history_size: Likewise.
        cosine_threshold: Likewise.

    Examples:
        >>> tx, loss = optax_lbfgs.svrg_lbfgs(0.3), lambda w, y: jnp.mean((w - y) ** 2)
        >>> result = optax_lbfgs.minimize(loss, 0.0, data=jnp.ones(9), optimizer=tx, max_steps=3)
        >>> bool(result.value < 0.1)
        True

    References:
        Moritz et al., A Linearly-Convergent Stochastic L-BFGS Algorithm, arXiv 1508.02087.
    """
    settings = {
        "update_frequency": update_frequency,
        "history_size": history_size,
        "cosine_threshold": cosine_threshold,
    }
    sqn(learning_rate, **settings)  # type: ignore[arg-type]  # Checks them.
    return Svrg(
        learning_rate,
        settings,
        checks.optional_size("batch_size", batch_size),
        checks.optional_size("hessian_batch_size", hessian_batch_size),
        checks.optional_size("epoch_length", epoch_length),
    )


class SvrgState(NamedTuple):
    """The anchor, the gradient of all the data there, the steps since, and `sqn`'s state."""

    anchor: Tree
    mean: Tree
    position: jax.Array
    sqn: optax.OptState


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Svrg(SamplingMethod):
    """Each epoch's anchor is the last iterate of the one before."""

    learning_rate: optax.ScalarOrSchedule
    settings: dict[str, Any]
    batch_size: int | None
    hessian_batch_size: int | None
    epoch_length: int | None

    @property
    def sqn(self) -> optax.GradientTransformationExtraArgs:
        return sqn(self.learning_rate, **self.settings)

    def traced(self, join: Callable[[Tree], Tree], params: Tree, example: Tree) -> SamplingMethod:
        return dataclasses.replace(self, learning_rate=traced_schedule(self.learning_rate))

    def refreshed(self, loss: FiniteSum, params: Tree, state: SvrgState) -> SvrgState:
        size = jnp.where(state.position == 0, 0, len(loss))
        mean = loss.evaluate(state.anchor, Sample(0, size)).gradient
        return state._replace(mean=algebra.where(size > 0, mean, state.mean))

    def reaches(self, length: int) -> bool:
        return (self.batch_size or 100) >= length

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
