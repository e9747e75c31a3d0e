"""Makes an Optax transformation of a rule that preconditions one tensor: SOAP's or Shampoo's."""

import math
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._guard import Skips, count_if, guarded
from optax_lbfgs._kronecker.layout import Layer, Layout
from optax_lbfgs._lbfgs.memory import PairReport
from optax_lbfgs._tree import algebra, stacks
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.call import Call, trainable
from optax_lbfgs._tree.sharding import as_leaf, refuse_split_leaves, whole


class Leaf(NamedTuple):
    """One tensor's two moments, shaped and sharded like it, and its Kronecker factors."""

    mean: jax.Array
    variance: jax.Array
    factors: Any


class Step(NamedTuple):
    """One step, as a rule sees it.

    Attributes:
        number: The usable steps so far, this one included.
        usable: False on a skipped step, whose gradient is given as zero.
    """

    number: jax.Array
    usable: jax.Array

    def decay(self, rate: ArrayLike, like: jax.Array) -> jax.Array:
        """The rate of a running average, which on a skipped step keeps it as it is."""
        return jnp.where(self.usable, algebra.setting(rate, like.real), 1)

    def every(self, period: ArrayLike) -> jax.Array:
        """Whether this step is a multiple of `period`."""
        return self.usable & (self.number % jnp.asarray(period).astype(self.number.dtype) == 0)


class Rule(Protocol):
    """A NamedTuple of settings that preconditions the tensors."""

    @property
    def name(self) -> str:
        """The key of its factors in the state, so that no other rule's checkpoint is taken."""

    def factors(self, tensor: jax.Array, outputs_first: bool) -> Any:
        """A tensor's factors before the first step."""

    def step(
        self, leaves: list[Leaf], gradients: list[jax.Array], step: Step
    ) -> tuple[list[jax.Array], list[Leaf]]:
        """Each tensor's direction and new state."""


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
    rule: Rule, layer_axes: Any, max_consecutive_skips: int
) -> optax.GradientTransformationExtraArgs:
    """The transformation that returns the rule's direction."""
    checks.skip_limit(max_consecutive_skips)
    layout = Layout.of(layer_axes)

    def init(params: Tree) -> PreconditionerState:
        params = jax.tree.map(algebra.widen, trainable(params))
        rows = zip(jax.tree.leaves(params), tensor_axes(params, layout), strict=True)
        factors = [
            rule.factors(tensor, own.outputs < own.inputs)
            for leaf, own in rows
            for tensor in _unstacked(leaf, own)
        ]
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
        direction, state = _step(max_consecutive_skips, state, call.updates, rule, layout)
        return call.restore(direction, updates), state

    return optax.GradientTransformationExtraArgs(init, update)


def tensor_axes(tree: Tree, layout: Layout) -> list[Layer]:
    """The axes of each leaf. Here a bias is a tensor of its own."""
    axes = {}
    for layer in layout.layers(tree):
        axes[layer.kernel] = layer
        if layer.bias is not None:
            axes[layer.bias] = Layer(layer.bias, None, tuple(range(len(layer.stacked))), (), ())
    return [axes[i] for i in sorted(axes)]


@jax.jit
@guarded
def _step(
    state: PreconditionerState, updates: Tree, usable: jax.Array, rule: Rule, layout: Layout
) -> tuple[Tree, PreconditionerState]:
    axes, step = tensor_axes(updates, layout), Step(count_if(usable, state.steps), usable)

    def tensors(tree: Tree) -> list[jax.Array]:
        return [x for row in map(_unstacked, jax.tree.leaves(tree), axes) for x in row]

    def tree(tensors: Any, like: Tree) -> Tree:
        rest = iter(tensors)
        leaves = [_stacked(rest, *row) for row in zip(jax.tree.leaves(like), axes, strict=True)]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    gradients = [jnp.where(usable, algebra.widen(g), 0) for g in tensors(updates)]
    checks.same_layers(len(gradients), len(state.factors[rule.name]))
    old = map(Leaf, tensors(state.mean), tensors(state.variance), state.factors[rule.name])
    directions, leaves = rule.step(list(old), gradients, step)
    means, variances, factors = zip(*leaves, strict=True)
    return tree(directions, updates), state._replace(
        mean=tree(means, state.mean),
        variance=tree(variances, state.variance),
        factors={rule.name: list(factors)},
        steps=step.number,
    )


def _unstacked(leaf: jax.Array, axes: Layer) -> list[jax.Array]:
    if not axes.stacked:
        return [leaf]
    moved = jnp.moveaxis(whole(leaf), axes.stacked, range(len(axes.stacked)))
    return list(jnp.unstack(jax.lax.collapse(moved, 0, len(axes.stacked))))


def _stacked(tensors: Any, like: jax.Array, axes: Layer) -> jax.Array:
    if not axes.stacked:
        return next(tensors)
    counts = np.take(like.shape, axes.stacked).tolist()
    stack = jnp.stack([next(tensors) for _ in range(math.prod(counts))])
    stack = stack.reshape(*counts, *stack.shape[1:])
    return as_leaf(jnp.moveaxis(stack, range(len(counts)), axes.stacked), like)


def check_moments(
    b1: ArrayLike, b2: ArrayLike, eps: ArrayLike, frequency: int, longest: int
) -> None:
    """Requires valid settings for Adam's two moments and the factors."""
    checks.decay("b1", b1)
    checks.decay("b2", b2)
    checks.positive("eps", eps)
    checks.update_frequency(frequency)
    checks.integer("max_preconditioner_dim", longest, 1, checks.MAX_PRECONDITIONER_DIM)
