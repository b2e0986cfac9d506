"""The cost H over which the players play: the task weights γ, its terms and its gradients."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import chex
import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import UserError, check_choice, check_range
from bcl_jax.common.pytrees import PyTree
from bcl_jax.game.perturbation import check_movable, floats, perturb, with_floats, with_zeros
from bcl_jax.game.settings import Game, with_fields

LOOKAHEAD_RATE, LOOKAHEAD_LIMIT = 0.001, 0.1

Cost = Callable[[PyTree, PyTree], jax.Array]
"""J: a scalar function of the weights θ and the inputs x."""

T = TypeVar("T")


class Terms(NamedTuple):
    """The three terms of H (Raghavan & Balaprakash 2021, Eq. 7), from `hamiltonian_terms`.

    Attributes:
        cost: β·J(θ; x).
        forgetting: J(θ^ζ; x) − J(θ; x), the change in J from the look-ahead.
        generalization: J(θ; x + Δx) − J(θ; x), the change in J from player 1's perturbation.
    """

    cost: jax.Array
    forgetting: jax.Array
    generalization: jax.Array


def repeat(step: Callable[[T], T], value: T, times: int) -> T:
    """Applies `step` `times` times, in a loop unless that is at most once."""
    if times > 1:
        return jax.lax.fori_loop(0, times, lambda _, value: step(value), value)
    return step(value) if times == 1 else value


def cost_of_floats(cost: Cost, x: PyTree) -> Cost:
    """J as a function of θ and `floats(x)`, which `jax.grad` can differentiate in both."""
    return lambda params, values: cost(params, with_floats(x, values))


def _rate(game: Game) -> chex.Numeric:
    return LOOKAHEAD_RATE if game.lookahead_rate is None else game.lookahead_rate


def _look_ahead(cost: Cost, params: PyTree, x: PyTree, steps: int, rate: chex.Numeric) -> PyTree:
    """θ^ζ: the weights after ζ plain gradient steps on J(·; x)."""
    return repeat(lambda p: optax.tree.add_scale(p, -rate, jax.grad(cost)(p, x)), params, steps)


def _gradient_ahead(cost: Cost, params: PyTree, x: PyTree, clean: PyTree, game: Game) -> PyTree:
    """∇J(θ^ζ; x), given ∇J(θ; x) as `clean`."""
    steps, rate = game.lookahead_steps, _rate(game)
    if steps == 0:
        return clean
    if game.exact:
        return jax.grad(lambda p: cost(_look_ahead(cost, p, x, steps, rate), x))(params)
    first = optax.tree.add_scale(params, -rate, clean)
    return jax.grad(cost)(_look_ahead(cost, first, x, steps - 1, rate), x)


def _is_limited(game: Game) -> bool:
    return game.lookahead_steps > 0 and game.lookahead_rate is None


def _share(clean: PyTree, perturbed: PyTree, change: PyTree, game: Game) -> jax.Array:
    """The factor that holds the forgetting term's gradient, `change`, to a tenth of ‖∇J‖.

    That gradient is about −ζ·rate·∇²J·∇J, so where J is sharp it would turn the update uphill.
    The term rewards a steep J(θ; x), which only J(θ; x + Δx) holds down. A player other than
    the ascent may fail to, so its factor is 0 where the clean gradient is over twice the perturbed.
    """
    slope, size = optax.tree.norm(clean), optax.tree.norm(change)
    most = LOOKAHEAD_LIMIT * slope
    if game.player != "ascent":
        most = jnp.where(slope > 2 * optax.tree.norm(perturbed), 0, most)
    return jax.lax.stop_gradient(jnp.where(size > most, most, 1) / jnp.where(size > most, size, 1))


def hamiltonian_terms(
    cost: Cost, params: PyTree, x: PyTree, delta_x: PyTree, game: Game = Game(), **fields: Any
) -> Terms:
    """The three terms whose sum is `hamiltonian` (Raghavan & Balaprakash 2021, Eq. 7).

        cost            β·J(θ; x)
        forgetting      J(θ^ζ; x) − J(θ; x)
        generalization  J(θ; x + Δx) − J(θ; x)

    They are computed at the highest matmul precision, since two of them are small differences.

    Args:
        cost: J, any scalar function `cost(params, x)` of two pytrees.
        params: θ.
        x: the inputs. Its integer, boolean and PRNG key leaves reach the cost unmoved.
        delta_x: Δx, shaped like `x`, or None for 0.
        game: β and the look-ahead.
        **fields: any field of `Game`, in place of that in `game`.

    Returns:
        The three scalars.

    Examples:
        >>> import bcl_jax
        >>> cost, game = lambda w, x: (w * x) ** 2, bcl_jax.Game(lookahead_rate=0.25)
        >>> [float(term) for term in bcl_jax.hamiltonian_terms(cost, 1.0, 1.0, 1.0, game)]
        [1.0, -0.75, 3.0]
    """
    game = with_fields(game, **fields)
    # The terms are small differences, which a TPU's default bfloat16 matmuls would round away.
    with jax.default_matmul_precision("highest"):
        clean = cost(params, x)
        chex.assert_rank(clean, 0)
        ahead = _look_ahead(cost, params, x, game.lookahead_steps, _rate(game))
        if not game.exact:
            ahead = jax.tree.map(lambda a, p: p + jax.lax.stop_gradient(a - p), ahead, params)
        forgetting = cost(ahead, x) - clean
        if _is_limited(game):
            gradient, perturbed = (jax.grad(cost)(params, own) for own in (x, perturb(x, delta_x)))
            change = optax.tree.sub(_gradient_ahead(cost, params, x, gradient, game), gradient)
            forgetting *= _share(gradient, perturbed, change, game)
        return Terms(game.beta * clean, forgetting, cost(params, perturb(x, delta_x)) - clean)


def hamiltonian(
    cost: Cost, params: PyTree, x: PyTree, delta_x: PyTree, game: Game = Game(), **fields: Any
) -> jax.Array:
    """The cost that player 1 raises through Δx and player 2 lowers through θ.

        H(Δx, θ) = β·J(θ; x) + [J(θ^ζ; x) − J(θ; x)] + [J(θ; x + Δx) − J(θ; x)]

    This is Proposition 2, Eq. 7 of Raghavan & Balaprakash 2021 (supplement). −H estimates the
    change that a new task makes to the optimal cost (Proposition 1). As for any function,
    `jax.grad` in a Δx with integer leaves needs `allow_int=True`; `delta_x_gradient` does not.

    Args:
        cost: J, any scalar function `cost(params, x)` of two pytrees.
        params: θ.
        x: the inputs. Its integer, boolean and PRNG key leaves reach the cost unmoved.
        delta_x: Δx, shaped like `x`, or None for 0.
        game: β and the look-ahead.
        **fields: any field of `Game`, in place of that in `game`.

    Returns:
        H, a scalar.

    Examples:
        >>> import bcl_jax
        >>> cost, game = lambda w, x: (w * x) ** 2, bcl_jax.Game(lookahead_rate=0.25)
        >>> float(bcl_jax.hamiltonian(cost, 1.0, 1.0, 1.0, game))
        3.25
    """
    terms = hamiltonian_terms(cost, params, x, delta_x, game, **fields)
    return terms.cost + terms.forgetting + terms.generalization


def delta_x_gradient(
    cost: Cost, params: PyTree, x: PyTree, delta_x: PyTree, game: Game = Game()
) -> PyTree:
    """Player 1's gradient (Raghavan & Balaprakash 2021, Eq. 14).

        ∇_Δx H = ∇_x J(θ; x + Δx)

    Args:
        cost: J, any scalar function `cost(params, x)` of two pytrees.
        params: θ.
        x: the inputs. Its integer, boolean and PRNG key leaves reach the cost unmoved.
        delta_x: Δx, shaped like `x`, or None for 0.
        game: changes nothing, since no setting enters this term. H's functions all take one.

    Returns:
        The gradient, shaped like `x`. A leaf that is not a float has zeros of its own dtype.

    Raises:
        UserError: if `x` has no float leaf.

    Examples:
        >>> import bcl_jax
        >>> cost = lambda w, x: (w * x) ** 2
        >>> float(bcl_jax.delta_x_gradient(cost, 1.0, 1.0, 0.5))
        3.0
    """
    moved = perturb(x, delta_x)
    check_movable("x", moved)
    return with_zeros(
        moved, jax.grad(cost_of_floats(cost, moved), argnums=1)(params, floats(moved))
    )


def params_gradient(
    cost: Cost,
    params: PyTree,
    x: PyTree,
    delta_x: PyTree,
    game: Game = Game(),
    *,
    clean_gradient: PyTree | None = None,
    **fields: Any,
) -> PyTree:
    """Player 2's gradient (Raghavan & Balaprakash 2021, Eq. 20).

        ∇_θ H = (β − 2)·∇J(θ; x) + ∇J(θ^ζ; x) + ∇J(θ; x + Δx)

    This equals `jax.grad` of `hamiltonian`, in fewer passes.

    Args:
        cost: J, any scalar function `cost(params, x)` of two pytrees.
        params: θ.
        x: the inputs. Its integer, boolean and PRNG key leaves reach the cost unmoved.
        delta_x: Δx, shaped like `x`, or None for 0.
        game: β and the look-ahead.
        clean_gradient: ∇J(θ; x), if it is known already. This saves a pass.
        **fields: any field of `Game`, in place of that in `game`.

    Returns:
        The gradient, shaped like `params`.

    Examples:
        >>> import bcl_jax
        >>> cost, game = lambda w, x: (w * x) ** 2, bcl_jax.Game(lookahead_rate=0.25)
        >>> float(bcl_jax.params_gradient(cost, 1.0, 1.0, 1.0, game))
        7.0
    """
    game, gradient = with_fields(game, **fields), jax.grad(cost)
    clean = gradient(params, x) if clean_gradient is None else clean_gradient
    perturbed = clean if delta_x is None else gradient(params, perturb(x, delta_x))
    return gradient_of_h(cost, params, x, clean, perturbed, game)


def gradient_of_h(
    cost: Cost, params: PyTree, x: PyTree, clean: PyTree, perturbed: PyTree, game: Game
) -> PyTree:
    """`params_gradient`, from the gradients ∇J(θ; x) and ∇J(θ; x + Δx)."""
    if game.lookahead_steps == 0 and isinstance(game.beta, int | float) and game.beta == 1:
        return perturbed  # The clean gradients cancel, and the compiler then drops their matmuls.
    ahead = _gradient_ahead(cost, params, x, clean, game)
    if _is_limited(game):
        change = optax.tree.sub(ahead, clean)
        ahead = optax.tree.add_scale(clean, _share(clean, perturbed, change, game), change)
    return optax.tree.add_scale(optax.tree.add(ahead, perturbed), game.beta - 2, clean)


Gamma = str | Sequence[float] | jax.Array | Callable[[jax.Array, jax.Array], jax.Array]


def task_weights(
    gamma: Gamma, task: chex.Numeric, tasks: int, *, discount: chex.Numeric = 0.9
) -> jax.Array:
    """The weight γ_τ of each task in the cost J = Σ γ_τ ℓ_τ.

    With k = task + 1 tasks seen, the named rules give:

        "equal"      1/k each
        "half"       ½ for the new task, and ½ shared by the earlier ones
        "discount"   proportional to discount^(task − τ)

    These sum to 1, since weights of 1 make J diverge as tasks accumulate and summable ones do not
    (Raghavan & Balaprakash 2021, Lemma 1 and Corollary 1).

    Args:
        gamma: the name of a rule. A vector with one weight per task, or a function
            `(τ, task) → γ_τ` of an array of indices, is taken as it is.
        task: the task being learned, counted from 0. It may be traced.
        tasks: the number of tasks.
        discount: the factor of the rule "discount", from 0 to 1.

    Returns:
        One weight per task. Tasks not yet seen always weigh 0.

    Examples:
        >>> import bcl_jax
        >>> bcl_jax.task_weights("half", task=2, tasks=4).tolist()
        [0.25, 0.25, 0.5, 0.0]
    """
    check_range("discount", discount, 0, 1)
    check_range("task", task, 0, tasks - 1)
    tau = jnp.arange(tasks)
    age = jnp.maximum(task - tau, 0).astype(float)
    if isinstance(gamma, str):
        rules = {
            "equal": jnp.ones(tasks),
            "half": jnp.where(age == 0, jnp.maximum(age[0], 1), 1),
            "discount": discount**age,
        }
        check_choice("gamma", gamma, rules)
        weights = jnp.where(tau <= task, rules[gamma], 0)
        return weights / weights.sum()
    check_range("gamma", gamma)
    weights = jnp.asarray(gamma(tau, jnp.asarray(task)) if callable(gamma) else gamma, float)
    if weights.shape != (tasks,):
        raise UserError(f"gamma must give {tasks} weights, one per task, not {weights.shape}.")
    return jnp.where(tau <= task, weights, 0)
