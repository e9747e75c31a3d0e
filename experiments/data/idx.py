"""MNIST's IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from experiments.data.dataset import Split, Splits
from experiments.errors import UserError


def read(place: Path) -> Splits | None:
    """From a folder, from one of the files in it, or from the folder that torchvision fills."""
    folder = place.parent if place.is_file() and "ubyte" in place.name else place
    for candidate in (folder, folder / "mnist", folder / "MNIST" / "raw"):
        if training := _split(candidate, "train"):
            return training, _split(candidate, "t10k")
    return None


def _split(folder: Path, part: str) -> Split | None:
    images, labels = _find(folder, f"{part}-images", 3), _find(folder, f"{part}-labels", 1)
    return (read_idx(images, 3), read_idx(labels, 1)) if images and labels else None


def _find(folder: Path, stem: str, axes: int) -> Path | None:
    # Some archive tools unpack train-images-idx3-ubyte.gz as train-images.idx3-ubyte.
    names = (f"{stem}{mark}idx{axes}-ubyte{end}" for mark in "-." for end in ("", ".gz"))
    return next((folder / name for name in names if (folder / name).is_file()), None)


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
