import csv
import re
import signal

import numpy as np
import pytest
import toys

import bcl_jax as bj
from bcl_jax.cli.flags import apply_flags
from bcl_jax.experiment.config import update
from bcl_jax.experiment.sweep import method_configs, sweep_groups
from bcl_jax.report import writing
from bcl_jax.store.results import write_results
from bcl_jax.store.selection import select

RATE = "optimizer.learning_rate"
SMALL = "--config.model.width=8", "--config.stream.tasks=2", "--config.checkpoint.keep_final=false"


def groups(spec, *sweeps, flags=()):
    config = bj.load_config(spec)
    apply_flags(config, flags, sweeps)
    return sweep_groups(config, method_configs(config))


def test_real_values_share_a_group_and_the_others_split():
    found = groups("smnist_icl", f"{RATE}=1e-3, 1,", "method.beta=0,1,1", "model.width=8,16")
    assert [group.overrides for _, group in found] == [{"model.width": 8}, {"model.width": 16}]
    assert [config.model.width for config, _ in found] == [8, 16]
    assert found[0][1].grid == {RATE: [0.001, 1.0], "method.beta": [0.0, 1.0]}


def test_each_swept_method_brings_its_own_settings():
    found = groups("smnist_icl:quick", "method=sgd,ewc", "method.strength=1,2")
    configs, (sgd, ewc) = zip(*found, strict=True)
    for config, method in zip(configs, ("sgd", "ewc"), strict=True):
        assert config.to_dict() == bj.load_config(f"smnist_icl:{method},quick").to_dict()
    assert sgd.overrides == {"method.name": "sgd"}
    assert (sgd.grid, ewc.grid) == ({}, {"method.strength": [1.0, 2.0]})


def test_a_users_settings_hold_for_every_swept_method():
    # This rate is bcl's own, so only the flag shows that it was chosen.
    flags = f"--config.{RATE}=0.001", "--config.method.strength=3"
    (_, sgd), (_, ewc) = groups("smnist_icl", "method=sgd,ewc", flags=flags)
    assert (sgd.grid, ewc.grid) == ({RATE: [0.001]}, {RATE: [0.001], "method.strength": [3.0]})

    config = bj.load_config("smnist_icl")
    config.train.epochs, config.method.memory_size = 7, 50
    config.sweep = {"method": ("sgd", "er"), RATE: np.logspace(-2, -1, 2)}
    (sgd, _), (er, group) = sweep_groups(config, method_configs(config))
    assert (sgd.train.epochs, er.method.memory_size) == (7, 50)
    assert group.grid == {RATE: [0.01, 0.1]}


@pytest.mark.usefixtures("no_compiling")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sweep=optimizer.lr=1,2", "Unknown key"),
        (f"--sweep={RATE}", "key=a,b,c"),
        (f"--sweep={RATE}=0.1,fast", "takes a number, not 'fast'"),
        (f"--sweep={RATE}=0.1,-1", "learning_rate must be"),
        (f"--sweep={RATE}=0.1,1 --config.{RATE}=1", "both set and swept"),
        ("--sweep=model.width=8,0", "model.width must be"),
        ("--sweep=seeds=1,2", "Set `seeds` to a count"),
        ("--sweep=data.source=mnist,kmnist", "cannot be swept"),
        ("--sweep=method=sgd,ewx", "Did you mean ewc"),
        ("--sweep=method=sgd,adam --sweep=method.beta=0,1", "has no method.beta"),
        (f"--sweep={RATE}=1,2 --config.seeds=60000", "number of runs"),
        (f"--sweep={RATE}=1,2 --config.validation.first_tasks=2", "validation.fraction"),
        (
            f"--sweep={RATE}=1 --config.validation.first_tasks=6 --config.validation.fraction=.3",
            "1 to 5",
        ),
        ("--config.validation.fraction=0.9", "no training example"),
        ("--config.runs_at_once=0", "runs_at_once must be"),
        ("--config.matmul_precision=hihgest", "Did you mean highest"),
        ("--distributed=127.0.0.1:1,2,2", "INDEX counts from 0"),
    ],
)
def test_a_mistake_in_a_sweep_is_found_first(run, flags, message, tmp_path):
    code, output = run(*flags.split())
    assert (code, message in output, (tmp_path / "run").exists()) == (2, True, False), output


def test_a_dry_run_counts_and_writes_nothing(run, tmp_path):
    flags = f"--sweep={RATE}=1,2,3 --sweep=train.batch_size=3,8 --config.runs_at_once=2 --dry-run"
    code, output = run(*flags.split())
    assert (code, (tmp_path / "run").exists()) == (0, False)
    for text in ("Runs: 6. Groups: 2", "examples: 5 × 8", "run: 30", "run: 10", "2 at once", "GB"):
        assert text in output


def test_four_rates_by_four_seeds_compile_no_more_than_one_run(run, tmp_path):
    with toys.compilations() as alone:
        run(*SMALL, f"--config.{RATE}=0.1", f"--workdir={tmp_path}/alone")
    with toys.compilations() as swept:
        code, output = run(*SMALL, f"--sweep={RATE}=0.01,0.1,1e30,0.3", "--config.seeds=4")
    assert 5 <= len(swept) <= len(alone)

    runs = bj.read_results(tmp_path / "run")["runs"]
    assert (code, len(runs)) == (0, 16)
    assert all((r["status"] == "diverged") == (r["overrides"] == {RATE: 1e30}) for r in runs)
    (solo,) = bj.read_results(tmp_path / "alone")["runs"]
    assert solo | {"overrides": {RATE: 0.1}} in runs
    assert ("0 of 4" in output, "Best" in output) == (True, False)


def test_new_values_are_added_to_a_workdir_but_new_keys_refused(run, tmp_path):
    run(*SMALL, f"--sweep={RATE}=0.1", "--config.matmul_precision=highest")
    (first,) = bj.read_results(tmp_path / "run")["runs"]
    run(*SMALL, f"--sweep={RATE}=0.2", "--config.matmul_precision=highest")
    results = bj.read_results(tmp_path / "run")
    assert (results["runs"][0], results["config"]["sweep"]) == (first, {RATE: [0.1, 0.2]})
    assert results["environments"][0]["matmul_precision"] == "highest"
    code, output = run(*SMALL, "--config.matmul_precision=highest")
    assert (code, f"sweep: ['{RATE}'] there, [] here" in output) == (2, True)


def test_a_method_sweep_records_each_config_and_refuses_a_changed_one(run, tmp_path):
    path, text = (
        tmp_path / "own.py",
        """import bcl_jax
def get_config(variant=""):
    return bcl_jax.make_config(variant, {}, {"sgd": {"optimizer.learning_rate": %s}})""",
    )
    path.write_text(text % 0.1)
    assert run("--sweep=method=sgd", *SMALL, config=path)[0] == 0
    results = bj.read_results(tmp_path / "run")
    assert (results["method_configs"]["sgd"]["model"]["width"], len(results["metrics"])) == (8, 2)
    code, output = run(
        "--sweep=method=sgd", *SMALL, "--config.model.width=4", "--dry-run", config=path
    )
    assert (code, "model.width: 8 there, 4 here" in output) == (2, True)
    path.write_text(text % 0.2)
    code, output = run("--sweep=method=sgd", *SMALL, config=path)
    assert (code, "learning_rate: 0.1 there, 0.2 here" in output) == (2, True)


def test_each_benchmark_has_its_own_winner():
    runs = [{"overrides": {"stream.tasks": n}, "validation": 1 / n, "seed": 0} for n in (2, 5)]
    assert [choice["edges"] for choice in select(runs, {"stream.tasks": [2, 5]})] == [[], []]


@pytest.mark.integration
def test_scrambled_test_labels_choose_the_same_winner_on_the_first_task(tmp_path):
    sample, outcomes = toys.sample(), []
    config = bj.load_config("smnist_itl:sgd")
    config.model.width, config.stream.tasks, config.checkpoint.keep_final = 8, 2, False
    config.validation.fraction, config.validation.first_tasks = 0.1, 1
    config.sweep = {RATE: [1e-6, 0.1]}
    for name, labels in (("true", sample.test.y), ("scrambled", np.roll(sample.test.y[::-1], 7))):
        (tmp_path / name).mkdir()
        for file, array in zip(toys.IDX_NAMES, (*sample.train, sample.test.x, labels), strict=True):
            (tmp_path / name / file).write_bytes(toys.idx_bytes(array.astype(np.uint8)))
        config.data.dir = str(tmp_path / name)
        outcomes.append(bj.run_experiment(config, tmp_path / name / "run"))
    true, scrambled = outcomes
    (choice,), (winner,) = true["selection"], true["runs"]
    assert scrambled["selection"] == [choice]
    assert (choice["overrides"], choice["edges"]) == (winner["overrides"], [RATE])
    assert choice["validation"] == true["trials"][1]["validation"] > 0.8
    assert [np.shape(run["scores"]) for run in (*true["trials"], winner)] == [
        (1, 1),
        (1, 1),
        (2, 2),
    ]
    assert scrambled["runs"][0]["final"] < 0.5 < winner["final"]


def test_selection_is_per_method_by_the_mean_and_passes_over_divergence():
    def runs(method, rate, *scores):
        overrides = {"method.name": method, RATE: rate}
        return [{"overrides": overrides, "validation": v, "seed": n} for n, v in enumerate(scores)]

    records = [
        *runs("a", 0.0, 0.9, 0.1), *runs("a", 1.0, 0.6, 0.6), *runs("a", 2.0, 1.0, None),
        *runs("b", 0.0, 0.3), *runs("b", 1.0, 0.3), *runs("c", 2.0, 0.1),
    ]  # fmt: skip
    chosen = select(records, {"method.name": ["a", "b", "c"], RATE: [0.0, 1.0, 2.0]})
    assert [(c["overrides"][RATE], c["validation"], c["edges"]) for c in chosen] == [
        (1.0, 0.6, []),
        (0.0, 0.3, []),
        (2.0, 0.1, [RATE]),
    ]


def test_points_are_compared_on_the_seeds_that_both_have():
    scores = {(0.1, 0): 0.5, (0.1, 1): 0.9, (0.2, 0): 0.6}
    runs = [{"overrides": {RATE: r}, "seed": s, "validation": v} for (r, s), v in scores.items()]
    assert [choice["overrides"] for choice in select(runs, {RATE: [0.1, 0.2]})] == [{RATE: 0.2}]


@pytest.fixture
def tuning():
    """A sweep with validation, whose best rate is plainly 0.1."""
    config = bj.load_config("smnist_itl:sgd,quick")
    small = {"model.width": 8, "stream.tasks": 2, "curves.every": 0, "checkpoint.keep_final": False}
    update(config, small | {"figures": False, "validation.fraction": 0.1})
    config.sweep = {RATE: [1e-5, 0.1]}
    return config


@pytest.fixture
def report(tmp_path, monkeypatch):
    """The Markdown of a report without figures, and the rows of its CSV."""
    monkeypatch.setattr(writing, "column_figures", lambda *args: ())
    monkeypatch.setattr(writing, "sweep_figures", lambda *args: ())

    def report():
        text = bj.write_report(tmp_path / "run", tmp_path / "out")
        lines = (tmp_path / "out/tables.csv").read_text("utf-8").splitlines()
        return text, list(csv.DictReader(lines))

    return report


@pytest.mark.parametrize("first_tasks", [None, 1])
def test_the_winner_is_that_of_all_the_workdirs_runs(tuning, report, first_tasks, tmp_path):
    tuning.validation.first_tasks = first_tasks
    (best,) = bj.run_experiment(tuning, tmp_path / "run")["selection"]
    tuning.sweep = {RATE: [1e-7, 1e-6]}
    results = bj.run_experiment(tuning, tmp_path / "run")
    assert results["selection"] == bj.read_results(tmp_path / "run")["selection"] == [best]
    (winner,) = (run for run in results["runs"] if run["overrides"] == {RATE: 0.1})
    text, (row,) = report()
    assert (row["label"], row["chosen"]) == ("SGD", f"{RATE}=0.1")
    assert float(row["mean"]) == pytest.approx(100 * winner["final"])
    assert re.search(
        r"SGD +\| Task-IL +\| learning rate \| 0\.1 † +\| 1e-07; 1e-06; 1e-05; 0\.1", text
    )

    # Version 0.1 stored the last command's winner, and no request.
    released = bj.read_results(tmp_path / "run")
    del released["request"]
    write_results(tmp_path / "run", released | {"selection": [best | {"overrides": {RATE: 1e-6}}]})
    assert report()[0] == text


def test_a_stopped_sweep_shows_no_test_score(tuning, report, tmp_path):
    def stop(progress):
        if bj.read_results(tmp_path / "run")["runs"]:
            signal.raise_signal(signal.SIGTERM)

    tuning.sweep, tuning.runs_at_once = {RATE: [1e-5, 0.1, 1e-6]}, 1
    with pytest.raises(bj.Stopped):
        bj.run_experiment(tuning, tmp_path / "run", callbacks=toys.hearing(stop))
    assert len(bj.read_results(tmp_path / "run")["runs"]) == 1
    text, (row,) = report()
    assert ("is unfinished" in text, re.findall(r"\d\.\d\d", text)) == (True, [])
    assert [row[key] for key in ("withheld", "mean", "pooled", "chosen")] == [
        "unfinished",
        *[""] * 3,
    ]

    bj.run_experiment(tuning, tmp_path / "run")
    text, (row,) = report()
    assert ("is unfinished" in text, row["chosen"]) == (False, f"{RATE}=0.1")


def test_unequal_tasks_show_both_the_mean_over_tasks_and_over_examples(run, report, tmp_path):
    _, output = run("--config.stream.first_classes=6", "--config.stream.tasks=3", *SMALL[:1])
    (record,) = bj.read_results(tmp_path / "run")["runs"]
    last = 100 * np.array(record["scores"][-1])
    over_tasks, over_examples = f"{last.mean():.2f}", f"{np.average(last, weights=[6, 2, 2]):.2f}"
    assert over_tasks != over_examples
    assert re.search(rf"Average accuracy +{over_tasks}\nPooled +{over_examples}\n", output)
    assert re.findall(r"\| SGD +\| (\S+)", report()[0]) == [over_tasks, over_examples]
