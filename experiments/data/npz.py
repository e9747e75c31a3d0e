"""NumPy archives, with the names that Keras uses."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from experiments.data.dataset import Splits
from experiments.errors import UserError


def read(path: Path) -> Splits:
    """x_train and y_train, and x_test and y_test if they are there."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            if not {"x_train", "y_train"} <= set(arrays):
                raise UserError(f"{path} needs arrays x_train and y_train, but has {arrays.files}.")
            has_test = {"x_test", "y_test"} <= set(arrays)
            held_out = (arrays["x_test"], arrays["y_test"]) if has_test else None
            return (arrays["x_train"], arrays["y_train"]), held_out
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{path} is not a whole .npz of plain arrays: {error}") from error
