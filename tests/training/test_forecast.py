"""The time left, on a clock that the test moves."""

import types

import jax
import numpy as np
import pytest
import toys

import bcl_jax as bj
from bcl_jax.training import forecast
from bcl_jax.training.forecast import Backlog, Forecast

STEPS, STEP_SECONDS, TASK_END, BETWEEN = (900, 1000, 1100, 1000), (0.1, 0.4, 0.5, 0.6), 20.0, 0.01
WHOLE = np.dot(STEPS, np.add(STEP_SECONDS, BETWEEN)) + 4 * TASK_END


@pytest.mark.parametrize(
    ("backlog", "others"),
    [
        (Backlog(0, 1, 1), 0),
        (Backlog(1, 4, 3), 2 * WHOLE),
        (Backlog(0, 3, 1, WHOLE - 100, later_seconds=5000), 5000 + 2 * 100),
        (Backlog(0, 9, 2, later_seconds=None), WHOLE),
    ],
)
def test_dearer_tasks_and_waiting_runs_count_from_the_start(backlog, others, monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(forecast, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    schedule = types.SimpleNamespace(task_steps=STEPS)
    cohort = types.SimpleNamespace(
        job=types.SimpleNamespace(schedule=schedule, stream=STEPS),
        timing={"compile_seconds": 0.0, "train_seconds": 0.0},
        specs=[0],
        position=0,
        roomy=True,
        last_task=3,
        time_step=lambda task, seconds: STEP_SECONDS[task] / 2,  # As on a machine that was idle.
        time_task_end=lambda: TASK_END,
    )
    watching, ends = Forecast(cohort), []
    clock.now = cohort.timing["compile_seconds"] = 300.0
    for cohort.task, steps in enumerate(STEPS):
        for cohort.step in range(100, steps + 1, 100):
            cohort.position += 100
            cohort.timing["train_seconds"] += 100 * STEP_SECONDS[cohort.task]
            clock.now += 100 * (STEP_SECONDS[cohort.task] + BETWEEN)
            watching.update(backlog)
            ends.append(clock.now + watching.seconds_left(backlog))
        clock.now += TASK_END
        watching.update(backlog, task_ended=True)
    np.testing.assert_allclose(ends, 300 + WHOLE + others)


def test_timing_later_tasks_changes_no_result(monkeypatch, capsys):
    monkeypatch.setattr(forecast, "LONG_SECONDS", 0.0)
    recipe, stream = (
        bj.Recipe(toys.SmallMLP, method=bj.si, batch_size=8),
        bj.split_stream(toys.blobs(), 3),
    )
    plain, timed = (recipe.sweep(stream, callbacks=c) for c in ([], [bj.ProgressBar()]))
    jax.tree.map(np.testing.assert_array_equal, plain.state, timed.state)
    assert timed.timing["forecast_seconds"] > 0
    assert " left" in capsys.readouterr().err
