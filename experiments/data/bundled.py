"""Data that comes with Python or with a package."""

from pathlib import Path

import numpy as np

from experiments.data.dataset import Dataset
from experiments.errors import UserError

CONTEXT = 32


def _refuse(folder: Path | None, reason: str) -> None:
    if folder is not None:
        raise UserError(f"{reason}: leave out --data-dir.")


def digits(folder: Path | None) -> Dataset:
    """The 1,797 handwritten 8 x 8 digits (Alpaydin and Kaynak) that scikit-learn ships."""
    _refuse(folder, "the digits come with scikit-learn")
    from sklearn.datasets import load_digits  # Slow to import, and needed nowhere else.

    images, labels = load_digits(return_X_y=True)
    training = images.astype(np.uint8), labels.astype(np.int32)
    return Dataset(training, None, 10, (float(images.mean()),), (float(images.std()),))


def text(folder: Path | None) -> Dataset:
    """Python's language reference, as `help` shows it. A label is the next character.

    It is cut into pieces of `CONTEXT` characters, and the last tenth is held out.
    """
    _refuse(folder, "the text comes with Python")
    from pydoc_data.topics import topics

    # Several topics repeat each other's paragraphs.
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    content = "\n".join(dict.fromkeys(paragraphs)).encode("ascii", "ignore")
    alphabet, codes = np.unique(np.frombuffer(content, np.uint8), return_inverse=True)
    pieces = np.lib.stride_tricks.sliding_window_view(codes, CONTEXT + 1)[::CONTEXT]
    training, held_out = (
        (part[:, :-1].astype(np.uint8), part[:, 1:].astype(np.int32))
        for part in np.split(pieces, [len(pieces) * 9 // 10])
    )
    return Dataset(training, held_out, len(alphabet))
