"""The direction of nonlinear conjugate gradients, by the rule of Polak and Ribière."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial

from optax_lbfgs import _checks as checks
from optax_lbfgs._guard import Skips, guarded
from optax_lbfgs._lbfgs.history import Pair
from optax_lbfgs._lbfgs.memory import PairReport
from optax_lbfgs._linesearch.descent import Searcher
from optax_lbfgs._linesearch.transformation import rate_named, search_named, searched
from optax_lbfgs._linesearch.wolfe import Wolfe
from optax_lbfgs._tree import algebra, stacks
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.call import trainable


def nonlinear_cg(
    learning_rate: optax.ScalarOrSchedule | None = None,
    *,
    linesearch: optax.GradientTransformation | str = "wolfe",
    max_consecutive_skips: int = 10,
) -> optax.GradientTransformationExtraArgs:
    """Nonlinear conjugate gradients, Polak-Ribière+. It is called as `lbfgs` is.

        p <- g + max(0, y.g / |last g|²) p,    x <- x - t p

    It keeps three vectors where `lbfgs` keeps a history, and usually needs more evaluations.
    It restarts from the gradient when its direction would not descend.

    Args:
        learning_rate: Scales each search's first trial. None is 1.
        linesearch: As in `lbfgs`, but "wolfe" is nearly exact, as conjugacy needs.
        max_consecutive_skips: As in `stochastic_lbfgs`.

    Examples:
        >>> tx = optax_lbfgs.nonlinear_cg()
        >>> result = optax_lbfgs.minimize(lambda x: (x - 2) ** 2, 0.0, optimizer=tx, max_steps=1)
        >>> bool(result.value < 4)
        True

    References:
        Nocedal and Wright, Numerical Optimization, section 5.2.
    """
    if linesearch is None:
        raise ValueError("nonlinear_cg needs a linesearch.")
    direction = Partial(scale_by_conjugacy, max_consecutive_skips)
    search = search_named(linesearch, Wolfe(curvature=0.1, strong=True))
    return searched(Searcher(direction, rate_named(learning_rate), search))


class ConjugateState(NamedTuple):
    """The last point x, its gradient g and its direction p, with the sign of g."""

    x: Tree
    g: Tree
    p: Tree
    report: PairReport
    started: jax.Array
    skips: Skips

    def forget_if(self, flag: jax.Array) -> "ConjugateState":
        """If `flag` is set, the next direction is the gradient."""
        return self._replace(started=self.started & ~flag)

    def pair_report(self) -> PairReport:
        """The last step counts as one pair, in use if its curvature was positive."""
        return self.report


def scale_by_conjugacy(max_consecutive_skips: int) -> optax.GradientTransformationExtraArgs:
    """The transformation that returns g + max(0, beta) p, scaled to the step to try first."""
    checks.skip_limit(max_consecutive_skips)

    def init(params: Tree) -> ConjugateState:
        params = jax.tree.map(algebra.widen, trainable(params))
        x, g, p = (algebra.zeros(params) for _ in range(3))
        report = PairReport.none(jnp.zeros((), algebra.scalar_dtype(params)))
        return ConjugateState(x, g, p, report, jnp.zeros((), bool), Skips.none())

    def update(
        updates: Tree, state: ConjugateState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, ConjugateState]:
        stacks.check_shapes(state.x, params, leading=0)
        wide = jax.tree.map(algebra.widen, (updates, params, extra_args["grad"]))
        direction, state = _step(max_consecutive_skips, state, *wide)
        return algebra.cast_like(direction, updates), state

    return optax.GradientTransformationExtraArgs(init, update)


@jax.jit
@guarded
def _step(
    state: ConjugateState, v: Tree, usable: jax.Array, x: Tree, g: Tree
) -> tuple[Tree, ConjugateState]:
    like = state.report.last_curvature
    pair = Pair.of(algebra.difference(x, state.x), algebra.difference(g, state.g), like)
    offered = usable & state.started
    accepted, last = offered & pair.is_sound(), algebra.dot(state.g, state.g, like)

    def conjugate(u: Tree) -> Tree:
        """Beta is linear in the gradient, so it serves for clipped updates too."""
        beta = algebra.dot(pair.y, u, like) / last
        descends = algebra.dot(u, u, like) + beta * algebra.dot(u, state.p, like) > 0
        kept = accepted & (beta > 0) & (beta < jnp.inf) & descends
        return algebra.add_scaled(u, jnp.where(kept, beta, 0), state.p)

    # The first trial is the least point of a parabola with the last step's curvature.
    p = conjugate(g)
    length = pair.ss / pair.sy * (algebra.dot(g, p, like) / algebra.dot(p, p, like))
    accepted &= (length > 0) & (length < jnp.inf)
    direction = algebra.scale(jnp.where(accepted, length, 1), conjugate(v))

    report = state.report.after(offered, accepted, pair.sy)
    report = report._replace(
        pairs_in_use=jnp.where(usable, accepted.astype(jnp.int32), report.pairs_in_use),
        initial_scale=jnp.where(accepted, pair.ss / pair.sy, report.initial_scale),
    )
    x, g, p = optax.tree.where(usable, (x, g, p), state[:3])
    return direction, ConjugateState(x, g, p, report, state.started | usable, state.skips)
