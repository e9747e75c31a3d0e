"""Data sets that tensorflow-datasets has prepared. Reading them needs no TensorFlow."""

import os
from pathlib import Path

import numpy as np

from experiments.data.dataset import Split, Splits
from experiments.errors import MissingExtra, UserError


def default_folder() -> Path:
    """Where tensorflow-datasets keeps its data."""
    return Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets"))


def command(name: str) -> str:
    """What downloads and prepares a data set."""
    return f"tfds build {name} --file_format=array_record"


def read(folder: Path, name: str) -> Splits | None:
    """The newest version in `folder`. It opens that by its path, so no network is asked."""
    versions = [path.parent for path in folder.glob(f"{name}/[0-9]*.*.*/dataset_info.json")]
    if not versions:
        return None
    newest = max(versions, key=lambda path: [part.zfill(9) for part in path.name.split(".")])
    if not any(newest.glob("*.array_record*")):
        raise UserError(
            f"{newest} is not in the array_record format. Run `{command(name)} --data_dir=NEW`, "
            "and pass that folder as --data-dir."
        )
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise MissingExtra(f"reading {newest} needs `pip install --group tfds`.") from error
    builder = tfds.builder_from_directory(newest)

    def split(part: str) -> Split:
        examples = list(builder.as_data_source(part))
        return np.array([e["image"] for e in examples]), np.array([e["label"] for e in examples])

    return split("train"), split("test") if "test" in builder.info.splits else None
