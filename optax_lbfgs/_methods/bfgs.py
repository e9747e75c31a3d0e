"""Dense quasi-Newton directions: the thesis's chapter 2, and their self-scaled forms.

The self-scaled rules are those of Urbán, Stefanou and Pons (arXiv 2405.04230).
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._guard import Skips, count_if, guarded
from optax_lbfgs._lbfgs.history import Pair
from optax_lbfgs._lbfgs.memory import PairReport
from optax_lbfgs._linesearch.descent import Searcher
from optax_lbfgs._linesearch.transformation import rate_named, search_named, searched
from optax_lbfgs._linesearch.wolfe import Wolfe
from optax_lbfgs._tree import algebra, flat
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.call import trainable

MAX_WEIGHTS = 20_000


def bfgs(
    learning_rate: optax.ScalarOrSchedule | None = None,
    *,
    method: str = "bfgs",
    linesearch: optax.GradientTransformation | str | None = "wolfe",
    max_consecutive_skips: int = 10,
) -> optax.GradientTransformationExtraArgs:
    """Dense quasi-Newton methods, for at most 20,000 weights. It is called as `lbfgs` is.

        x <- x - t H g,    H <- (I - s y^T / s.y) H (I - y s^T / s.y) + s s^T / s.y    (for "bfgs")

    A step's time and memory grow as the square of the weights, so past a few thousand
    `lbfgs` is faster.

    Args:
        learning_rate: As in `lbfgs`.
        method: "bfgs", "dfp" or "sr1" (the thesis's chapter 2), "self_scaled_bfgs" or
            "self_scaled_broyden". The last is the most accurate on small PINNs.
        linesearch: As in `lbfgs`.
        max_consecutive_skips: As in `stochastic_lbfgs`.

    Examples:
        >>> tx = optax_lbfgs.bfgs(method="self_scaled_broyden")
        >>> result = optax_lbfgs.minimize(lambda x: (x - 2) ** 2, 0.0, optimizer=tx, max_steps=1)
        >>> bool(result.value < 4)
        True

    References:
        Nocedal and Wright, Numerical Optimization, chapter 6. For self-scaling, arXiv 2501.16371.
    """
    direction = Partial(scale_by_dense, method, max_consecutive_skips)
    # DFP corrects a poor H only slowly, unless its search is nearly exact.
    own = Wolfe(curvature=0.1, strong=True) if method == "dfp" else Wolfe()
    return searched(Searcher(direction, rate_named(learning_rate), search_named(linesearch, own)))


class DenseState(NamedTuple):
    """H, which counts as the identity while no pair is in use, and the last x and g."""

    inverse_hessian: jax.Array
    x: jax.Array
    g: jax.Array
    report: PairReport
    started: jax.Array
    skips: Skips

    def forget_if(self, flag: jax.Array) -> "DenseState":
        """If `flag` is set: H becomes the identity, and the next step forms no pair."""
        report = self.report._replace(pairs_in_use=jnp.where(flag, 0, self.report.pairs_in_use))
        return self._replace(report=report, started=self.started & ~flag)

    def pair_report(self) -> PairReport:
        """What has become of the pairs."""
        return self.report


def _self_scaled_broyden(b: jax.Array, h: jax.Array, size: int) -> tuple[ArrayLike, ArrayLike]:
    k = jnp.maximum(b * h - 1, jnp.finfo(b.dtype).eps)
    r = jnp.minimum(1, h * (1 - jnp.sqrt(k / (1 + k))))
    theta = jnp.maximum((r - 1) / k, jnp.minimum(1 / r, (1 - b) / b))
    sigma = 1 + k * theta
    z, cap = jnp.abs(sigma) ** (1 / min(1 - size, -1)), jnp.minimum(1, 1 / b)
    tau = jnp.where(theta <= 0, jnp.minimum(cap * z, sigma), cap * jnp.minimum(z, 1 / theta))
    return (1 - theta) / sigma, tau


# Each maps b = s.Bs / s.y, h = y.Hy / s.y and the size to phi and tau in
#     H <- (H - Hy Hy^T / y.Hy + phi y.Hy v v^T) / tau + s s^T / s.y,   v = s / s.y - Hy / y.Hy.
RULES: dict[str, Callable[[jax.Array, jax.Array, int], tuple[ArrayLike, ArrayLike]]] = {
    "bfgs": lambda b, h, size: (1.0, 1.0),
    "dfp": lambda b, h, size: (0.0, 1.0),
    "self_scaled_bfgs": lambda b, h, size: (1.0, jnp.minimum(1, 1 / b)),
    "self_scaled_broyden": _self_scaled_broyden,
}


def scale_by_dense(rule: str, max_consecutive_skips: int) -> optax.GradientTransformationExtraArgs:
    """The transformation that returns H times the updates, with pairs formed from `grad`."""
    checks.choice("method", rule, (*RULES, "sr1"))
    checks.skip_limit(max_consecutive_skips)

    def init(params: Tree) -> DenseState:
        params = trainable(params)
        size, dtype = max(1, flat.size(params)), algebra.scalar_dtype(params)
        if size > MAX_WEIGHTS:
            raise ValueError(
                f"bfgs keeps a dense matrix, so it takes at most {MAX_WEIGHTS:,} weights, "
                f"but params has {size:,}. Use lbfgs."
            )
        return DenseState(
            inverse_hessian=jnp.eye(size, dtype=dtype),
            x=jnp.zeros(size, dtype),
            g=jnp.zeros(size, dtype),
            report=PairReport.none(jnp.zeros((), dtype)),
            started=jnp.zeros((), bool),
            skips=Skips.none(),
        )

    def update(
        updates: Tree, state: DenseState, params: Tree = None, **extra_args: Any
    ) -> tuple[Tree, DenseState]:
        if not (size := flat.size(params)):
            return updates, state
        if size != len(state.x):
            raise ValueError(
                f"params has {size} weights, but the optimizer's state was made for {len(state.x)}."
            )
        x, g, v = (
            flat.ravel(tree).astype(state.x.dtype) for tree in (params, extra_args["grad"], updates)
        )
        direction, state = _step(max_consecutive_skips, state, v, x, g, rule)
        return flat.unravel(direction, updates), state

    return optax.GradientTransformationExtraArgs(init, update)


@functools.partial(jax.jit, static_argnums=5)
@guarded
def _step(
    state: DenseState, v: jax.Array, usable: jax.Array, x: jax.Array, g: jax.Array, rule: str
) -> tuple[jax.Array, DenseState]:
    old = state.report
    offered, pair = usable & state.started, Pair.of(x - state.x, g - state.g, old.last_curvature)
    s, y, _, sy, yy = pair

    # The first pair updates a multiple of the identity: 1 if the rule scales H itself.
    fresh = old.pairs_in_use == 0
    scale = jnp.ones_like(sy) if rule.startswith("self_scaled") else sy / yy
    hy, hg = (
        jnp.where(fresh, scale * u, algebra.matmul(state.inverse_hessian, u)) for u in (y, state.g)
    )
    q = jnp.sum(y * hy)
    b = jnp.sum(s * state.g) ** 2 / jnp.sum(state.g * hg) / sy  # s lies along H times the last g.
    if rule == "sr1":  # Nocedal and Wright's rule: skip an update whose denominator vanishes.
        vanishes = jnp.abs(sy - q) <= 1e-6 * jnp.sqrt(yy) * jnp.linalg.norm(s - hy) + 1e-6 * sy
        left, right = [s - hy], [jnp.where(vanishes, 0, (s - hy) / (sy - q))]
        tau = jnp.ones_like(sy)
    else:
        phi, tau = (jnp.asarray(u, sy.dtype) for u in RULES[rule](b, q / sy, len(x)))
        w = s / sy - hy / q
        left, right = [hy, w, s], [-hy / (q * tau), phi * q / tau * w, s / sy]
    accepted = (
        offered & pair.is_sound() & (tau > 0) & jnp.isfinite(jnp.stack([*left, *right])).all()
    )

    def change(matrix: jax.Array) -> jax.Array:
        matrix = jnp.where(fresh, scale * jnp.eye(len(x), dtype=x.dtype), matrix) / tau
        return sum((a[:, None] * b[None] for a, b in zip(left, right, strict=True)), matrix)

    matrix = algebra.when(accepted, change, state.inverse_hessian)
    in_use = count_if(accepted, old.pairs_in_use)
    direction = algebra.matmul(matrix, v)
    # SR1 may be indefinite, and rounding may make any of them so. Then start again.
    in_use = jnp.where(usable & ~(jnp.sum(direction * v) >= 0), 0, in_use)
    report = old.after(offered, accepted, sy)._replace(
        pairs_in_use=in_use, initial_scale=jnp.where(accepted & fresh, scale, old.initial_scale)
    )
    x, g = optax.tree.where(usable, (x, g), (state.x, state.g))
    state = DenseState(matrix, x, g, report, state.started | usable, state.skips)
    return jnp.where(in_use > 0, direction, v), state
