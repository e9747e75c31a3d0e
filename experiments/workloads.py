"""Mini-batch workloads: data, a model and a budget. They know no optimizer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from experiments import data, models

Examples = tuple[jax.Array, jax.Array]


class Problem(NamedTuple):
    """A loaded workload. `examples` live on the device, and `loss` takes any slice of them."""

    examples: Examples
    init: Callable[[jax.Array], Any]
    loss: Callable[[Any, Examples], jax.Array]


class Workload(NamedTuple):
    """An image classifier to train."""

    dataset: Callable[[Path | None], data.Dataset]
    model: Callable[[int], nn.Module]
    steps: int
    batch_size: int

    def load(self, folder: Path | None) -> Problem:
        """Reads the data and moves it to the device."""
        dataset = self.dataset(folder)
        model = self.model(dataset.classes)

        def normalise(images: jax.Array) -> jax.Array:
            return (images.astype(jnp.float32) - dataset.mean) / dataset.deviation

        def init(key: jax.Array) -> Any:
            return model.init(key, normalise(jnp.asarray(dataset.images[:1])))

        def loss(params: Any, examples: Examples) -> jax.Array:
            logits = model.apply(params, normalise(examples[0]))
            return optax.softmax_cross_entropy_with_integer_labels(logits, examples[1]).mean()

        return Problem((jnp.asarray(dataset.images), jnp.asarray(dataset.labels)), init, loss)


WORKLOADS = {
    "lin-digits": Workload(data.digits, models.Linear, steps=2000, batch_size=256),
    "lin-mnist": Workload(data.mnist, models.Linear, steps=100_000, batch_size=1000),
}
