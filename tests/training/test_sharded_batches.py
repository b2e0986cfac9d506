"""One run on several devices. Run as a script, this file trains on all that it is given."""

import functools
import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import toys
from jobs import job_of, trained_batch

import bcl_jax as bj
from bcl_jax.training.devices import Devices
from bcl_jax.training.programs import prepare


def train():
    """Batch norm, dropout and replay, with a batch that no number of devices divides."""
    stream = bj.split_stream(toys.blobs(), 2)
    problem = toys.problem_for(stream, model=toys.Normalised(6))
    learner = bj.bcl(problem, optax.sgd(0.05), memory_size=50)
    job = job_of(learner, stream, 2, 63)
    batch = trained_batch(job, [0, 1])
    step = prepare(devices := Devices(job, 2), 0)["last task"]
    flops = devices.executable(step).cost_analysis()["flops"] / devices.layout.each
    return batch.snapshot()().leaves, batch.scores.test, devices.layout.width, flops


@pytest.mark.integration
def test_two_runs_on_four_devices_each_share_out_their_work_and_equal_one_device(tmp_path):
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    variables["PYTHONPATH"] = str(Path(toys.__file__).parent)
    command = [sys.executable, __file__, tmp_path / "four"]
    with subprocess.Popen(command, env=os.environ | variables) as process:
        state, scores, width, flops = train()
    assert process.returncode == 0
    theirs = pickle.loads((tmp_path / "four").read_bytes())
    close = functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-5)
    jax.tree.map(close, (state, scores), theirs[:2])
    assert any("stats" in name for name in state)
    assert theirs[2] == 2 and theirs[3] < 0.7 * flops * width


if __name__ == "__main__":
    Path(sys.argv[1]).write_bytes(pickle.dumps(train()))
