"""Real processes, on several devices and hosts, that get killed."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import toys

import bcl_jax as bj
from bcl_jax.common.files import TEMPORARY
from bcl_jax.store.checkpoints import find_checkpoint_folders

pytestmark = pytest.mark.integration
DRIVER = Path(toys.__file__).with_name("driver.py")
LAUNCHER = DRIVER.parents[1] / "launch/main.py"
# A job in the background starts with SIGINT ignored.
HEED_INTERRUPTS = "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
# Six runs of two tasks of five batches: ten updates, with Adam, a schedule and a reservoir.
COMMAND = """run --config=pmnist_icl:er --config.stream.tasks=2 --config.model.width=16
--config.train.epochs=1 --config.train.batch_size=8 --config.method.memory_size=12
--config.figures=False --config.optimizer.schedule=linear --config.seeds=3
--sweep=optimizer.learning_rate=0.001,0.003"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("processes")
    toys.write_idx(home / "data/mnist")
    return home


def start(home, workdir, fate="none", *flags, devices=1, **variables):
    variables |= {
        "BCL_JAX_DATA_DIR": str(home / "data"),
        "JAX_PLATFORMS": "cpu",
        "JAX_NUM_CPU_DEVICES": str(devices),
        "XDG_CACHE_HOME": str(home / "cache"),
    }
    return subprocess.Popen(
        [sys.executable, DRIVER, fate, *COMMAND.split(), f"--workdir={workdir}", *flags],
        cwd=home,
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )


def finish(process, code=0):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        process.kill()
    assert (process.returncode, "Traceback" in output) == (code, False), output
    return output


@pytest.fixture(scope="module")
def unbroken(home):
    finish(start(home, "unbroken"))
    return home / "unbroken"


def assert_same_to_rounding(workdir, unbroken):
    ours, theirs = toys.latest_snapshot(workdir), toys.latest_snapshot(unbroken)
    assert (ours.task, ours.leaves.keys()) == (2, theirs.leaves.keys())
    for name, leaf in ours.leaves.items():
        # The reservoir holds whole numbers, so it is equal only if all the draws were.
        np.testing.assert_allclose(leaf, theirs.leaves[name], rtol=0, atol=1e-5, err_msg=name)
    runs, expected = (
        [(run["seed"], run["overrides"], run["updates"], run["scores"]) for run in results["runs"]]
        for results in map(bj.read_results, (workdir, unbroken))
    )
    assert (runs, [run[2] for run in runs]) == (expected, [10] * 6)


def assert_same_weights(workdir, unbroken, runs=6):
    """For runs that trained in other company."""

    def states(folder):
        for saved in find_checkpoint_folders(next((folder / "checkpoints").iterdir())):
            snapshot = saved.load()
            yield from (
                (spec, snapshot.select([row]).leaves) for row, spec in enumerate(saved.specs)
            )

    ours, theirs = dict(states(workdir)), dict(states(unbroken))
    assert len(ours) == runs
    for spec, leaves in ours.items():
        for name, leaf in leaves.items():
            np.testing.assert_allclose(leaf, theirs[spec][name], rtol=0, atol=1e-5, err_msg=name)


def test_a_run_that_is_killed_again_and_again_equals_an_unbroken_one(home, unbroken):
    def saved(pattern="task-*"):
        return sorted(path.name for path in home.glob(f"killed/checkpoints/*/*/{pattern}"))

    finish(start(home, "killed", "SIGKILL@1"), -signal.SIGKILL)
    assert saved() == []
    finish(start(home, "killed", "SIGTERM@2"), 75)
    assert saved() == ["task-0-step-2"]
    finish(start(home, "killed", "save@1"), -signal.SIGKILL)
    assert saved("task-1-*/*") == saved(f"task-1-*/{TEMPORARY}") != []
    output = finish(start(home, "killed", "full@4"), 1)
    assert "File too large" in output and "What was saved before is intact" in output
    assert toys.latest_snapshot(home / "killed")[:2] == (0, 2)
    assert not list((home / "killed").rglob(TEMPORARY))
    finish(start(home, "killed", "SIGKILL@8", "--config.checkpoint.seconds=0"), -signal.SIGKILL)
    assert saved() == ["task-1-step-1", "task-1-step-2"]
    assert "Resuming after 1 tasks and 2 steps" in finish(start(home, "killed"))

    assert saved() == ["task-2-step-0"]
    np.testing.assert_equal(
        toys.latest_snapshot(home / "killed").leaves, toys.latest_snapshot(unbroken).leaves
    )
    assert bj.read_results(home / "killed")["runs"] == bj.read_results(unbroken)["runs"]
    killed, whole = (
        sorted((folder / "curves.csv").read_bytes().splitlines())
        for folder in (home / "killed", unbroken)
    )
    assert (killed, len(whole)) == (whole, 1 + 6 * 6 * 3)
    assert any((home / "cache/bcl_jax/compiled").iterdir())


def test_six_runs_on_four_devices_match_one_device(home, unbroken):
    finish(start(home, "four", devices=4))
    assert_same_to_rounding(home / "four", unbroken)
    assert bj.read_results(home / "four")["environments"][0]["devices"] == ["cpu"] * 4


def hosts(home, workdirs, fates, *flags):
    """Two processes with two devices each."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    return [
        start(
            *(home, workdir, fate, f"--distributed={address},2,{index}", *flags),
            devices=2,
            JAX_COORDINATOR_BIND_ADDRESS=address,
        )
        for index, (workdir, fate) in enumerate(zip(workdirs, fates, strict=True))
    ]


def test_two_hosts_save_their_own_runs_and_stop_together(home, unbroken):
    # Four devices in all, so two rows are padding.
    for process in hosts(home, ["host0"] * 2, ["none", "SIGTERM@7"]):
        finish(process, 75)
    shards = sorted(p.name for p in home.glob("host0/checkpoints/*/*/task-1-step-2/*"))
    assert shards == ["runs-0-4.shard", "runs-4-6.shard"]
    shutil.copytree(home / "host0", home / "moved")

    # Three runs at once take other rows than those of the shards.
    both = hosts(home, ["host0"] * 2, ["none"] * 2, "--config.runs_at_once=3")
    leader, follower = map(finish, both)
    assert ("Resuming" in leader, "Results" in leader, "Results" in follower) == (True, True, False)
    assert bj.read_results(home / "host0")["environments"][0]["hosts"] == 2
    assert_same_weights(home / "host0", unbroken)

    assert "Resuming" in finish(start(home, "moved"))
    assert_same_to_rounding(home / "moved", unbroken)


def test_hosts_that_share_each_run_but_no_folder_go_through_the_leader(home, unbroken):
    flags = "--config.runs_at_once=1", "--config.seeds=1"
    for fates, code in (["SIGTERM@7", "none"], 75), (["none"] * 2, 0):
        for process in hosts(home, ["leader", "follower"], fates, *flags):
            finish(process, code)
    assert not (home / "follower").exists()
    assert_same_weights(home / "leader", unbroken, runs=2)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="It needs a full disk.")
def test_a_run_outlives_its_output_and_replaces_what_a_full_disk_left_in_the_cache(home, unbroken):
    cache = home / "cache"
    for entry in cache.rglob("*-cache"):
        entry.write_bytes(entry.read_bytes()[:100])
    reading, writing = os.pipe()
    os.close(reading)
    with Path("/dev/full").open("w") as full:
        subprocess.run(
            [sys.executable, LAUNCHER, *COMMAND.split()[1:], "--workdir=unheard"],
            cwd=home,
            env=os.environ | {"BCL_JAX_DATA_DIR": "data", "XDG_CACHE_HOME": str(cache)},
            stdout=full,
            stderr=writing,
            check=True,
        )
    os.close(writing)
    assert_same_to_rounding(home / "unheard", unbroken)
    assert min(entry.stat().st_size for entry in cache.rglob("*-cache")) > 100


def test_an_interrupt_during_the_imports_ends_the_command(tmp_path):
    (tmp_path / "jax.py").write_text(
        "import signal\ntry:\n    signal.raise_signal(signal.SIGINT)\nexcept: pass"
    )
    done = subprocess.run(
        [
            sys.executable,
            "-c",
            f"{HEED_INTERRUPTS}; runpy.run_path({str(LAUNCHER)!r}, {{}}, '__main__')",
        ],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
    )
    assert (done.returncode, done.stderr) == (130, b"Interrupted.\n")
