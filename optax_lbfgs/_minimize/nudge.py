"""The probe's random nudge: each variable's size in it, and what can be resolved at that size."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_lbfgs._linesearch.box import Box
from optax_lbfgs._minimize.objective import Objective
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.evaluation import Evaluation

RETURN = 1e-4  # The share of the nudge's change in the loss that counts as having come back.
_MOST_ROUNDS = 8
_MOST_FACTOR, _SETTLED_FACTOR = 1e4, 6.0
_REACH = 0.6  # A nudge grows to this share of its variable before it grows beyond.


class Tolerances(NamedTuple):
    """The changes in the loss that are too small to count.

    Attributes:
        gradient: A change that is found from gradients.
        loss: A change that the loss itself shows.
        noise: The most that rounding could move a loss whose terms cancel.
        spacing: The part of these that is due to the spacing of the parameters' own values.
    """

    gradient: jax.Array
    loss: jax.Array
    noise: jax.Array
    spacing: jax.Array

    @classmethod
    def of(
        cls, objective: Objective, params: Tree, loss: jax.Array, stiffness: jax.Array
    ) -> "Tolerances":
        """`stiffness`, the sum of x² times its curvature, takes x's rounding to the loss."""
        eps, coarsest, loss = objective.epsilon, algebra.epsilon(params), jnp.abs(loss)
        spacing = max(coarsest, min(4 * coarsest, 1e-3))
        gradient = RETURN * eps**0.5 * loss + spacing**2 * stiffness
        rounding = 4 * eps * loss**0.5 * (loss + stiffness) ** 0.5
        return cls(
            gradient, gradient + rounding, 16 * eps * (loss + stiffness), spacing**2 * stiffness
        )

    def at_least(self, floor: jax.Array) -> "Tolerances":
        """With none below `floor`."""
        gradient, loss, noise = (jnp.maximum(x, floor) for x in self[:3])
        return Tolerances(gradient, loss, noise, self.spacing)


class Nudge(NamedTuple):
    """Each list has a real array per leaf.

    Attributes:
        sizes: Of the next nudge.
        safe: The last sizes at which the loss was finite, and of the order expected.
        shares: The change in the loss that is due to each variable at `sizes`.
        stiffness: x.Hx from the first round, by which the rounding of x reaches the loss.
        unseen: The largest change that the gradient has shown and the loss has not.
        responds: False on a plateau other than zero, and where the edge of the loss's domain
            leaves no room for a nudge that would show anything.
        may_grow: False once growing has led out of the loss's domain, or up a cliff.
    """

    sizes: list[jax.Array]
    safe: list[jax.Array]
    shares: list[jax.Array]
    stiffness: jax.Array
    unseen: jax.Array
    tolerances: Tolerances
    responds: jax.Array
    may_grow: jax.Array
    rounds: jax.Array
    seed: jax.Array

    @classmethod
    def first(cls, params: Tree, zero: jax.Array, seed: jax.Array) -> "Nudge":
        """A small share of each variable, or that share itself for a variable at zero."""
        share = algebra.epsilon(params) ** 0.4
        sizes = [share * jnp.where(x > 0, x, 1) for x in _moduli(params)]
        no, rounds = jnp.zeros_like(zero, bool), jnp.zeros_like(zero, jnp.int32)
        return cls(
            sizes,
            sizes,
            sizes,
            zero,
            zero,
            Tolerances(zero, zero, zero, zero),
            no,
            ~no,
            rounds,
            seed,
        )

    def drawn(self, box: Box, params: Tree) -> Tree:
        """The point of this round, which from a bound leads inwards."""
        key = jax.random.fold_in(jax.random.key(self.seed), self.rounds)
        steps = algebra.map_leaves(
            lambda r, size: r * size.astype(r.dtype), algebra.random_like(key, params), self.sizes
        )
        # At first a zero stays, since its unit is unknown and it could drown the others.
        steps = jax.tree.map(
            lambda u, x: jnp.where((x == 0) & (self.rounds == 0), 0, u), steps, params
        )
        inward = box.map(
            lambda u, x, a, b: jnp.where(x <= a, abs(u), jnp.where(x >= b, -abs(u), u)),
            steps,
            params,
        )
        return algebra.moved(params, inward)

    def resized(
        self, objective: Objective, params: Tree, origin: Evaluation, point: Tree, here: Evaluation
    ) -> tuple["Nudge", jax.Array]:
        """What the nudge to `point` has shown, and whether its sizes were about right."""
        like, x = origin.loss, _moduli(params)
        steps, slopes = _moduli(algebra.difference(point, params)), _moduli(origin.gradient)
        changes = _moduli(algebra.difference(here.gradient, origin.gradient))
        changes = [jnp.where(s > 0, y, 0) for s, y in zip(steps, changes, strict=True)]
        shares = [
            s * jnp.nan_to_num(jnp.fmax(y, g))
            for s, y, g in zip(steps, changes, slopes, strict=True)
        ]
        change = algebra.total(shares, like)

        terms = [
            jnp.nan_to_num(v / s * y * v, posinf=0)
            for v, s, y in zip(x, steps, changes, strict=True)
        ]
        stiffness, loss = jnp.maximum(algebra.total(terms, like), self.stiffness), jnp.abs(like)
        coarsest = algebra.epsilon(params)
        unseen = jnp.where(here.loss == like, abs(rise_by_slopes(params, origin, point, here)), 0)
        unseen = jnp.fmax(self.unseen, jnp.minimum(unseen, loss))
        tolerances = Tolerances.of(objective, params, loss, stiffness).at_least(unseen)
        # A loss of zero at a point of zeros has no scale, so any nudge will do.
        has_scale = tolerances.gradient > float(jnp.finfo(like.dtype).tiny) / objective.epsilon
        tolerances = tolerances.at_least(jnp.where(has_scale, 0, RETURN * change))
        wanted = tolerances.gradient / RETURN

        is_finite = jnp.isfinite(here.loss + change + stiffness)
        has_grown = (
            algebra.total([(a > b) * a for a, b in zip(self.sizes, self.safe, strict=True)], like)
            > 0
        )
        is_cliff = ~is_finite | (has_grown & (change > _MOST_FACTOR * wanted))
        each = wanted / sum(leaf.size for leaf in x)
        rows = zip(self.sizes, x, steps, shares, strict=True)
        is_faint = change < RETURN * wanted
        sizes = [_size(each, self.may_grow, is_faint, coarsest, *row) for row in rows]
        growth = algebra.largest([a / b for a, b in zip(sizes, self.sizes, strict=True)], like)
        is_settled = ~is_cliff & (growth < _SETTLED_FACTOR) & (change < _SETTLED_FACTOR**2 * wanted)
        is_settled &= ~(is_faint & self.may_grow)
        is_settled = (is_settled | (is_finite & ~has_scale)) & (self.rounds > 0)
        is_settled |= self.rounds + 1 >= _MOST_ROUNDS

        def per_unit(share: jax.Array, step: jax.Array, size: jax.Array) -> jax.Array:
            """No smaller than the mean, for one that the others' happen to cancel."""
            mean = (change / sum(leaf.size for leaf in x)).astype(share.dtype)
            return jnp.fmax(share * (size / step) ** 2, mean).clip(max=_MOST_FACTOR * mean)

        is_fixed = (self.rounds > 0) & algebra.equal(point, params)
        is_cramped = ~self.may_grow & (change < 100 * tolerances.gradient)
        new = self._replace(
            sizes=algebra.where(is_settled, self.sizes, sizes),
            safe=self.sizes,
            shares=list(map(per_unit, shares, steps, self.sizes)),
            stiffness=jnp.where(self.rounds == 0, stiffness, self.stiffness),
            unseen=unseen,
            tolerances=tolerances,
            responds=(self.responds | (change > 0) | (loss == 0) | is_fixed) & ~is_cramped,
        )
        # Were the loss any power of the nudge, so much of the last growth would have been right.
        before = jnp.log(algebra.total(self.shares, like))
        part = jnp.nan_to_num((jnp.log(wanted) - before) / (jnp.log(change) - before)).clip(0, 1)
        part = jnp.where(is_finite, part, 0)
        back = [
            jnp.where(has_grown, jnp.minimum(a, b * (a / b) ** part.astype(a.dtype)), a / 30)
            for a, b in zip(self.sizes, self.safe, strict=True)
        ]
        retreat = self._replace(sizes=back, safe=back, may_grow=jnp.zeros_like(self.may_grow))
        return algebra.where(is_cliff, retreat, new)._replace(rounds=self.rounds + 1), is_settled

    def inverse_curvatures(self) -> list[jax.Array]:
        """A diagonal estimate of the inverse Hessian."""

        def entry(size: jax.Array, share: jax.Array) -> jax.Array:
            estimate = size / share * size
            return jnp.where((estimate > 0) & (estimate < jnp.inf), estimate, 1)

        return list(map(entry, self.safe, self.shares))

    def steepness(self, gradient: Tree) -> jax.Array:
        """The gradient's squared norm in the units of the nudge, over that of the tolerance."""
        like = self.tolerances.gradient
        scaled = [g * size for g, size in zip(_moduli(gradient), self.safe, strict=True)]
        scaled = algebra.scale(1 / jnp.where(like > 0, like, 1), scaled)
        return algebra.dot(scaled, scaled, like)


def is_power(params: Tree, here: Evaluation) -> jax.Array:
    """Whether the loss looks like a power of x. No descent reaches its minimum, at exactly zero."""
    power = algebra.dot(here.gradient, params, here.loss) / here.loss
    return (here.loss > 0) & (power >= 0.99) & (power <= 100)


def rise_by_slopes(params: Tree, origin: Evaluation, point: Tree, here: Evaluation) -> jax.Array:
    """The loss's rise from `params` to `point` by the trapezoid rule, which its own rounding
    does not blur."""
    step = algebra.difference(point, params)
    slopes = jax.tree.map(
        lambda s, a, b: jnp.where(s == 0, 0, a + b), step, here.gradient, origin.gradient
    )
    return algebra.dot(slopes, step, here.loss) / 2


def _size(
    wanted: jax.Array,
    may_grow: jax.Array,
    is_faint: jax.Array,
    eps: float,
    size: jax.Array,
    x: jax.Array,
    step: jax.Array,
    share: jax.Array,
) -> jax.Array:
    """The size at which each variable's share would be `wanted`, were the loss a parabola."""
    factor = jnp.sqrt(wanted.astype(x.dtype)) / jnp.sqrt(share)
    new = jnp.where(step > 0, step * jnp.clip(factor, 1 / _MOST_FACTOR, _MOST_FACTOR), size)
    is_within = (size < _REACH * x) | ((share == 0) & ~is_faint)
    new = jnp.where(is_within, jnp.minimum(new, jnp.maximum(size, _REACH * x)), new)
    new = jnp.where(may_grow, new, jnp.minimum(new, size))
    return jnp.fmax(new, jnp.minimum(size, min(1000 * eps, 0.1) * x))


def _moduli(tree: Tree) -> list[jax.Array]:
    return [jnp.abs(algebra.widen(x)) for x in jax.tree.leaves(tree)]
