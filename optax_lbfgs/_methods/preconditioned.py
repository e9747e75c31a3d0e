"""Makes an Optax transformation of a rule that preconditions one leaf."""

import functools
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._guard import Skips, count_if
from optax_lbfgs._lbfgs.memory import PairReport
from optax_lbfgs._tree import algebra, stacks
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.call import Call, trainable
from optax_lbfgs._tree.sharding import refuse_split_leaves


class Leaf(NamedTuple):
    """One leaf's two moments, shaped and sharded like it, and its Kronecker factors."""

    mean: jax.Array
    variance: jax.Array
    factors: Any


class Tick(NamedTuple):
    """One step, as a rule sees it.

    Attributes:
        steps: The usable steps so far, this one included.
        usable: False on a skipped step, whose gradient is given as zero.
    """

    steps: jax.Array
    usable: jax.Array

    def decay(self, rate: ArrayLike, like: jax.Array) -> jax.Array:
        """The rate of a running average, which on a skipped step keeps it as it is."""
        return jnp.where(self.usable, algebra.setting(rate, like.real), 1)

    def every(self, period: ArrayLike, offset: int = 0) -> jax.Array:
        """Whether this step is `offset` past a multiple of `period`."""
        period = jnp.asarray(period).astype(self.steps.dtype)
        return self.usable & ((self.steps - offset) % period == 0)


class Rule(Protocol):
    """A NamedTuple of settings that preconditions the leaves."""

    @property
    def name(self) -> str:
        """The key of its factors in the state, so that no other rule's checkpoint is taken."""

    def factors(self, leaf: jax.Array) -> Any:
        """A leaf's factors before the first step."""

    def step(
        self, leaves: list[Leaf], gradients: list[jax.Array], tick: Tick
    ) -> tuple[list[jax.Array], list[Leaf]]:
        """Each leaf's direction and new state."""


class PreconditionerState(NamedTuple):
    """The state of `shampoo` and `soap`; docs/checkpoints.md has the layout."""

    mean: Tree
    variance: Tree
    factors: Any
    steps: jax.Array
    skips: Skips

    def pair_report(self) -> PairReport:
        """There are no pairs."""
        return PairReport.none(self.steps.astype(jnp.float32))


def scale_by_rule(
    rule: Rule, weight_decay: ArrayLike, max_consecutive_skips: int
) -> optax.GradientTransformationExtraArgs:
    """The transformation that returns the rule's direction, plus decoupled weight decay."""
    checks.interval("weight_decay", weight_decay)
    checks.skip_limit(max_consecutive_skips)

    def init(params: Tree) -> PreconditionerState:
        params = jax.tree.map(algebra.widen, trainable(params))
        factors = list(map(rule.factors, jax.tree.leaves(params)))
        return PreconditionerState(
            mean=algebra.zeros(params),
            variance=algebra.zeros(jax.tree.map(jnp.real, params)),
            # A lone flag tells `optax.tree_map_params` to leave the factors alone.
            factors={rule.name: factors or jnp.zeros((), bool)},
            steps=jnp.zeros((), jnp.int32),
            skips=Skips.none(),
        )

    def update(
        updates: Tree, state: PreconditionerState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, PreconditionerState]:
        call = Call(updates, params, extra_args)
        stacks.check_shapes(state.mean, call.params, leading=0)
        if not jax.tree.leaves(call.params):
            return updates, state
        refuse_split_leaves(call.params, state.steps)
        direction, state = _step(
            rule, weight_decay, max_consecutive_skips, state, call.params, call.updates
        )
        return call.restore(direction, updates), state

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
def _step(
    rule: Rule,
    decay: ArrayLike,
    limit: int,
    state: PreconditionerState,
    params: Tree,
    updates: Tree,
) -> tuple[list[jax.Array], PreconditionerState]:
    like = jnp.zeros_like(state.steps, algebra.scalar_dtype(params))
    # Each leaf's squares must also fit its own type, which may be narrower than the sum's.
    squares = (jnp.sum(jnp.abs(algebra.widen(g)) ** 2) for g in jax.tree.leaves(updates))
    usable = jnp.isfinite(functools.reduce(lambda a, b: a + b.astype(a.dtype), squares, like))
    tick = Tick(count_if(usable, state.steps), usable)

    gradients = [jnp.where(usable, algebra.widen(g), 0) for g in jax.tree.leaves(updates)]
    old = map(
        Leaf, jax.tree.leaves(state.mean), jax.tree.leaves(state.variance), state.factors[rule.name]
    )
    directions, leaves = rule.step(list(old), gradients, tick)
    decayed = algebra.scale(algebra.setting(decay, like), jax.tree.leaves(params))

    means, variances, factors = map(list, zip(*leaves, strict=True))
    skips = state.skips.after(usable, limit)
    return skips.mask(optax.tree.add(directions, decayed)), PreconditionerState(
        mean=jax.tree.unflatten(jax.tree.structure(state.mean), means),
        variance=jax.tree.unflatten(jax.tree.structure(state.variance), variances),
        factors={rule.name: factors},
        steps=tick.steps,
        skips=skips,
    )


def check_moments(
    b1: ArrayLike, b2: ArrayLike, eps: ArrayLike, frequency: int, longest: int
) -> None:
    """Requires valid settings for Adam's two moments and the factors."""
    checks.decay("b1", b1)
    checks.decay("b2", b2)
    checks.positive("eps", eps)
    checks.update_frequency(frequency)
    checks.integer("max_preconditioner_dim", longest, 1, checks.MAX_PRECONDITIONER_DIM)
