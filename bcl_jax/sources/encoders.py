"""From texts and images to a pretrained model's features, or to the inputs that it takes."""

import dataclasses
import functools
import hashlib
import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.data.arrays import PADDING, TOKENS, WHITE, LazyRows, check_images
from bcl_jax.data.columns import Columns
from bcl_jax.data.hold_out import hash_ranks
from bcl_jax.sources import images
from bcl_jax.sources.cache import cached, track
from bcl_jax.sources.pretrained import Pretrained, image_features, open_pretrained

_CHUNK, _BATCH, _BACKBONE_TOKENS = 512, 32, 128
_BLACK = np.zeros((8, 8, 3), np.uint8)
_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Encoder:
    """A pretrained model for texts or images, with its own preprocessing and pooling.

    Give it, or just its `source`, to `Dataset` or `load_dataset`. Learners then remember it, and
    take raw texts or images. It needs the extra `pretrained`. See docs/pretrained.md.

    Attributes:
        source: a model's name on the Hugging Face Hub, or its folder.
        features: False stops before the network, at token ids or pixels, for a `Backbone`.
        image_size: the side of the images that the network sees, in place of its own.
        max_length: the tokens that a text is cut to. By default the model's own limit, and for a
            `Backbone` at most 128.
        prefix: what precedes each text, such as E5's "query: ". By default the model's own prompt.
        revision: a branch, tag or commit on the Hub. A learner remembers the commit that served.

    Examples:
        >>> import bcl_jax
        >>> encoder = bcl_jax.Encoder("facebook/dinov2-small", image_size=112)
        >>> encoder.features  # The model is downloaded only once it is needed.
        True
    """

    source: str
    _: dataclasses.KW_ONLY
    features: bool = True
    image_size: int | None = None
    max_length: int | None = None
    prefix: str | None = None
    revision: str | None = None
    _sha256: str | None = dataclasses.field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.source, str | os.PathLike) and os.fspath(self.source)):
            raise UserError(f"An encoder is a model's name or folder, not {self.source!r}.")
        folder = Path(self.source).expanduser()
        # So that a saved learner finds it from any working directory.
        vars(self)["source"] = str(folder.resolve()) if folder.is_dir() else os.fspath(self.source)
        images.check_size(self.image_size)
        if self.max_length is not None:
            check_count("data.max_length", self.max_length, 3)
        if not all(isinstance(text, str | None) for text in (self.prefix, self.revision)):
            raise UserError("An encoder's prefix and revision must be texts.")

    def __call__(self, inputs: Any) -> np.ndarray:
        """Encodes a list of texts, or of images: paths, PIL images or uint8 arrays."""
        items = _raw_items(self, inputs, "inputs")
        starts = range(0, len(items), _CHUNK)
        return mark_encoded(np.concatenate([_encode(self, items[i : i + _CHUNK]) for i in starts]))


def as_encoder(encoder: Any, image_size: int | None = None) -> Encoder | None:
    """An encoder that is tied to its model's files as they are now."""
    if encoder is None:
        return None
    encoder = encoder if isinstance(encoder, Encoder) else Encoder(encoder)
    encoder = dataclasses.replace(encoder, image_size=image_size or encoder.image_size)
    commit = None if Path(encoder.source).is_dir() else model_of(encoder).folder.name
    return dataclasses.replace(encoder, revision=commit, _sha256=model_of(encoder).sha256)


def model_of(encoder: Encoder) -> Pretrained:
    """The encoder's model, unless that has changed or does not suit its settings."""
    model = open_pretrained(encoder.source, encoder.revision)
    if encoder._sha256 not in (None, model.sha256):
        raise UserError(
            f"{encoder.source} is not the model that the training data was encoded with. Give "
            "that one, as in recipe.load(path, encoder=FOLDER). If its files are the same, an "
            "earlier release computed other features than the model's own, so fit again."
        )
    for name in ("max_length", "prefix") if model.sees_images else ("image_size",):
        if getattr(encoder, name) is not None:
            raise UserError(f"data.{name} must stay unset for {encoder.source}.")
    return model


def _identity(encoder: Encoder) -> tuple[Any, ...]:
    """All that decides an encoder's outputs. That leaves out its folder, which may move."""
    prefix = () if encoder.prefix is None else (encoder.prefix,)
    return encoder._sha256, encoder.features, encoder.image_size, encoder.max_length, *prefix


def encoder_of(columns: Sequence[Columns]) -> Encoder | None:
    """The encoder of the tasks with these `columns`, if any. Different ones are refused."""
    encoders = [own.encoder for own in columns if own.encoder]
    if other := next((e for e in encoders if _identity(e) != _identity(encoders[0])), None):
        raise UserError(f"All tasks need the same encoder, but have {encoders[0]} and {other}.")
    return encoders[0] if encoders else None


def gives_tokens(encoder: Encoder | None) -> bool:
    return encoder is not None and not encoder.features and not model_of(encoder).sees_images


class _Prepared(np.ndarray):
    """Images that have been scaled and cropped. Raw ones may have the same shape."""


def mark_encoded(x: np.ndarray) -> np.ndarray:
    """An encoder's outputs, such that `is_encoded` knows them and any of their rows."""
    return x.view(_Prepared) if x.dtype == np.uint8 else x


def is_encoded(encoder: Encoder, x: Any) -> bool:
    """Whether `x` has the form of the encoder's outputs, as a `Dataset`'s own examples do."""
    kind = x.dtype.kind if isinstance(getattr(x, "dtype", None), np.dtype) else None
    if encoder.features:
        return kind == "f" and x.ndim == 2
    return kind in ("i", "u") and (gives_tokens(encoder) or isinstance(x, _Prepared))


def _raw_items(encoder: Encoder, x: Any, what: str) -> Any:
    """The texts or images as a list, or images as one array."""
    sees_images = model_of(encoder).sees_images
    kind = "images: paths, PIL images or uint8 arrays" if sees_images else "texts"
    pixels = sees_images and isinstance(x, np.ndarray | LazyRows) and x.dtype == np.uint8
    single = isinstance(x, str | Mapping) or (pixels and x.shape[2:] in ((3,), (4,)))
    if single or hasattr(x, "columns") or not hasattr(x, "__len__") or not len(x):
        raise UserError(f"The {what} must be a list, even if there is only one, of {kind}.")
    items = x if pixels else list(x)
    for row, item in enumerate(items[:1] if pixels else items):
        if sees_images and isinstance(item, np.ndarray) and item.dtype == np.uint8:
            check_images(item.shape, "An encoder")
        elif not (images.is_picture(item) if sees_images else isinstance(item, str)):
            found = f"an array of {item.dtype}" if hasattr(item, "dtype") else repr(item)[:80]
            raise UserError(f"{encoder.source} takes {kind}, but row {row} of {what} is {found}.")
    if not sees_images and images.are_pictures(items) and os.path.isfile(items[0]):  # noqa: PTH113
        raise UserError(f"{encoder.source} takes texts, but the {what} are the paths of images.")
    return items


def text_options(encoder: Encoder) -> tuple[int, dict[str, Any]]:
    """The tokens that a text is cut to, and the arguments that tell sentence-transformers so."""
    network = model_of(encoder).network
    most = max(getattr(network.config, "max_position_embeddings", 0), 0) or 2**20
    for name, table in network.named_modules():  # RoBERTa counts positions from its padding's id.
        if name.endswith("position_embeddings") and getattr(table, "padding_idx", None) is not None:
            most -= table.padding_idx + 1
    usual = min(network.max_seq_length, most, most if encoder.features else _BACKBONE_TOKENS)
    check_count("data.max_length", length := encoder.max_length or usual, 3, most)
    prompt = network.prompts.get(network.default_prompt_name)
    prompt = prompt if encoder.prefix is None else encoder.prefix
    return length, {"prompt": prompt, "processing_kwargs": {"text": {"max_length": length}}}


def processed(encoder: Encoder, pictures: Any) -> Any:
    """What the model's own processor makes of images, at the encoder's size."""
    model, opened, sizes = model_of(encoder), [images.open_rgb(own) for own in pictures], {}
    with model.running():
        processor = model.processor
        if encoder.image_size:
            names = ["size", "crop_size"] if processor.do_center_crop else ["size"]
            own = {name: dict(getattr(processor, name)) for name in names}
            scale = encoder.image_size / min(own[names[-1]].values())
            sizes = {name: {k: round(scale * n) for k, n in own[name].items()} for name in names}
        return processor(opened, return_tensors="pt", **sizes)


def pixel_moments(encoder: Encoder) -> tuple[np.ndarray, np.ndarray]:
    """What the model's own processor subtracts from uint8 pixels, and divides them by."""
    with model_of(encoder).running():
        ends = processed(encoder, [_BLACK, ~_BLACK])["pixel_values"].double().numpy()
        black, white = np.median(ends, axis=(2, 3))
    return black * WHITE / (black - white), WHITE / (white - black)


def _encode(encoder: Encoder, items: Any) -> np.ndarray:
    model = model_of(encoder)
    batches = (items[start : start + _BATCH] for start in range(0, len(items), _BATCH))
    if model.sees_images and not encoder.features:
        mean, std = pixel_moments(encoder)
        scaled = (processed(encoder, batch)["pixel_values"].movedim(1, -1) for batch in batches)
        pixels = [(x.numpy() * std + mean).round().clip(0, WHITE).astype(np.uint8) for x in scaled]
        return np.concatenate(pixels)
    if model.sees_images:
        with model.on_own_device() as network:
            inputs = (processed(encoder, batch).to(network.device) for batch in batches)
            return np.concatenate([image_features(network, own).cpu().numpy() for own in inputs])
    texts = [text.encode(errors="replace").decode() for text in items]  # Without lone surrogates.
    length, options = text_options(encoder)
    tokens = model.network.preprocess(texts, **options)
    real = tokens["attention_mask"].numpy() > 0
    if real.shape[1] == length:
        warnings.warn(f"Texts are cut to {length} tokens. See data.max_length.", stacklevel=1)
    if encoder.features:
        with model.on_own_device() as network:
            return network.encode(texts, batch_size=_BATCH, show_progress_bar=False, **options)
    ids = np.full((len(texts), length), PADDING, TOKENS)
    ids[np.arange(length) < real.sum(axis=1, keepdims=True)] = tokens["input_ids"].numpy()[real]
    return ids


def encode_cached(encoder: Encoder, x: Any, what: str) -> tuple[np.ndarray, str, np.ndarray]:
    """`encoder(x)`, cached by chunks, with a `raw_digest` and `raw_ranks` for `ArrayDataset`."""
    items, sees_images = _raw_items(encoder, x, what), model_of(encoder).sees_images
    if sees_images and not encoder.features:
        images.check_image_bytes(len(items), *_encode(encoder, [_BLACK]).shape[1:3])
    content = images.picture_bytes if sees_images else lambda text: ascii(str(text)).encode()
    hashes = [hashlib.sha256(content(items[row])).digest() for row in range(len(items))]
    starts, keys, chunks = range(0, len(items), _CHUNK), [], []
    if encoder.features and len(starts) > 1:
        _log.info("Encoding %s %s, unless the cache has them.", f"{len(items):,}", what)
    for start in track(starts, f"encoding the {what}", len(starts)):
        about = ascii((_identity(encoder), 1)).encode()  # Workdirs store a hash of it.
        own = b"".join(hashes[start : start + _CHUNK])
        keys.append(key := hashlib.sha256(about + own).hexdigest())
        encode = functools.partial(_encode, encoder, items[start : start + _CHUNK])
        chunks.append(cached(f"features/{key}", key, encode) if encoder.features else encode())
    digest = hashlib.sha256("".join(keys).encode()).hexdigest()
    return mark_encoded(np.concatenate(chunks)), digest, hash_ranks(hashes)
