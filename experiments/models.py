"""Flax models, initialised as PyTorch initialises the thesis's."""

import jax
from flax import linen as nn


class Linear(nn.Module):
    """Multinomial logistic regression: the thesis's Lin."""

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
