"""Methods by name."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import optax

from bcl_jax.errors import check_choice
from bcl_jax.learning.learner import Learner
from bcl_jax.learning.problem import Problem
from bcl_jax.methods.balanced import bcl
from bcl_jax.methods.finetune import finetune, naive_rehearsal
from bcl_jax.methods.released import bcl_released, dpmcl


class Method(NamedTuple):
    """A named method.

    Its settings are the factory's keyword-only arguments, so that their defaults stand in one
    place. An argument that is a dataclass, such as `Game`, counts field by field.
    """

    factory: Callable[..., Learner]
    summary: str
    optimizer: str = "adam"
    """The optimiser that it is run with unless a config names another."""

    def _arguments(self) -> dict[str, Any]:
        parameters = inspect.signature(self.factory).parameters.values()
        return {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}

    def settings(self) -> dict[str, Any]:
        """Each setting's default."""
        settings: dict[str, Any] = {}
        for name, default in self._arguments().items():
            settings |= vars(default) if dataclasses.is_dataclass(default) else {name: default}
        return settings

    def build(
        self, problem: Problem, optimizer: optax.GradientTransformation, settings: Mapping[str, Any]
    ) -> Learner:
        """The learner, with `settings` in place of the defaults."""
        defaults = self.settings()
        for name in settings:
            check_choice("setting", name, defaults)
        values = {**defaults, **settings}
        arguments = {
            name: dataclasses.replace(default, **{field: values[field] for field in vars(default)})
            if dataclasses.is_dataclass(default) and not isinstance(default, type)
            else values[name]
            for name, default in self._arguments().items()
        }
        return self.factory(problem, optimizer, **arguments)


METHODS = {
    "bcl": Method(bcl, "Balanced Continual Learning, as in the paper's equations"),
    "bcl_released": Method(bcl_released, "BCL as the authors' released code computes it", "sgd"),
    "dpmcl": Method(dpmcl, "The released code without the game", "sgd"),
    "naive_rehearsal": Method(naive_rehearsal, "Shuffles stored examples into each epoch"),
    "sgd": Method(finetune, "Fine-tuning with SGD", "sgd"),
    "adam": Method(finetune, "Fine-tuning with Adam"),
    "adagrad": Method(finetune, "Fine-tuning with Adagrad", "adagrad"),
}
