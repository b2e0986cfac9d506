"""`Game`, which holds the hyper-parameters of H and of both players."""

import dataclasses
from collections.abc import Callable
from typing import Any

import chex
import jax
import optax

from bcl_jax.common.errors import UserError, check_choice, check_count, check_range, unknown
from bcl_jax.common.pytrees import PyTree
from bcl_jax.game.perturbation import Bounds, check_bounds
from bcl_jax.game.players import RULES

_REAL = ("beta", "ascent_rate", "radius", "relative_radius", "lookahead_rate", "bounds")
_STATIC = ("player", "ascent_steps", "rule", "lookahead_steps", "exact")
_UNSET: Any = object()  # None is a radius too: that of no limit.
RELATIVE_RADIUS = 0.2
PLAYERS = "ascent", "random"
NEEDS_RADIUS = "rule and ascent_rate act only in a Euclidean ball. Give a radius too, such as 3.0."

Player = Callable[..., PyTree]
"""A player 1 of one's own: `(cost, params, x, targets, key) → Δx`."""


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass(frozen=True, kw_only=True)
class Game:
    """The hyper-parameters of the game: a pytree whose leaves are the real-valued ones.

    Player 1 perturbs the inputs and player 2 moves the weights (Raghavan & Balaprakash 2021):

        min over θ  max over Δx in Ω_x  of  H(Δx, θ)

    By default Ω_x is in the data's own units. With Σ the covariance of the batch's inputs given
    their targets, and g an example's gradient, player 1 moves it by

        Δx = r·Σg/√(gᵀΣg),  the worst point of the ellipsoid ΔxᵀΣ⁺Δx ≤ r²

    With a `radius`, Ω_x is the Euclidean ball ‖Δx‖ ≤ r, in which player 1 steps by its `rule`.

    Attributes:
        beta: β, the weight of J in H, from 0 to 1.
        player: player 1. "ascent" is the above. "random" is its control, which needs no gradient:
            Δx = r·Σ^½·z with z standard normal, or a random point on the ball's surface. A function
            `(cost, params, x, targets, key) → Δx` is held to the `bounds`, and to a `radius` if one
            is given. It also gets `relative_radius` and `mask`, if it has arguments of those names.
        ascent_steps: ζ_x, the ascent's moves in one step. 0 switches any player 1 off.
        relative_radius: r of the ellipsoid, in standard deviations: 0.2 unless a `radius` is
            given in its place. An array gives each example its own.
        radius: r of the ball, in the units of x, or None for no limit. An array gives each example
            its own.
        ascent_rate: α, player 1's step size in the ball, or an optax schedule of the number of
            steps played. A schedule is static under `jit`, so each new one compiles anew.
        rule: player 1's rule in the ball, as in `player1_step`.
        lookahead_steps: ζ, the plain gradient steps from θ to θ^ζ. 0 drops the forgetting term.
        lookahead_rate: their learning rate. The forgetting term is about −ζ·rate·‖∇J‖², so a large
            one rewards steep gradients and wrecks training. By default it is 0.001, and the term is
            scaled down wherever it would change ∇J by more than a tenth.
        exact: whether player 2 differentiates through the look-ahead. If not, θ^ζ − θ counts as a
            constant. H's value is the same.
        bounds: `(low, high)`, the range of x + Δx as in `saddle_step`, or None for any value.

    Examples:
        >>> import bcl_jax, jax
        >>> jax.tree.leaves(bcl_jax.Game(radius=0.5, bounds=(0.0, 1.0)))
        [1.0, 0.1, 0.5, 0.0, 1.0]
    """

    beta: chex.Numeric = 1.0
    player: str | Player = "ascent"
    ascent_steps: int = 1
    ascent_rate: optax.ScalarOrSchedule = 0.1
    radius: chex.Numeric | None = _UNSET
    relative_radius: chex.Numeric | None = _UNSET
    rule: str = "paper"
    lookahead_steps: int = 1
    lookahead_rate: chex.Numeric | None = None
    exact: bool = False
    bounds: Bounds | None = None

    def __post_init__(self) -> None:
        radius, relative = self.radius, self.relative_radius
        if radius is _UNSET:
            radius = None
            if relative is _UNSET or relative is None:
                relative = RELATIVE_RADIUS
                if self.rule != Game.rule or self.ascent_rate is not Game.ascent_rate:
                    raise UserError(NEEDS_RADIUS)
        # `dataclasses.replace(game, radius=...)` brings the default along, as this very object.
        elif relative is _UNSET or (radius is not None and relative is RELATIVE_RADIUS):
            relative = None
        if radius is not None and relative is not None:
            raise UserError("Give radius or relative_radius, and set the other to None.")
        vars(self).update(radius=radius, relative_radius=relative)
        check_range("beta", self.beta, 0, 1)
        check_count("lookahead_steps", self.lookahead_steps, 0)
        check_range("lookahead_rate", self.lookahead_rate)
        if not callable(self.player) and self.player not in PLAYERS:
            own = "Give your own as a function, or in a config as path.py:name."
            raise UserError(f"{unknown('player', self.player, PLAYERS)} {own}")
        check_count("ascent_steps", self.ascent_steps, 0)
        check_range("ascent_rate", self.ascent_rate)
        check_range("radius", self.radius)
        check_range("relative_radius", self.relative_radius)
        check_choice("rule", self.rule, RULES)
        check_bounds(self.bounds)

    def tree_flatten(self) -> tuple[list[PyTree], tuple[object, ...]]:
        """For JAX: the real-valued hyper-parameters as leaves, and the static ones."""
        real = {name: getattr(self, name) for name in _REAL}
        # A function cannot be traced. A callable pytree, such as `jax.tree_util.Partial`, can.
        is_function = callable(self.ascent_rate) and jax.tree_util.all_leaves([self.ascent_rate])
        schedule = self.ascent_rate if is_function else None
        if is_function:
            real["ascent_rate"] = None
        return list(real.values()), (schedule, *(getattr(self, name) for name in _STATIC))

    @classmethod
    def tree_unflatten(cls, static: tuple[object, ...], real: list[PyTree]) -> "Game":
        """For JAX: the inverse of `tree_flatten`."""
        # This skips the checks, since JAX also builds trees of gradients and of placeholders.
        game, (schedule, *others) = object.__new__(cls), static
        vars(game).update(zip(_STATIC + _REAL, (*others, *real), strict=True))
        if schedule is not None:
            vars(game)["ascent_rate"] = schedule
        return game


GAME_FIELDS = tuple(field.name for field in dataclasses.fields(Game))


def with_fields(game: Game, **fields: Any) -> Game:
    """A copy of `game` with these fields, as the keywords of `bcl` and the config keys give them.

    A radius of either kind replaces the game's. If `fields` has both, the relative one counts.
    """
    for name in fields:
        check_choice("setting", name, GAME_FIELDS)
    relative = fields.get("relative_radius", game.relative_radius)
    if relative is not None and "radius" not in fields and fields.keys() & {"rule", "ascent_rate"}:
        raise UserError(NEEDS_RADIUS)
    if fields.get("relative_radius") is not None:
        fields["radius"] = None
    elif "radius" in fields:
        fields["relative_radius"] = None
    else:
        fields.pop("relative_radius", None)
    return dataclasses.replace(game, **fields)
