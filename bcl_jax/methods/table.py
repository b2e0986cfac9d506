"""Methods by name."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import optax

from bcl_jax.common.errors import check_choice
from bcl_jax.game.saddle import GAME_FIELDS, Game, with_fields
from bcl_jax.learning.learner import Learner
from bcl_jax.learning.problem import Problem
from bcl_jax.methods.bcl import bcl
from bcl_jax.methods.bcl_plus import bcl_plus
from bcl_jax.methods.bcl_released import bcl_released, dpmcl
from bcl_jax.methods.closed_form import ncm, ranpac, slda
from bcl_jax.methods.clser import clser
from bcl_jax.methods.experience_replay import derpp, er, er_ace, mer
from bcl_jax.methods.finetune import finetune, naive_rehearsal
from bcl_jax.methods.gdumb import gdumb
from bcl_jax.methods.gem import agem, gem
from bcl_jax.methods.generative import dgr, dgr_distill, rtf
from bcl_jax.methods.icarl import icarl
from bcl_jax.methods.lwf import lwf
from bcl_jax.methods.penalties import ewc, l2, mas, online_ewc, si
from bcl_jax.methods.settings import Setting, game_settings, settings_of


def _with_whole_game(factory: Callable[..., Learner]) -> Callable[..., Learner]:
    """`factory` with the fields that a partial gives by keyword inside its `game`."""
    call = functools.partial(factory)
    own = settings_of(call, skip=2)
    fields = {k: v for k, v in call.keywords.items() if k in GAME_FIELDS and k not in own}
    if not fields or "game" not in own:
        return factory
    others = {k: v for k, v in call.keywords.items() if k not in fields}
    others["game"] = with_fields(own["game"].default, **fields)
    return functools.partial(call.func, *call.args, **others)


class Method(NamedTuple):
    """A named method.

    Its settings are `settings_of` the factory, so that their defaults stand in one place. A `Game`
    counts field by field.
    """

    factory: Callable[..., Learner]
    summary: str = ""
    optimizer: str = "adam"
    """The optimiser that it is run with unless a config names another."""
    merged: bool = False
    """Whether it is run on `Stream.merged`."""
    gradients: bool = True
    """Whether it trains the model."""

    def typed_settings(self) -> dict[str, Setting]:
        """Each setting's default and type."""
        settings: dict[str, Setting] = {}
        for name, own in settings_of(_with_whole_game(self.factory), skip=2).items():
            settings |= game_settings(own.default) if own.kind is Game else {name: own}
        return settings

    def settings(self) -> dict[str, Any]:
        """Each setting's default."""
        return {name: setting.default for name, setting in self.typed_settings().items()}

    def build(
        self, problem: Problem, optimizer: optax.GradientTransformation, settings: Mapping[str, Any]
    ) -> Learner:
        """The learner, with `settings` in place of the defaults."""
        defaults = self.settings()
        for name in settings:
            check_choice("setting", name, defaults)
        factory, arguments = _with_whole_game(self.factory), {}
        for name, (default, *_) in settings_of(factory, skip=2).items():
            if isinstance(default, Game):
                fields = {k: settings[k] for k in game_settings(default) if k in settings}
                arguments[name] = with_fields(default, **fields)
            else:
                arguments[name] = settings.get(name, default)
        return factory(problem, optimizer, **arguments)


METHODS = {
    "bcl": Method(bcl, "Balanced Continual Learning, as in the paper's equations"),
    "bcl_plus": Method(bcl_plus, "The same game, with the recipe that scores best"),
    "bcl_released": Method(bcl_released, "BCL as the authors' released code computes it", "sgd"),
    "dpmcl": Method(dpmcl, "The released code without the game", "sgd"),
    "naive_rehearsal": Method(naive_rehearsal, "Shuffles stored examples into each epoch"),
    "sgd": Method(finetune, "Fine-tuning with SGD", "sgd"),
    "adam": Method(finetune, "Fine-tuning with Adam"),
    "adagrad": Method(finetune, "Fine-tuning with Adagrad", "adagrad"),
    "offline": Method(finetune, "Trains on all tasks at once: an upper bound", merged=True),
    "l2": Method(l2, "Pulls all weights towards the last task's"),
    "ewc": Method(ewc, "Elastic weight consolidation"),
    "online_ewc": Method(online_ewc, "EWC anchored at the latest weights"),
    "si": Method(si, "Synaptic intelligence"),
    "mas": Method(mas, "Memory aware synapses"),
    "er": Method(er, "Experience replay from a reservoir"),
    "derpp": Method(derpp, "Dark experience replay, DER++"),
    "er_ace": Method(er_ace, "Experience replay with asymmetric cross-entropy"),
    "clser": Method(clser, "Replay taught by a fast and a slow average of the weights, CLS-ER"),
    "gdumb": Method(gdumb, "Trains a new network on a class-balanced memory before each test"),
    "icarl": Method(icarl, "Herding, distillation and the nearest class mean"),
    "ncm": Method(ncm, "The nearest class mean, without gradients", gradients=False),
    "slda": Method(
        slda, "Streaming linear discriminant analysis, without gradients", gradients=False
    ),
    "ranpac": Method(
        ranpac, "Ridge regression on random features, without gradients", gradients=False
    ),
    "agem": Method(agem, "Averaged gradient episodic memory", "sgd"),
    "gem": Method(gem, "Gradient episodic memory", "sgd"),
    "mer": Method(mer, "Meta-experience replay", "sgd"),
    "lwf": Method(lwf, "Learning without forgetting"),
    "dgr": Method(dgr, "Deep generative replay"),
    "dgr_distill": Method(dgr_distill, "Deep generative replay with distillation"),
    "rtf": Method(rtf, "Replay through feedback"),
}
