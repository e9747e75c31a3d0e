"""Flax models, for the mini-batch workloads and the fits."""

import jax
from flax import linen as nn


class Linear(nn.Module):
    """Multinomial logistic regression: the thesis's Lin, initialised as in PyTorch."""

    classes: int

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        inputs = images.reshape(len(images), -1)
        bound = inputs.shape[1] ** -0.5

        def uniform(
            key: jax.Array, shape: tuple[int, ...], dtype: jax.typing.DTypeLike
        ) -> jax.Array:
            return jax.random.uniform(key, shape, dtype, -bound, bound)

        return nn.Dense(self.classes, kernel_init=uniform, bias_init=uniform)(inputs)


class Perceptron(nn.Module):
    """Dense layers of the given widths, with tanh between them."""

    widths: tuple[int, ...]
    dtype: jax.typing.DTypeLike

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        glorot = nn.initializers.glorot_normal()
        for layer, width in enumerate(self.widths):
            x = nn.Dense(width, param_dtype=self.dtype, kernel_init=glorot)(
                nn.tanh(x) if layer else x
            )
        return x
