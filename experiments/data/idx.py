"""MNIST's IDX files."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from experiments.data.dataset import Split, Splits
from experiments.errors import UserError

_FILE = re.compile(r"(train|t10k)-(images|labels)[-.]idx[13]-ubyte( \(\d+\))?(\.gz)?", re.I)
_FOLDER = re.compile("mnist|raw", re.I)  # Not any: Fashion-MNIST's files have the same names.


def read(place: Path) -> Splits | None:
    """From a folder, from one of the files in it, or from a usual folder inside it."""
    if place.is_file():
        place = place.parent if _FILE.fullmatch(place.name) else place
        place = place.parent if _FILE.fullmatch(place.name) else place
    folders = [place]
    for _ in range(2):
        folders += [p for f in folders for p in sorted(f.glob("*")) if _FOLDER.fullmatch(p.name)]
    for folder in folders:
        if training := _split(folder, "train"):
            return training, _split(folder, "t10k")
    return None


def _split(folder: Path, part: str) -> Split | None:
    found: dict[str, Path] = {}
    for entry in sorted(folder.glob("*"), reverse=True):
        # Some archive tools unpack a file into a folder of its own name.
        if (name := _FILE.fullmatch(entry.name)) and name[1].lower() == part:
            paths = (p for p in (entry, *entry.glob("*")) if _FILE.fullmatch(p.name))
            found |= {name[2].lower(): path for path in paths if path.is_file()}
    if len(found) == 1:
        missing = "labels" if "images" in found else "images"
        raise UserError(
            f"{folder} has {part}-{next(iter(found))} but no {part}-{missing}: download them."
        )
    return (read_idx(found["images"], 3), read_idx(found["labels"], 1)) if found else None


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
