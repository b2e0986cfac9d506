"""A pretrained transformer that trains in JAX. torchax traces transformers' own implementation."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from bcl_jax.common.errors import UserError, check_count, check_installed
from bcl_jax.data.arrays import PADDING, TOKENS
from bcl_jax.models.mlp import Linear
from bcl_jax.models.network import FEATURES
from bcl_jax.sources.encoders import Encoder, model_of, processed, text_options
from bcl_jax.sources.pretrained import Pretrained, image_features

Arrays = Mapping[str, jax.Array]
Model = TypeVar("Model")


class _Bridge(NamedTuple):
    weights: Arrays
    """The parameters and buffers. Programs close over those that are frozen, so runs share them."""
    parameters: tuple[str, ...]
    """The parameters' names in the order of the pass, without the unused dense pooler's."""
    layers: dict[str, str]
    """The path of the embeddings and of each block."""
    dense: dict[str, tuple[int, int]]
    """Each dense layer's numbers of outputs and inputs."""
    unit_length: bool
    """Whether the features are scaled to a length of 1."""
    forward: Callable[..., tuple[jax.Array, Arrays]]
    """`(weights, adapters, offsets, inputs) → features, each layer's output`"""


def _untrainable(model: Pretrained, reason: str) -> UserError:
    return UserError(
        f"{model.source} can give features, but cannot train: {reason}. Learn on its features, or "
        "name a transformer such as BERT, RoBERTa, ViT or DINOv2."
    )


def _layers(model: Pretrained, transformer: Any) -> dict[str, str]:
    import torch

    depth = getattr(transformer.config, "num_hidden_layers", -1)
    stacks = [
        path
        for path, module in transformer.named_modules()
        if isinstance(module, torch.nn.ModuleList) and len(module) == depth
    ]
    if not (stacks and hasattr(transformer, "embeddings")):
        raise _untrainable(model, "it is not one stack of blocks after embeddings")
    return {"embeddings": "embeddings"} | {f"block_{n}": f"{stacks[0]}.{n}" for n in range(depth)}


@jax.custom_vjp
def _up_projection(narrow: jax.Array, up: jax.Array) -> jax.Array:
    """`narrow @ up`. JAX's own gradient would transpose the wide cotangent, not `narrow`.

    On a CPU that takes as long as the rest of the step.
    """
    return narrow @ up


def _up_projection_gradients(
    inputs: tuple[jax.Array, jax.Array], g: jax.Array
) -> tuple[jax.Array, ...]:
    narrow, up = inputs
    return g @ up.T, narrow.reshape(-1, len(up)).T @ g.reshape(-1, up.shape[1])


_up_projection.defvjp(lambda narrow, up: (narrow @ up, (narrow, up)), _up_projection_gradients)


def _torch_module(model: Pretrained) -> Any:
    """A module from the model's inputs to its features, by the model's own library."""
    import torch

    class Features(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            # Through torchax, fused attention gives NaN for a padded token that sees no real one.
            self.network = model.load(attention="eager")

        def forward(self, inputs: dict[str, Any]) -> Any:
            if model.sees_images:
                return image_features(self.network, inputs)
            return self.network(inputs)["sentence_embedding"][:, : self.network.truncate_dim]

    return Features()


def _forward(
    module: Any,
    transformer: Any,
    paths: Mapping[str, str],
    layers: Mapping[str, str],
    weights: Arrays,
    adapters: Any,
    offsets: Arrays,
    inputs: jax.Array,
) -> tuple[jax.Array, Arrays]:
    import torch
    import torchax

    bridge, outputs = torchax.default_env(), {}

    def adapt(path: str, module: Any, arguments: Any, output: Any) -> Any:
        x, (down, up) = bridge.t2j_iso(arguments[0]), adapters[path]
        return output + bridge.j2t_iso(_up_projection(x @ down, up))

    def shift(name: str, module: Any, arguments: Any, output: Any) -> Any:
        first, *rest = output if isinstance(output, tuple) else [output]
        outputs[name] = bridge.t2j_iso(first)
        shifted = bridge.j2t_iso(outputs[name] + offsets[name]) if name in offsets else first
        return (shifted, *rest) if isinstance(output, tuple) else shifted

    hooks = [(path, functools.partial(adapt, path)) for path in adapters]
    hooks += [(path, functools.partial(shift, name)) for name, path in layers.items()]
    handles = [transformer.get_submodule(path).register_forward_hook(hook) for path, hook in hooks]
    if inputs.dtype == TOKENS:
        # RoBERTa counts positions by its own id of padding, so no other id would do.
        mask, padding = inputs != PADDING, transformer.config.pad_token_id or 0
        given = {"input_ids": jnp.where(mask, inputs, padding), "attention_mask": mask}
    else:
        given = {"pixel_values": jnp.moveaxis(inputs, -1, 1)}
    try:
        # PyTorch's code relies on broadcasting, and asks for int64 where JAX has int32.
        with bridge, torch.no_grad(), jax.numpy_rank_promotion("allow"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Explicitly requested dtype")
            tensors, given = bridge.j2t_iso(({paths[n]: w for n, w in weights.items()}, given))
            features = torch.func.functional_call(module, tensors, (given,))
    finally:
        for handle in handles:
            handle.remove()
    return bridge.t2j_iso(features), outputs


@functools.lru_cache(maxsize=4)
def _bridge(model: Pretrained) -> _Bridge:
    check_installed("backbone", "torchax")
    os.environ.setdefault("ENABLE_RUNTIME_UPTIME_TELEMETRY", "0")  # torchax would turn it on.
    import torch

    module = _torch_module(model)
    transformer = module.network if model.sees_images else module.network.transformers_model
    layers = _layers(model, transformer)
    # Weights go by their names within the transformer, as its own files have them.
    root = next(f"{path}." for path, own in module.named_modules() if own is transformer)
    tensors = dict(module.named_parameters()) | dict(module.named_buffers())
    paths = {path.removeprefix(root): path for path in tensors}
    with jax.ensure_compile_time_eval():  # The first use may lie inside a trace.
        weights = {name: jnp.asarray(tensors[path].numpy()) for name, path in paths.items()}
    names = (path.removeprefix(root) for path, _ in module.named_parameters())
    parameters = tuple(name for name in names if not name.startswith("pooler.dense"))
    dense = {
        path: (own.out_features, own.in_features)
        for path, own in transformer.named_modules()
        if isinstance(own, torch.nn.Linear)
    }
    unit_length = any(s["type"].endswith(".Normalize") for s in model.settings("modules.json"))
    # A method makes many passes, and `jit` traces the slow bridge once for all of one shape.
    forward = jax.jit(functools.partial(_forward, module, transformer, paths, layers))
    return _Bridge(weights, parameters, layers, dense, unit_length, forward)


def _probe(model: Pretrained, encoder: Encoder) -> tuple[np.ndarray, np.ndarray]:
    """A batch of inputs, and its features in PyTorch on the CPU. Of texts, one row is padded."""
    if model.sees_images:
        pictures = np.random.default_rng(0).integers(0, 256, (2, 32, 32, 3), np.uint8)
        inputs = processed(encoder, pictures)
        expected = image_features(model.network, inputs).numpy()
        return np.moveaxis(inputs["pixel_values"].numpy(), 1, -1), expected
    length, options = text_options(encoder)
    texts = ["a", "My old cat " * length]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Texts are cut")
        ids = dataclasses.replace(encoder, features=False)(texts)
    return ids, model.network.encode(texts, show_progress_bar=False, **options)


@functools.lru_cache(maxsize=16)
def _check_against_pytorch(model: Pretrained, encoder: Encoder) -> None:
    """Refuses a model that torchax cannot trace, or whose features it gets wrong."""
    bridge, (inputs, expected) = _bridge(model), _probe(model, encoder)
    arguments: tuple[Any, ...] = bridge.weights, {}, {}, inputs
    try:
        with jax.default_matmul_precision("highest"):
            # Ahead of time, so that it runs at once even inside a trace.
            found = jax.jit(bridge.forward).lower(*arguments).compile()(*arguments)[0]
    except Exception as error:  # torchax passes on whatever an operator raises.
        raise _untrainable(model, f"torchax cannot trace it ({error!r:.200})") from error
    gap = np.abs(np.asarray(found) - expected).max()
    if not gap <= 1e-3 * np.abs(expected).max():
        raise _untrainable(model, f"in JAX its features differ from PyTorch's by {gap:.2g}")


class _Tap(nn.Module):
    """A stand-in for a layer of the transformer, so that player 1 can name that layer."""

    def __call__(self, x: jax.Array) -> jax.Array:
        return x


class Backbone(nn.Module):
    """A pretrained text or image transformer, and a linear head on its features.

    All of it trains, or its last blocks, or low-rank adapters (Hu et al. 2021, arXiv:2106.09685):

        W·x + B·A·x,  with W frozen, and B = 0 at the start

    What does not train is in no run's state and no file, and all seeds share it. Dropout is off.
    Its layers are "embeddings", "block_0" and so on. A model whose features in JAX differ from
    PyTorch's is refused. It needs the extra `backbone`. See docs/pretrained.md.

    Attributes:
        outputs: the number of logits, which is `Scenario.outputs`.
        encoder: the data's `Encoder`, with `features=False`. A config takes it from `data.encoder`.
        blocks: trains only this many of the last blocks. 0 leaves the head alone to train.
        rank: if above 0, each dense layer of those blocks trains an adapter of this rank instead.

    Examples:
        >>> import functools, bcl_jax
        >>> encoder = bcl_jax.Encoder("sentence-transformers/all-MiniLM-L6-v2", features=False)
        >>> recipe = bcl_jax.Recipe(functools.partial(bcl_jax.Backbone, encoder=encoder, rank=8))
        >>> recipe.model(77).rank
        8
    """

    outputs: int
    encoder: Encoder | None = None
    blocks: int | None = None
    rank: int = 0

    def _trainable(self, bridge: _Bridge) -> tuple[dict[str, jax.Array], dict[str, Any]]:
        """The pretrained weights that train, and the adapters."""
        blocks = list(bridge.layers.values())[1:]
        check_count("model.rank", self.rank, 0, 1024)
        if self.blocks is not None:
            check_count("model.blocks", self.blocks, 0, len(blocks))
            blocks = blocks[len(blocks) - self.blocks :]
        inside, down = tuple(f"{path}." for path in blocks), nn.initializers.lecun_normal()
        if self.rank:
            return {}, {
                path: (
                    self.param(f"{path}.down", down, (fan_in, self.rank)),
                    self.param(f"{path}.up", nn.initializers.zeros, (self.rank, fan_out)),
                )
                for path, (fan_out, fan_in) in bridge.dense.items()
                if path.startswith(inside)
            }
        names = [n for n in bridge.parameters if self.blocks is None or n.startswith(inside)]
        return {n: self.param(n, lambda key, n=n: bridge.weights[n]) for n in names}, {}

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        if not isinstance(self.encoder, Encoder):
            raise UserError("Give Backbone the data's encoder, as Encoder(name, features=False).")
        model = model_of(self.encoder)
        if (x.ndim, x.dtype == TOKENS) != ((4, False) if model.sees_images else (2, True)):
            raise UserError(
                f"{model.source} takes {'images' if model.sees_images else 'token ids'}, not "
                f"{x.dtype}{list(x.shape[1:])}. Give the data an Encoder with features=False."
            )
        _check_against_pytorch(model, self.encoder)
        bridge = _bridge(model)
        trained, adapters = self._trainable(bridge)
        # Under `compute_dtype` parameters arrive rounded, and the frozen ones must follow.
        dtype = jnp.result_type(*jax.tree.leaves(self.variables.get("params")) or [np.float32])
        weights = {
            name: own.astype(dtype) if own.dtype == np.float32 else own
            for name, own in bridge.weights.items()
        }
        forward = functools.partial(bridge.forward, weights | trained, adapters)
        features, outputs = forward({}, x)
        offsets = {}
        for name in bridge.layers:
            output = jax.lax.stop_gradient(outputs[name])
            if (tapped := _Tap(name=name)(output)) is not output:
                offsets[name] = tapped - output
        if offsets:  # The compiler drops what is then unused of the first pass.
            features = forward(offsets, x)[0]
        self.sow("intermediates", FEATURES, features)
        # A head's initial weights suit entries of about 1, and not a length of 1.
        gain = features.shape[1] ** 0.5 if bridge.unit_length else 1
        return Linear(self.outputs, name="head")(gain * features)


def matched_backbone(model: Model, encoder: Encoder | None) -> Model:
    """`model`, at the data's commit if it is a `Backbone`. Another model's data is refused."""
    if not (isinstance(model, Backbone) and isinstance(own := model.encoder, Encoder) and encoder):
        return model
    if (own.source, own.revision) == (encoder.source, None):
        own = dataclasses.replace(own, revision=encoder.revision)
    if model_of(own).sha256 != model_of(encoder).sha256:
        raise UserError(f"The Backbone is {own.source}, but {encoder.source} encoded the data.")
    # The data's settings, so that the probe is of the inputs that will come.
    return model.clone(encoder=encoder)
