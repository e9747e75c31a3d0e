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

    def at_most(self, examples: int | None) -> "Dataset":
        """With no more training examples than that: the first of each class, in equal shares."""
        inputs, labels = self.training
        if examples is None or examples >= len(labels):
            return self
        classes = labels.reshape(len(labels), -1)[:, 0]
        order = np.argsort(classes, kind="stable")
        places = np.empty_like(order)  # Within each class.
        places[order] = np.arange(len(order)) - np.searchsorted(classes[order], classes[order])
        kept = np.sort(np.argsort(places, kind="stable")[:examples])
        return self._replace(training=(inputs[kept], labels[kept]), is_subset=True)

    def fingerprint(self) -> str:
        """Tells one training set from another, whatever file it came from."""
        inputs, labels = map(np.ascontiguousarray, self.training)
        return (
            f"{len(labels)} examples, CRC-32 {zlib.crc32(labels.data, zlib.crc32(inputs.data)):08x}"
        )
