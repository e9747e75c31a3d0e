"""SOAP: Adam in the eigenbases of Shampoo's factors (Vyas et al., arXiv 2409.11321)."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optax_lbfgs import _checks as checks
from optax_lbfgs._kronecker import factors as kronecker
from optax_lbfgs._kronecker.factors import Axes, Factor
from optax_lbfgs._lbfgs.transformation import descend
from optax_lbfgs._methods.preconditioned import Leaf, Step, check_moments, scale_by_rule
from optax_lbfgs._methods.weight_decay import decayed
from optax_lbfgs._tree import algebra, lapack
from optax_lbfgs._tree.sharding import as_leaf, whole


def soap(
    learning_rate: optax.ScalarOrSchedule,
    *,
    update_frequency: int = 10,
    b1: ArrayLike = 0.95,
    b2: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    weight_decay: optax.ScalarOrSchedule = 0.0,
    mask: Any = None,
    max_preconditioner_dim: int = 1024,
    layer_axes: Any = None,
    max_consecutive_skips: int = 10,
) -> optax.GradientTransformationExtraArgs:
    """SOAP (Vyas et al.): Adam in the eigenbases of Shampoo's factors.

        L <- b2 L + (1 - b2) G G^T,    R likewise of G^T G,    x <- x - rate U Adam(U^T G V) V^T

    U and V hold the eigenvectors of L and R. The learning rate is on Adam's scale. As in the
    authors' code, the first step only finds the bases and moves nothing, and
    vectors get plain Adam.

    Args:
        learning_rate: A number or a schedule.
        update_frequency: The steps between two turns of the bases.
        b1: The decay of the gradient's mean.
        b2: The decay of the variance, and of the factors.
        eps: What is added to the root of the variance, before its bias correction.
        weight_decay: Decoupled, as in `optax.adamw`. A number or a schedule.
        mask: Which leaves decay: a tree of flags, or a function of the parameters that gives one.
        max_preconditioner_dim: Longer axes stay unrotated. At most 16,384.
        layer_axes: Overrides which axes hold separate layers: see `LayerAxes`.
        max_consecutive_skips: As in `stochastic_lbfgs`.

    Examples:
        >>> tx, w = optax_lbfgs.soap(0.05), jnp.ones((3, 2))
        >>> state = tx.init(w)
        >>> for _ in range(50):
        ...     updates, state = tx.update(2 * w, state, w)
        ...     w = optax.apply_updates(w, updates)
        >>> bool(jnp.mean(w**2) < 0.1)
        True

    References:
        Vyas et al., SOAP: Improving and Stabilizing Shampoo using Adam, arXiv 2409.11321.
    """
    direction = scale_by_soap(
        update_frequency=update_frequency,
        b1=b1,
        b2=b2,
        eps=eps,
        max_preconditioner_dim=max_preconditioner_dim,
        layer_axes=layer_axes,
        max_consecutive_skips=max_consecutive_skips,
    )
    return descend(decayed(direction, weight_decay, mask, idle_steps=1), learning_rate)


def scale_by_soap(
    *,
    update_frequency: int = 10,
    b1: ArrayLike = 0.95,
    b2: ArrayLike = 0.95,
    eps: ArrayLike = 1e-8,
    max_preconditioner_dim: int = 1024,
    layer_axes: Any = None,
    max_consecutive_skips: int = 10,
) -> optax.GradientTransformationExtraArgs:
    """`soap`'s direction alone, with the gradient's sign, for your own chain.

    Examples:
        >>> tx = optax.chain(optax_lbfgs.scale_by_soap(), optax.scale_by_learning_rate(0.01))
        >>> int(optax_lbfgs.diagnostics(tx.init(jnp.ones(3))).steps_skipped)
        0
    """
    check_moments(b1, b2, eps, update_frequency, max_preconditioner_dim)
    rule = Soap(b1, b2, eps, update_frequency, max_preconditioner_dim)
    return scale_by_rule(rule, layer_axes, max_consecutive_skips)


class Soap(NamedTuple):
    """Both moments live in the rotated space. The first step only finds the bases."""

    b1: ArrayLike
    b2: ArrayLike
    eps: ArrayLike
    update_frequency: int
    max_preconditioner_dim: int

    @property
    def name(self) -> str:
        return "soap"

    def factors(self, tensor: jax.Array, outputs_first: bool) -> Axes:
        longest = checks.static("max_preconditioner_dim", self.max_preconditioner_dim)
        is_vector = sum(size > 1 for size in tensor.shape) < 2
        return kronecker.identity(tensor, 0 if is_vector else longest)

    def step(
        self, leaves: list[Leaf], gradients: list[jax.Array], step: Step
    ) -> tuple[list[jax.Array], list[Leaf]]:
        first = step.usable & (step.number == 1)
        moving = Step(step.number - 1, step.usable & ~first)
        steps = [self._adam(*row, moving, step) for row in zip(leaves, gradients, strict=True)]
        directions, leaves = map(list, zip(*steps, strict=True))

        def find_bases(factors: list[Axes]) -> list[Axes]:
            return [
                kronecker.rebase(f, lambda x: kronecker.eigenvectors(x)[:, ::-1]) for f in factors
            ]

        found = algebra.when(first, find_bases, [leaf.factors for leaf in leaves])
        leaves = [leaf._replace(factors=f) for leaf, f in zip(leaves, found, strict=True)]
        due = moving.every(self.update_frequency)
        return directions, algebra.when(due, lambda leaves: list(map(_turn, leaves)), leaves)

    @jax.jit  # Leaves of one shape are traced once.
    def _adam(self, leaf: Leaf, g: jax.Array, moving: Step, step: Step) -> tuple[jax.Array, Leaf]:
        z = as_leaf(kronecker.rotate(leaf.factors, whole(g)), g)
        b1, b2 = moving.decay(self.b1, g), moving.decay(self.b2, g)
        mean = algebra.blend(b1, leaf.mean, z)
        variance = algebra.blend(b2, leaf.variance, algebra.squares(z))

        t = moving.number.astype(b1.dtype)
        correction = jnp.where(moving.usable, jnp.sqrt(1 - b2**t) / (1 - b1**t), 0)
        scales = correction / (jnp.sqrt(variance) + algebra.setting(self.eps, b1))
        direction = kronecker.unrotate(leaf.factors, whole(scales.astype(g.dtype) * mean))

        # Only now: a gradient never shapes the basis that rotates it.
        b2 = step.decay(self.b2, g)
        factors = kronecker.accumulate(leaf.factors, algebra.scale(jnp.sqrt(1 - b2), whole(g)), b2)
        return as_leaf(direction, g), Leaf(mean, variance, factors)


@jax.jit
def _turn(leaf: Leaf) -> Leaf:
    """One step of orthogonal iteration per axis, with the largest eigenvalue first."""
    if not any(leaf.factors):
        return leaf
    variance, factors = whole(leaf.variance), list(leaf.factors)
    for axis, factor in enumerate(factors):
        if factor is not None:
            image = algebra.matmul(factor.gram, factor.basis)
            order = jnp.argsort(-jnp.sum(jnp.real(factor.basis.conj() * image), 0))
            variance = jnp.take(variance, order, axis, mode="clip")
            factors[axis] = Factor(factor.gram, lapack.qr(image[:, order])[0])
    mean = kronecker.rotate(factors, kronecker.unrotate(leaf.factors, whole(leaf.mean)))
    return Leaf(as_leaf(mean, leaf.mean), as_leaf(variance, leaf.variance), tuple(factors))
