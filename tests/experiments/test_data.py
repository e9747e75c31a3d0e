import gzip
import io
import struct
import tarfile

import numpy as np
import PIL.Image
import pytest

from experiments.data import bundled, images
from experiments.errors import UserError
from tests.support import ROOT

RANDOM = np.random.default_rng(0)
IMAGES = RANDOM.integers(0, 256, (30, 28, 28), np.uint8)
PICTURES = RANDOM.integers(0, 256, (30, 32, 32, 3), np.uint8)
LABELS = (np.arange(30) % 10).astype(np.uint8)
SHARED = ROOT.parent / "shared" / "data"


def idx(array):
    return struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write_mnist(folder, mark="-", suffix="", pack=bytes):
    (folder / f"train-images{mark}idx3-ubyte{suffix}").write_bytes(pack(idx(IMAGES)))
    (folder / f"train-labels{mark}idx1-ubyte{suffix}").write_bytes(pack(idx(LABELS)))


def write_cifar(folder, classes):
    """The unpacked binary version, with the first five pictures as its test set."""
    labels = [LABELS] if classes == 10 else [LABELS // 5, LABELS]
    records = np.column_stack([*labels, np.moveaxis(PICTURES, -1, 1).reshape(30, -1)])
    if classes == 10:
        parts = {f"data_batch_{i + 1}.bin": part for i, part in enumerate(np.split(records, 5))}
        name, parts = "cifar-10-batches-bin", parts | {"test_batch.bin": records[:5]}
    else:
        name, parts = "cifar-100-binary", {"train.bin": records, "test.bin": records[:5]}
    (folder / name).mkdir(parents=True)
    for file, part in parts.items():
        (folder / name / file).write_bytes(part.tobytes())
    return folder / name


def assert_holds(dataset, expected):
    np.testing.assert_array_equal(dataset.training[0].reshape(expected.shape), expected)
    np.testing.assert_array_equal(dataset.training[1], LABELS)
    assert (dataset.training[0].dtype, dataset.is_subset) == (np.uint8, True)


@pytest.mark.parametrize("mark", "-.")
@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_idx_files_read_alike_however_they_were_saved(tmp_path, mark, suffix, pack):
    write_mnist(tmp_path, mark, suffix, pack)
    assert_holds(images.mnist(tmp_path), IMAGES)


@pytest.mark.parametrize("place", ["{upper}", "raw/{name}", "MNIST/raw/{name}", "{name}/{name}"])
def test_idx_files_are_found_where_tools_put_them(tmp_path, place):
    for name, array in (("train-images-idx3-ubyte", IMAGES), ("train-labels-idx1-ubyte", LABELS)):
        path = tmp_path / place.format(name=name, upper=name.upper())
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(idx(array))
    for given in (tmp_path, path):
        assert_holds(images.mnist(given), IMAGES)


def test_held_out_images_need_their_labels(tmp_path):
    write_mnist(tmp_path)
    (tmp_path / "t10k-images-idx3-ubyte").write_bytes(idx(IMAGES))
    with pytest.raises(UserError, match="no t10k-labels"):
        images.mnist(tmp_path)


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
def test_a_bad_idx_file_is_named(tmp_path, content, cause):
    write_mnist(tmp_path)
    (tmp_path / "train-images-idx3-ubyte").write_bytes(content)
    with pytest.raises(UserError, match=f"{tmp_path.name}.*{cause}.*again"):
        images.mnist(tmp_path)


@pytest.mark.parametrize(("source", "classes"), [(images.cifar10, 10), (images.cifar100, 100)])
def test_cifar_reads_alike_packed_and_unpacked(tmp_path, source, classes):
    unpacked = write_cifar(tmp_path / "unpacked", classes)
    places = [unpacked, unpacked.parent]
    for suffix, mode in ((".tar.gz", "w:gz"), (".tar", "w"), (" (1).tar.gz", "w")):
        (folder := tmp_path / str(len(places))).mkdir()
        with tarfile.open(folder / f"cifar-{classes}-binary{suffix}", mode) as archive:
            archive.add(unpacked, unpacked.name)
        places += [folder, *folder.iterdir()]
    for place in places:
        dataset = source(place)
        assert_holds(dataset, PICTURES)
        np.testing.assert_array_equal(dataset.held_out[0], PICTURES[:5])


def test_bad_cifar_files_are_named(tmp_path):
    folder = write_cifar(tmp_path / "unpacked", 10)
    with tarfile.open(path := tmp_path / "cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add(folder)
    path.write_bytes(path.read_bytes()[:50_000])
    with pytest.raises(UserError, match="not a whole tar archive"):
        images.cifar10(tmp_path)
    path.rename(tmp_path / "cifar-10-python.tar.gz")
    with pytest.raises(UserError, match=r"pickles.*cifar-10-binary\.tar\.gz"):
        images.cifar10(tmp_path)
    (folder / "data_batch_2.bin").write_bytes(bytes(100))
    with pytest.raises(UserError, match=r"data_batch_2\.bin.*cut off"):
        images.cifar10(folder)
    (folder / "data_batch_2.bin").unlink()
    with pytest.raises(UserError, match=r"lacks data_batch_2\.bin"):
        images.cifar10(folder)


@pytest.mark.parametrize(
    "arrays",
    [
        (PICTURES, LABELS),
        (np.moveaxis(PICTURES, -1, 1), LABELS[:, None]),
        (1.0 * PICTURES, LABELS),
        ((PICTURES / 255).astype(np.float16), np.eye(10)[LABELS]),
    ],
    ids=["plain", "channels first", "floats", "fractions and one-hot"],
)
def test_npz_files_read_alike(tmp_path, arrays):
    np.savez(tmp_path / "cifar10_mine.npz", x_train=arrays[0], y_train=arrays[1])
    (tmp_path / "cifar100.npz").touch()
    for place in (tmp_path, tmp_path / "cifar10_mine.npz"):
        assert_holds(images.cifar10(place), PICTURES)
    with pytest.raises(UserError, match=r"CIFAR-10 |100 classes"):
        images.cifar100(tmp_path / "cifar10_mine.npz")


@pytest.mark.parametrize("dtype", [bool, np.uint8, float])
def test_black_and_white_pixels_under_upper_case_keys(tmp_path, dtype):
    pixels = (IMAGES > 127).astype(dtype)
    np.savez(tmp_path / "mnist.npz", X_train=pixels, y_train=LABELS, X_test=pixels, Y_test=LABELS)
    dataset = images.mnist(tmp_path)
    assert_holds(dataset, 255 * (IMAGES > 127))
    np.testing.assert_array_equal(dataset.held_out[0], dataset.training[0])


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"x_train": PICTURES / 300, "y_train": LABELS}, "pixels must be whole numbers"),
        ({"x_train": PICTURES, "y_train": LABELS + 1}, "labels must be whole numbers from 0 to 9"),
        ({"x_train": IMAGES, "y_train": LABELS}, "shape"),
        ({"x_train": PICTURES, "y_train": np.eye(10)[LABELS] / 2}, "not one-hot"),
        ({"x_train": PICTURES, "y_train": LABELS, "x_test": PICTURES}, "x_test and y_test"),
        ({"images": PICTURES}, "x_train and y_train"),
        ({"x_train": np.array([{}]), "y_train": LABELS}, "plain arrays"),
    ],
    ids=range(7),
)
def test_a_bad_npz_is_named(tmp_path, arrays, cause):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(UserError, match=cause):
        images.cifar10(tmp_path / "data.npz")


def test_a_data_set_that_tensorflow_datasets_prepared(tmp_path, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    records = pytest.importorskip("array_record.python.array_record_module")
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    with pytest.raises(UserError, match=r"train-images-idx3-ubyte\.gz.*tfds build mnist"):
        images.mnist(None)

    (folder := tmp_path / "mnist" / "3.0.1").mkdir(parents=True)
    kinds = tfds.features
    features = kinds.FeaturesDict(
        {"image": kinds.Image(shape=(28, 28, 1)), "label": kinds.ClassLabel(num_classes=10)}
    )
    path = folder / "mnist-train.array_record-00000-of-00001"
    writer = records.ArrayRecordWriter(str(path), "group_size:1")
    for image, label in zip(IMAGES, LABELS, strict=True):
        PIL.Image.fromarray(image).save(png := io.BytesIO(), "png")
        example = {"image": io.BytesIO(png.getvalue()), "label": int(label)}
        writer.write(features.serialize_example(example))
    writer.close()
    splits = [tfds.core.SplitInfo("train", [30], 0)]
    tfds.folder_dataset.write_metadata(
        data_dir=folder, features=features, split_infos=splits, check_data=False
    )
    assert_holds(images.mnist(None), IMAGES)
    path.rename(folder / "mnist-train.tfrecord-00000-of-00001")
    with pytest.raises(UserError, match="not in the array_record format"):
        images.mnist(tmp_path)


def test_each_label_of_the_text_is_the_next_character():
    (inputs, labels), held_out = bundled.text(None)[:2]
    np.testing.assert_array_equal(inputs.ravel()[1:], labels.ravel()[:-1])
    assert len(inputs) > 8 * len(held_out[0]) > 4000


@pytest.mark.skipif(not SHARED.exists(), reason="the data is not beside the checkout")
def test_real_data_is_normalised():
    for source, size in (
        (images.mnist, 60_000),
        (images.cifar10, 10_000),
        (images.cifar100, 10_000),
    ):
        dataset = source(SHARED)
        assert (len(dataset.training[0]), dataset.is_subset) == (size, size < 50_000)
        np.testing.assert_allclose(dataset.training[0].mean((0, 1, 2)), dataset.mean, rtol=0.01)
