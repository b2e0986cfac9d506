import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import toys

import bcl_jax as bj
from bcl_jax.common.seeds import seed_key
from bcl_jax.training import held_out, run_batch


def spy(problem, rows):
    """A learner that counts how often it sees each row of a tagged stream, and in which step."""

    def update(state, batch, clock, key):
        tags = batch.x[:, 0].astype(int)
        seen = state["seen"].at[clock.step, tags].add(batch.weight)
        return state | {"seen": seen, "steps": clock.steps}, {
            "loss": jnp.float32(0),
            "step": clock.step,
        }

    def init(key):
        return {"seen": jnp.zeros((6, rows)), "steps": jnp.int32(0), "weights": problem.init(key)}

    return bj.Learner(problem, init, update, lambda state: state["weights"])


def test_each_epoch_is_a_new_shuffle_that_keeps_its_short_last_batch():
    stream = toys.tagged([3, 20])
    problem = toys.problem_for(stream)
    outcome = bj.train(spy(problem, 23), stream, epochs=2, batch_size=8)
    seen = np.asarray(outcome.state["seen"][0])
    np.testing.assert_array_equal(seen[:2, :3], 1)
    first, second = seen[:, 3:].reshape(2, 3, 20)
    for epoch in (first, second):
        assert epoch.sum(1).tolist() == [8, 8, 4]
        np.testing.assert_array_equal(epoch.sum(0), 1)
    assert (first != second).any()
    assert (outcome.updates, outcome.state["steps"][0]) == (2 + 6, 6)


def test_progress_carries_each_chunks_mean_diagnostics(monkeypatch):
    monkeypatch.setattr(run_batch, "CHUNK_SECONDS", 1e6)
    stream, reports = toys.tagged([20]), []
    bj.train(
        spy(toys.problem_for(stream), 20),
        stream,
        epochs=2,
        batch_size=8,
        callbacks=toys.hearing(reports.append),
    )
    np.testing.assert_allclose([report.info["step"] for report in reports], [[0], [1.5], [4]])


def test_a_fixed_number_of_steps_takes_only_full_batches():
    stream = toys.tagged([20])
    problem = toys.problem_for(stream)
    seen = bj.train(spy(problem, 20), stream, steps=5, batch_size=8).state["seen"][0]
    assert seen.sum(1).tolist() == [8, 8, 8, 8, 8, 0]
    assert seen[:2].sum(0).max() == 1


def test_exactly_the_test_examples_are_scored(monkeypatch):
    monkeypatch.setattr(held_out, "EVALUATION_BATCH", 32)
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(101, 3)).astype(np.float32), rng.integers(0, 2, 101)
    stream = bj.split_stream(bj.Dataset(bj.Split(x, y), bj.Split(x, y)), 1)
    problem = bj.Problem(bj.MLP(2, depth=0), bj.Scenario("class", (2,)), stream.example)
    outcome = bj.train(bj.finetune(problem, optax.sgd(0.1)), stream)
    theta = toys.Linear.matrix(jax.tree.map(lambda leaf: leaf[0], outcome.state.weights.params))
    assert outcome.scores[0, 0, 0] == (toys.Linear.logits(theta, x).argmax(1) == y).sum() / 101


def run(seeds, tasks=3, method=bj.bcl, **arguments):
    arguments.setdefault("epochs", 2)
    stream = bj.permuted_stream(toys.blobs(), tasks)
    problem = toys.problem_for(stream)
    return bj.train(
        method(problem, optax.sgd(0.1), memory_size=30), stream, seeds=seeds, **arguments
    )


def test_a_seed_draws_the_same_alone_and_in_any_company():
    def of(seed, outcome):
        return jax.tree.map(lambda leaf: np.asarray(leaf[outcome.seeds.index(seed)]), outcome.state)

    alone, eight = of(3, run([3])), run(range(8))
    for state in (of(3, eight), of(3, run([3, 4, 5]))):
        chex.assert_trees_all_equal(state.memory, alone.memory)
        chex.assert_trees_all_close(state.train, alone.train, atol=1e-5)
    assert (of(4, eight).memory.examples.x != alone.memory.examples.x).any()


def test_another_seed_changes_the_initial_weights_and_the_batches():
    stream = toys.tagged([20])
    problem = toys.problem_for(stream)
    state = bj.train(spy(problem, 20), stream, seeds=[3, 4], batch_size=8).state
    for three, four in jax.tree.leaves([state["seen"], state["weights"]]):
        assert (three != four).any()


def test_results_do_not_depend_on_how_steps_are_chunked(monkeypatch):
    states, reports = [], []
    for seconds in (0.0, 1e6):
        monkeypatch.setattr(run_batch, "CHUNK_SECONDS", seconds)
        reports.append([])
        states.append(
            run(
                [0],
                2,
                bj.naive_rehearsal,
                epochs=2,
                batch_size=64,
                callbacks=toys.hearing(reports[-1].append),
            ).state
        )
    chex.assert_trees_all_equal(*states)
    assert [report.step for report in reports[0]] == list(range(1, 25))
    assert len(reports[1]) == 6  # Four epochs, and one step to time each of two programs.
    assert reports[1][-1][:4] == (1, 2, 24, 24)


@pytest.mark.integration
def test_ten_tasks_compile_no_more_programs_than_three():
    with toys.compilations() as three:
        run([0], 3, bj.naive_rehearsal)
    with toys.compilations() as ten:
        run([0], 10, bj.naive_rehearsal)
    assert 5 <= len(ten) <= len(three)


def test_a_diverged_seed_is_marked_while_the_other_finishes():
    stream = bj.split_stream(toys.blobs(), 3)
    problem = toys.problem_for(stream, "task")
    plain = bj.finetune(problem, optax.sgd(0.1))

    def init(key):
        doomed = jax.random.key_data(key) == jax.random.key_data(seed_key(1, "init"))
        return plain.init(key), doomed.all()

    def update(state, batch, clock, key):
        rate = jnp.where(state[1] & (clock.task == 1), jnp.nan, 0.1)
        train, info = bj.finetune(problem, optax.sgd(rate)).update(state[0], batch, clock, key)
        return (train, state[1]), info

    learner = bj.Learner(problem, init, update, lambda state: state[0].weights)
    scores = bj.train(learner, stream, seeds=[0, 1]).scores
    assert np.isnan(scores).all(2).tolist() == [[False] * 3, [False, True, True]]
    assert np.isfinite(scores[0]).all()


@pytest.mark.parametrize(
    "arguments", [{"seeds": []}, {"seeds": 5}, {"seeds": [-1]}, {"seeds": [0], "epochs": 0}]
)
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(bj.UserError, match="must"):
        run(**arguments)


def test_tasks_far_ahead_are_not_scored_and_no_metric_misses_them(tmp_path):
    stream, found = bj.task_stream(bj.sine_tasks(4, examples=16)), {}
    for ahead in (1, 3):
        recipe = bj.Recipe(toys.SmallMLP, method=bj.finetune, steps=2, score_ahead=ahead)
        outcome = recipe.sweep(stream, seeds=[0, 1], workdir=tmp_path / str(ahead))
        run = bj.read_results(tmp_path / str(ahead))["runs"][0]
        found[ahead] = outcome.scores, {k: v for k, v in run.items() if k != "scores"}
    scored = np.tri(4, k=1, dtype=bool)
    assert np.isfinite(found[3][0]).all()
    np.testing.assert_array_equal(found[1][0], np.where(scored, found[3][0], np.nan))
    assert found[1][1] == found[3][1]
