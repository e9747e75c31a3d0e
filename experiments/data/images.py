"""MNIST and CIFAR, from whichever of their usual forms is at hand."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from experiments.data import cifar, idx, npz, prepared
from experiments.data.dataset import Dataset, Split, Splits
from experiments.errors import UserError


@dataclasses.dataclass(frozen=True)
class Source:
    """A public data set. `read` gives None if its own files are not at a path."""

    name: str
    shape: tuple[int, int, int]
    classes: int
    size: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    read: Callable[[Path], Splits | None]
    files: str

    def __call__(self, path: Path | None) -> Dataset:
        """Reads the folder or file at `path`, or else the folder of tensorflow-datasets."""
        place = (path or prepared.default_folder()).expanduser()
        splits = self._find(place)
        if splits is None:
            raise UserError(
                f"there is no {self.name} in {place}. Fetch {self.files} and point --data-dir at "
                f"them, or at a {self.name}.npz; or run `{prepared.command(self.name)}`, which "
                "needs `pip install tensorflow tensorflow-datasets apache-beam mlcroissant`."
            )
        training = self._checked(splits[0], place)
        return Dataset(
            training,
            splits[1] and self._checked(splits[1], place),
            self.classes,
            tuple(255 * x for x in self.mean),
            tuple(255 * x for x in self.deviation),
            is_subset=len(training[1]) != self.size,
        )

    def _find(self, place: Path) -> Splits | None:
        if place.is_file() and place.suffix.lower() == ".npz":
            return self._of_npz(place)
        if splits := self.read(place) or prepared.read(place, self.name):
            return splits
        # The digit that follows tells cifar100 from cifar10.
        pattern = re.compile(rf"{self.name}(?!\d).*\.npz", re.IGNORECASE)
        found = sorted(p for p in place.glob("*") if pattern.fullmatch(p.name.replace("-", "")))
        if len(found) > 1:
            names = " and ".join(path.name for path in found)
            raise UserError(f"{place} holds {names}: point --data-dir at one of them.")
        return self._of_npz(found[0]) if found else None

    def _of_npz(self, path: Path) -> Splits:
        """Nothing in such a file says which data set it holds, but its labels may."""
        splits = npz.read(path)
        labels = self._checked(splits[0], path)[1]
        if self.classes == 100 and labels.max() < 20:
            raise UserError(
                f"{path} has no label above {labels.max()}, so it holds CIFAR-10 or coarse labels: "
                "use CIFAR-100's file, with its fine labels."
            )
        return splits

    def _checked(self, split: Split, place: Path) -> Split:
        (images, labels), (height, width, channels) = split, self.shape
        if images.shape[1:] == (channels, height, width):
            images = np.moveaxis(images, 1, -1)
        if channels == 1 and images.shape[1:] in ((height, width), (height * width,)):
            images = images.reshape(-1, *self.shape)
        if images.shape[1:] != self.shape:
            raise UserError(
                f"{place} holds images of shape {images.shape[1:]}, but {self.name}'s have shape "
                f"{self.shape}."
            )
        if labels.ndim == 2 and labels.shape[1] > 1:
            is_one_hot = np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all()
            if not is_one_hot or labels.shape[1] != self.classes:
                raise UserError(
                    f"{place} holds labels of shape {labels.shape}, which are not one-hot over "
                    f"{self.name}'s {self.classes} classes."
                )
            labels = labels.argmax(1)
        if labels.shape not in ((len(images),), (len(images), 1)) or not len(images):
            raise UserError(
                f"{place} holds {len(images)} images and {labels.size} labels, but each image "
                "needs one: fetch the files again."
            )
        if images.dtype.kind in "biuf" and images.max() <= 1:
            scaled = 255 * images.astype(np.float32)
            images = scaled.round() if np.abs(scaled - scaled.round()).max() < 0.1 else images
        if not _are_whole_numbers(images, 256):
            raise UserError(f"{place}: pixels must be whole numbers to 255, or such numbers / 255.")
        if not _are_whole_numbers(labels, self.classes):
            raise UserError(f"{place}: labels must be whole numbers from 0 to {self.classes - 1}.")
        return images.astype(np.uint8, copy=False), labels.astype(np.int32).ravel()


def _are_whole_numbers(values: np.ndarray, limit: int) -> bool:
    if values.dtype.kind not in "iuf" or not 0 <= values.min() <= values.max() < limit:
        return False
    return values.dtype.kind != "f" or bool((values == values.round()).all())


mnist = Source(
    "mnist",
    (28, 28, 1),
    10,
    60_000,
    (0.1307,),
    (0.3081,),
    idx.read,
    "train-images-idx3-ubyte.gz and train-labels-idx1-ubyte.gz (LeCun, Cortes and Burges)",
)
cifar10 = Source(
    "cifar10",
    (32, 32, 3),
    10,
    50_000,
    (0.4914, 0.4822, 0.4465),
    (0.2023, 0.1994, 0.2010),
    cifar.TEN.read,
    "the files of https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
)
cifar100 = Source(
    "cifar100",
    (32, 32, 3),
    100,
    50_000,
    (0.5071, 0.4865, 0.4409),
    (0.2673, 0.2564, 0.2762),
    cifar.HUNDRED.read,
    "the files of https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
)


def small_mnist(path: Path | None) -> Dataset:
    """MNIST at 14 x 14, each pixel the mean of four."""

    def shrink(split: Split) -> Split:
        sums = split[0].reshape(-1, 14, 2, 14, 2, 1).sum((2, 4), np.uint16)
        return ((sums + 2) // 4).astype(np.uint8), split[1]

    full = mnist(path)
    held_out = full.held_out and shrink(full.held_out)
    return full._replace(training=shrink(full.training), held_out=held_out)
