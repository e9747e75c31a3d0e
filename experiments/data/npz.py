"""NumPy archives, with the names that Keras uses."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from experiments.data.dataset import Split, Splits
from experiments.errors import UserError


def read(path: Path) -> Splits:
    """x_train and y_train, and x_test and y_test if they are there, in either case."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:

            def split(part: str) -> Split:
                found = [[k for k in arrays if k.lower() == f"{side}_{part}"] for side in "xy"]
                if any(len(keys) != 1 for keys in found):
                    raise UserError(
                        f"{path} needs arrays x_{part} and y_{part}, once each, but has "
                        f"{arrays.files}."
                    )
                return arrays[found[0][0]], arrays[found[1][0]]

            return split("train"), split("test") if "test" in str(arrays.files).lower() else None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is not a whole .npz of plain arrays: {error}") from error
