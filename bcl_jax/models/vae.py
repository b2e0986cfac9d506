"""The generator of the generative-replay methods."""

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from bcl_jax.models.mlp import MLP


class VAE(nn.Module):
    """The variational autoencoder of van de Ven & Tolias 2018 (arXiv:1809.10635).

    Attributes:
        pixels: D, the number of entries in an image.
        width: the units in each hidden layer.
        latents: the size of the latent vector.
        encoder_depth: the encoder's hidden layers. 0 suits inputs that are features already.
    """

    pixels: int
    width: int
    latents: int
    encoder_depth: int = 2

    def setup(self) -> None:
        self.encoder = MLP(2 * self.latents, self.width, self.encoder_depth)
        self.decoder = MLP(self.pixels, self.width)

    def __call__(self, inputs: jax.Array, images: jax.Array, key: jax.Array) -> jax.Array:
        """Each example's (binary cross-entropy + KL) / D, for `images` with entries in [0, 1]."""
        chex.assert_shape(images, (len(inputs), self.pixels))
        mean, log_variance = jnp.split(self.encoder(inputs), 2, axis=1)
        latent = mean + jnp.exp(log_variance / 2) * jax.random.normal(key, mean.shape, mean.dtype)
        reconstruction = optax.sigmoid_binary_cross_entropy(self.decoder(latent), images)
        divergence = (jnp.exp(log_variance) + mean**2 - 1 - log_variance) / 2
        return (reconstruction.sum(axis=1) + divergence.sum(axis=1)) / self.pixels

    def sample(self, key: jax.Array, count: int) -> jax.Array:
        """The decoder's mean images for `count` latents from N(0, I)."""
        return nn.sigmoid(self.decoder(jax.random.normal(key, (count, self.latents), jnp.float32)))
