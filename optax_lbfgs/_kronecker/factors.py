"""Kronecker factors of a tensor, one per axis, and their eigenbases.

For a matrix M the factors are M M^H and M^H M, and their bases U and V rotate it to U^H M V.
In a tensor of any order the last axis is treated as the columns are, and the rest as the rows.
"""

import collections
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optax_lbfgs._tree import lapack
from optax_lbfgs._tree.algebra import matmul, squares


class Factor(NamedTuple):
    """A running Gram matrix along one axis, and the matrix last made of it: its eigenvectors,
    or for Shampoo its inverse root."""

    gram: jax.Array
    basis: jax.Array


# One entry per axis. None leaves that axis unrotated.
Axes: TypeAlias = Sequence[Factor | None]


def identity(tensor: jax.Array | jax.ShapeDtypeStruct, longest: int) -> Axes:
    """Factors for those axes of `tensor` that are no longer than `longest`."""

    def factor(size: int) -> Factor | None:
        if not 1 < size <= longest:
            return None
        return Factor(jnp.zeros((size, size), tensor.dtype), jnp.eye(size, dtype=tensor.dtype))

    return tuple(map(factor, tensor.shape))


def accumulate(factors: Axes, tensor: jax.Array, decay: ArrayLike) -> Axes:
    """Decays each Gram matrix, and adds the tensor's."""

    def add(axis: int, factor: Factor) -> Factor:
        if axis == tensor.ndim - 1:
            columns = tensor.reshape(-1, len(factor.gram))
            gram = matmul(columns.conj().T, columns)
        else:
            rows = jnp.moveaxis(tensor, axis, 0).reshape(len(factor.gram), -1)
            gram = matmul(rows, rows.conj().T)
        return factor._replace(gram=jnp.asarray(decay, gram.dtype) * factor.gram + gram)

    return tuple(factor and add(axis, factor) for axis, factor in enumerate(factors))


def rotate(factors: Axes, tensor: jax.Array) -> jax.Array:
    """U^H M V."""
    return _along(tensor, [factor and factor.basis for factor in factors])


def unrotate(factors: Axes, tensor: jax.Array) -> jax.Array:
    """U M V^H."""
    return _along(tensor, [factor and factor.basis.conj().T for factor in factors])


def rebase(factors: Axes, basis_of: Callable[[Factor], jax.Array]) -> Axes:
    """Gives each factor a new basis, unless that is not finite."""

    def turn(factor: Factor) -> Factor:
        basis = basis_of(factor)
        return factor._replace(basis=jnp.where(jnp.isfinite(basis).all(), basis, factor.basis))

    return tuple(factor and turn(factor) for factor in factors)


def eigenvectors(factor: Factor) -> jax.Array:
    """Those of the Gram matrix, from the smallest eigenvalue up."""
    return lapack.eigh(factor.gram)[1]


def in_eigenbases(tensors: Sequence[Axes], tie: jax.Array) -> list[Axes]:
    """Rebases all their factors on their eigenvectors. Those of one size share one `eigh`.

    Rounding would choose the eigenvectors that a thin Gram matrix leaves open. So neighbouring rows
    are coupled, by `tie` times the geometric mean of their diagonal entries.
    """

    def vectors_of(gram: jax.Array) -> jax.Array:
        sizes = jnp.sqrt(jnp.diagonal(gram).real)
        band = sum(jnp.eye(len(gram), k=k, dtype=sizes.dtype) for k in (-1, 1))
        coupling = tie.astype(sizes.dtype) * sizes[:, None] * band * sizes[None]
        return lapack.eigh(gram + coupling.astype(gram.dtype))[1]

    alike = collections.defaultdict(list)
    for factor in (factor for axes in tensors for factor in axes if factor):
        alike[factor.gram.shape, factor.gram.dtype].append(factor)
    bases: dict[int, jax.Array] = {}
    for group in alike.values():
        vectors = jax.vmap(vectors_of)(jnp.stack([factor.gram for factor in group]))
        bases |= dict(zip(map(id, group), jnp.unstack(vectors), strict=True))
    return [rebase(axes, lambda factor: bases[id(factor)]) for axes in tensors]


def carry_variance(old: Axes, new: Axes, variance: jax.Array) -> jax.Array:
    """Takes the variances of uncorrelated entries from the old bases to the new."""
    changes = [
        squares(matmul(a.basis.conj().T, b.basis)) if a and b else None
        for a, b in zip(old, new, strict=True)
    ]
    return _along(variance, changes)


def _along(tensor: jax.Array, matrices: Sequence[jax.Array | None]) -> jax.Array:
    """Multiplies by M^H from the left along each axis, but by M from the right along the last."""
    shape = tensor.shape
    for axis, matrix in enumerate(matrices):
        if matrix is None:
            continue
        if axis == len(shape) - 1:
            tensor = matmul(tensor.reshape(-1, len(matrix)), matrix).reshape(shape)
        else:
            rows = jnp.moveaxis(tensor, axis, 0)
            turned = matmul(matrix.conj().T, rows.reshape(len(matrix), -1))
            tensor = jnp.moveaxis(turned.reshape(rows.shape), 0, axis)
    return tensor
