"""CIFAR's binary version (Krizhevsky, 2009), packed or unpacked."""

import gzip
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from experiments.data.dataset import Split, Splits
from experiments.errors import UserError

_PIXELS = 3 * 32 * 32


class Layout(NamedTuple):
    """The names in an archive. A record is its labels, the finest last, and then its pixels."""

    stem: str
    folder: str
    training: tuple[str, ...]
    test: str
    label_bytes: int

    def read(self, place: Path) -> Splits | None:
        """From the archive, the folder that it unpacks to, or a folder with either in it."""
        origin, files = self._files(place)
        if not files:
            return None
        if missing := [name for name in self.training if name not in files]:
            raise UserError(f"{origin} lacks {', '.join(missing)}: fetch it again.")

        def split(*names: str) -> Split:
            size = self.label_bytes + _PIXELS
            for name in names:
                if not files[name] or len(files[name]) % size:
                    raise UserError(f"{name} in {origin} is cut off or damaged: fetch it again.")
            records = np.frombuffer(b"".join(map(files.__getitem__, names)), np.uint8)
            labels, pixels = np.split(records.reshape(-1, size), [self.label_bytes], 1)
            return pixels.reshape(-1, 3, 32, 32), labels[:, -1]

        return split(*self.training), split(self.test) if self.test in files else None

    def _files(self, place: Path) -> tuple[Path, dict[str, bytes]]:
        names, outer = {*self.training, self.test}, place / f"{self.stem}-binary"
        for folder in (place, place / self.folder, outer / self.folder):
            if found := [folder / name for name in names if (folder / name).is_file()]:
                return folder, {path.name: path.read_bytes() for path in found}
        for path in (place, *sorted(place.glob(f"{self.stem}-binary*"))):
            if path.is_file() and (files := _unpack(path, names)):
                return path, files
        pickled = (f"{self.stem}-python", f"{self.stem}-batches-py")
        if any(path.name.startswith(pickled) for path in (place, *place.glob("*"))):
            raise UserError(
                f"{place} has the Python version, whose pickles could run code when read. "
                f"Fetch {self.stem}-binary.tar.gz instead."
            )
        return place, {}


def _unpack(path: Path, names: set[str]) -> dict[str, bytes]:
    try:
        with tarfile.open(path) as archive:
            wanted = (m for m in archive if m.isfile() and PurePosixPath(m.name).name in names)
            streams = ((PurePosixPath(m.name).name, archive.extractfile(m)) for m in wanted)
            return {name: stream.read() for name, stream in streams if stream}
    except (tarfile.TarError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise UserError(f"{path} is not a whole tar archive: fetch it again.") from error


_BATCHES = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
TEN = Layout("cifar-10", "cifar-10-batches-bin", _BATCHES, "test_batch.bin", 1)
HUNDRED = Layout("cifar-100", "cifar-100-binary", ("train.bin",), "test.bin", 2)
