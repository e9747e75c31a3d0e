"""The inverse square root of a running Gram matrix, along one axis of a layer.

A short axis keeps both matrices whole. A long one keeps the Gram matrix's leading subspace and
its diagonal, so its cost is linear in its length. No eigenvectors are computed.
"""

import math
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optax_lbfgs._tree import algebra, lapack
from optax_lbfgs._tree.algebra import matmul, squares

DAMPING = 0.015  # Relative to the mean eigenvalue.
DECAY = 0.4  # Of the Gram matrix, at each refresh.
TAIL_DAMPING = 0.3  # Relative to the mean variance outside the leading subspace.
_WHOLE_PER_RANK = 9  # Up to this many times the rank, a sketch saves little.
_ACCURACY = 0.985
_ONE_THREAD = 2**13  # The most entries in a rank-one update that OpenBLAS does not share out.


class Whole(NamedTuple):
    """A Gram matrix, and its inverse root at the last refresh."""

    gram: jax.Array
    root: jax.Array

    def times(self, layer: jax.Array, axis: int) -> jax.Array:
        """The layer, multiplied by the root along this axis."""
        return matmul(layer, self.root) if axis else matmul(self.root, layer)

    def added(self, layer: jax.Array, axis: int, noise: jax.Array) -> "Whole":
        """With the layer in the Gram matrix, and `noise` on its diagonal."""
        gram = matmul(_adjoint(layer), layer) if axis else matmul(layer, _adjoint(layer))
        eye = jnp.eye(len(gram), dtype=gram.dtype)
        return self._replace(gram=algebra.add_scaled(self.gram + gram, noise, eye))

    def refreshed(self) -> "Whole":
        """With a new root."""
        unit = (jnp.diagonal(self.gram).real.mean() + 1e-30).astype(self.gram.dtype)
        return Whole(DECAY * self.gram, inverse_root(self.gram / unit, len(self.gram)))


class Sketched(NamedTuple):
    """As `Whole`, with the root as diag(tail) + outer inner.

    Attributes:
        diagonal: That of the Gram matrix.
        basis: Orthonormal columns, which each refresh turns towards its leading subspace.
        image: The Gram matrix times `basis`.
    """

    diagonal: jax.Array
    basis: jax.Array
    image: jax.Array
    tail: jax.Array
    outer: jax.Array
    inner: jax.Array

    def times(self, layer: jax.Array, axis: int) -> jax.Array:
        if axis:
            return layer * self.tail[None] + matmul(matmul(layer, self.outer), self.inner)
        return self.tail[:, None] * layer + matmul(self.outer, matmul(self.inner, layer))

    def added(self, layer: jax.Array, axis: int, noise: jax.Array) -> "Sketched":
        # Only thin matrices are transposed: on a CPU that is a copy.
        if axis:
            image = _adjoint(matmul(_adjoint(matmul(layer, self.basis)), layer))
        else:
            image = matmul(layer, _adjoint(matmul(_adjoint(self.basis), layer)))
        return self._replace(
            diagonal=self.diagonal + jnp.sum(squares(layer), 1 - axis) + noise,
            image=algebra.add_scaled(self.image + image, noise, self.basis),
        )

    def refreshed(self) -> "Sketched":
        """The root is q core q^H + (I - q q^H) diag(tail) (I - q q^H), so it is positive."""
        (length, rank), dtype, unit = self.basis.shape, self.basis.dtype, self.diagonal.mean()
        # Nyström's approximation of the Gram matrix is q leading q^H. The shift outweighs rounding.
        image = self.image / unit.astype(dtype) + (1e-4 + 1e-6 * length) * self.basis
        q, r = tall_qr(image)
        lower = lapack.cholesky(matmul(_adjoint(self.basis), image))
        half = lapack.solve_lower(lower, _adjoint(r))
        leading = matmul(_adjoint(half), half)
        image = matmul(q, leading)

        rest = jnp.maximum(self.diagonal / unit - jnp.sum((image * q.conj()).real, 1), 0)
        rest *= length / (length - rank)
        tail = jax.lax.rsqrt(rest + TAIL_DAMPING * rest.mean() + DAMPING).astype(dtype)
        scaled = tail[:, None] * q
        # Along q the tail cancels in `times`, but for the rounding of sums of this length.
        margin = min(length * float(jnp.finfo(dtype).eps), 1)
        core = inverse_root(leading, length) + (1 + margin) * matmul(_adjoint(q), scaled)
        new = Sketched(
            diagonal=DECAY * self.diagonal,
            basis=q,
            image=DECAY * unit.astype(dtype) * image,
            tail=tail,
            outer=jnp.hstack([matmul(q, core) - scaled, -q]),
            inner=_adjoint(jnp.hstack([q, scaled])),
        )
        return optax.tree.where(jnp.isfinite(core).all(), new, self)


Root: TypeAlias = Whole | Sketched


def identity(length: int, rank: int, like: jax.Array) -> Root:
    """The root of an axis before any gradient."""

    def zeros(*shape: int) -> jax.Array:
        return jnp.zeros(shape, like.dtype)

    if length <= _WHOLE_PER_RANK * rank:
        return Whole(zeros(length, length), jnp.eye(length, dtype=like.dtype))
    # Cosines of evenly spread frequencies are orthonormal, and favour no row.
    places = (np.arange(length)[:, None] + 0.5) / length
    cosines = np.cos(np.pi * places * (1 + np.arange(rank) * (length // rank)))
    return Sketched(
        diagonal=zeros(length).real,
        basis=jnp.asarray(cosines * (2 / length) ** 0.5, like.dtype),
        image=zeros(length, rank),
        tail=zeros(length) + 1,
        outer=zeros(length, 2 * rank),
        inner=zeros(2 * rank, length),
    )


def inverse_root(matrix: jax.Array, most_trace: float) -> jax.Array:
    """(matrix + DAMPING I)^(-1/2), to 1.5%, for a positive semidefinite matrix.

    It is the coupled Newton-Schulz iteration with the scaling of Chen and Chow (2014), which
    takes the roots of the eigenvalues from [least, 1] to a narrower range at each step.
    """
    eye = jnp.eye(len(matrix), dtype=matrix.dtype)
    largest = 1.02 * (most_trace + DAMPING)
    least, gains = (DAMPING / largest) ** 0.5, []
    while least < _ACCURACY:
        gains.append((3 / (1 + least + least**2)) ** 0.5)
        least = gains[-1] * least * (3 - (gains[-1] * least) ** 2) / 2

    def step(carry: tuple[jax.Array, jax.Array], gain: jax.Array) -> tuple[tuple, None]:
        root, inverse = carry
        change = gain / 2 * (3 * eye - gain**2 * matmul(inverse, root))
        return (matmul(root, change), matmul(change, inverse)), None

    start = (matrix + DAMPING * eye) / largest, eye + jnp.zeros_like(matrix)
    return jax.lax.scan(step, start, jnp.asarray(gains, matrix.dtype))[0][1] / largest**0.5


def tall_qr(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """QR, in blocks of rows where that keeps LAPACK on one thread.

    Once woken, its other threads spin for many steps, on cores that the gradient needs.
    """
    length, rank = matrix.shape
    count = math.ceil(length * (rank - 1) / _ONE_THREAD)
    if count <= 1 or count * rank * (rank - 1) > _ONE_THREAD:
        return lapack.qr(matrix)
    blocks, tops = jax.vmap(lapack.qr)(
        jnp.pad(matrix, ((0, -length % count), (0, 0))).reshape(count, -1, rank)
    )
    q, r = lapack.qr(tops.reshape(-1, rank))
    return matmul(blocks, q.reshape(count, rank, rank)).reshape(-1, rank)[:length], r


def _adjoint(matrix: jax.Array) -> jax.Array:
    return matrix.conj().T
