"""The cluster scripts, against stand-ins for the clusters' commands."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest

pytestmark = pytest.mark.integration
LAUNCH = Path(__file__).parents[1] / "launch"
ARGUMENTS = ["--config", "a b.py:quick", "--config.name=it's  $(touch x); `y`", "", "é\\*"]
ECHO = 'printf "%s\\n" "$@"'


def install(folder, commands):
    for name, body in commands.items():
        (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
        (folder / name).chmod(0o755)


def start(folder, script, *arguments, **variables):
    return subprocess.Popen(
        [LAUNCH / script, *arguments],
        cwd=folder,
        env={"PATH": f"{folder}:{os.environ['PATH']}", "STAND_INS": str(folder), **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        start_new_session=True,
    )


def finish(process):
    try:
        out, err = process.communicate(timeout=20)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        raise
    return process.returncode, out.splitlines(), err


# One node of a cluster with KillOnBadExit=1 that binds a GPU to each task. Like srun, it returns
# the tasks' highest code. A second of --wait lasts 3 ms.
SRUN = r"""
kill=1 wait=0 bind=single
while [[ $1 == -* ]]; do
  case $1 in
    --kill-on-bad-exit=*) kill=${1#*=} ;;
    --wait=*) wait=${1#*=} ;;
    --gpu-bind=*) bind=${1#*=} ;;
    *) exit 64 ;;
  esac
  shift
done
[ -z "$CANCELLED" ] || kill -TERM $PPID
[ "$bind" = none ] || SLURM_GPUS_ON_NODE=1
mkfifo exits && exec 3<>exits
tasks=${SLURM_STEP_TASKS_PER_NODE%%[(,]*} highest=0 limit=()
for ((i = 0; i < tasks; i++)); do
  (SLURM_LOCALID=$i "$@" & echo $! >>pids; wait $!; echo $? >&3) &
done
for ((i = 0; i < tasks; i++)); do
  read -u 3 "${limit[@]}" code || { kill -KILL $(cat pids); read -u 3 code; }
  ((code > highest)) && highest=$code
  ((code && kill)) && kill -KILL $(cat pids)
  ((wait)) && limit=(-t "$((wait * 3 / 1000)).$(printf %03d $((wait * 3 % 1000)))")
done
exit $highest
"""


def slurm(folder, task, tasks="1", gpus="4", **variables):
    install(folder, {"srun": SRUN, "scontrol": ECHO, "bcl-jax": task})
    job = {"SLURM_JOB_ID": "7", "SLURM_STEP_TASKS_PER_NODE": tasks}
    if gpus:
        job["SLURM_GPUS_ON_NODE"] = gpus
    return finish(start(folder, "slurm.sh", *ARGUMENTS, **job, **variables))


@pytest.mark.parametrize(
    ("variables", "code", "after"),
    [
        ({}, 0, []),
        ({}, 2, []),
        ({}, 75, ["requeue", "7"]),
        ({"CANCELLED": "yes"}, 75, []),
        ({"SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "0"}, 75, ["requeue", "7_0"]),
    ],
)
def test_slurm_queues_a_job_again_if_it_stopped_for_time(tmp_path, variables, code, after):
    result = slurm(tmp_path, f"{ECHO}; exit {code}", **variables)
    assert result[:2] == (code, ["run", "--distributed", "slurm", *ARGUMENTS, *after])


def test_the_first_task_to_stop_leaves_the_others_time_to_save(tmp_path):
    task = '[ "$SLURM_LOCALID" = 1 ] || { sleep 0.1; echo saved; }; exit 75'
    assert slurm(tmp_path, task, tasks="2")[:2] == (75, ["saved", "requeue", "7"])


def test_a_crashed_task_ends_the_job_for_good(tmp_path):
    task = '[ "$SLURM_LOCALID" = 1 ] || exec sleep 5; exit 1'
    assert slurm(tmp_path, task, tasks="2")[:2] == (137, [])


def test_slurms_signal_reaches_the_command_itself(tmp_path):
    task = "trap 'exit 75' USR1; until [ -s pids ]; do sleep 0.01; done; kill -USR1 $(cat pids)"
    assert slurm(tmp_path, task)[:2] == (75, ["requeue", "7"])


@pytest.mark.parametrize(
    ("job", "shares"),
    [
        ({"tasks": "1(x2)"}, ["0:0,1,2,3"]),
        ({"tasks": "2", "gpus": "8"}, ["0:0,1,2,3", "1:4,5,6,7"]),
        ({"tasks": "4(x12)"}, ["0:0", "1:1", "2:2", "3:3"]),
        ({"tasks": "2,1", "gpus": None}, ["0:", "1:"]),
        ({"JAX_LOCAL_DEVICE_IDS": "1,3"}, ["0:1,3"]),
    ],
)
def test_a_nodes_tasks_share_all_of_its_gpus(tmp_path, job, shares):
    code, out, _ = slurm(tmp_path, 'echo "$SLURM_LOCALID:$JAX_LOCAL_DEVICE_IDS"', **job)
    assert (code, sorted(out)) == (0, shares)


@pytest.mark.parametrize("tasks", ["3", "8", "2(x2),1"])
def test_tasks_that_cannot_share_the_gpus_evenly_are_refused(tmp_path, tasks):
    code, out, err = slurm(tmp_path, "echo started", tasks=tasks)
    assert (code, out) == (2, [])
    assert "Set --ntasks-per-node to a divisor of 4" in err


def test_srun_is_told_of_the_jobs_cpus(tmp_path):
    task = 'echo "${SRUN_CPUS_PER_TASK-unset}"'
    assert slurm(tmp_path, task, SLURM_CPUS_PER_TASK="6")[:2] == (0, ["6"])


def test_slurm_is_asked_for_memory():
    # sbatch reads no directive after the first command.
    header = re.match(r"(#.*\n|\n)*", (LAUNCH / "slurm.sh").read_text())[0]
    assert re.search(r"^#SBATCH --mem=[1-9]\d*G$", header, re.MULTILINE)


# One worker, whose home is `worker`. A dropped connection hangs up on the command's process group.
# Like gcloud, this then sends the command again. The file `offline` delays that.
GCLOUD = r"""
[ "$4" = scp ] && exec cp "$5" "worker/${6#*:}"
for argument; do [[ $argument == --command=* ]] && command=${argument#*=}; done
cd worker
for attempt in {1..10}; do
  setsid bash -c "$command" &
  echo $! >../connection
  wait $!
  code=$?
  [ $code = 129 ] || exit $code
  while [ -e ../offline ]; do sleep 0.01; done
done
exit 255
"""
VENV = 'mkdir -p .venv/bin; cp "$STAND_INS"/{pip,bcl-jax} .venv/bin; echo %s >.venv/version'
WORKER = {
    "gcloud": GCLOUD,
    "git": "tar cf - -T /dev/null",
    "python3": f"""case "$*" in
        "-m venv .venv") {VENV % "3.10"} ;;
        "-m pip install "*"--target .uv uv") mkdir -p .uv/bin; cp "$STAND_INS/uv" .uv/bin ;;
        *) exit 64 ;;
    esac""",
    "python3.13": VENV % "3.13",
    "uv": "[[ $* =~ ^venv.*--seed.*--python\\ ([0-9.]+) ]] || exit 64\n"
    + VENV % "${BASH_REMATCH[1]}",
    "pip": """echo "install $(cat .venv/version) ${*: -1}" >>"$STAND_INS/events"
        ! grep -qx 3.10 .venv/version || { echo "requires a different Python" >&2; exit 1; }""",
    "bcl-jax": f"""trap 'exit 75' TERM
        {ECHO}
        echo run >>"$STAND_INS/events"
        while [ -e "$STAND_INS/training" ]; do sleep 0.01; done
        echo done >&2
        exit "${{CODE:-0}}"
    """,
}
OUTPUT = ["run", "--distributed", "tpu", *ARGUMENTS, "done"]
ONE_RUN = ["install 3.11 .[tpu,gcs,tables,pretrained]", "run"]


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Tpu:
    def __init__(self, folder):
        self.folder, self.latest = folder, folder / "worker/bcl_jax_runs/latest"
        (folder / "worker").mkdir()
        (folder / "events").touch()
        install(folder, WORKER)

    def launch(self, *more, **variables):
        return start(self.folder, "tpu.sh", "pod", "zone", *ARGUMENTS, *more, **variables)

    def events(self):
        return (self.folder / "events").read_text().splitlines()

    def begin_training(self, **variables):
        (self.folder / "training").touch()
        process = self.launch(**variables)
        wait_until(lambda: "run" in self.events())
        return process

    def end_training(self):
        (self.folder / "training").unlink()
        wait_until((self.latest / "status").exists)

    def drop_connection(self):
        os.killpg(int((self.folder / "connection").read_text()), signal.SIGHUP)

    def pid(self):
        return int((self.latest / "pid").read_text())


@pytest.fixture
def tpu(tmp_path):
    yield Tpu(tmp_path)
    for name in ("training", "offline"):
        (tmp_path / name).unlink(missing_ok=True)


def test_a_tpu_gets_a_recent_python_and_the_arguments_unchanged(tpu):
    assert finish(tpu.launch()) == (0, OUTPUT, "")
    assert tpu.events() == ONE_RUN
    assert not list(tpu.folder.rglob("*.tar"))


@pytest.mark.parametrize(("extras", "listed"), [("", "tpu,gcs"), ("backbone", "tpu,gcs,backbone")])
def test_a_tpu_gets_the_extras_that_are_named(tpu, extras, listed):
    assert finish(tpu.launch(TPU_EXTRAS=extras)) == (0, OUTPUT, "")
    assert tpu.events() == [f"install 3.11 .[{listed}]", "run"]


def test_a_command_after_the_run_starts_anew_with_the_python_it_names(tpu):
    assert finish(tpu.launch(CODE="75"))[:2] == (75, OUTPUT)
    assert finish(tpu.launch(TPU_PYTHON="python3.13"))[:2] == (0, OUTPUT)
    assert tpu.events() == [*ONE_RUN, "install 3.13 .[tpu,gcs,tables,pretrained]", "run"]


def test_a_failed_installation_is_reported_and_runs_nothing(tpu):
    assert finish(tpu.launch(TPU_PYTHON="python3"))[:2] == (1, ["requires a different Python"])
    assert "run" not in tpu.events()


@pytest.mark.parametrize("ends_offline", [False, True])
def test_a_run_outlives_its_connection_and_is_not_started_again(tpu, ends_offline):
    process = tpu.begin_training(CODE="3")
    if ends_offline:
        (tpu.folder / "offline").touch()
    tpu.drop_connection()
    time.sleep(0.1)
    tpu.end_training()
    (tpu.folder / "offline").unlink(missing_ok=True)
    code, out, _ = finish(process)
    assert (code, out[-len(OUTPUT) :], tpu.events()) == (3, OUTPUT, ONE_RUN)


def test_a_repeated_command_follows_the_run_even_through_a_dropped_connection(tpu):
    first = tpu.begin_training(CODE="3")
    second = tpu.launch()
    # Output comes while the run is still training. `readline` would take more than its line.
    assert os.read(second.stdout.fileno(), 4) == b"run\n"
    (tpu.folder / "offline").touch()
    tpu.drop_connection()
    tpu.end_training()
    (tpu.folder / "offline").unlink()
    assert finish(first)[:2] == (3, OUTPUT)
    code, out, err = finish(second)
    assert (code, ["run", *out][-len(OUTPUT) :], tpu.events()) == (3, OUTPUT, ONE_RUN)
    assert "Following the run in progress" in err


def test_a_busy_tpu_refuses_another_run_until_the_first_is_stopped(tpu):
    first = tpu.begin_training()
    code, out, err = finish(tpu.launch("--config.seeds=2"))
    assert (code, out, tpu.events()) == (2, [], ONE_RUN)
    assert "busy with another run: --config" in err
    os.kill(tpu.pid(), signal.SIGTERM)
    assert finish(first)[0] == 75


def test_a_killed_run_is_a_failure_and_leaves_the_tpu_free(tpu):
    first = tpu.begin_training()
    os.killpg(os.getpgid(tpu.pid()), signal.SIGKILL)
    code, _, err = finish(first)
    assert code == 1
    assert "The run was killed" in err
    (tpu.folder / "training").unlink()
    assert finish(tpu.launch())[:2] == (0, OUTPUT)
