import gzip
import struct

import numpy as np
import pytest

from experiments import data
from experiments.errors import UserError
from tests.support import ROOT

IMAGES = np.random.default_rng(0).integers(0, 256, (30, 28, 28), np.uint8)
LABELS = (np.arange(30) % 10).astype(np.uint8)
SHARED = ROOT.parent / "shared" / "data" / "mnist"


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write_mnist(folder, mark="-", suffix="", pack=bytes):
    (folder / f"train-images{mark}idx3-ubyte{suffix}").write_bytes(pack(idx(IMAGES)))
    (folder / f"train-labels{mark}idx1-ubyte{suffix}").write_bytes(pack(idx(LABELS)))


@pytest.mark.parametrize("mark", "-.")
@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_files_read_alike_however_they_were_saved(tmp_path, mark, suffix, pack):
    write_mnist(tmp_path, mark, suffix, pack)
    dataset = data.mnist(tmp_path)
    np.testing.assert_array_equal(dataset.images, IMAGES)
    np.testing.assert_array_equal(dataset.labels, LABELS)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "cut off"),
        (idx(IMAGES)[:10], "cut off"),
        (idx(IMAGES)[:-1], "cut off"),
        (gzip.compress(idx(IMAGES))[:-100], "cut off"),
        (b"\x1f\x8b" + bytes(100), "damaged"),
        (b"<html>404 Not Found</html>", "not an IDX file"),
        (idx(LABELS), "not an IDX file"),
        (idx(IMAGES[:20]), "20 images and 30 labels"),
    ],
    ids=range(8),
)
def test_a_bad_file_is_named(tmp_path, content, cause):
    write_mnist(tmp_path)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(UserError, match=f"{tmp_path.name}.*{cause}.*again"):
        data.mnist(tmp_path)


@pytest.mark.skipif(not SHARED.exists(), reason="MNIST is not beside the checkout")
def test_real_mnist_is_normalised():
    dataset = data.mnist(SHARED)
    assert dataset.images.shape == (60_000, 28, 28)
    assert dataset.images.mean() == pytest.approx(dataset.mean, rel=1e-3)
    assert dataset.images.std() == pytest.approx(dataset.deviation, rel=1e-3)
