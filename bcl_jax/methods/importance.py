"""How much each weight matters to a task. The network runs in inference mode throughout."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from bcl_jax.common.errors import check_choice, check_count
from bcl_jax.common.pytrees import PyTree
from bcl_jax.data.tasks import Batch, Task, shuffled
from bcl_jax.learning.losses import logit_distance
from bcl_jax.learning.problem import Problem
from bcl_jax.learning.scenario import cross_entropy, masked
from bcl_jax.models.mlp import MLP, tap_dense_layers
from bcl_jax.models.network import Weights

FISHER_FORMS = ("per_example", "batch")
FISHER_LABELS = ("argmax", "true", "sampled")

_Losses = Callable[[PyTree, Batch, jax.Array], jax.Array]


def _mean_over_batches(
    problem: Problem,
    term: Callable[[Batch, jax.Array], PyTree],
    like: PyTree,
    task: Task,
    key: jax.Array,
    size: int,
) -> tuple[PyTree, jax.Array]:
    """The mean of `term(batch, positions)` over the task's shuffled batches, and their number."""
    check_count("batch_size", size)
    order = shuffled(key, task.size, len(task.rows) + size)
    batches = -(-task.size // size)

    def add(index: jax.Array, total: PyTree) -> PyTree:
        positions = jax.lax.dynamic_slice_in_dim(order, index * size, size)
        batch = task.take(positions)
        batch = batch._replace(x=problem.augmented(batch.x, jax.random.fold_in(key, index)))
        return optax.tree.add(total, term(batch, positions))

    total = jax.lax.fori_loop(0, batches, add, optax.tree.zeros_like(like))
    return optax.tree.scale(1 / batches.astype(jnp.float32), total), batches


def _squares(losses: _Losses, params: PyTree, batch: Batch, keys: jax.Array) -> PyTree:
    """The sum of the examples' squared gradients, for any network."""

    def loss(params: PyTree, *example: PyTree) -> jax.Array:
        return losses(params, *jax.tree.map(lambda leaf: leaf[None], example))[0]

    gradients = jax.vmap(jax.grad(loss), (None, 0, 0))(params, batch, keys)
    return jax.tree.map(lambda g: jnp.square(g).sum(axis=0), gradients)


def _mlp_squares(losses: _Losses, params: PyTree, batch: Batch, keys: jax.Array) -> PyTree:
    """`_squares` of an MLP in one pass: an example's gradient is δ·aᵀ, so they sum to (δ²)ᵀ·a²."""

    def total(offsets: PyTree) -> tuple[jax.Array, PyTree]:
        with tap_dense_layers(offsets) as inputs:
            return losses(params, batch, keys).sum(), inputs

    zeros = {
        name: jnp.zeros((len(keys), len(p["bias"])), p["bias"].dtype) for name, p in params.items()
    }
    errors, inputs = jax.tree.map(jnp.square, jax.grad(total, has_aux=True)(zeros))
    return {
        name: {"kernel": e.T @ inputs[name], "bias": e.sum(axis=0)} for name, e in errors.items()
    }


def fisher(
    problem: Problem,
    weights: Weights,
    task: Task,
    key: jax.Array,
    *,
    form: str = "per_example",
    labels: str = "argmax",
    batch_size: int = 128,
) -> PyTree:
    """An estimate of the Fisher information's diagonal on a task's examples.

        F = (1/n) Σ_b |b|·g_b²

    g_b is the gradient of the mean loss of b, one of n shuffled batches. The defaults
    are those behind the figures of Hsu et al. 2018 (arXiv:1810.12488).

    Args:
        problem: the network, which runs in inference mode, and its scenario.
        weights: the weights at which the gradients are taken.
        task: the examples, with their head or class mask.
        key: for the shuffle and for sampled labels.
        form: "per_example" has |b| = 1, and "batch" has |b| = `batch_size`.
        labels: "argmax" takes the network's own predictions. "true" gives the empirical Fisher.
            "sampled" draws from the network's softmax, which estimates the true Fisher.
            A regression has no gradient at its own prediction, so both "argmax" and "sampled"
            add noise from N(0, 1) to it.
        batch_size: with "per_example", only how many examples are worked on at once.

    Returns:
        F, shaped like `weights.params`.

    Examples:
        Two equally likely classes give each bias the gradient ±½, whatever the label.

        >>> import functools, bcl_jax, jax, numpy as np
        >>> data = [-1.0, 1.0], [0, 1]
        >>> stream = bcl_jax.task_stream([(data, data)])
        >>> problem = bcl_jax.Recipe(bcl_jax.MLP(2, depth=0)).problem(stream)
        >>> params = {"head": {"kernel": np.zeros((2, 1)), "bias": np.zeros(2)}}
        >>> estimate = jax.jit(functools.partial(bcl_jax.fisher, problem, labels="true"))
        >>> f = estimate(bcl_jax.Weights(params, {}), next(iter(stream)), jax.random.key(0))
        >>> f["head"]["bias"].tolist()
        [0.25, 0.25]
    """
    check_choice("Fisher form", form, FISHER_FORMS)
    check_choice("Fisher labels", labels, FISHER_LABELS)
    scenario, (order_key, label_key) = problem.scenario, jax.random.split(key)

    def losses(params: PyTree, batch: Batch, keys: jax.Array) -> jax.Array:
        outputs = problem.predict(Weights(params, weights.stats), problem.inputs(batch.x))
        if labels == "true":
            return batch.weight * scenario.losses(outputs, batch, task.index)
        mask = scenario.mask(batch.task, task.index)
        logits = masked(outputs, mask)
        if labels == "sampled":
            units = jax.vmap(jax.random.categorical)(keys, logits)
        else:
            units = logits.argmax(axis=1)

        def squared_errors() -> jax.Array:
            noise = jax.vmap(lambda key: jax.random.normal(key, (scenario.outputs,)))(keys)
            return logit_distance(outputs, outputs + noise, mask)

        return batch.weight * scenario.either(batch, cross_entropy(logits, units), squared_errors)

    def term(batch: Batch, positions: jax.Array) -> PyTree:
        keys = jax.vmap(jax.random.fold_in, (None, 0))(label_key, positions)
        if form == "per_example":
            whole_mlp = type(problem.model) is MLP and problem.trainable is None
            squares = _mlp_squares if whole_mlp else _squares
            return squares(losses, weights.params, batch, keys)
        summed = jax.grad(lambda params: losses(params, batch, keys).sum())(weights.params)
        return jax.tree.map(lambda g: g**2 / batch.weight.sum(), summed)

    mean, batches = _mean_over_batches(problem, term, weights.params, task, order_key, batch_size)
    return optax.tree.scale(batches / task.size, mean) if form == "per_example" else mean


def mas_importance(
    problem: Problem, weights: Weights, task: Task, key: jax.Array, *, batch_size: int = 128
) -> PyTree:
    """How sensitive the logits are to each weight: the importance of MAS (Aljundi et al. 2018).

        Ω = (1/n) Σ_b |∇_θ q_b|

    q_b is the mean square of the active logits over b, one of n shuffled batches. The absolute
    value comes after that mean, as Hsu et al. 2018 compute it. Taking it per example gives larger
    values, which need another λ.

    Args:
        problem: the network, which runs in inference mode, and its scenario.
        weights: the weights at which the gradients are taken.
        task: the examples, with their head or class mask. Their labels are not used.
        key: for the shuffle.
        batch_size: the examples in each b.

    Returns:
        Ω, shaped like `weights.params`.

    Examples:
        >>> import functools, bcl_jax, jax, numpy as np
        >>> data = [-1.0, 1.0], [0, 1]
        >>> stream = bcl_jax.task_stream([(data, data)])
        >>> problem = bcl_jax.Recipe(bcl_jax.MLP(2, depth=0)).problem(stream)
        >>> params = {"head": {"kernel": np.zeros((2, 1)), "bias": np.array([1.0, -3.0])}}
        >>> estimate = jax.jit(functools.partial(bcl_jax.mas_importance, problem))
        >>> omega = estimate(bcl_jax.Weights(params, {}), next(iter(stream)), jax.random.key(0))
        >>> omega["head"]["bias"].tolist()
        [1.0, 3.0]
    """

    def energy(params: PyTree, batch: Batch) -> jax.Array:
        logits = problem.predict(Weights(params, weights.stats), problem.inputs(batch.x))
        active = problem.scenario.mask(batch.task, task.index)
        return batch.mean(jnp.mean(logits**2, axis=1, where=active))

    def term(batch: Batch, positions: jax.Array) -> PyTree:
        return jax.tree.map(jnp.abs, jax.grad(energy)(weights.params, batch))

    return _mean_over_batches(problem, term, weights.params, task, key, batch_size)[0]
