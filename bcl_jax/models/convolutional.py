"""Networks for images `[N, height, width]` or `[N, height, width, channels]`."""

import flax.linen as nn
import jax

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.data.arrays import check_images
from bcl_jax.models.cpu_convolutions import convolve_by_patches
from bcl_jax.models.mlp import Linear
from bcl_jax.models.network import FEATURES

# Uniform on ±1/√fan_in, as in PyTorch, under which the published figures were measured.
_PYTORCH_INIT = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")


def _images(x: jax.Array) -> jax.Array:
    check_images(x.shape[1:], "A convolutional network")
    return x if x.ndim == 4 else x[..., None]


def _conv(features: int, size: int = 3, stride: int = 1, bias: bool = False) -> nn.Conv:
    return nn.Conv(
        features,
        (size, size),
        stride,
        size // 2,  # "SAME" would pad only one side at stride 2.
        use_bias=bias,
        kernel_init=_PYTORCH_INIT,
        conv_general_dilated=convolve_by_patches,
    )


def _slim_conv(x: jax.Array, features: int, stride: int = 1) -> jax.Array:
    """A 3×3 convolution. At stride 1 on larger images, patches would outgrow a CPU's cache."""
    if stride > 1 or x.shape[1] <= 4:
        return _conv(features, 3, stride)(x)
    return nn.Conv(features, (3, 3), 1, 1, use_bias=False, kernel_init=_PYTORCH_INIT)(x)


def _batch_norm(x: jax.Array, train: bool) -> jax.Array:
    return nn.BatchNorm(use_running_average=not train, momentum=0.9, epsilon=1e-5)(x)


def _activate(x: jax.Array, train: bool) -> jax.Array:
    return nn.relu(_batch_norm(x, train))


class ConvNet(nn.Module):
    """A small convolutional network: two 3×3 convolutions of stride 2, then two dense layers.

    It takes images `[N, height, width]` or `[N, height, width, channels]`.

    Attributes:
        outputs: the number of logits, which is `Scenario.outputs`.
        channels: those of the first convolution. The second has twice as many.
        hidden: the units in the first dense layer.

    Examples:
        >>> import bcl_jax, jax, numpy as np
        >>> model = bcl_jax.ConvNet(10, channels=8)
        >>> variables = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 28, 28)))
        >>> variables["params"]["Conv_1"]["kernel"].shape
        (3, 3, 8, 16)
    """

    outputs: int
    channels: int = 16
    hidden: int = 128

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        check_count("channels", self.channels)
        check_count("hidden", self.hidden)
        x = _images(x)
        for features in (self.channels, 2 * self.channels):
            x = nn.relu(_conv(features, stride=2, bias=True)(x))
            self.sow("intermediates", FEATURES, x)
        x = nn.relu(Linear(self.hidden, name="hidden_0")(x.reshape(len(x), -1)))
        self.sow("intermediates", FEATURES, x)
        return Linear(self.outputs, name="head")(x)


class _Block(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        a = _activate(x, train)
        residual = _conv(self.features)(_activate(_conv(self.features, 3, self.stride)(a), train))
        same = residual.shape == x.shape
        return residual + (x if same else _conv(self.features, 1, self.stride)(a))


class WideResNet(nn.Module):
    """A wide residual network (Zagoruyko & Komodakis 2016) without dropout, as in Hsu et al. 2018.

    It takes images `[N, height, width]` or `[N, height, width, channels]`. The default is WRN-28-2.

    Attributes:
        outputs: the number of logits, which is `Scenario.outputs`.
        layers: the depth, which is 10, 16, 22, 28 and so on.
        widening: the widening factor k. The three stages have 16·k, 32·k and 64·k channels.

    Examples:
        >>> import bcl_jax, jax, numpy as np
        >>> model = bcl_jax.WideResNet(100, layers=10, widening=4)
        >>> variables = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 32, 32, 3)))
        >>> sorted(variables), variables["params"]["head"]["kernel"].shape
        (['batch_stats', 'params'], (100, 256))
    """

    outputs: int
    layers: int = 28
    widening: int = 2

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        check_count("widening", self.widening)
        if self.layers not in range(10, 1000, 6):
            raise UserError(f"layers must be 10, 16, 22, 28 and so on, not {self.layers}.")
        x = _conv(16)(_images(x))
        for stage in range(3):
            for block in range((self.layers - 4) // 6):
                stride = 2 if stage and not block else 1
                x = _Block(16 * self.widening * 2**stage, stride)(x, train)
            self.sow("intermediates", FEATURES, x)
        x = _activate(x, train).mean(axis=(1, 2))
        self.sow("intermediates", FEATURES, x)
        return Linear(self.outputs, name="head")(x)


class _BasicBlock(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        residual = _activate(_slim_conv(x, self.features, self.stride), train)
        residual = _batch_norm(_slim_conv(residual, self.features), train)
        if residual.shape != x.shape:
            x = _batch_norm(_conv(self.features, 1, self.stride)(x), train)
        return nn.relu(residual + x)


class SlimResNet(nn.Module):
    """The slim ResNet-18 of Lopez-Paz & Ranzato 2017, the usual network of online CIFAR.

    A 3×3 convolution, four stages of two basic blocks, and a mean over the last feature map. It
    takes images `[N, height, width]` or `[N, height, width, channels]`.

    Attributes:
        outputs: the number of logits, which is `Scenario.outputs`.
        channels: those of the first stage. Each later one doubles them. ResNet-18 itself has 64.

    Examples:
        >>> import bcl_jax, jax, numpy as np
        >>> model = bcl_jax.SlimResNet(100)
        >>> variables = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 32, 32, 3)))
        >>> sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))
        1109240
    """

    outputs: int
    channels: int = 20

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        check_count("channels", self.channels)
        x = _activate(_conv(self.channels)(_images(x)), train)
        for stage in range(4):
            for stride in (2 if stage else 1, 1):
                x = _BasicBlock(self.channels * 2**stage, stride)(x, train)
            self.sow("intermediates", FEATURES, x)
        x = x.mean(axis=(1, 2))
        self.sow("intermediates", FEATURES, x)
        return Linear(self.outputs, name="head")(x)
