"""The thesis's two networks."""

import json

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn

from experiments import workloads
from experiments.data.dataset import Dataset
from experiments.models.torch_style import batch_norm, convolution, dense
from experiments.workloads import Problem
from optax_lbfgs.parts import CautiousTest
from tests.experiments.test_data import LABELS, PICTURES


@pytest.fixture
def pictures(tmp_path):
    arrays = {"x_train": PICTURES, "y_train": LABELS, "x_test": PICTURES[:2], "y_test": LABELS[:2]}
    np.savez(tmp_path / "pictures.npz", **arrays)
    return tmp_path / "pictures.npz"


@pytest.mark.parametrize(
    ("name", "weights"), [("vgg11-cifar10", 28_149_514), ("resnet18-cifar100", 11_220_132)]
)
def test_the_size_is_the_thesis_s(tmp_path, name, weights):
    pictures = tmp_path / "pictures.npz"
    np.savez(pictures, x_train=PICTURES, y_train=LABELS + 90 * name.endswith("100"))
    params, statistics = jax.eval_shape(Problem(name, pictures).init, jax.random.key(0))
    assert optax.tree.size(params) == weights
    assert optax.tree.size(statistics) > 0
    narrow = jax.eval_shape(Problem(name, pictures, narrowing=8).init, jax.random.key(0))[0]
    assert optax.tree.size(narrow) == pytest.approx(weights / 64, rel=0.05)


def test_fewer_examples_are_shared_evenly_among_the_classes():
    labels = np.array([2, 2, 2, 2, 0, 1, 1, 1, 0, 0])
    fewer = Dataset((np.arange(10), labels), None, 3).at_most(6)
    assert (list(fewer.training[0]), fewer.is_subset) == ([0, 1, 4, 5, 6, 8], True)


def test_augmentation_crops_a_padded_picture_and_flips_it():
    picture = PICTURES[0]
    padded = np.pad(picture, ((4, 4), (4, 4), (0, 0)))
    crops = {
        padded[i : i + 32, j : j + 32][:, ::flip].tobytes()
        for i, j in np.ndindex(9, 9)
        for flip in (1, -1)
    }
    drawn = workloads.augment(jax.random.key(0), jnp.broadcast_to(picture, (2000, 32, 32, 3)))
    assert {x.tobytes() for x in np.asarray(drawn)} == crops


def test_one_key_fixes_dropout_and_augmentation(pictures):
    problem = Problem("vgg11-cifar10", pictures)
    params, statistics = jax.jit(problem.init)(jax.random.key(0))
    loss = jax.jit(
        lambda p, s, seed: problem.loss(p, s, (PICTURES[:2], LABELS[:2]), jax.random.key(seed))
    )
    first, same, other = (loss(params, statistics, seed) for seed in (1, 1, 2))
    chex.assert_trees_all_equal(first, same)
    assert first[0] != other[0]
    assert optax.tree.norm(optax.tree.sub(first[1], statistics)) > 0


def test_online_lbfgs_sees_one_draw_at_both_ends(command, pictures, monkeypatch):
    """At a rate too small to move, y is zero only if both evaluations drew the same."""

    class Small(nn.Module):
        classes: int

        @nn.compact
        def __call__(self, x, training):
            x = batch_norm(convolution(x, 2, stride=8), training)
            x = nn.Dropout(0.5, deterministic=not training)(x)
            return dense(x.reshape(len(x), -1), self.classes)

    small = workloads.WORKLOADS["vgg11-cifar10"]._replace(model=Small)
    monkeypatch.setitem(workloads.WORKLOADS, "vgg11-cifar10", small)
    seen = []
    monkeypatch.setattr(
        CautiousTest,
        "review",
        lambda self, pair, _: (jax.debug.callback(seen.append, pair.yy), (pair, pair.sy > 0))[1],
    )
    line = f"train vgg11-cifar10 --optimizer online_lbfgs --data-dir {pictures} --batch-size 6"
    status, out, _ = command(f"{line} --steps 5 --learning-rate 1e-30 --json")
    assert (status, len(seen)) == (0, 4)
    assert max(seen) < 1e-10
    assert json.loads(out)["subset"]
    assert "held_out_accuracy" in json.loads(out)
