"""A new method: replay, tested with a running average of its weights.

python examples/own_method.py
bcl-jax run --config smnist_icl:examples/own_method.py:averaged_replay,quick
"""

from typing import NamedTuple

import jax
import optax

import bcl_jax as bj


class State(NamedTuple):
    train: bj.TrainState
    average: bj.Weights
    memory: bj.Reservoir


def averaged_replay(
    problem: bj.Problem,
    optimizer: optax.GradientTransformation,
    *,
    memory_size: int = 500,
    rate: float = 0.1,
) -> bj.Learner:
    def init(key: jax.Array) -> State:
        train = bj.start_training(problem.init(key), optimizer)
        return State(train, train.weights, bj.Reservoir.empty(problem, memory_size))

    def update(
        state: State, batch: bj.Batch, clock: bj.Clock, key: jax.Array
    ) -> tuple[State, dict]:
        draw_key, store_key, key = jax.random.split(key, 3)
        joined = batch.join(state.memory.sample(draw_key, batch))
        (loss, stats), gradient = problem.gradient(state.train.weights, joined, clock.task, key)
        train = bj.descend(state.train, gradient, stats, optimizer, clock)
        params = optax.incremental_update(train.weights.params, state.average.params, rate)
        memory = state.memory.add(batch, store_key, after=loss)
        return State(train, bj.Weights(params, stats), memory), {"loss": loss}

    return bj.Learner(problem, init, update, weights=lambda state: state.average)


if __name__ == "__main__":
    stream = bj.split_stream(bj.load_dataset("mnist_sample"), tasks=5)
    trained = bj.Recipe(method=averaged_replay, batch_size=32).fit(stream)
    print(f"Accuracy: {bj.average_accuracy(trained.scores):.3f}")
