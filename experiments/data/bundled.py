"""Data that comes with Python or with a package."""

import collections
import re
from pathlib import Path

import numpy as np

from experiments.data.dataset import Dataset
from experiments.errors import UserError

CONTEXT = 32
_WORDS, _COMMON_WORDS = 3, 50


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


def tumours(folder: Path | None) -> Dataset:
    """The 569 breast masses (Wolberg, Street and Mangasarian) that scikit-learn ships.

    Their 30 columns stay in raw units, with sizes from 0.004 to 900.
    """
    _refuse(folder, "the tumours come with scikit-learn")
    from sklearn.datasets import load_breast_cancer

    columns, labels = load_breast_cancer(return_X_y=True)
    return Dataset((columns.astype(np.float32), labels.astype(np.int32)), None, 2)


def _reference(folder: Path | None) -> bytes:
    _refuse(folder, "the text comes with Python")
    from pydoc_data.topics import topics

    # Several topics repeat each other's paragraphs.
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(paragraphs)).encode("ascii", "ignore")


def words(folder: Path | None) -> Dataset:
    """Three words of `text`, each by its rank. A label is the next one's, or 50 if that is more."""
    every = re.findall(rb"[a-z]+", _reference(folder).lower())
    ranks = {word: i for i, (word, _) in enumerate(collections.Counter(every).most_common())}
    pieces = np.lib.stride_tricks.sliding_window_view([ranks[word] for word in every], _WORDS + 1)
    training, held_out = (
        (part[:, :-1].astype(np.int32), part[:, -1].clip(max=_COMMON_WORDS).astype(np.int32))
        for part in np.split(pieces, [len(pieces) * 9 // 10])
    )
    return Dataset(training, held_out, _COMMON_WORDS + 1)


def text(folder: Path | None) -> Dataset:
    """Python's language reference, as `help` shows it. A label is the next character.

    It is cut into pieces of `CONTEXT` characters, and the last tenth is held out.
    """
    alphabet, codes = np.unique(np.frombuffer(_reference(folder), np.uint8), return_inverse=True)
    pieces = np.lib.stride_tricks.sliding_window_view(codes, CONTEXT + 1)[::CONTEXT]
    training, held_out = (
        (part[:, :-1].astype(np.uint8), part[:, 1:].astype(np.int32))
        for part in np.split(pieces, [len(pieces) * 9 // 10])
    )
    return Dataset(training, held_out, len(alphabet))
