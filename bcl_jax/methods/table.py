"""Methods by name, and how a config's or a grid's settings reach them."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from bcl_jax.common.errors import check_choice
from bcl_jax.game.settings import GAME_FIELDS, Game, with_fields
from bcl_jax.learning.learner import Learner
from bcl_jax.methods.bcl import bcl
from bcl_jax.methods.bcl_plus import bcl_plus
from bcl_jax.methods.bcl_released import bcl_released, dpmcl
from bcl_jax.methods.closed_form import ncm, slda
from bcl_jax.methods.experience_replay import clser, derpp, er, er_ace, mer
from bcl_jax.methods.finetune import finetune, gdumb, naive_rehearsal
from bcl_jax.methods.gem import agem, gem
from bcl_jax.methods.generative import dgr, dgr_distill, rtf
from bcl_jax.methods.icarl import icarl
from bcl_jax.methods.lwf import lwf
from bcl_jax.methods.penalties import ewc, l2, mas, online_ewc, si
from bcl_jax.methods.ranpac import ranpac
from bcl_jax.methods.settings import Setting, setting, settings_of
from bcl_jax.models.network import arguments_of


def _split_off_game(factory: Callable[..., Learner]) -> tuple[Callable[..., Learner], Game | None]:
    """The factory, and its default `game` if it has one, which takes over a partial's fields."""
    call, arguments = functools.partial(factory), arguments_of(factory)
    if "game" not in arguments or not isinstance(game := arguments["game"].default, Game):
        return call, None
    given = [name for name in GAME_FIELDS if name in call.keywords and name not in arguments]
    fields = {name: call.keywords.pop(name) for name in given}
    return call, with_fields(game, **fields)


class Method(NamedTuple):
    """A named method.

    Its settings are the factory's arguments, so that their defaults stand in one place. If it has
    an argument `game`, the fields of that `Game` are settings too.
    """

    factory: Callable[..., Learner]
    summary: str = ""
    optimizer: str = "adam"
    """The optimiser that the method gets unless a config names another."""
    merged: bool = False
    """Whether the method is run on `Stream.merged`."""
    gradients: bool = True
    """Whether the method trains the model."""

    def typed_settings(self) -> dict[str, Setting]:
        """Each setting's default and type."""
        factory, game = _split_off_game(self.factory)
        settings = settings_of(factory, skip=2)
        for field in dataclasses.fields(game) if game else ():
            own = setting(getattr(game, field.name), field.type)
            if own and field.name != "bounds":  # Those belong to the data, and so to the `Problem`.
                settings.setdefault(field.name, own)
        return settings

    def settings(self) -> dict[str, Any]:
        """Each setting's default."""
        return {name: setting.default for name, setting in self.typed_settings().items()}

    def bind(self, settings: Mapping[str, Any]) -> Callable[..., Learner]:
        """`(problem, optimizer) → Learner`, with `settings` in place of the defaults.

        A key such as "memory_size" is a keyword of the factory. One such as "radius" is a field of
        the `Game`, which `with_fields` sets, and the factory gets that as `game`.
        """
        known = self.settings()
        for name in settings:
            check_choice("setting", name, known)
        (factory, game), keywords = _split_off_game(self.factory), dict(settings)
        if game is not None:
            names = settings.keys() - arguments_of(factory).keys()
            keywords["game"] = with_fields(game, **{name: keywords.pop(name) for name in names})
        return functools.partial(factory, **keywords)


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
