"""The test of a minimum in a few variables: the exact Hessian, and two Newton steps.

It passes if the Hessian is positive definite, the loss on both sides agrees with the parabola
that it gives, and that parabola has nothing more to gain. Otherwise the probe decides.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

from optax_lbfgs._minimize.nudge import RETURN, Tolerances, is_power
from optax_lbfgs._minimize.objective import Objective
from optax_lbfgs._tree import algebra, flat
from optax_lbfgs._tree.algebra import Tree, matmul
from optax_lbfgs._tree.evaluation import Evaluation

_MOST_WEIGHTS = 16
_MISMATCH = 0.3  # Between the loss's rise and the parabola's.


class Check(NamedTuple):
    """What the test found.

    Attributes:
        params: The end of the Newton steps.
        here: The evaluation there.
        is_lower: Whether that is a better point.
        is_minimum: Whether the point in question is a minimum.
        ends_at_minimum: Whether the better of the two is.
        is_flat: Whether the gradient is zero at the point in question.
    """

    params: Tree
    here: Evaluation
    is_lower: jax.Array
    is_minimum: jax.Array
    ends_at_minimum: jax.Array
    is_flat: jax.Array
    evaluations: int


def applies(params: Tree) -> bool:
    """Whether the variables are few enough."""
    return flat.size(params) <= _MOST_WEIGHTS


def check(objective: Objective, params: Tree, seed: jax.Array) -> Check | None:
    """Tests `params`, unless the loss has no second derivative that JAX can take."""
    box, evaluate, x = objective.box, objective.on(None), flat.ravel(params)

    eye = jnp.eye(len(x), dtype=x.dtype)

    def tree(vector: jax.Array) -> Tree:
        return algebra.cast_like(flat.unravel(vector, params), params)

    def gradient(vector: jax.Array) -> tuple[jax.Array, Evaluation]:
        here = evaluate(tree(vector))
        return flat.ravel(here.gradient), here

    try:
        _, product, origin = jax.linearize(gradient, x, has_aux=True)
        jax.eval_shape(jax.vmap(product), eye)  # Only this finds a custom_vjp in it.
    except (NotImplementedError, TypeError, ValueError):
        return None
    g, projected = map(flat.ravel, (origin.gradient, box.project(origin.gradient, params)))
    is_held = flat.ravel(algebra.cast_like(box.held(origin.gradient, params), params)) > 0
    hessian = jax.lax.map(product, eye)
    curvatures = jnp.diagonal(hessian)
    units = jnp.where(is_held, 0, jax.lax.rsqrt(curvatures))
    scaled = jnp.where(
        is_held[:, None] | is_held[None], eye, units[:, None] * hessian * units[None]
    )
    # The margin keeps out a matrix that is definite only by its rounding.
    factor = jnp.linalg.cholesky(scaled - 4 * algebra.epsilon(params) * eye)

    def solve(right: jax.Array) -> jax.Array:
        return units * cho_solve((factor, True), right)

    stiffness = jnp.sum(jnp.where(is_held, 0, x * curvatures * x))
    tolerances = Tolerances.of(objective, params, origin.loss, stiffness)
    share = jnp.maximum(tolerances.gradient / RETURN, 100 * tolerances.loss) / len(x)
    signs = algebra.random_like(jax.random.key(seed), x)
    # In one call, since two side by side can hang under `vmap`: see `_tree/lapack.py`.
    step, nudge = jax.vmap(solve)(jnp.stack([-units * projected, matmul(factor, signs)]))
    nudge, decrease = nudge * jnp.sqrt(2 * share), -jnp.sum(step * projected) / 2
    inward = jnp.where(is_held & (g != 0), share / g, 0)

    def trial(step: jax.Array, plan: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, tuple]:
        offset, corrects = plan
        point = box.clip(tree(x + jnp.where(jnp.isfinite(step + offset), step + offset, 0)))
        here, taken = evaluate(point), flat.ravel(point) - x
        parabola = jnp.sum(taken * (g + matmul(hessian, taken) / 2))
        agrees = jnp.abs(here.loss - origin.loss - parabola) < _MISMATCH * (parabola + decrease)
        slope = flat.ravel(box.project(here.gradient, point))
        correction = solve(-units * slope)
        left = -jnp.sum(correction * slope) / 2
        return jnp.where(corrects, taken + correction, step), (point, here, left, agrees)

    # The Newton step, a second one with the same Hessian, and a nudge from there to either side.
    offsets = jnp.stack([0 * x, 0 * x, inward + nudge, inward - nudge])
    *trials, agrees = jax.lax.scan(trial, step, (offsets, jnp.arange(4) == 0))[1]
    point, here, left = jax.tree.map(lambda leaf: leaf[1], trials)
    is_lower = (here.loss < origin.loss) | ((here.loss == origin.loss) & (left < decrease / 10))
    is_lower &= jnp.isfinite(here.loss + left)
    is_minimum = agrees[2:].all() & (decrease <= tolerances.loss)
    is_near = decrease <= 10 * share  # Further off, the Hessian may be another.
    ends_at_minimum = is_minimum | (
        agrees[2:].all() & is_near & is_lower & (left <= tolerances.loss)
    )
    # A negligible gain would only put off the probe, as at a singular minimum.
    gains = (origin.loss - here.loss > tolerances.loss) & ~is_power(params, origin)
    is_lower &= ends_at_minimum | gains
    return Check(point, here, is_lower, is_minimum, ends_at_minimum, ~projected.any(), len(x) + 5)
