"""A pretrained model's files, as Hugging Face lays them out, and how they say it is to be used.

The weights come from safetensors alone, and no code that comes with a model is run.
"""

import contextlib
import dataclasses
import functools
import hashlib
import importlib.util
import inspect
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bcl_jax.common.errors import UserError

_FILES = (
    *("config.json", "model*.safetensors*", "preprocessor_config.json"),
    *("tokenizer*.json", "*_tokens*.json", "vocab.*", "merges.txt", "*.model"),
    *("modules.json", "sentence_bert_config.json", "*_Pooling/config.json"),
)
"""The files that decide a model's features."""
_PACKAGES = "torch", "transformers", "huggingface_hub"
_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean"}


def check_installed(*packages: str) -> None:
    if missing := [name for name in packages if not importlib.util.find_spec(name)]:
        raise UserError(
            f"Pretrained models need {missing[0]}. In the clone of bcl_jax, run "
            'pip install ".[pretrained]"'
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Pretrained:
    """A model in a folder. Nothing large is imported or read until it is needed."""

    source: str
    folder: Path

    def settings(self, name: str) -> Any:
        """What a JSON file holds, or {} if there is none."""
        path = self.folder / name
        try:
            return json.loads(path.read_bytes()) if path.is_file() else {}
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {path}: {error}.") from None

    @functools.cached_property
    def sha256(self) -> str:
        """A hash of the model's weights, vocabulary and settings, wherever they lie."""
        digest = hashlib.sha256()
        for path in sorted(_model_files(self.folder)):
            with path.open("rb") as file:
                digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    @property
    def sees_images(self) -> bool:
        return (self.folder / "preprocessor_config.json").is_file()

    @functools.cached_property
    def pad_id(self) -> int:
        """The model's own id of padding, by which RoBERTa counts positions."""
        return self.settings("config.json").get("pad_token_id") or 0

    @functools.cached_property
    def _stages(self) -> dict[str, str]:
        """A sentence-transformers model's stages, each with its folder."""
        stages = {m["type"].rpartition(".")[2]: m["path"] for m in self.settings("modules.json")}
        if others := stages.keys() - {"Transformer", "Pooling", "Normalize"}:
            raise UserError(f"{self.source} has a stage {min(others)}, which is not supported.")
        return stages

    @property
    def unit_length(self) -> bool:
        return "Normalize" in self._stages

    @functools.cached_property
    def _pooling(self) -> str:
        """Whether the features are the first token's, "cls", or the "mean" over all."""
        if self.sees_images:
            return "cls" if any("cls_token" in n for n in self.network.state_dict()) else "mean"
        if "Pooling" not in self._stages:
            return "mean"
        own = self.settings(f"{self._stages['Pooling']}/config.json")
        modes = [k.removeprefix("pooling_mode_") for k, on in own.items() if on is True]
        modes = [own["pooling_mode"]] if "pooling_mode" in own else modes
        modes = [_POOLINGS.get(mode, mode) for mode in modes if mode != "include_prompt"]
        if modes not in (["cls"], ["mean"]):
            raise UserError(f"{self.source} pools by {modes}, which is not supported.")
        return modes[0]

    def pooled(self, hidden: Any, mask: Any = None) -> Any:
        """`[N, features]` from the last hidden state, in NumPy or JAX."""
        if hidden.ndim == 4:  # A convolutional network's, with the channels first.
            features = hidden.mean(axis=(2, 3))
        elif self._pooling == "cls":
            features = hidden[:, 0]
        elif mask is None:
            features = hidden.mean(axis=1)
        else:
            weights = mask.astype(hidden.dtype)[..., None]
            features = (weights * hidden).sum(axis=1) / weights.sum(axis=1).clip(1)
        if not self.unit_length:
            return features
        return features / (features**2).sum(axis=1, keepdims=True).clip(1e-24) ** 0.5

    @contextlib.contextmanager
    def _loading(self) -> Iterator[Any]:
        """The module transformers, with its logs off and its errors turned into `UserError`s."""
        check_installed(*_PACKAGES)
        import safetensors
        import transformers

        logs = transformers.logging
        verbosity, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
        logs.set_verbosity_error()
        logs.disable_progress_bar()
        try:
            yield transformers
        except (OSError, ValueError, RuntimeError, ImportError, safetensors.SafetensorError) as e:
            if "trust_remote_code" in str(e):
                raise UserError(
                    f"{self.source} needs code of its own, which is never run."
                ) from None
            raise UserError(f"Cannot load {self.source}: {str(e).strip()}") from None
        finally:
            logs.set_verbosity(verbosity)
            if bars:
                logs.enable_progress_bar()

    @functools.cached_property
    def network(self) -> Any:
        """The PyTorch module, in float32 and in inference mode."""
        with self._loading() as transformers:
            network, report = transformers.AutoModel.from_pretrained(
                self.folder,
                use_safetensors=True,
                trust_remote_code=False,
                dtype="float32",
                output_loading_info=True,
            )
        # A classifier's checkpoint has no pooler, and the features do not use one.
        if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name):
            raise UserError(f"{self.source} lacks weights, such as {missing[0]}.")
        if network.config.is_encoder_decoder or hasattr(network.config, "text_config"):
            raise UserError(
                f"{self.source} is not a single encoder. Name one such as BERT, ViT or DINOv2."
            )
        if hasattr(network.config, "mask_ratio"):  # A masked autoencoder would drop random patches.
            network.config.mask_ratio = 0.0
        return network.eval().requires_grad_(False)

    @functools.cached_property
    def preprocessor(self) -> Any:
        """The model's tokenizer or image processor."""
        with self._loading() as transformers:
            auto = (
                transformers.AutoImageProcessor if self.sees_images else transformers.AutoTokenizer
            )
            own = auto.from_pretrained(self.folder, trust_remote_code=False)
        # Without its files, transformers makes up a tokenizer to which all words are unknown.
        if not self.sees_images and len(own) <= len(own.all_special_ids):
            raise UserError(
                f"{self.source} has neither a tokenizer.json nor a preprocessor_config.json. Save "
                "the model's tokenizer or image processor there too."
            )
        return own

    def arguments(self, inputs: Any, mask: Any = None) -> dict[str, Any]:
        """The network's arguments, for token ids with their mask, or for pixels `[N, 3, H, W]`."""
        if not self.sees_images:
            return {"input_ids": inputs, "attention_mask": mask}
        # DINOv2 fits its position embeddings to another size unasked, but ViT does not.
        asks = "interpolate_pos_encoding" in inspect.signature(self.network.forward).parameters
        return {"pixel_values": inputs} | ({"interpolate_pos_encoding": True} if asks else {})


def _model_files(folder: Path) -> set[Path]:
    return {path for pattern in _FILES for path in folder.glob(pattern) if path.is_file()}


@functools.cache
def _download(name: str) -> Path:
    check_installed(*_PACKAGES)
    import huggingface_hub

    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(_FILES)))
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot get the model {name}: {str(error).splitlines()[0]}\nCheck its name and the "
            "network, or give the folder of a downloaded model."
        ) from None


@functools.lru_cache(maxsize=4)
def _opened(source: str, folder: Path, stamp: tuple[Any, ...]) -> Pretrained:
    return Pretrained(source, folder)


def open_pretrained(source: str) -> Pretrained:
    """The model in this folder or, failing that, of this name on the Hugging Face Hub."""
    folder = Path(source)
    if not folder.is_dir():
        if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", source):
            raise UserError(
                f"The encoder {source!r} is neither a folder nor a name such as "
                "facebook/dinov2-small."
            )
        folder = _download(source)
    files = sorted(_model_files(folder))
    if not any(path.suffix == ".safetensors" for path in files):
        raise UserError(
            f"{source} has no model.safetensors, and no other format of weights is read, since it "
            "could run code."
        )
    # By stamp, so that a notebook sees a folder that was written again.
    return _opened(source, folder, tuple((path, path.stat().st_mtime_ns) for path in files))
