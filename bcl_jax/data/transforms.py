"""What is done to a batch of inputs on the device. Each function keeps their shape and type."""

import chex
import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates

from bcl_jax.data.inputs import check_images


def unchanged(x: jax.Array, task: jax.Array) -> jax.Array:
    return x


def permute(permutations: jax.Array, x: jax.Array, task: jax.Array) -> jax.Array:
    """Reorders each example's entries by its task's row of `permutations`."""
    chex.assert_equal_shape_prefix([x, task], 1)
    flat = jnp.take_along_axis(
        x.reshape(len(x), -1), permutations[task], 1, mode="promise_in_bounds"
    )
    return flat.reshape(x.shape)


def rotate(angles: jax.Array, x: jax.Array, task: jax.Array) -> jax.Array:
    """Turns each image about its centre by its task's angle: bilinear, with black beyond it."""
    chex.assert_equal_shape_prefix([x, task], 1)
    height, width = x.shape[1:3]
    middle_row, middle_column = (height - 1) / 2, (width - 1) / 2
    down, right = jnp.meshgrid(
        jnp.arange(height) - middle_row, jnp.arange(width) - middle_column, indexing="ij"
    )

    def turn(plane: jax.Array, angle: jax.Array) -> jax.Array:
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        source = [middle_row + cos * down + sin * right, middle_column - sin * down + cos * right]
        return map_coordinates(plane, source, order=1)

    images = x.reshape(len(x), height, width, -1).astype(jnp.float32)
    turned = jax.vmap(jax.vmap(turn, (2, None), 2))(images, angles[task]).reshape(x.shape)
    return turned if x.dtype == turned.dtype else jnp.round(turned).astype(x.dtype)


def crop_and_flip(key: jax.Array, x: jax.Array, *, border: int = 4) -> jax.Array:
    """CIFAR's augmentation: a random crop of each image padded in black, mirrored half the time."""
    check_images(x.shape[1:], "Augmentation")

    def one(key: jax.Array, image: jax.Array) -> jax.Array:
        crop_key, flip_key = jax.random.split(key)
        padded = jnp.pad(image, [(border, border)] * 2 + [(0, 0)] * (image.ndim - 2))
        top, left = jax.random.randint(crop_key, (2,), 0, 2 * border + 1)
        crop = jax.lax.dynamic_slice(padded, (top, left, 0)[: image.ndim], image.shape)
        return jnp.where(jax.random.bernoulli(flip_key), crop[:, ::-1], crop)

    return jax.vmap(one)(jax.random.split(key, len(x)), x)
