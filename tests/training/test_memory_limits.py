import dataclasses
import resource

import jax
import optax
import psutil
import pytest
import toys
from jobs import job_of

import bcl_jax as bj
from bcl_jax.training import memory
from bcl_jax.training.devices import Devices

GB = 2**30
STREAM = bj.permuted_stream(toys.blobs(), 2)


@pytest.fixture
def cgroups(tmp_path, monkeypatch):
    """Sets a cgroup file system up, on a host of 1,000 GB of which this process uses 1."""
    used = psutil.Process().memory_info()._replace(rss=GB, vms=3 * GB, data=2 * GB)
    host = psutil.virtual_memory()._replace(total=1000 * GB)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: used)
    monkeypatch.setattr(psutil.Process, "rlimit", lambda self, kind: (psutil.RLIM_INFINITY,) * 2)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")

    def write(files):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    return write


@pytest.mark.parametrize(
    ("files", "variables", "left"),
    [
        ({}, {}, 999),
        ({"own": "0::/job/step", "job/step/memory.max": "max", "job/memory.max": 8 * GB}, {}, 7),
        ({"own": "0::/as/the/host/has/it", "memory.max": 4 * GB}, {}, 3),
        ({"own": "5:cpu:/a\n4:memory:/a", "memory/a/memory.limit_in_bytes": 6 * GB}, {}, 5),
        ({}, {"SLURM_MEM_PER_NODE": "16384"}, 15),
        ({}, {"SLURM_MEM_PER_NODE": "0"}, 999),
        ({}, {"SLURM_MEM_PER_CPU": "1024", "SLURM_CPUS_ON_NODE": "12"}, 11),
    ],
)
def test_the_tightest_limit_counts(cgroups, monkeypatch, files, variables, left):
    cgroups(files)
    monkeypatch.setattr(memory.os, "environ", variables)
    assert memory.host_bytes() == left * GB


@pytest.mark.parametrize(("kind", "left"), [(resource.RLIMIT_AS, 1), (resource.RLIMIT_DATA, 2)])
def test_ulimit_counts_less_what_is_in_use(cgroups, monkeypatch, kind, left):
    limits = {kind: (4 * GB, 4 * GB)}
    unlimited = (psutil.RLIM_INFINITY,) * 2
    monkeypatch.setattr(psutil.Process, "rlimit", lambda self, own: limits.get(own, unlimited))
    assert memory.host_bytes() == left * GB


def test_a_hosts_processes_share_its_memory(cgroups, monkeypatch):
    monkeypatch.setattr(memory, "processes_on_host", lambda: 4)
    assert memory.host_bytes() == 249 * GB


@pytest.fixture(scope="module")
def job():
    """Its activations, of which shapes say nothing, are far larger than its state."""
    learner = bj.finetune(toys.problem_for(STREAM, width=64), optax.sgd(0.1))
    return job_of(learner, STREAM, 1, 4096)


@pytest.mark.integration
def test_batches_follow_the_compilers_figures_unless_told(job, monkeypatch):
    one = memory.measure_footprint(Devices(job, jax.device_count()))
    assert one.scratch > 4096 * 64 * 4 > 100 * one.state
    monkeypatch.setattr(memory, "device_bytes", lambda: 3.5 * one.total / 0.8)
    assert len(memory.plan_batches(job, 9 * jax.device_count())) == 3

    monkeypatch.setattr(memory, "device_bytes", lambda: 0.9 * one.total)
    memory.check_state_fits(job)
    with pytest.raises(bj.UserError, match="One run needs about"):
        memory.plan_batches(job, 1)

    monkeypatch.setattr(memory, "device_bytes", lambda: 1)
    memory.check_state_fits(told := dataclasses.replace(job, runs_at_once=4))
    assert memory.plan_batches(told, 4) == [range(4)]


def test_without_room_for_copies_a_run_is_still_saved(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "device_bytes", lambda: 1)
    recipe = bj.Recipe(toys.SmallMLP, method=bj.finetune, scenario="domain", batch_size=16)
    outcome = recipe.sweep(STREAM, runs_at_once=1, workdir=tmp_path)
    saved = toys.latest_snapshot(tmp_path).leaves[".weights.params['head']['bias']"]
    assert (saved == outcome.state.weights.params["head"]["bias"]).all()
