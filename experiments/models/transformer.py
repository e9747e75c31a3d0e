"""A small language model."""

import jax
from flax import linen as nn


class Transformer(nn.Module):
    """Causal attention with the norm ahead of each branch, and learned positions."""

    classes: int
    width: int = 32
    layers: int = 2
    heads: int = 2

    @nn.compact
    def __call__(self, tokens: jax.Array, training: bool) -> jax.Array:
        shape = 1, tokens.shape[1], self.width
        x = nn.Embed(self.classes, self.width)(tokens)
        x += self.param("positions", nn.initializers.normal(0.1), shape)
        for _ in range(self.layers):
            joined = nn.Dense(3 * self.width)(nn.LayerNorm()(x))
            query, key, value = joined.reshape(*tokens.shape, 3, self.heads, -1).transpose(
                2, 0, 1, 3, 4
            )
            mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
            x += nn.Dense(self.width)(mixed.reshape(x.shape))
            x += nn.Dense(self.width)(nn.relu(nn.Dense(4 * self.width)(nn.LayerNorm()(x))))
        return nn.Dense(self.classes)(nn.LayerNorm()(x))
