"""A new method: replay, tested with a running average of its weights.

python examples/own_method.py
bcl-jax run --config smnist_icl:examples/own_method.py:averaged_replay,quick
"""

from typing import Any, NamedTuple

import jax
import optax

import bcl_jax as bj


class Memory(NamedTuple):
    examples: bj.Reservoir
    average: bj.Weights


def averaged_replay(
    problem: bj.Problem,
    optimizer: optax.GradientTransformation,
    *,
    memory_size: int = 500,
    rate: float = 0.1,
) -> bj.Learner:
    def step(
        train: bj.TrainState, memory: Memory, batch: bj.Batch, clock: bj.Clock, key: jax.Array
    ) -> tuple[bj.TrainState, dict]:
        draw_key, key = jax.random.split(key)
        both = batch.join(memory.examples.sample(draw_key, batch))
        return bj.minimize(
            lambda w: problem.loss(*w, both, clock.task, key), train, optimizer, clock
        )

    def remember(
        state: Any, batch: bj.Batch, key: jax.Array, loss: jax.Array, _: None, clock: bj.Clock
    ) -> Memory:
        (params, stats), (examples, average) = state.train.weights, state.memory
        params = optax.incremental_update(params, average.params, rate)
        new = batch._replace(weight=batch.weight * (clock.epoch == 0))  # Each is stored once.
        return Memory(examples.add(new, key, after=loss), bj.Weights(params, stats))

    policy = bj.MemoryPolicy(
        init=lambda weights: Memory(bj.Reservoir.empty(problem, memory_size), weights),
        after_batch=remember,
    )
    learner = bj.replay_learner(problem, optimizer, step, policy)
    return learner._replace(weights=lambda state: state.memory.average)


if __name__ == "__main__":
    stream = bj.split_stream(bj.load_dataset("mnist_sample"), tasks=5)
    trained = bj.Recipe(method=averaged_replay).fit(stream)
    print(f"Accuracy: {bj.average_accuracy(trained.scores):.3f}")
