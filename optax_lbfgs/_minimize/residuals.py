"""What a function of residuals returns, and the robust losses of SciPy's `least_squares`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._tree import algebra


def _over_z(rho: Callable[[jax.Array], jax.Array], *series: float) -> Callable[..., jax.Array]:
    """rho(z) / z, which near zero is 1 + z polyval(series, z)."""

    def ratio(z: jax.Array) -> jax.Array:
        is_small = z < float(jnp.finfo(z.dtype).eps) ** 0.25
        far, near = jnp.where(is_small, 1, z), jnp.where(is_small, z, 0)
        rest = jnp.polyval(jnp.asarray(series, z.dtype), near)
        return jnp.where(is_small, 1 + near * rest, rho(far) / far)

    return ratio


def _huber(z: jax.Array) -> jax.Array:
    far = jnp.where(z > 1, z, 1)
    return (2 * jnp.sqrt(far) - 1) / far


# Each gives rho(z) / z.
_LOSSES = {
    "linear": None,
    "soft_l1": lambda z: 2 / (1 + jnp.sqrt(1 + z)),
    "huber": _huber,
    "cauchy": _over_z(jnp.log1p, -1 / 4, 1 / 3, -1 / 2),
    "arctan": _over_z(jnp.arctan, -1 / 3, 0),
}


class RobustLoss(NamedTuple):
    """A residual r costs f_scale² rho(r² / f_scale²) / 2."""

    name: str
    f_scale: ArrayLike

    @classmethod
    def of(cls, name: str, f_scale: ArrayLike | None) -> "RobustLoss":
        """Checks the user's `loss` and `f_scale`."""
        checks.choice("loss", name, _LOSSES)
        if f_scale is None:
            return cls(name, 1.0)
        if name == "linear":
            raise ValueError("f_scale would be ignored: it needs a robust loss, such as 'soft_l1'.")
        checks.positive("f_scale", f_scale)
        return cls(name, jnp.asarray(f_scale))

    def shrunk(self, residuals: jax.Array) -> jax.Array:
        """Residuals whose squares are twice these costs, so that the fit is still least squares."""
        if (ratio := _LOSSES[self.name]) is None:
            return residuals
        scaled = residuals / jnp.asarray(self.f_scale).astype(residuals.dtype)
        return residuals * jnp.sqrt(ratio(algebra.squares(scaled))).astype(residuals.dtype)

    def influence(self, residuals: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The slope psi of each residual's cost, and its curvature psi', over its real parts."""
        ratio, parts = _LOSSES[self.name] or jnp.ones_like, 1 + jnp.iscomplexobj(residuals)
        z = algebra.squares(residuals / jnp.asarray(self.f_scale).astype(residuals.dtype))
        ones = jnp.ones_like(z)
        weights, bends = jax.jvp(jax.grad(lambda z: jnp.sum(z * ratio(z))), (z,), (ones,))
        curvatures = weights + 2 * z * bends / parts
        return weights.astype(residuals.dtype) * residuals, jnp.repeat(curvatures.ravel(), parts)


def residual_leaves(output: Any) -> list[jax.Array]:
    """Requires that `fun` has returned residuals."""
    try:
        leaves = [jnp.asarray(x) for x in jax.tree.leaves(output)]
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"fun must return an array or a tree of residuals, got {output!r}."
        ) from error
    if len(leaves) == 1 and leaves[0].ndim == 0:
        raise ValueError(
            "fun returns a scalar. Return the residuals, not their sum of squares, or pass a "
            "scalar loss to minimize. For one lone residual, return an array of length one."
        )
    if not any(x.size for x in leaves):
        raise ValueError("fun returns no residuals.")
    if others := [x.dtype for x in leaves if not jnp.issubdtype(x.dtype, jnp.inexact)]:
        raise ValueError(f"Residuals must be floating-point or complex, got {others[0]}.")
    return leaves
