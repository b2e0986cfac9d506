"""Takes the examples of dropped classes out of a state's replay buffers."""

from typing import Any

import jax
import jax.numpy as jnp

from bcl_jax.common.pytrees import PyTree
from bcl_jax.data.tasks import Batch
from bcl_jax.learning.memory import BalancedReservoir, Reservoir, TaskMemory, rows
from bcl_jax.learning.scenario import Scenario


def kept_rows(scenario: Scenario, examples: Batch) -> jax.Array:
    """Whether each row is a stored example of a class that is not dropped."""
    is_class = ~jnp.asarray(scenario.regressions)[examples.task]
    dropped = is_class & ~jnp.asarray(scenario.live)[scenario.units(examples)]
    return (examples.weight > 0) & ~dropped


def compacted(kept: jax.Array, examples: Batch, extras: PyTree) -> tuple[Batch, PyTree]:
    """The `kept` rows in order. Copies of weight 0 overwrite the rest, so that no other remains."""
    places, count = jnp.arange(len(kept)), kept.sum()
    order = jnp.argsort(~kept, stable=True)[places % jnp.maximum(count, 1)]
    examples, extras = jax.tree.map(
        lambda leaf: jnp.where(count > 0, leaf, 0), rows((examples, extras), order)
    )
    return examples._replace(weight=(places < count).astype(jnp.float32)), extras


def _without_dropped(scenario: Scenario, memory: Any) -> Any:
    match memory:
        case TaskMemory(examples, counts):
            kept = kept_rows(scenario, examples)
            owners = jnp.searchsorted(counts.cumsum(), jnp.arange(len(kept)), side="right")
            counts = jnp.zeros_like(counts).at[owners].add(kept.astype(counts.dtype), mode="drop")
            return TaskMemory(compacted(kept, examples, None)[0], counts)
        case Reservoir(Batch() as examples, extras, offered):
            # The copies are replayed until they are replaced. Free places would go to the next
            # examples alone, and the past would lose its share of the buffer.
            kept = kept_rows(scenario, examples)
            share = kept.sum() / jnp.maximum(examples.weight.sum(), 1)
            offered = jnp.round(share * offered.astype(float)).astype(offered.dtype)
            return Reservoir(*compacted(kept, examples, extras), offered)
        case BalancedReservoir(store, classes, offered):
            kept = kept_rows(scenario, store.examples)
            examples, (extras, classes) = compacted(kept, store.examples, (store.extras, classes))
            offered = jnp.where(scenario.live & kept.any(), offered, 0)
            store = Reservoir(examples, extras, offered.sum())
            return BalancedReservoir(store, jnp.where(examples.weight > 0, classes, -1), offered)
    return memory


def without_dropped(scenario: Scenario, state: PyTree) -> PyTree:
    """`state`, with no example of a dropped class in any of its built-in buffers."""
    return jax.tree.map(
        lambda node: _without_dropped(scenario, node),
        state,
        is_leaf=lambda node: isinstance(node, TaskMemory | Reservoir | BalancedReservoir),
    )
