"""What every reader returns."""

import zlib
from typing import NamedTuple, TypeAlias

import numpy as np

Split: TypeAlias = tuple[np.ndarray, np.ndarray]  # Inputs and labels.
Splits: TypeAlias = tuple[Split, Split | None]  # For training, and held out.


class Dataset(NamedTuple):
    """Inputs, with the mean and deviation that normalise them.

    `is_subset` says that the training set is not the whole of the one that it is named after.
    """

    training: Split
    held_out: Split | None
    classes: int
    mean: tuple[float, ...] = (0.0,)
    deviation: tuple[float, ...] = (1.0,)
    is_subset: bool = False

    def fingerprint(self) -> str:
        """Tells one training set from another, whatever file it came from."""
        inputs, labels = map(np.ascontiguousarray, self.training)
        return (
            f"{len(labels)} examples, CRC-32 {zlib.crc32(labels.data, zlib.crc32(inputs.data)):08x}"
        )
