"""Keys that are set, and so recorded, although another setting leaves them without effect."""

from collections.abc import Container, Sequence

from bcl_jax.experiment.config import MODEL, Settings, default_config, flatten
from bcl_jax.experiment.registry import model_settings
from bcl_jax.game.saddle import LOOKAHEAD_RATE
from bcl_jax.methods.table import METHODS
from bcl_jax.models.network import mode_arguments
from bcl_jax.store.keys import METHOD

# Shipped configs set these for all their variants, so only a sweep of them is a mistake.
_IF_SWEPT = "train.epochs", "optimizer.head_start", "data.bounds", "method.momentum"
_RADII = "method.radius", "method.relative_radius"
_CLOSED_FORM = [name for name, method in METHODS.items() if not method.gradients]
_PERTURBING = "bcl", "bcl_plus", "bcl_released"


def _reasons(values: Settings) -> dict[str, str]:
    """Why each key that has no effect on a run has none."""
    method, kind = values[METHOD], values["stream.kind"]
    # Each row names a setting, whether its value disables other keys, and those keys.
    rules = [
        ("stream.kind", kind != "rotated", ["stream.degrees"]),
        ("stream.kind", kind == "given", ["stream.randomize"]),
        ("data.normalize", not values["data.normalize"], ["data.per_channel"]),
        ("train.steps", values["train.steps"] is not None, ["train.epochs"]),
        ("scenario", values["scenario"] != "task", ["optimizer.head_start"]),
        ("scenario", values["scenario"] != "class", ["softmax"]),
        (METHOD, method in METHODS and method not in _PERTURBING, ["data.bounds"]),
    ]
    if method in _CLOSED_FORM:
        unused = ("optimizer.", "train.", *(() if values["method.from_model"] else ["model."]))
        rules.append((METHOD, True, [key for key in values if key.startswith(unused)]))
    if method in ("bcl", "bcl_plus"):
        ball = ["method.ascent_rate", "method.radius", "method.rule"]
        ascent = [*ball, "method.layer", "method.relative_radius"]
        relative = values["method.relative_radius"] is not None
        rules.append(("method.relative_radius", relative, ball))
        if method == "bcl_plus":
            ascent.append("method.growth")
            rules.append(("method.task_free", not values["method.task_free"], ["method.momentum"]))
        look_ahead = ["method.lookahead_rate", "method.exact"]
        rules += [
            ("method.gamma", values["method.gamma"] != "discount", ["method.discount"]),
            ("method.ascent_steps", not values["method.ascent_steps"], ascent),
            ("method.lookahead_steps", not values["method.lookahead_steps"], look_ahead),
        ]
    modes = mode_arguments(model_settings(values[MODEL]), True)
    return {f"model.{mode}": "each pass sets the model's mode" for mode in modes} | {
        key: f"{cause} is {values[cause]}" for cause, holds, keys in rules if holds for key in keys
    }


def ignored_keys(groups: Sequence[Settings], swept: Container[str]) -> dict[str, str]:
    """The swept or changed keys that have no effect in any of these groups, and why."""
    ignored, used = {}, set[str]()
    for values in groups:
        reasons = _reasons(values)
        used |= values.keys() - reasons.keys()
        defaults = flatten(default_config(values[METHOD]))
        defaults |= {f"model.{k}": own.default for k, own in model_settings(values[MODEL]).items()}
        for key, reason in reasons.items():
            shipped = key in _IF_SWEPT or values[METHOD] in _CLOSED_FORM
            shipped |= key in _RADII and not values["method.ascent_steps"]
            shipped |= key == "method.lookahead_rate" and values[key] == LOOKAHEAD_RATE
            shipped |= key == "data.per_channel" and not values[key]
            if key in swept or (not shipped and values[key] != defaults[key]):
                ignored[key] = reason
    return {key: reason for key, reason in ignored.items() if key not in used}
