"""Methods, scenarios, benchmarks and settings as a paper names them, or as flags spell them."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from bcl_jax.store.migrate import MIXED
from bcl_jax.store.results import RunRecord

METHODS = {
    # The order gives each its colour, so the first twelve are those that are compared most.
    "bcl": "BCL",
    "er": "ER",
    "derpp": "DER++",
    "er_ace": "ER-ACE",
    "bcl_plus": "BCL+",
    "agem": "A-GEM",
    "offline": "Offline",
    "ewc": "EWC",
    "lwf": "LwF",
    "naive_rehearsal": "Naive rehearsal",
    "adam": "Adam",
    "si": "SI",
    "dgr": "DGR",
    "mas": "MAS",
    "online_ewc": "Online EWC",
    "l2": "L2",
    "rtf": "RtF",
    "dgr_distill": "DGR+distill",
    "sgd": "SGD",
    "bcl_released": "BCL (released code)",
    "gem": "GEM",
    "dpmcl": "DPMCL",
    "adagrad": "Adagrad",
    "mer": "MER",
    "gdumb": "GDumb",
    "icarl": "iCaRL",
    "clser": "CLS-ER",
    "ncm": "NCM",
    "slda": "SLDA",
    "ranpac": "RanPAC",
}
SCENARIOS = {"task": "Task-IL", "domain": "Domain-IL", "class": "Class-IL"}
SCORING = {"seen": "seen classes", "all": "all outputs"}
SCORING_RULES = {
    "seen": "each learned task among the classes seen so far",
    "all": "each task among all outputs, also those of classes yet to come",
}
MNIST_SHA256 = "d196c623c750515bf73ed63c7cdc9d439ef5205e6e397fe3d5e701c9a178a50d"
"""The `fingerprint` of MNIST."""

_DATA = {
    "mnist": "MNIST",
    "fashion_mnist": "Fashion-MNIST",
    "kmnist": "KMNIST",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
}
_OTHER_DATA = {
    "mnist_sample": "MNIST sample",
    "weather_sample": "Weather sample",
    "bcl_jax:sine_tasks": "Sine regression",
}
_MODELS = {
    "mlp": "MLP",
    "convnet": "ConvNet",
    "wide_resnet": "Wide ResNet",
    "slim_resnet": "Slim ResNet-18",
    "backbone": "Pretrained backbone",
}
_PLAYERS = {"ascent": "ascent", "random": "random noise"}
_WORDS = {
    "method.memory_size": "memory",
    "optimizer.name": "optimiser",
    "model.name": "network",
    "data.sha256": "data hash",
    "data.normalize": "normalisation",
    "data.normalize_by": "normalised by",
    "data.augment": "augmentation",
    "stream.randomize": "randomisation by seed",
    "stream.order": "class order",
    "validation.fraction": "validation fraction",
    "validation.first_tasks": "tasks of a trial",
}


def _own_name(reference: str) -> str:
    return found[1] if (found := re.fullmatch(r".+:(\w+)", reference)) else reference


def method_name(method: str) -> str:
    """A method's name in its paper, or that of a user's function.

    >>> method_name("derpp"), method_name("mine.py:xder")
    ('DER++', 'xder')
    """
    return METHODS.get(method, _own_name(method))


def model_name(model: str) -> str:
    return _MODELS.get(model, _own_name(model))


def benchmark_name(settings: Mapping[str, Any], data_dir: str | None) -> str:
    """A name such as Split-MNIST, which only the whole of that data set gets."""
    source, kind = settings["data.source"], settings["stream.kind"]
    # Other data sets have files of the same names.
    if source == "mnist" and data_dir and not MNIST_SHA256.startswith(settings["data.sha256"]):
        source = f"data from {Path(data_dir).name}"
    data = (_DATA | _OTHER_DATA).get(source, source)
    if kind in ("given", "periods"):
        return data
    return f"{kind.capitalize()}{'-' if source in _DATA else ' '}{data}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def share(part: int, whole: int) -> str:
    return str(whole) if part == whole else f"{part} of {whole}"


def curve_split(runs: Iterable[RunRecord]) -> str:
    """The split that these runs watched while they trained: "validation" if they had one."""
    return "validation" if any(run["validation"] is not None for run in runs) else "test"


def short_key(key: str) -> str:
    """A key without its section, unless that is needed to know what it sets."""
    return key if key.endswith(".name") or key.startswith("code.") else key.rpartition(".")[2]


def setting_name(key: str) -> str:
    return _WORDS.get(key, short_key(key).replace("_", " "))


def setting_value(value: object) -> str:
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:g}"
    return "none" if value is None else str(value)


def settings_text(settings: Mapping[str, Any]) -> str:
    """Settings as `--sweep` spells them.

    >>> settings_text({"a": 1, "b": [0.1, 0.2]})
    'a=1 b=0.1,0.2'
    """
    lists = {key: value if isinstance(value, list) else [value] for key, value in settings.items()}
    return " ".join(f"{key}={','.join(map(str, values))}" for key, values in lists.items())


def revision_name(revision: int) -> str:
    return "mixed revisions" if revision == MIXED else f"revision {revision}"


def _phrase(key: str, value: Any) -> str:
    match key:
        case "name":
            return str(value)
        case "scoring":
            return SCORING.get(value, value)
        case "method.player":
            return _PLAYERS.get(value) or f"player {_own_name(value)}"
        case "data.inputs" if str(value).count(",") > 8:
            first, *others, last = value.split(",")
            return f"{len(others) + 2} inputs from {first} to {last}"
        case "revision":
            return revision_name(value)
        case _ if key.startswith("code."):
            return f"{key.removeprefix('code.')} version {value[:6]}"
        case "validation.fraction" if not value:
            return "no validation split"
        case "train.epochs":
            return count(value, "epoch")
        case "train.steps":
            return f"{count(value, 'step')} per task"
    return f"{setting_name(key)} {setting_value(value)}"


def phrases(settings: Mapping[str, Any]) -> str:
    """Settings in words.

    >>> phrases({"train.epochs": 1, "method.memory_size": 4400, "optimizer.learning_rate": 0.1})
    '1 epoch, memory 4,400, learning rate 0.1'
    """
    return joined(*(_phrase(key, value) for key, value in settings.items() if value is not None))


def joined(*texts: str) -> str:
    """The texts that are not empty, with commas between them."""
    return ", ".join(filter(None, texts))


def qualified(name: str, detail: str) -> str:
    """A name, with what tells it from its namesakes.

    >>> qualified("ER", "memory 500"), qualified("BCL (released code)", "memory 500")
    ('ER (memory 500)', 'BCL (released code, memory 500)')
    """
    if not detail:
        return name
    return f"{name[:-1]}, {detail})" if name.endswith(")") else f"{name} ({detail})"
