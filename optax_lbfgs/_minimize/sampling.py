"""The solver for a method that chooses its own samples. Each turn is one step."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_lbfgs._guard import Skips
from optax_lbfgs._lbfgs.memory import Memory, PairReport
from optax_lbfgs._minimize.chunks import count_examples
from optax_lbfgs._minimize.objective import Objective
from optax_lbfgs._minimize.options import Options
from optax_lbfgs._minimize.solver import Defaults, SolveState, Turn
from optax_lbfgs._minimize.stopping import Limits
from optax_lbfgs._sampling.finite_sum import FiniteSum, Ring
from optax_lbfgs._sampling.interface import SamplingMethod
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.shares import Shares, one_example

_MOST_SKIPS = 10


class SamplingState(NamedTuple):
    """The method's own state, and its place in the data.

    Attributes:
        order: The examples' places in the ring from which samples are cut.
        cursor: Where the next sample starts.
        batch_size: The size of the last batch.
        accessed: The examples evaluated, as whole passes and a remainder.
        failed: Whether the last step's search found no lower loss.
    """

    method: Any
    order: jax.Array
    cursor: jax.Array
    batch_size: jax.Array
    accessed: jax.Array
    failed: jax.Array
    skips: Skips

    def pair_report(self) -> PairReport:
        """What has become of the pairs, if the method keeps any."""
        nodes = jax.tree.leaves(self.method, lambda node: isinstance(node, Memory))
        reports = (node.pair_report() for node in nodes if isinstance(node, Memory))
        return next(reports, PairReport.none(self.cursor.astype(jnp.float32)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SamplingSolver(Defaults):
    """Hands the method a finite sum, keeps its counts, and skips steps that are not finite."""

    method: SamplingMethod
    chunk_size: int
    shares: Shares

    usual_chunk_size = 256

    @staticmethod
    def check(options: Options, has_aux: bool, bounds: Any) -> None:
        """Refuses the arguments that no such method can use."""
        if options.data is None or has_aux:
            raise ValueError(
                "This optimizer chooses its own samples: pass all the examples as data, not a "
                "sampler, and a fun(params, batch) that returns their mean loss, without has_aux."
            )
        if bounds is not None:
            raise ValueError("A method that chooses its own samples takes no bounds: use lbfgs.")

    @classmethod
    def of(
        cls,
        method: SamplingMethod,
        objective: Objective,
        options: Options,
        params: Tree,
        join: Callable[[Tree], Tree],
        chunk_size: Any,
    ) -> "SamplingSolver":
        """Traces the method's own functions as they are now."""
        for name in ("gradient_rtol", "value_rtol"):
            if options.gives(name) and not method.reaches(count_examples(objective.data)):
                raise ValueError(
                    f"{name} would be ignored: this method's batch is never all the data."
                )
        method = method.traced(join, params, one_example(objective.data))
        return cls(method, int(chunk_size), Shares.of(objective.data))

    def _loss(self, objective: Objective, ring: Ring) -> FiniteSum:
        assert objective.single is not None
        return FiniteSum(objective.single, objective.data, ring, self.chunk_size, self.shares)

    def idle(self, objective: Objective, state: SolveState) -> Ring:
        order = state.optimizer.order
        if len(order) != (length := count_examples(objective.data)):
            raise ValueError(f"state was made for {len(order):,} examples, not {length:,}.")
        return Ring.of(order, self.shares)

    def init(self, objective: Objective, params: Tree, limits: Limits) -> SamplingState:
        order = jax.random.permutation(jax.random.key(limits.seed), count_examples(objective.data))
        order, zero = order.astype(jnp.int32), jnp.zeros((), jnp.int32)
        method = self.method.start(self._loss(objective, Ring.of(order, self.shares)), params)
        accessed, failed = jnp.zeros(2, jnp.int32), jnp.zeros((), bool)
        return SamplingState(method, order, zero, zero, accessed, failed, Skips.none())

    def step(
        self, objective: Objective, limits: Limits, state: SolveState, work: Any, refresh: jax.Array
    ) -> Turn:
        loss = self._loss(objective, work)

        def renew(method: Any) -> Any:
            return self.method.refreshed(loss, state.params, method)

        method = algebra.when(refresh & (state.steps > 0), renew, state.optimizer.method)
        state = state._replace(optimizer=state.optimizer._replace(method=method))
        never = jnp.zeros_like(refresh)
        idle = Turn(state, None, never, jnp.zeros_like(state.here.loss), never, never, never)
        turn = algebra.when(~refresh, lambda turn: self._step(loss, turn.state), idle)
        return turn._replace(work=work)

    def _step(self, loss: FiniteSum, state: SolveState) -> Turn:
        old = state.optimizer
        step = self.method.step(loss, state.params, old.method, old.cursor)
        (start, size), value, gradient = step.batch
        usable = jnp.isfinite(value + algebra.largest((gradient, step.params), value))
        passes, rest = jnp.divmod(old.accessed[1] + jnp.int32(step.accessed), len(loss))
        own = old._replace(
            method=step.state,
            cursor=(start + size) % len(loss),
            batch_size=size,
            accessed=jnp.stack([old.accessed[0] + passes, rest]),
            failed=jnp.asarray(step.failed) & usable,
            skips=old.skips.after(usable, _MOST_SKIPS),
        )
        gradient = algebra.cast_like(gradient, state.params)
        state = state._replace(
            params=algebra.where(usable, step.params, state.params),
            here=state.here._replace(loss=step.value, gradient=gradient),
            optimizer=own,
        )
        predicted, is_whole = jnp.asarray(step.predicted, value.dtype), usable & (size == len(loss))
        ended = jnp.ones_like(usable)
        return Turn(state, None, ended, predicted, own.failed, own.skips.diverged, is_whole)

    def passes(self, state: SolveState) -> jax.Array:
        whole, rest = state.optimizer.accessed.astype(state.here.loss.dtype)
        return state.evaluations.astype(whole.dtype) + whole + rest / len(state.optimizer.order)
