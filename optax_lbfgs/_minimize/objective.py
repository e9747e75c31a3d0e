"""All that concerns the user's functions. Nothing else in a solve calls them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from optax_lbfgs._linesearch.box import Box
from optax_lbfgs._minimize import chunks
from optax_lbfgs._tree import algebra
from optax_lbfgs._tree.algebra import Tree
from optax_lbfgs._tree.bundles import Bundles
from optax_lbfgs._tree.evaluation import Evaluate, evaluation_of
from optax_lbfgs._tree.program import Program
from optax_lbfgs._tree.shares import Shares, one_example

_NUDGE = 0.01


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Objective:
    """The user's functions as programs of the arrays that a solve moves.

    Attributes:
        evaluate: Maps parameters and a batch to an `Evaluation`.
        data: The fixed batch, if there is one.
        box: The bounds.
        draw: With a sampler, maps an index and parameters to a batch.
        validate: With a `validation_fn`, maps parameters to its score.
        gap_from_mean: Where the loss must be a mean, `chunks.gap_from_mean`.
        single: For a method that chooses its samples, the loss on a batch of one example.
        epsilon: That of the type in which the user's function returns the loss.
    """

    evaluate: Program
    data: Tree
    box: Box
    draw: Program | None
    validate: Program | None
    gap_from_mean: Program | None
    single: Program | None
    epsilon: float = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(
        cls,
        loss: chunks.Loss,
        params: Tree,
        data: Tree,
        box: Box,
        chunk_size: int | None = None,
        singly: bool = False,
        sample: Callable[[jax.Array, Tree], Tree] | None = None,
        validate: Callable[[Tree], jax.Array] | None = None,
    ) -> "Objective":
        """Traces the functions as they are now. `singly` is for a method that samples."""
        data = batch = jax.tree.map(jnp.asarray, data)
        draw = gap = single = None
        if sample is not None:
            index = jax.ShapeDtypeStruct((), jnp.int32)
            draw = Program.of(lambda *x: jax.tree.map(jnp.asarray, sample(*x)), index, params)
            batch = draw.shapes
        types = []

        def widened(params: Tree, batch: Tree) -> tuple[jax.Array, Tree]:
            value, extras = loss(params, batch)
            types.append(value)
            return algebra.widen(value), extras

        def whole(params: Tree, batch: Tree) -> Any:
            return evaluation_of(lambda x: widened(x, batch), params)

        evaluate: Any = whole
        shares = Shares.of(data)
        if chunk_size is not None:
            evaluate = functools.partial(chunks.in_chunks, widened, chunk_size, shares)
            if chunks.count_examples(batch) > (1 if singly else chunk_size):
                check = functools.partial(chunks.gap_from_mean, widened, chunk_size, shares, singly)
                gap = Program.of(check, params, batch)
        if singly:
            single = Program.of(lambda *x: widened(*x)[0], params, one_example(batch))
        evaluate = Program.of(evaluate, params, batch)
        scorer = validate and Program.of(lambda x: jnp.asarray(validate(x)), params)
        epsilon = algebra.epsilon([*types, evaluate.shapes.loss])
        return cls(evaluate, data, box, draw, scorer, gap, single, epsilon)

    def batch(self, held: Tree) -> Tree:
        """The batch that a solve holds, or `data`."""
        return self.data if self.draw is None else held

    def on(self, held: Tree) -> Evaluate:
        """The loss on that batch."""
        return lambda params: self.evaluate(params, self.batch(held))

    def is_mean(self, params: Tree, batch: Tree) -> jax.Array:
        """False if the loss must be a mean over the examples, and is not one near `params`.

        At `params` themselves the loss of an exact fit is all rounding, so they are nudged.
        """
        if self.gap_from_mean is None:
            return jnp.asarray(True)
        shares = algebra.random_like(jax.random.key(0), Bundles.of(params).join(params)).split()
        nudge = jax.tree.map(lambda x, share: _NUDGE * algebra.widen(x) * share, params, shares)
        near = self.box.clip(algebra.moved(params, nudge))
        gap, size = self.gap_from_mean(near, self.batch(batch))
        return ~(gap > max(self.epsilon, algebra.epsilon(params)) ** 0.5 * size)


def full_precision() -> contextlib.AbstractContextManager:
    """Matrix products at the highest precision, unless the user has chosen another.

    An accelerator's default rounds them so coarsely that the noise looks like convergence.
    """
    return jax.default_matmul_precision(jax.default_matmul_precision.value or "highest")


def called(
    fun: Callable[..., Any], join: Callable[[Tree], Tree], has_aux: bool, params: Tree, batch: Tree
) -> tuple[Any, Tree]:
    """What `fun` returns, and its extras."""
    output = fun(join(params)) if batch is None else fun(join(params), batch)
    if not has_aux:
        return output, None
    if not (isinstance(output, tuple | list) and len(output) == 2):
        raise ValueError("has_aux is True, but fun returns no pair (loss, extras).")
    return output[0], jax.tree.map(jnp.asarray, output[1])


def scalar_loss(output: Any) -> jax.Array:
    """Requires that `fun` has returned a loss."""
    if isinstance(output, tuple | list) and len(output) == 2:
        raise ValueError("has_aux is False, but fun returns a pair (loss, extras).")
    try:
        value = jnp.asarray(output)
    except (TypeError, ValueError) as error:
        raise ValueError(f"fun must return a real scalar, got {type(output).__name__}.") from error
    if value.shape != () or not jnp.issubdtype(value.dtype, jnp.floating):
        raise ValueError(f"fun must return a real floating-point scalar, got {jax.typeof(value)}.")
    return value
