"""Kronecker factors of a matrix and their eigenbases."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from optax_lbfgs._engine.algebra import matmul


class Factor(NamedTuple):
    """A running Gram matrix along one axis, and its eigenvectors when last refreshed."""

    gram: jax.Array
    basis: jax.Array


class Factors(NamedTuple):
    """The factors of a matrix's rows and columns. None leaves that axis unrotated."""

    left: Factor | None
    right: Factor | None

    @classmethod
    def identity(cls, matrix: jax.Array, max_axis: int) -> "Factors":
        """Factors for those axes of `matrix` that are no longer than `max_axis`."""

        def factor(size: int) -> Factor | None:
            if not 1 < size <= max_axis:
                return None
            return Factor(jnp.zeros((size, size), matrix.dtype), jnp.eye(size, dtype=matrix.dtype))

        return cls(*map(factor, matrix.shape))

    def accumulate(self, matrix: jax.Array, decay: float) -> "Factors":
        """Adds M M^H on the left and M^H M on the right."""

        def add(factor: Factor | None, m: jax.Array) -> Factor | None:
            return factor and factor._replace(gram=decay * factor.gram + matmul(m, m.conj().T))

        return Factors(add(self.left, matrix), add(self.right, matrix.conj().T))

    def rotate(self, matrix: jax.Array) -> jax.Array:
        """U^H M V."""
        left, right = self
        return _sandwich(left and left.basis.conj().T, matrix, right and right.basis)

    def unrotate(self, matrix: jax.Array) -> jax.Array:
        """U M V^H."""
        left, right = self
        return _sandwich(left and left.basis, matrix, right and right.basis.conj().T)

    def refresh(self, *variances: jax.Array) -> tuple["Factors", list[jax.Array]]:
        """Takes new eigenbases, and carries entrywise variances over to them."""

        def turn(factor: Factor | None) -> tuple[Factor | None, jax.Array | None]:
            if factor is None:
                return None, None
            basis = jnp.linalg.eigh(factor.gram)[1]
            basis = jnp.where(jnp.isfinite(basis).all(), basis, factor.basis)
            return Factor(factor.gram, basis), jnp.abs(matmul(factor.basis.conj().T, basis)) ** 2

        (left, rows), (right, columns) = turn(self.left), turn(self.right)
        rows = None if rows is None else rows.T
        return Factors(left, right), [_sandwich(rows, v, columns) for v in variances]


def _sandwich(left: jax.Array | None, matrix: jax.Array, right: jax.Array | None) -> jax.Array:
    matrix = matrix if left is None else matmul(left, matrix)
    return matrix if right is None else matmul(matrix, right)
