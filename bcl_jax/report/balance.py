"""What the balance check found, as text, a figure and JSON."""

import os

import jax

from bcl_jax.common.files import plain_numbers, user_path, write_json
from bcl_jax.game.balance import Balance
from bcl_jax.report.plotting import Figure, line_style, render, save

FORMAT = 1


def balance_text(balance: Balance) -> str:
    """What a balance check found, in sentences."""
    h, pushed, unpushed = balance.h, balance.pushed, balance.unpushed

    def gain(value: float) -> str:
        return f"{value:.3g}" + (f" ({value / abs(h):.1%} of H)" if h else "")

    verdict = "is" if balance.is_saddle else "is not"
    return "\n".join(
        [
            f"H is {h:.4g}.",
            f"Player 1 alone raises it by {gain(balance.player1_gain)}.",
            f"Player 2 alone lowers it by {gain(balance.player2_gain)}.",
            f"So this {verdict} a saddle point, to within {balance.tolerance:.1%} of H.",
            f"After a push H is {pushed.h[0]:.4g}. In {len(pushed.h) - 1} rounds it goes to "
            f"{pushed.h[-1]:.4g}, and without the push to {unpushed.h[-1]:.4g}.",
            f"The two plays' weights end {balance.gap[-1]:.3g} pushes apart, and without the push "
            f"{unpushed.distance[-1]:.3g} pushes from the point.",
        ]
    )


def _draw(balance: Balance, figure: Figure) -> str:
    figure.set_figheight(4.6)
    plane, h, distance = figure.subplots(3, height_ratios=[2, 1, 1])
    filled = plane.contourf(*balance.plane, levels=12)
    plane.plot(0, 0, "o", color="white", markeredgecolor="black", markersize=6)
    plane.set(xlabel="Player 1's move (radii)", ylabel="Player 2's move")
    verdict = "a saddle point" if balance.is_saddle else "not a saddle point"
    box = {"facecolor": "white", "edgecolor": "none", "alpha": 0.85, "pad": 1.5}
    plane.annotate(verdict, (0, 0), (0, 8), textcoords="offset points", ha="center", bbox=box)
    figure.colorbar(filled, ax=plane, label="H")
    for index, (name, play) in enumerate(
        [("pushed", balance.pushed), ("not pushed", balance.unpushed)]
    ):
        h.plot(play.h, label=name, **line_style(index, marked=False))
        distance.plot(play.distance, **line_style(index, marked=False))
    h.axhline(balance.h, color="0.6", linewidth=0.6, zorder=0, label="at the point")
    h.set_ylabel("H")
    h.tick_params(labelbottom=False)
    h.legend()
    distance.plot(balance.gap, label="between the two", **line_style(2, marked=False))
    distance.set(xlabel="Rounds of play", ylabel="Distance of θ\n(pushes)")
    distance.legend()
    return verdict


def write_balance(balance: Balance, out: str | os.PathLike[str], *, about: object = None) -> None:
    """Writes what a balance check found: balance.pdf, balance.png and balance.json.

    Args:
        balance: from `check_balance` or `check_run_balance`.
        out: the folder, which is made if it is missing.
        about: any JSON value to keep in balance.json, such as which run was checked.

    Examples:
        >>> import bcl_jax, jax.numpy as jnp, os, tempfile
        >>> cost = lambda w, x: jnp.mean((x * w - 1) ** 2)
        >>> game = bcl_jax.Game(radius=0.1, lookahead_steps=0)
        >>> balance = bcl_jax.check_balance(cost, 0.5, jnp.ones(2), game=game, steps=3)
        >>> with tempfile.TemporaryDirectory() as out:
        ...     bcl_jax.write_balance(balance, out)
        ...     sorted(os.listdir(out))
        ['balance.json', 'balance.pdf', 'balance.png']
    """
    folder = user_path(out, "the figure's folder")
    parts = {name: getattr(balance, name)._asdict() for name in ("plane", "pushed", "unpushed")}
    plain = jax.tree.map(plain_numbers, balance._asdict() | parts)
    heading = {"format": FORMAT, "about": about, "is_saddle": balance.is_saddle}
    write_json(folder / "balance.json", heading | plain)
    save(render("balance", lambda figure: _draw(balance, figure)), folder)
