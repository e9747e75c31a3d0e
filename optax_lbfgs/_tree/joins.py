"""Many arrays joined into one and split again, in a compile time that is linear in their number.

XLA would copy the work on either side of a join into each of its parts, and compile a kernel for
each place at which an array is cut. So the joined array and those places are behind a fence.
"""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optax_lbfgs._tree.fence import fenced

_FEW = 4  # Parts, which are cheaper left to XLA.


def join(groups: Sequence[Sequence[jax.Array]], axis: int = 0) -> list[jax.Array]:
    """Concatenates each group."""
    arrays = [jax.lax.concatenate(parts, axis) if parts[1:] else parts[0] for parts in groups]
    whole = fenced({i: arrays[i] for i, parts in enumerate(groups) if len(parts) > _FEW})
    return [whole.get(i, array) for i, array in enumerate(arrays)]


def split(
    arrays: Sequence[jax.Array], lengths: Sequence[Sequence[int]], axis: int = 0
) -> list[list[jax.Array]]:
    """The inverse of `join`, for parts of these lengths."""
    starts = [list(itertools.accumulate(own[:-1], initial=0)) for own in lengths]
    many = [i for i, own in enumerate(lengths) if len(own) > _FEW]
    whole = fenced({i: arrays[i] for i in many})
    places = fenced({start: np.int32(start) for i in many for start in starts[i]})

    def parts(i: int, array: jax.Array) -> list[jax.Array]:
        if i not in whole:
            return jnp.split(array, starts[i][1:], axis) if starts[i][1:] else [array]
        cut = functools.partial(jax.lax.dynamic_slice_in_dim, allow_negative_indices=False)
        rows = zip(starts[i], lengths[i], strict=True)
        return [cut(whole[i], places[start], length, axis) for start, length in rows]

    return list(itertools.starmap(parts, enumerate(arrays)))
