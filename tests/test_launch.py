"""The cluster scripts, against stand-ins for the clusters' commands."""

import os
import subprocess
from pathlib import Path

import pytest

LAUNCH = Path(__file__).parents[1] / "launch"
ARGUMENTS = ["--config", "a b.py:quick", "--config.name=it's $(touch x); `y`"]
ECHO = 'printf "%s\\n" "$@"'


def launch(folder, script, *arguments, **commands):
    for name, body in commands.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (folder / name).chmod(0o755)
    variables = {"PATH": f"{folder}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    done = subprocess.run(
        [LAUNCH / script, *arguments], cwd=folder, env=variables, capture_output=True, text=True
    )
    return done.returncode, done.stdout.splitlines()


@pytest.mark.parametrize(
    ("first", "code", "after"),
    [(":", 0, []), (":", 2, []), (":", 75, ["requeue", "7"]), ("kill -TERM $PPID", 75, [])],
)
def test_slurm_queues_a_job_again_if_it_stopped_for_time(tmp_path, first, code, after):
    srun = f"{first}; {ECHO}; exit {code}"
    result = launch(tmp_path, "slurm.sh", *ARGUMENTS, srun=srun, scontrol=ECHO)
    assert result == (code, ["bcl-jax", "run", "--distributed", "slurm", *ARGUMENTS, *after])


def test_arguments_reach_a_tpus_workers_unchanged(tmp_path):
    result = launch(
        tmp_path,
        "tpu.sh",
        *("pod", "zone", *ARGUMENTS),
        git=":",
        tar=":",
        gcloud='[ "$4" = scp ] || bash -c "${8#--command=}"',
        python3="mkdir -p .venv/bin && cp ../pip ../bcl-jax .venv/bin",
        **{"pip": ":", "bcl-jax": ECHO},
    )
    assert result == (0, ["run", "--distributed", "tpu", *ARGUMENTS])
