"""python -m benchmarks.agreement

Prints how far an `Encoder`'s features lie from those of the model's own library, called as its
model card does. It downloads four models, and makes two tiny random ones.
"""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer

from bcl_jax import Encoder

MINILM, E5 = "sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"
TEXTS = [
    *(f"Why was I charged {n} euros{', again' * n}?" for n in range(40)),
    *("", " Wo ist meine Karte? ", "I lost my card. " * 200),
]
NOISE = np.random.default_rng(0).integers(0, 256, (8, 12, 12, 3), np.uint8)
IMAGES = [Image.fromarray(own).resize((200 + 30 * n, 300)) for n, own in enumerate(NOISE)]


def e5_features(texts: list[str]) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(E5)
    inputs = tokenizer(texts, max_length=512, padding=True, truncation=True, return_tensors="pt")
    hidden = transformers.AutoModel.from_pretrained(E5)(**inputs).last_hidden_state
    mask = inputs.attention_mask[..., None]
    return torch.nn.functional.normalize((hidden * mask).sum(1) / mask.sum(1))


def image_features(source: str) -> Any:
    network = transformers.AutoModel.from_pretrained(source)
    inputs = transformers.AutoImageProcessor.from_pretrained(source)(IMAGES, return_tensors="pt")
    return getattr(network, "get_image_features", network)(**inputs).pooler_output.flatten(1)


def write_tiny(folder: Path, family: str) -> str:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2}
    config = getattr(transformers, f"{family}Config")(vision_config=sizes, text_config=sizes)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    getattr(transformers, f"{family}ImageProcessorPil")().save_pretrained(folder)
    return str(folder)


def comparisons(scratch: Path) -> Iterator[tuple[str, Any, Any]]:
    yield MINILM, Encoder(MINILM)(TEXTS), SentenceTransformer(MINILM).encode(TEXTS)
    yield E5, Encoder(E5)(TEXTS), e5_features(TEXTS)
    queries = [f"query: {text}" for text in TEXTS]
    yield f"{E5} with a prefix", Encoder(E5, prefix="query: ")(TEXTS), e5_features(queries)
    for name in "facebook/dinov2-small", "microsoft/resnet-50":
        yield name, Encoder(name)(IMAGES), image_features(name)
    for family in "CLIP", "Siglip":
        folder = write_tiny(scratch / family, family)
        yield f"a tiny random {family}", Encoder(folder)(IMAGES), image_features(folder)


def main() -> None:
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        for name, found, expected in comparisons(Path(scratch)):
            print(f"{name}: {np.abs(found - np.asarray(expected)).max():.1e}")


if __name__ == "__main__":
    main()
