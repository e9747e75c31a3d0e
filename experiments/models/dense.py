"""Networks of dense layers."""

import jax
import jax.numpy as jnp
from flax import linen as nn

from experiments.models.torch_style import dense


class Classifier(nn.Module):
    """Hidden ReLU layers. With none it is logistic regression, the thesis's Lin."""

    classes: int
    hidden: tuple[int, ...] = ()

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        x = x.reshape(len(x), -1)
        for width in self.hidden:
            x = nn.relu(dense(x, width))
        return dense(x, self.classes)


class WordModel(nn.Module):
    """A classifier on an embedding, of whose rows a batch touches few."""

    classes: int
    rows: int = 4096

    @nn.compact
    def __call__(self, ranks: jax.Array, training: bool) -> jax.Array:
        vectors = nn.Embed(self.rows, 16)(ranks.clip(max=self.rows - 1))
        return Classifier(self.classes, (64,))(vectors, training)


class Perceptron(nn.Module):
    """Dense layers of the given widths, with tanh between them."""

    widths: tuple[int, ...]
    dtype: jax.typing.DTypeLike = jnp.float32

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        glorot = nn.initializers.glorot_normal()
        for layer, width in enumerate(self.widths):
            x = nn.Dense(width, param_dtype=self.dtype, kernel_init=glorot)(
                nn.tanh(x) if layer else x
            )
        return x


class Autoencoder(nn.Module):
    """Six layers through a code of eight numbers, to flat pixels from 0 to 1."""

    @nn.compact
    def __call__(self, images: jax.Array, training: bool) -> jax.Array:
        x = images.reshape(len(images), -1)
        return nn.sigmoid(Perceptron((64, 32, 8, 32, 64, x.shape[1]))(x))
