"""The damped Gauss-Newton equations (J^T J + damping D²) x = J^T b, in four forms.

Each form is given `units`, the diagonal of 1 / D, with zeros for the variables that are held.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

from optax_lbfgs._minimize.jacobian import FEW_WEIGHTS, Jacobian
from optax_lbfgs._tree.algebra import Tree, matmul
from optax_lbfgs._tree.sharding import whole

# Maps b and J^T b to x. A form needs only one of the two.
Solve: TypeAlias = Callable[[jax.Array, jax.Array], jax.Array]

_CHEAP_QR = 1e8  # Flops.
_COPIES = 4  # Of the largest matrix, that may be alive at once.


class Rows(NamedTuple):
    """J itself, factored by QR, since J^T J would square its condition number."""

    matrix: jax.Array

    @classmethod
    def at(cls, jacobian: Jacobian, x: jax.Array, batch: Tree) -> tuple["Rows", jax.Array]:
        """The form at `x`, and whether J came from single examples."""
        matrix, is_separable = jacobian.whole(x, batch)
        if (shares := jacobian.shares).count > 1:
            if cls is Rows:  # Only J^T J matters, which each device's triangle preserves.
                matrix = shares.apart(lambda own: jnp.linalg.qr(own, mode="r"), matrix)
            matrix = whole(matrix)
        return cls(matrix), is_separable

    def column_norms(self) -> jax.Array:
        """Those of J."""
        return jnp.linalg.norm(self.matrix, axis=0)

    def squared_image(self, vector: jax.Array) -> jax.Array:
        """|J v|²."""
        return jnp.sum(matmul(self.matrix, vector) ** 2)

    def solver(self, units: jax.Array, damping: jax.Array) -> Solve:
        """Factors the equations. If they are not definite, its solutions are NaN."""
        below = jnp.sqrt(damping) * jnp.eye(len(units), dtype=units.dtype)
        factor = jnp.linalg.qr(jnp.vstack([self.matrix * units[None], below]), mode="r")
        return lambda _, pulled: units * cho_solve((factor, False), units * pulled)


class WideRows(Rows):
    """With fewer residuals than weights, x lies in the span of J's rows. QR finds it there."""

    def solver(self, units: jax.Array, damping: jax.Array) -> Solve:
        basis, triangle = jnp.linalg.qr((self.matrix * units[None]).T)
        solve = Rows(triangle.T).solver(jnp.ones_like(triangle[0]), damping)
        return lambda b, pulled: units * matmul(basis, solve(b, matmul(units * pulled, basis)))


class WideGram(Rows):
    """With fewer residuals than weights, x = D^-2 J^T (J D^-2 J^T + damping I)^-1 b."""

    def solver(self, units: jax.Array, damping: jax.Array) -> Solve:
        scaled = self.matrix * units[None]
        factor = _cholesky(matmul(scaled, scaled.T), damping)
        return lambda b, _: units * matmul(cho_solve((factor, True), whole(b)), scaled)


class Gram(NamedTuple):
    """The upper triangle of J^T J, factored by Cholesky."""

    matrix: jax.Array

    @classmethod
    def at(cls, jacobian: Jacobian, x: jax.Array, batch: Tree) -> tuple["Gram", jax.Array]:
        matrix, is_separable = jacobian.gram(x, batch)
        return cls(jnp.triu(matrix)), is_separable

    def column_norms(self) -> jax.Array:
        return jnp.sqrt(jnp.diagonal(self.matrix))

    def squared_image(self, vector: jax.Array) -> jax.Array:
        both = 2 * matmul(self.matrix, vector) - jnp.diagonal(self.matrix) * vector
        return jnp.sum(vector * both)

    def solver(self, units: jax.Array, damping: jax.Array) -> Solve:
        factor = _cholesky((units[:, None] * self.matrix * units[None]).T, damping)
        return lambda _, pulled: units * cho_solve((factor, True), units * pulled)


Form: TypeAlias = Rows | Gram


def most_entries(memory_limit: int, itemsize: int) -> int:
    """The size of the largest matrix that fits so many bytes."""
    return memory_limit // (_COPIES * itemsize)


def form_for(jacobian: Jacobian, itemsize: int) -> type[Form] | None:
    """The best form that fits the memory, if any does.

    In single precision a Gram matrix loses all singular values under 3e-4 of the largest, so
    there QR repays its cost.
    """
    count, weights, most = jacobian.count, jacobian.weights, jacobian.most_entries
    if count * weights <= most:
        if weights <= FEW_WEIGHTS or 2 * (count + weights) * weights**2 <= _CHEAP_QR:
            return Rows
        is_wide = 2 * count < weights or weights**2 > most
        if itemsize < 8 and (count + weights) * (count if is_wide else weights) <= most:
            return WideRows if is_wide else Rows
        if is_wide:
            return WideGram
    return Gram if weights**2 <= most else None


def flops(jacobian: Jacobian) -> float:
    """Those of forming and factoring the equations."""
    short, long = sorted((jacobian.count, jacobian.weights))
    return 1.5 * long * short**2 + short**3


def _cholesky(lower: jax.Array, damping: jax.Array) -> jax.Array:
    damped = lower + damping * jnp.eye(len(lower), dtype=lower.dtype)
    return jax.lax.linalg.cholesky(damped, symmetrize_input=False)
