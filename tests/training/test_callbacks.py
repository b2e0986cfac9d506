import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import optax
import pytest
import toys

import bcl_jax as bj

DATA = toys.blobs().with_validation(0.2)
STREAM = bj.split_stream(DATA, 3)
RECIPE = bj.Recipe(
    toys.SmallMLP, method=bj.finetune, optimizer=optax.adam(0.05), epochs=4, batch_size=32
)


class Hooks(bj.Callback):
    def __init__(self, **hooks):
        vars(self).update(hooks)


def test_a_callback_hears_live_scores_and_weights_and_records_a_metric():
    heard, ends, weights = [], [], []

    def on_task_end(event):
        ends.append(event)
        weights.append(event.weights(1).params["head"]["bias"])
        runs = map(event.trained, range(2))
        event.record("classes", [len(trained.labels()) + trained._seed for trained in runs])

    order = Hooks(**{h: lambda e, h=h: heard.append(h) for h in dir(bj.Callback) if h[0] == "o"})
    outcome = RECIPE.sweep(
        STREAM, seeds=[10, 20], callbacks=[order, Hooks(on_task_end=on_task_end)]
    )
    task = ["on_epoch_end"] * 4 + ["on_task_end"]
    assert [h for h in heard if h != "on_progress"] == ["on_start", *task * 3, "on_end"]
    assert [(e.task, e.step, e.seeds) for e in ends] == [(t, 8, (10, 20)) for t in range(3)]
    np.testing.assert_array_equal(np.stack([e.scores for e in ends], 1), outcome.scores)
    np.testing.assert_array_equal(weights[2], outcome.trained(1).weights.params["head"]["bias"])
    assert (weights[1] != weights[2]).any()
    assert outcome.recorded["classes"].tolist() == [[12, 14, 16], [22, 24, 26]]
    with pytest.raises(bj.UserError, match="inside the callback"):
        ends[0].weights()


def test_early_stopping_ends_a_task_and_the_stream_and_learning_goes_on():
    def on_epoch_end(event):
        if event.step == 4:
            validation.append(event.validation_scores()[0, event.task])
            event.stop_task()

    def on_task_end(event):
        tasks.append((event.task, np.isnan(event.scores[0]).tolist()))
        if event.task == 1:
            event.stop_training()

    validation, tasks = [], []
    callbacks = [Hooks(on_epoch_end=on_epoch_end, on_task_end=on_task_end)]
    recipe = dataclasses.replace(RECIPE, scenario="task")
    outcome = recipe.sweep(STREAM, callbacks=callbacks)
    shorter = dataclasses.replace(recipe, epochs=2).sweep(STREAM)
    np.testing.assert_array_equal(outcome.scores[0, :2], shorter.scores[0, :2])
    assert (outcome.updates, validation, np.isnan(outcome.scores[0, 2]).all()) == (8, [1, 1], True)

    last = [(x[y > 3], y[y > 3]) for x, y in DATA.splits.values()]
    trained = outcome.trained(0).learn([bj.Dataset(*last)], callbacks=callbacks)
    assert (trained.scores.shape, tasks[2]) == ((3, 3), (2, [True, True, False]))


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        (bj.Callback(), "must list instances"),
        ([bj.Callback], "must list instances"),
        ([print], "must list instances"),
        ([bj.Curves()], "Curves writes into a workdir"),
        ([type("A", (bj.Callback,), {"on_task_ended": print})()], "Did you mean on_task_end"),
    ],
)
def test_a_callback_that_would_never_be_heard_is_refused(callbacks, message):
    with pytest.raises(bj.UserError, match=message):
        RECIPE.fit(STREAM, callbacks=callbacks)


@pytest.mark.integration
def test_the_example_logs_each_run_to_weights_and_biases(tmp_path):
    example = Path(toys.__file__).parents[1] / "examples/log_to_wandb.py"
    program = f"""
import json, runpy, bcl_jax
class Summaries(runpy.run_path({str(example)!r})["WandB"]):
    def on_end(self, event):
        self.seen = [{{**run.config, **run.summary}} for run in self.runs]
        super().on_end(event)
recipe, logger = bcl_jax.Recipe(method=bcl_jax.finetune, scenario="task"), Summaries("test")
outcome = recipe.sweep(bcl_jax.sine_tasks(2, examples=64), seeds=[3, 4], callbacks=[logger])
print(json.dumps([logger.seen, outcome.scores[:, -1, 1].tolist()]))
"""
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=os.environ | offline, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    runs, scores = json.loads(done.stdout)
    assert [(run["seed"], run["task_2"]) for run in runs] == [(3, scores[0]), (4, scores[1])]
    assert all(run["loss"] > 0 for run in runs)
    assert len(list(tmp_path.glob("wandb/offline-run-*/*.wandb"))) == 2


def test_only_callbacks_that_started_are_ended():
    def fail(event):
        raise ConnectionError

    ended = []
    started = Hooks(on_end=ended.append)
    with pytest.raises(ConnectionError):
        RECIPE.fit(STREAM, callbacks=[started, Hooks(on_start=fail, on_end=pytest.fail)])
    assert len(ended) == 1


def test_a_users_callback_reads_the_curves_and_asks_for_checkpoints(tmp_path):
    def on_epoch_end(event):
        rows.extend(event.curve(after=rows[-1][2] if rows else 0))
        if (event.task, event.step) == (1, 2):
            event.save_checkpoint()
        elif event.task == 1:
            raise ConnectionError

    rows = []
    with pytest.raises(ConnectionError):
        RECIPE.fit(STREAM, workdir=tmp_path, callbacks=[Hooks(on_epoch_end=on_epoch_end)])
    lines = (tmp_path / "curves.csv").read_text("utf-8").splitlines()[1:]
    assert lines == [",".join(map(str, [0, *row])) for row in rows[: len(lines)]]
    assert [row[2] for row in rows if row[3] == "loss"] == [1, 4, 8, 9, 12]
    assert toys.latest_snapshot(tmp_path)[:2] == (1, 2)


def test_a_callback_that_lets_training_go_on_cannot_read_the_state():
    def on_epoch_end(event):
        steps.append(event.step)
        with pytest.raises(bj.UserError, match="needs_state"):
            event.weights()
        with pytest.raises(bj.UserError, match="run must be"):
            event.curve(9)
        with pytest.raises(bj.UserError, match="needs a workdir"):
            event.save_checkpoint()

    steps = []
    RECIPE.fit(STREAM, callbacks=[Hooks(on_epoch_end=on_epoch_end, needs_state=False)])
    assert steps == [2, 4, 6, 8] * 3


def test_the_built_in_callbacks_use_nothing_private_of_an_event():
    source = Path(bj.training.builtin_callbacks.__file__).read_text("utf-8")
    assert "event.progress" in source and "event._" not in source
