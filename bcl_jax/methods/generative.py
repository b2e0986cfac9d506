"""Replay of images that a VAE generates, as van de Ven & Tolias 2018 run it (arXiv:1809.10635).

On the t-th task the loss is (1/t)·(L + L_vae) on the batch, plus (1 − 1/t)·(L_replay + L_vae) on
as many images from the frozen VAE, which the frozen classifier labels. In the task scenario the
earlier heads share those images round-robin.
"""

import math
from collections.abc import Callable

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.common.pytrees import PyTree
from bcl_jax.data.arrays import WHITE
from bcl_jax.data.tasks import Batch
from bcl_jax.learning.learner import Clock, Learner
from bcl_jax.learning.losses import blend, distillation_at
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.replay import MemoryPolicy, loss_learner
from bcl_jax.learning.scenario import cross_entropy, masked
from bcl_jax.models.mlp import MLP, tap_dense_layers
from bcl_jax.models.network import Weights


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


# The VAE's parameters lie beside the classifier's under this name. One optimiser that treats each
# weight by itself, as Adam does, then equals the paper's one for each network.
GENERATOR = "replay_generator"

_ReplayLoss = Callable[[jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]
"""`(student, teacher, student_mask, teacher_mask)` → each example's loss."""


def _classifier(weights: Weights) -> Weights:
    return weights._replace(params={k: v for k, v in weights.params.items() if k != GENERATOR})


def _generator(weights: Weights) -> PyTree:
    return {"params": weights.params[GENERATOR]}


def _hard_labels(
    student: jax.Array, teacher: jax.Array, mask: jax.Array, teacher_mask: jax.Array
) -> jax.Array:
    """The cross-entropy against the teacher's most likely class."""
    return cross_entropy(masked(student, mask), masked(teacher, teacher_mask).argmax(axis=1))


def _generative(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    replay_loss: _ReplayLoss,
    width: int,
    latents: int,
    shared_encoder: bool,
) -> Learner:
    check_count("generator_width", width)
    check_count("latents", latents)
    problem.scenario.need_classes("Generative replay")
    if problem.example.dtype != jnp.uint8:
        raise UserError(f"Generative replay needs uint8 images, not {problem.example.dtype}.")
    scenario, shape = problem.scenario, problem.example.shape
    vae = VAE(math.prod(shape), width, latents, encoder_depth=0 if shared_encoder else 2)

    def classify(
        weights: Weights, x: jax.Array, key: jax.Array
    ) -> tuple[jax.Array, PyTree, PyTree]:
        """The logits, the new statistics, and the VAE's inputs and targets."""
        inputs = problem.inputs(x)
        with tap_dense_layers() as features:
            logits, stats = problem.forward(weights, inputs, key)
        if shared_encoder and not features:
            raise UserError("rtf needs a Linen network that ends in a dense layer.")
        encoded = list(features.values())[-1] if shared_encoder else inputs
        return logits, stats, (encoded, x.reshape(len(x), -1) / WHITE)

    def init(key: jax.Array) -> Weights:
        weights = problem.init(key)
        *_, arguments = classify(weights, jnp.zeros((1, *shape), jnp.float32), key)
        generator = vae.init(jax.random.fold_in(key, 1), *arguments, key)["params"]
        return weights._replace(params={**weights.params, GENERATOR: generator})

    def loss(
        weights: Weights, teacher: Weights | None, batch: Batch, clock: Clock, key: jax.Array
    ) -> tuple[jax.Array, PyTree]:
        task, (sample_key, latent_key, key) = clock.task, jax.random.split(key, 3)
        x, count = problem.augmented(batch.x, key).astype(jnp.float32), len(batch.y)
        if teacher is not None:
            images = jnp.asarray(vae.apply(_generator(teacher), sample_key, count, method="sample"))
            x = jnp.concatenate([x, WHITE * images.reshape(x.shape)])
        logits, stats, arguments = classify(_classifier(weights), x, key)
        vae_losses = jnp.asarray(vae.apply(_generator(weights), *arguments, latent_key))
        current = scenario.loss(logits[:count], batch, task) + batch.mean(vae_losses[:count])
        if teacher is None:
            return current, stats
        targets = problem.predict(_classifier(teacher), problem.inputs(x[count:]))
        masks = (scenario.mask(jnp.arange(count) % task, t) for t in (task, task - 1))
        replay = replay_loss(logits[count:], targets, *masks) + vae_losses[count:]
        return blend(task, current, replay.mean()), stats

    learner = loss_learner(problem, optimizer, loss, MemoryPolicy.teacher(), init_weights=init)
    return learner._replace(weights=lambda state: _classifier(learner.weights(state)))


def dgr(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    generator_width: int = 400,
    latents: int = 100,
) -> Learner:
    """Deep generative replay (Shin et al. 2017): a generator stands in for the replay buffer.

    As in van de Ven & Tolias 2018 (arXiv:1809.10635), the generator is a VAE rather than a GAN, and
    a network of its own. On the t-th task:

        loss = (1/t)·(L + L_vae)(batch) + (1 − 1/t)·(L_replay + L_vae)(generated images)

    The frozen VAE generates as many images as the batch has. L_replay is the cross-entropy against
    the frozen classifier's most likely class.

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: trains both the classifier and the VAE.
        generator_width: the units in each hidden layer of the VAE.
        latents: the size of its latent vector.

    Returns:
        The learner. Its state holds both networks in `train`, and their frozen copies in `teacher`.

    Raises:
        UserError: if a task is a regression, or the inputs are not uint8 images.
    """
    return _generative(
        problem, optimizer, _hard_labels, generator_width, latents, shared_encoder=False
    )


def dgr_distill(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    generator_width: int = 400,
    latents: int = 100,
    temperature: chex.Numeric = 2.0,
    divide_by_classes: bool = False,
) -> Learner:
    """`dgr` with soft targets (van de Ven & Tolias 2018, arXiv:1809.10635).

        L_replay = distillation(the classifier's logits, the frozen classifier's logits)

    Args:
        problem: the network and its scenario, as from `Recipe.problem`.
        optimizer: trains both the classifier and the VAE.
        generator_width: the units in each hidden layer of the VAE.
        latents: the size of its latent vector.
        temperature: τ, the temperature of `distillation`.
        divide_by_classes: divides the distillation loss by the number of active logits, as the code
            behind the published figures did.

    Returns:
        The learner, with the state of `dgr`.

    Raises:
        UserError: if a task is a regression, or the inputs are not uint8 images.
    """
    soft = distillation_at(temperature, divide_by_classes)
    return _generative(problem, optimizer, soft, generator_width, latents, shared_encoder=False)


def rtf(
    problem: Problem,
    optimizer: optax.GradientTransformation,
    *,
    generator_width: int = 400,
    latents: int = 100,
    temperature: chex.Numeric = 2.0,
    divide_by_classes: bool = False,
) -> Learner:
    """Replay through feedback (van de Ven & Tolias 2018): `dgr_distill` in one network.

    The classifier up to its last dense layer is also the VAE's encoder. The loss is that of
    `dgr_distill`.

    Args:
        problem: the network and its scenario. It must be a Linen one that ends in a dense layer.
        optimizer: trains both the classifier and the decoder.
        generator_width: the units in each hidden layer of the decoder.
        latents: the size of the latent vector.
        temperature: τ, the temperature of `distillation`.
        divide_by_classes: divides the distillation loss by the number of active logits, as the code
            behind the published figures did.

    Returns:
        The learner, with the state of `dgr`.

    Raises:
        UserError: if a task is a regression, or the inputs are not uint8 images.
    """
    soft = distillation_at(temperature, divide_by_classes)
    return _generative(problem, optimizer, soft, generator_width, latents, shared_encoder=True)
