"""Training sets, as NumPy arrays."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from experiments.errors import UserError


class Dataset(NamedTuple):
    """Images as bytes, with the mean and deviation that normalise them."""

    images: np.ndarray
    labels: np.ndarray
    classes: int
    mean: float
    deviation: float


def digits(folder: Path | None) -> Dataset:
    """The 1,797 handwritten 8 x 8 digits (Alpaydin and Kaynak) that scikit-learn ships."""
    if folder is not None:
        raise UserError("the digits come with scikit-learn: leave out --data-dir.")
    from sklearn.datasets import load_digits  # Slow to import, and needed nowhere else.

    images, labels = load_digits(return_X_y=True)
    mean, deviation = float(images.mean()), float(images.std())
    return Dataset(images.astype(np.uint8), labels.astype(np.int32), 10, mean, deviation)


def mnist(folder: Path | None) -> Dataset:
    """MNIST's training set (LeCun, Cortes and Burges), from its IDX files."""
    if folder is None:
        raise UserError(
            "MNIST is not included: pass --data-dir with a folder that holds "
            "train-images-idx3-ubyte and train-labels-idx1-ubyte, gzipped or not."
        )
    images = read_idx(_find(folder, "train-images", 3), 3)
    labels = read_idx(_find(folder, "train-labels", 1), 1)
    if len(images) != len(labels) or not images.size or labels.max() > 9:
        raise UserError(
            f"{folder} holds {len(images)} images and {len(labels)} labels, which do not form "
            "a set of labelled digits: download both training files of MNIST again."
        )
    return Dataset(images, labels.astype(np.int32), 10, 0.1307 * 255, 0.3081 * 255)


def _find(folder: Path, stem: str, axes: int) -> Path:
    # Some archive tools unpack train-images-idx3-ubyte.gz as train-images.idx3-ubyte.
    names = [f"{stem}{mark}idx{axes}-ubyte{end}" for mark in "-." for end in ("", ".gz")]
    for name in names:
        if (path := folder.expanduser() / name).is_file():
            return path
    raise UserError(
        f"{folder} has no {names[0]} or {names[1]}: point --data-dir at MNIST's IDX files."
    )


def read_idx(path: Path, axes: int) -> np.ndarray:
    """An IDX file of bytes. Its content says whether it is gzipped: browsers unpack silently."""
    try:
        content = path.read_bytes()
        if content.startswith(b"\x1f\x8b"):
            content = gzip.decompress(content)
        magic, *shape = struct.unpack_from(f">{axes + 1}I", content)
    except (EOFError, gzip.BadGzipFile, zlib.error, struct.error) as error:
        raise UserError(f"{path} is cut off or damaged: download it again.") from error
    if magic != 0x800 + axes:
        raise UserError(f"{path} is not an IDX file of bytes with {axes} axes: download it again.")
    values = np.frombuffer(content, np.uint8, offset=4 * (axes + 1))
    if len(values) != math.prod(shape):
        raise UserError(
            f"{path} is cut off or damaged, with {len(values):,} of {math.prod(shape):,} "
            "values: download it again."
        )
    return values.reshape(shape)
