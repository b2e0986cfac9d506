"""A pretrained model's files, opened by its own library. No code that comes with them is run."""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bcl_jax.common.errors import UserError, check_installed

_FILES = (
    *("config.json", "model*.safetensors*", "*processor_config.json", "chat_template.jinja"),
    *("tokenizer*.json", "*_tokens*.json", "vocab.*", "merges.txt", "*.model", "modules.json"),
    *("sentence_*_config.json", "*_Pooling/config.json", "*_Dense/*.json", "*_Dense/*.safetensors"),
)
_PROMPTS = "config_sentence_transformers.json"
_STAGES = "Pooling", "Dense", "Normalize"
# The families whose features are the first token or the mean of the last hidden state, as in 0.2.
_PLAIN = """albert bert camembert deberta-v2 distilbert electra gpt2 modernbert mpnet roberta
    xlm-roberta bit deit dinov2 dinov2_with_registers regnet resnet swin swinv2 vit vit_mae"""


@dataclasses.dataclass(frozen=True, eq=False)
class Pretrained:
    """A model in a folder. Nothing large is imported or read until it is needed."""

    source: str
    folder: Path
    files: tuple[tuple[Path, int], ...]  # With their times, so that a rewritten folder is seen.

    def settings(self, name: str) -> Any:
        """What a JSON file holds, or {} if there is none."""
        path = self.folder / name
        try:
            return json.loads(path.read_bytes()) if path.is_file() else {}
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot read {path}: {error}.") from None

    @functools.cached_property
    def sees_images(self) -> bool:
        if "pretrained_cfg" in self.settings("config.json"):
            raise UserError(f"{self.source} is timm's. Give Dataset the features that timm gives.")
        return any(self.folder.glob("*processor_config.json"))

    @functools.cached_property
    def sha256(self) -> str:
        """A hash of the files, and of what makes the features more than a pooled hidden state."""
        digest = hashlib.sha256()
        for path, _ in self.files:
            with path.open("rb") as file:
                digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
        config, prompts = self.settings("config.json"), self.settings(_PROMPTS)
        own, tokenizer = map(self.settings, ("sentence_bert_config.json", "tokenizer_config.json"))
        special = [
            config.get("model_type") not in _PLAIN.split(),
            prompts.get("prompts", {}).get(prompts.get("default_prompt_name")),
            prompts.get("truncate_dim"),
            any(value for key, value in own.items() if key.endswith("args")),
            own.get("do_lower_case") and not tokenizer.get("do_lower_case"),
            not own and "ForCausalLM" in str(config.get("architectures")),  # By its last token.
        ]
        digest.update(ascii(special).encode() if any(special) else b"")
        return digest.hexdigest()

    @contextlib.contextmanager
    def running(self) -> Iterator[Any]:
        """The module transformers, with its logs off and its errors turned into `UserError`s."""
        check_installed("pretrained", "sentence_transformers")
        import transformers

        logs = transformers.logging
        verbosity, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
        logs.set_verbosity_error()
        logs.disable_progress_bar()
        try:
            yield transformers
        except UserError:
            raise
        except Exception as error:  # Each family of models fails in ways of its own.
            cause = " ".join(str(error).split())
            if "trust_remote_code" in cause:
                cause = "It needs code of its own, which is never run."
            raise UserError(f"Cannot run {self.source}. {cause}") from error
        finally:
            logs.set_verbosity(verbosity)
            if bars:
                logs.enable_progress_bar()

    def load(self, attention: str | None = None) -> Any:
        """A `SentenceTransformer`, or transformers' model of images, in float32 on the CPU."""
        # Attention is always given, since a model's own setting can name a kernel to download.
        options = {"use_safetensors": True, "dtype": "float32", "attn_implementation": attention}
        with self.running() as transformers:
            for stage in self.settings("modules.json"):
                name, path = stage["type"].rpartition(".")[2], stage["path"]
                usual = name in _STAGES and path.endswith(f"_{name}") and not self.sees_images
                if not usual and (name, path) != ("Transformer", ""):
                    raise UserError(f"{self.source} has the unsupported stage {name} at {path!r}.")
            if self.sees_images:
                name = (self.settings("config.json").get("architectures") or [""])[0]
                kind = getattr(transformers, name if "WithProjection" in name else "AutoModel")
            else:
                from sentence_transformers import SentenceTransformer

                whole = SentenceTransformer(
                    str(self.folder), device="cpu", local_files_only=True, model_kwargs={**options}
                )
                # Without its files, transformers makes up a tokenizer that knows no word.
                if len(whole.tokenizer) <= len(whole.tokenizer.all_special_ids):
                    raise UserError(f"{self.source} has no tokenizer and no image processor.")
                whole.tokenizer.pad_token = whole.tokenizer.pad_token or whole.tokenizer.eos_token
                kind = type(whole.transformers_model)  # Only transformers tells what is missing.
            network, report = kind.from_pretrained(
                self.folder, trust_remote_code=False, output_loading_info=True, **options
            )
        if missing := [n for n in report["missing_keys"] if not n.startswith("pooler.dense")]:
            raise UserError(f"{self.source} lacks weights, such as {min(missing)}.")
        if hasattr(network.config, "mask_ratio"):  # A masked autoencoder would drop patches.
            network.config.mask_ratio = 0.0
        return (network if self.sees_images else whole).eval().requires_grad_(False)

    network = functools.cached_property(load)

    @functools.cached_property
    def processor(self) -> Any:
        """The model's own processor of images."""
        with self.running() as hf:
            return hf.AutoImageProcessor.from_pretrained(self.folder, trust_remote_code=False)

    @contextlib.contextmanager
    def on_own_device(self) -> Iterator[Any]:
        """The network on this process's own GPU, if it has one, which is freed afterwards."""
        import torch

        ids = os.getenv("JAX_LOCAL_DEVICE_IDS") or os.getenv("SLURM_LOCALID") or "0"
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        network, device = self.network, f"cuda:{int(ids.split(',')[0]) % count}" if count else "cpu"
        try:
            with self.running():
                yield network.to(device)
        finally:
            network.to("cpu")
            torch.cuda.empty_cache()


def image_features(network: Any, inputs: Mapping[str, Any]) -> Any:
    """A model's pooled output, `[N, features]`, for what its processor gave."""
    forward = getattr(network, "get_image_features", network.forward)
    # DINOv2 fits its position embeddings to another size unasked, but ViT does not.
    asks = "interpolate_pos_encoding" in inspect.signature(forward).parameters
    options: dict[str, Any] = {"interpolate_pos_encoding": True} if asks else {}
    if hasattr(network.config, "mask_ratio"):  # It would shuffle the patches at random.
        pixels, side = inputs["pixel_values"], network.config.patch_size
        options["noise"] = pixels.new_zeros(len(pixels), (pixels.shape[2] // side) ** 2)
    output = forward(**inputs, **options)
    pooled = output.get("image_embeds", output.get("pooler_output"))
    # ViT's dense pooler is absent or untrained. Its classifiers read the class token.
    if pooled is not None and "pooler.dense" not in dict(network.named_modules()):
        return pooled.flatten(1)
    if (hidden := output.last_hidden_state).ndim == 4:
        return hidden.mean((2, 3))
    return hidden[:, 0] if any("cls_token" in n for n in network.state_dict()) else hidden.mean(1)


@functools.cache
def _download(name: str, revision: str | None) -> Path:
    check_installed("pretrained", "sentence_transformers")
    import huggingface_hub as hub

    try:
        folder = hub.snapshot_download(name, revision=revision, allow_patterns=[*_FILES, _PROMPTS])
        # Offline, only that list tells a whole model from a part that another program cached.
        hub.get_cached_repo_tree(name, revision=Path(folder).name)
    except (OSError, ValueError, hub.errors.CachedRepoTreeNotFoundError) as error:
        raise UserError(
            f"{name} is neither a folder nor a name that the Hub, or offline its cache, has in "
            f"full. Check the name and the network. {str(error).splitlines()[0]}"
        ) from None
    return Path(folder)


_opened = functools.lru_cache(maxsize=4)(Pretrained)


def open_pretrained(source: str, revision: str | None) -> Pretrained:
    """The model in this folder or, failing that, of this name on the Hugging Face Hub."""
    folder = Path(source) if Path(source).is_dir() else _download(source, revision)
    for part in folder, *folder.glob("*_Dense"):
        if not any(part.glob("model*.safetensors")):
            raise UserError(f"{part} has no model.safetensors. Other formats can run code.")
    files = {path for pattern in _FILES for path in folder.glob(pattern) if path.is_file()}
    return _opened(source, folder, tuple((path, path.stat().st_mtime_ns) for path in sorted(files)))
