"""From texts and images to a pretrained model's features, or to the inputs that it takes."""

import dataclasses
import functools
import hashlib
import logging
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from bcl_jax.common.errors import UserError, check_count
from bcl_jax.common.files import slug
from bcl_jax.data.arrays import PADDING, TOKENS, WHITE, LazyRows, check_images
from bcl_jax.data.columns import Columns
from bcl_jax.data.hold_out import hash_ranks
from bcl_jax.sources import images
from bcl_jax.sources.cache import cached, track
from bcl_jax.sources.pretrained import Pretrained, open_pretrained

MAX_LENGTH = 128
"""The tokens that a text is cut or padded to for a backbone that trains."""
_CACHE_FORMAT = 1
_CHUNK, _BATCH = 512, 32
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
    return dataclasses.replace(encoder, _sha256=model_of(encoder).sha256)


def model_of(encoder: Encoder) -> Pretrained:
    """The encoder's model, unless that has changed or does not suit its settings."""
    model = open_pretrained(encoder.source)
    if encoder._sha256 not in (None, model.sha256):
        raise UserError(
            f"{encoder.source} is not the model that the training data was encoded with. Give "
            "the folder of that one, as in recipe.load(path, encoder=FOLDER)."
        )
    unused = "max_length" if model.sees_images else "image_size"
    if getattr(encoder, unused) is not None:
        kind = "images" if model.sees_images else "texts"
        raise UserError(f"{encoder.source} takes {kind}, so data.{unused} must stay unset.")
    return model


def _identity(encoder: Encoder) -> tuple[Any, ...]:
    """All that decides an encoder's outputs. That leaves out its folder, which may move."""
    return encoder._sha256, encoder.features, encoder.image_size, encoder.max_length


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
    if not hasattr(x, "dtype") or not isinstance(x.dtype, np.dtype):
        return False
    if encoder.features:
        return x.ndim == 2 and x.dtype.kind == "f"
    if gives_tokens(encoder):
        return x.dtype.kind in "iu"
    return isinstance(x, _Prepared)


def _raw_items(encoder: Encoder, x: Any, what: str) -> Any:
    """The texts or images as a list, or images as one array."""
    model = model_of(encoder)
    kind = "images" if model.sees_images else "texts"
    if isinstance(x, str | os.PathLike) or not hasattr(x, "__len__") or not len(x):
        raise UserError(f"The {what} must be a list of {kind}, even if there is only one.")
    if model.sees_images and isinstance(x, np.ndarray | LazyRows) and x.dtype == np.uint8:
        check_images(x.shape[1:], "An encoder")
        if x.ndim == 3 and x.shape[2] in (3, 4):
            raise UserError(f"The {what} must be a list of images, even if there is only one.")
        return x
    items = list(x)
    for row, item in enumerate(items):
        if model.sees_images and isinstance(item, np.ndarray) and item.dtype == np.uint8:
            check_images(item.shape, "An encoder")
        elif not (images.is_picture(item) if model.sees_images else isinstance(item, str)):
            forms = ": paths, PIL images or uint8 arrays" if model.sees_images else ""
            raise UserError(
                f"{encoder.source} takes {kind}{forms}, but row {row} of the {what} is "
                f"{f'an array of {item.dtype}' if np.ndim(item) else repr(item)[:80]}."
            )
    if not model.sees_images and images.are_pictures(items) and os.path.isfile(items[0]):  # noqa: PTH113
        raise UserError(f"{encoder.source} takes texts, but the {what} are the paths of images.")
    return items


def _token_limit(encoder: Encoder) -> int:
    model = model_of(encoder)
    positions = model.settings("config.json").get("max_position_embeddings", np.inf)
    most = int(min(model.preprocessor.model_max_length, positions, 2**20))
    if encoder.max_length is not None:
        check_count("data.max_length", encoder.max_length, 3, most)
        return encoder.max_length
    usual = model.settings("sentence_bert_config.json").get("max_seq_length") or most
    return min(usual, most if encoder.features else MAX_LENGTH)


def _token_ids(encoder: Encoder, texts: Sequence[str]) -> np.ndarray:
    length, tokenizer = _token_limit(encoder), model_of(encoder).preprocessor
    rows = tokenizer(list(map(str, texts)), truncation=True, max_length=length)["input_ids"]
    if (longest := max(map(len, rows))) == length:
        warnings.warn(f"Texts are cut to {length} tokens. See data.max_length.", stacklevel=1)
    ids = np.full((len(rows), longest if encoder.features else length), PADDING, TOKENS)
    for padded, row in zip(ids, rows, strict=True):
        padded[: len(row)] = row
    return ids


def _pixels(encoder: Encoder, pictures: Any) -> np.ndarray:
    """Images `[N, height, width, 3]`, scaled and cropped by the model's own preprocessing."""
    processor, sizes = model_of(encoder).preprocessor, {}
    if encoder.image_size:
        names = ["size", *(["crop_size"] if getattr(processor, "do_center_crop", False) else [])]
        own = {name: dict(getattr(processor, name)) for name in names}
        scale = encoder.image_size / min(own[names[-1]].values())
        sizes = {name: {k: round(scale * n) for k, n in own[name].items()} for name in names}
    opened = [images.open_rgb(picture) for picture in pictures]
    pixels = processor(opened, do_rescale=False, do_normalize=False, return_tensors="np", **sizes)
    return np.moveaxis(pixels["pixel_values"], 1, -1).round().clip(0, WHITE).astype(np.uint8)


def pixel_moments(encoder: Encoder) -> tuple[np.ndarray, np.ndarray]:
    """What the model's own preprocessing subtracts from uint8 pixels, and divides them by."""
    own = model_of(encoder).preprocessor
    mean, std = (own.image_mean, own.image_std) if own.do_normalize else (0.0, 1.0)
    factor = own.rescale_factor if own.do_rescale else 1.0
    return np.asarray(mean) / factor, np.asarray(std) / factor


def _features(model: Pretrained, inputs: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tensors = (None if a is None else torch.as_tensor(a, device=device) for a in (inputs, mask))
    with torch.no_grad():
        hidden = model.network.to(device)(**model.arguments(*tensors)).last_hidden_state
    return model.pooled(hidden.cpu().numpy(), mask)


def _encode_texts(encoder: Encoder, texts: Sequence[str]) -> np.ndarray:
    model, ids = model_of(encoder), _token_ids(encoder, texts)
    if not encoder.features:
        return ids
    # By length, so that a batch has little padding.
    order, batches = np.argsort((ids != PADDING).sum(axis=1), kind="stable"), []
    for start in range(0, len(ids), _BATCH):
        own = ids[order[start : start + _BATCH]]
        own = own[:, : (own[-1] != PADDING).sum()].astype(np.int64)
        batches.append(
            _features(model, np.where(own == PADDING, model.pad_id, own), own != PADDING)
        )
    return np.concatenate(batches)[np.argsort(order)]


def _encode_images(encoder: Encoder, pictures: Any) -> np.ndarray:
    batches = []
    for start in range(0, len(pictures), _BATCH):
        x = _pixels(encoder, pictures[start : start + _BATCH])
        if encoder.features:
            mean, std = (moment.astype(np.float32) for moment in pixel_moments(encoder))
            x = _features(model_of(encoder), np.moveaxis((x - mean) / std, -1, 1), None)
        batches.append(x)
    return np.concatenate(batches)


def _encode(encoder: Encoder, items: Any) -> np.ndarray:
    return (_encode_images if model_of(encoder).sees_images else _encode_texts)(encoder, items)


def _cache_key(encoder: Encoder, items: Any) -> str:
    digest = hashlib.sha256(ascii((_identity(encoder), _CACHE_FORMAT)).encode())
    content = images.picture_bytes if model_of(encoder).sees_images else _text_bytes
    for item in items:
        digest.update(hashlib.sha256(content(item)).digest())
    return digest.hexdigest()


def _text_bytes(text: str) -> bytes:
    return ascii(str(text)).encode()


def encode_cached(encoder: Encoder, x: Any, what: str) -> tuple[np.ndarray, str, np.ndarray]:
    """`encoder(x)`, and a hash of the model and `x` that is the same on any hardware.

    Features are kept chunk by chunk, so a stopped call goes on where it was, and examples that are
    added at the end are all that is computed.
    """
    items = _raw_items(encoder, x, what)
    if model_of(encoder).sees_images and not encoder.features:
        images.check_image_bytes(len(items), *_pixels(encoder, [_BLACK]).shape[1:3])
    starts, keys, chunks = range(0, len(items), _CHUNK), [], []
    folder = f"features/{slug(Path(encoder.source).name)}"
    if encoder.features and len(starts) > 1:
        _log.info("Encoding %s %s, unless the cache has them.", f"{len(items):,}", what)
    for start in track(starts, f"encoding the {what}", len(starts)):
        keys.append(key := _cache_key(encoder, own := items[start : start + _CHUNK]))
        encode = functools.partial(_encode, encoder, own)
        chunks.append(cached(f"{folder}/{key}", key, encode) if encoder.features else encode())
    return (
        mark_encoded(np.concatenate(chunks)),
        hashlib.sha256("".join(keys).encode()).hexdigest(),
        hash_ranks(
            map(images.picture_bytes if model_of(encoder).sees_images else _text_bytes, items)
        ),
    )
