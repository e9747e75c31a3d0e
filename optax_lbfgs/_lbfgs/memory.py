"""The estimate H of the inverse Hessian: a history, its initial matrix and its counts."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optax_lbfgs._guard import count_if
from optax_lbfgs._lbfgs.diagonal import Diagonal
from optax_lbfgs._lbfgs.history import History, OrderedHistory, Pair
from optax_lbfgs._lbfgs.interfaces import Estimate, InitialMatrix, Safeguard
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree


class PairReport(NamedTuple):
    """The first fields of `Diagnostics`, where they are explained."""

    pairs_accepted: jax.Array
    pairs_rejected: jax.Array
    pairs_in_use: jax.Array
    last_curvature: jax.Array
    initial_scale: jax.Array

    @classmethod
    def none(cls, like: jax.Array) -> "PairReport":
        """The report before any pair, with floats like `like`."""
        accepted, rejected, in_use = (jnp.zeros_like(like, jnp.int32) for _ in range(3))
        return cls(accepted, rejected, in_use, jnp.zeros_like(like), jnp.ones_like(like))

    def after(self, offered: jax.Array, accepted: jax.Array, sy: jax.Array) -> "PairReport":
        """With a pair counted, if one was offered."""
        return self._replace(
            pairs_accepted=count_if(accepted, self.pairs_accepted),
            pairs_rejected=count_if(offered & ~accepted, self.pairs_rejected),
            last_curvature=jnp.where(offered, jnp.nan_to_num(sy), self.last_curvature),
        )


class Memory(NamedTuple):
    """All that defines H, and what `diagnostics` reports of it."""

    history: History
    initial: Any
    pairs_accepted: jax.Array
    pairs_rejected: jax.Array
    last_curvature: jax.Array

    @classmethod
    def empty(cls, params: Tree, history: History, matrix: InitialMatrix) -> "Memory":
        """A memory that has seen no pair."""
        initial = matrix.init(params, history)
        is_diagonal = isinstance(getattr(initial, "blocks", None), Diagonal)
        if is_diagonal and algebra.is_tiny(params):
            history = OrderedHistory(*history)
        return cls(
            history=history,
            initial=initial,
            pairs_accepted=jnp.zeros((), jnp.int32),
            pairs_rejected=jnp.zeros((), jnp.int32),
            last_curvature=jnp.zeros((), history.sy.dtype),
        )

    @property
    def is_tiny(self) -> bool:
        """Whether a branch would cost more than any of its work."""
        return isinstance(self.history, OrderedHistory)

    def offer(
        self, s: Tree, y: Tree, safeguard: Safeguard, matrix: InitialMatrix, same_loss: bool = False
    ) -> "Memory":
        """Stores a pair if it passes the safeguard, and counts it either way.

        `same_loss` says that both ends of y are gradients of one loss.
        """
        # The pair is judged as it will be stored, so that the cached products are its own.
        s, y = (algebra.cast_like(tree, self.history.pairs) for tree in (s, y))
        offered = Pair.of(s, y, self.last_curvature)
        estimate = Estimate(lambda vector: self.multiply(vector, matrix), self.initial)
        pair, accepted = safeguard.review(offered, estimate)
        accepted &= pair.is_sound()

        sy, yy = self.history.products(pair.y)

        def store(carry: tuple[History, Any]) -> tuple[History, Any]:
            history = carry[0].push(pair, sy)
            return history, matrix.absorb(carry[1], pair, history.newest, yy)

        history, initial = algebra.when(accepted, store, (self.history, self.initial), self.is_tiny)
        report = self.pair_report().after(jnp.ones_like(accepted), accepted, offered.sy)
        memory = Memory(
            history, initial, report.pairs_accepted, report.pairs_rejected, report.last_curvature
        )
        # One spike in y can shrink H until steps round to nothing. No pair would ever replace
        # it, as one would in exact arithmetic, and the run would stand still for good. Where y
        # is the batches' noise, H shrinks in exact arithmetic too, and that is the method.
        unmoved = (offered.yy == 0) | (same_loss & (offered.ss == 0))
        return memory.forget_if(unmoved & (initial.scale < float(jnp.finfo(sy.dtype).eps) ** 0.5))

    def forget_if(self, flag: jax.Array) -> "Memory":
        """Empties the history and resets the scale of H0, if `flag` is set."""
        return self._replace(
            history=self.history._replace(rho=jnp.where(flag, 0, self.history.rho)),
            initial=self.initial._replace(scale=jnp.where(flag, 1, self.initial.scale)),
        )

    def pair_report(self) -> PairReport:
        """What has become of the pairs."""
        used = (self.history.rho != 0).astype(jnp.int32)
        in_use: Any = sum(jnp.unstack(used, axis=-1)) if self.is_tiny else used.sum(-1, jnp.int32)
        return PairReport(
            self.pairs_accepted,
            self.pairs_rejected,
            in_use,
            self.last_curvature,
            self.initial.scale,
        )

    def multiply(self, vector: Tree, matrix: InitialMatrix) -> Tree:
        """H v."""
        if isinstance(self.history, OrderedHistory):
            scale, diagonal = self.initial.scale, self.initial.blocks
            return self.history.two_loops(vector, lambda q: algebra.scale(scale, diagonal.times(q)))
        initial = functools.partial(matrix.apply, self.initial, self.history)
        return self.history.multiply(vector, initial)
