"""What is done to a batch of inputs on the device. Each function keeps their shape and type."""

import chex
import jax
import jax.numpy as jnp
from jax.scipy.ndimage import map_coordinates
from jax.tree_util import Partial

from bcl_jax.data.arrays import check_images
from bcl_jax.data.tasks import Transform


def unchanged(x: jax.Array, task: jax.Array) -> jax.Array:
    return x


def no_transform(seed: int | jax.Array) -> Transform:
    return Partial(unchanged)


def permute(permutations: jax.Array, x: jax.Array, task: jax.Array) -> jax.Array:
    """Reorders each example's entries by its task's row of `permutations`."""
    chex.assert_equal_shape_prefix([x, task], 1)
    flat = jnp.take_along_axis(
        x.reshape(len(x), -1), permutations[task], 1, mode="promise_in_bounds"
    )
    return flat.reshape(x.shape)


def rotate(angles: jax.Array, x: jax.Array, task: jax.Array) -> jax.Array:
    """Rotates each image about its centre by its task's angle: bilinear, with black beyond it."""
    chex.assert_equal_shape_prefix([x, task], 1)
    height, width = x.shape[1:3]
    middle_row, middle_column = (height - 1) / 2, (width - 1) / 2
    down, right = jnp.meshgrid(
        jnp.arange(height) - middle_row, jnp.arange(width) - middle_column, indexing="ij"
    )

    def rotate_plane(plane: jax.Array, angle: jax.Array) -> jax.Array:
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        source = [middle_row + cos * down + sin * right, middle_column - sin * down + cos * right]
        return map_coordinates(plane, source, order=1)

    images = x.reshape(len(x), height, width, -1).astype(jnp.float32)
    rotated = jax.vmap(jax.vmap(rotate_plane, (2, None), 2))(images, angles[task]).reshape(x.shape)
    return rotated if x.dtype == rotated.dtype else jnp.round(rotated).astype(x.dtype)


def _crop(key: jax.Array, image: jax.Array, border: int) -> jax.Array:
    padded = jnp.pad(image, [(border, border)] * 2 + [(0, 0)] * (image.ndim - 2))
    top, left = jax.random.randint(key, (2,), 0, 2 * border + 1)
    return jax.lax.dynamic_slice(padded, (top, left, 0)[: image.ndim], image.shape)


def random_crop(key: jax.Array, x: jax.Array, *, border: int = 4) -> jax.Array:
    """`crop_and_flip` without the flip, for images such as digits that have a left and a right."""
    check_images(x.shape[1:], "Augmentation")
    return jax.vmap(_crop, (0, 0, None))(jax.random.split(key, len(x)), x, border)


def crop_and_flip(key: jax.Array, x: jax.Array, *, border: int = 4) -> jax.Array:
    """CIFAR's augmentation: a random crop of each zero-padded image, and a random horizontal flip.

    Give it as `Recipe(augment=bcl_jax.crop_and_flip)`.

    Args:
        key: draws each image's crop, and flips half of the images on average.
        x: images, `[N, height, width]` or `[N, height, width, channels]`.
        border: the black pixels that are added to each side before the crop.

    Returns:
        Images of the same shape and dtype.

    Examples:
        >>> import functools, bcl_jax, jax, numpy as np
        >>> flip = jax.jit(functools.partial(bcl_jax.crop_and_flip, border=0))
        >>> images = np.tile(np.uint8([[1, 2, 3]]), (16, 1, 1))
        >>> np.unique(flip(jax.random.key(0), images), axis=0).tolist()
        [[[1, 2, 3]], [[3, 2, 1]]]
    """
    check_images(x.shape[1:], "Augmentation")

    def one(key: jax.Array, image: jax.Array) -> jax.Array:
        crop_key, flip_key = jax.random.split(key)
        crop = _crop(crop_key, image, border)
        return jnp.where(jax.random.bernoulli(flip_key), crop[:, ::-1], crop)

    return jax.vmap(one)(jax.random.split(key, len(x)), x)
