"""Mini-batch workloads: data, a model and a budget. They know no optimizer."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from experiments.data import bundled, images
from experiments.data.dataset import Dataset
from experiments.errors import UserError
from experiments.models.convolutional import VGG11, ResNet18, SmallConvNet
from experiments.models.dense import Autoencoder, Classifier, WordModel
from experiments.models.transformer import Transformer

Examples = tuple[jax.Array, jax.Array]
_PADDING = 4


class Workload(NamedTuple):
    """A model to train.

    Attributes:
        dataset: Reads the data, given `--data-dir`.
        model: Maps the number of classes to a module.
        steps: The usual budget.
        batch_size: The usual batch.
        task: "classify" images, "reconstruct" them, or "continue" text.
        is_random: Whether the loss draws augmentation and dropout and uses batch statistics,
            so that it is no plain mean over the examples.
    """

    dataset: Callable[[Path | None], Dataset]
    model: Callable[[int], nn.Module]
    steps: int
    batch_size: int
    task: str = "classify"
    is_random: bool = False


def augment(key: jax.Array, pictures: jax.Array) -> jax.Array:
    """Pads each picture with four black pixels, crops it anywhere, and flips half of them."""

    def one(key: jax.Array, picture: jax.Array) -> jax.Array:
        crop, flip = jax.random.split(key)
        corner = jax.random.randint(crop, (2,), 0, 2 * _PADDING + 1)
        padded = jnp.pad(picture, ((_PADDING,) * 2, (_PADDING,) * 2, (0, 0)))
        picture = jax.lax.dynamic_slice(padded, (*corner, jnp.zeros_like(corner[0])), picture.shape)
        return jnp.where(jax.random.bernoulli(flip), picture[:, ::-1], picture)

    return jax.vmap(one)(jax.random.split(key, len(pictures)), pictures)


class Problem:
    """A workload with its data. `statistics` are batch norm's, and empty without it.

    `narrowing` divides the model's widths, and `examples` is the most that it trains on.
    """

    def __init__(
        self, name: str, folder: Path | None, narrowing: int = 1, examples: int | None = None
    ) -> None:
        self.name, self.workload, self.narrowing = name, WORKLOADS[name], narrowing
        self.data = self.workload.dataset(folder).at_most(examples)
        self.model = self.workload.model(self.data.classes)
        self.size = len(self.data.training[1])
        self.title = f"{name}, on a subset of {self.size:,}" if self.data.is_subset else name
        if narrowing > 1:
            if not hasattr(self.model, "narrowing"):
                raise UserError(f"--narrow is for VGG11 and ResNet18, not {name}: leave it out.")
            self.model = self.model.clone(narrowing=narrowing)
            self.title += f", at 1/{narrowing} width"

    @functools.cached_property
    def fingerprint(self) -> str:
        """The training set's, which takes a pass over it."""
        return self.data.fingerprint()

    def init(self, key: jax.Array) -> tuple[Any, Any]:
        """Parameters and statistics."""
        variables = self.model.init(
            key, self._encode(jnp.asarray(self.data.training[0][:1])), False
        )
        return variables["params"], variables.get("batch_stats", {})

    def predict(
        self, params: Any, statistics: Any, batch: Examples, key: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, Any]:
        """Outputs, their targets and new statistics. A key fixes all that training draws."""
        (inputs, targets), keys = batch, {}
        if self.workload.task == "reconstruct":
            targets = inputs.reshape(len(inputs), -1).astype(jnp.float32) / 255
        if key is not None and self.workload.is_random:
            key, keys["dropout"] = jax.random.split(key)
            inputs = augment(key, inputs)
        outputs, changed = self.model.apply(
            {"params": params, "batch_stats": statistics},
            self._encode(inputs),
            key is not None,
            rngs=keys,
            mutable="batch_stats",
        )
        return outputs, targets, changed["batch_stats"]

    def losses(self, outputs: jax.Array, targets: jax.Array) -> jax.Array:
        """One for each example."""
        if self.workload.task == "reconstruct":
            return jnp.sum((outputs - targets) ** 2, 1)
        entropy = optax.softmax_cross_entropy_with_integer_labels(outputs, targets)
        return entropy.reshape(len(targets), -1).mean(1)

    def loss(
        self, params: Any, statistics: Any, batch: Examples, key: jax.Array | None
    ) -> tuple[jax.Array, Any]:
        """The mean loss, and new statistics."""
        outputs, targets, statistics = self.predict(params, statistics, batch, key)
        return self.losses(outputs, targets).mean(), statistics

    def _encode(self, inputs: jax.Array) -> jax.Array:
        if self.workload.task == "continue":
            return inputs.astype(jnp.int32)
        mean, deviation = (jnp.array(x, jnp.float32) for x in (self.data.mean, self.data.deviation))
        return (inputs.astype(jnp.float32) - mean) / deviation


_MLP = functools.partial(Classifier, hidden=(64, 64))
_LARGE_TRANSFORMER = functools.partial(Transformer, width=160, layers=4, heads=4)
WORKLOADS = {
    "lin-digits": Workload(bundled.digits, Classifier, 2000, 256),
    "mlp-digits": Workload(bundled.digits, functools.partial(Classifier, hidden=(32,)), 2000, 256),
    "lin-mnist": Workload(images.mnist, Classifier, 100_000, 1000),
    "vgg11-cifar10": Workload(images.cifar10, VGG11, 100_000, 1000, is_random=True),
    "resnet18-cifar100": Workload(images.cifar100, ResNet18, 100_000, 1000, is_random=True),
    "lin-small-mnist": Workload(images.small_mnist, Classifier, 100_000, 1000),
    "mlp-mnist": Workload(images.small_mnist, _MLP, 2000, 512),
    "autoencoder-mnist": Workload(
        images.small_mnist, lambda _: Autoencoder(), 2000, 512, "reconstruct"
    ),
    "cnn-cifar10": Workload(images.cifar10, SmallConvNet, 1000, 128),
    "transformer-text": Workload(bundled.text, Transformer, 1000, 32, "continue"),
    "large-transformer-text": Workload(bundled.text, _LARGE_TRANSFORMER, 1000, 32, "continue"),
    "embedding-words": Workload(bundled.words, WordModel, 2000, 128, "continue"),
    "mlp-tumours": Workload(bundled.tumours, _MLP, 2000, 64),
}
