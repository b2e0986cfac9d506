"""What the published protocols, and the code behind their figures, do unlike the defaults."""

from collections.abc import Mapping

Settings = dict[str, object]

# One mean and deviation from the whole data set, and a constant learning rate.
PROTOCOL: Settings = {
    "data.normalize_by": "all_tasks",
    "data.per_channel": False,
    "optimizer.schedule": "constant",
    "optimizer.warmup": 0.0,
}

_LARGE: Settings = {"method.memory_size": 16_000}  # As in the BCL authors' code.
_SMALL: Settings = {"method.memory_size": 4400}  # As in Hsu et al. 2018.
# Mammoth offers its reservoir each example again in every epoch.
_MAMMOTH = _SMALL | {"method.every_epoch": True}
_VAN_DE_VEN: Settings = {"method.divide_by_classes": True}

_METHODS: dict[str, Settings] = {
    "bcl": _LARGE | {"method.radius": 3.0, "method.lookahead_rate": 0.001},
    # No paper has bcl_plus. Each benchmark's search starts from these.
    "bcl_plus": {
        **_LARGE,
        "method.radius": 2.0,
        "method.lookahead_rate": 0.001,
        "method.updates_per_batch": 3,
        "method.growth": 0.35,
        "method.teaching": 0.35,
        "method.smoothing": 0.1,
        "method.features": 0.0,
        "method.momentum": 0.99,
    },
    **dict.fromkeys(("bcl_released", "dpmcl"), _LARGE),
    **dict.fromkeys(("naive_rehearsal", "agem", "gdumb", "icarl"), _SMALL),
    **dict.fromkeys(("er", "derpp", "er_ace"), _MAMMOTH),
    "clser": _MAMMOTH | {"method.plastic_momentum": 0.99, "method.stable_momentum": 0.99},
    "mer": _MAMMOTH | _LARGE,
    "gem": {"method.memory_size": 1100, "method.rehearse": True},  # As in Hsu et al. 2018.
    **dict.fromkeys(("lwf", "dgr_distill", "rtf"), _VAN_DE_VEN),
}


def as_published(
    methods: Mapping[str, Settings], memory_size: int | None = None
) -> dict[str, Settings]:
    """A benchmark's settings of each method on top of the above, perhaps at one `memory_size`."""
    size = {} if memory_size is None else {"method.memory_size": memory_size}
    shared = {k: own | size if "method.memory_size" in own else own for k, own in _METHODS.items()}
    return {name: shared.get(name, {}) | methods.get(name, {}) for name in shared | dict(methods)}
