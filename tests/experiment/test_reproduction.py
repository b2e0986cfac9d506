import re
from pathlib import Path

import pytest
import toys

import bcl_jax as bj
from bcl_jax import cli
from bcl_jax.data.dataset import fingerprint
from bcl_jax.experiment import reproduction
from bcl_jax.experiment.reproduction import SOURCES, published_figures
from bcl_jax.store.results import write_results

ROOT = Path(__file__).parents[2]


def figure(config, method):
    return next(f for f in published_figures() if (f.config, f.method) == (config, method))


@pytest.mark.parametrize(
    ("config", "method", "seeds", "tolerance"),
    [
        ("smnist_icl", "adam", 5, 0.5),
        ("smnist_itl", "adam", 5, 3 * 2.14 * 0.4**0.5),
        ("smnist_idl", "lwf", 5, 3 * 1.26 * 20**0.5 * 0.5),  # Published as a standard error.
        ("smnist_idl", "bcl_released", 2, 0.5),  # Published without a spread.
    ],
)
def test_the_tolerance_rule(config, method, seeds, tolerance):
    assert figure(config, method).tolerance(seeds) == pytest.approx(tolerance)


@pytest.mark.parametrize(
    ("finals", "diverged", "verdict"),
    [
        ([19.3], 0, "ok"),
        ([19.2], 0, "MISS"),
        ([20.3], 0, "MISS"),
        ([19.7], 1, "DIVERGED"),
        ([], 0, "not run"),
    ],
)
def test_verdicts(finals, diverged, verdict):
    (cell,) = reproduction.cells("smnist", ["adam"], ["icl"])
    comparison = reproduction.Comparison(cell, finals, diverged, *cell.figures)
    assert (comparison.verdict, comparison.failed) == (verdict, verdict.isupper())


def test_every_figure_has_a_source_and_a_cell_with_its_protocol():
    cells = [
        cell for benchmark in reproduction.BENCHMARKS for cell in reproduction.cells(benchmark)
    ]
    assert len({cell.folder for cell in cells}) == len(cells) >= 6 * len(reproduction.FROM_PAPERS)
    assert sum(len(cell.figures) for cell in cells) == len(published_figures())
    for cell in cells:
        for published in cell.figures:
            assert published.source in SOURCES
            assert published.memory == cell.memory
            assert published.epochs == (
                None if cell.config.train.steps else cell.config.train.epochs
            )


def test_reproduce_runs_a_cell_once_and_fails_on_a_miss(tmp_path, capsys, monkeypatch):
    data = toys.write_idx(tmp_path / "noise")
    command = ["reproduce", "smnist", "--methods=sgd", "--scenarios=ITL", "--seeds=2"]
    command += ["--workdir=~", f"--data-dir={data}"]
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cli.main(command) == 2
    assert "figures are for MNIST" in capsys.readouterr().err
    monkeypatch.setattr(reproduction, "MNIST_SHA256", fingerprint(bj.load_dataset("mnist", data)))
    assert cli.main([*command, "--no-train", "--workdir=~/none"]) == 2
    assert cli.main([*command, "--no-train"]) == 0
    assert "not run" in capsys.readouterr().out
    assert cli.main(command) == 1
    table = capsys.readouterr().out
    mean = 50 * sum(run["final"] for run in bj.read_results(tmp_path / "smnist_itl-sgd")["runs"])
    for text in (f"{mean:.2f} ±", "97.65 ± 0.28", f"{mean - 97.65:.2f}", "MISS", "0 of 1 compared"):
        assert text in table
    monkeypatch.setattr(
        "bcl_jax.experiment.run.config_job",
        lambda *args, **kwargs: pytest.fail("It ran again."),
    )
    assert cli.main(command) == 1
    assert capsys.readouterr().out == table
    (cell,) = reproduction.cells("smnist", ["sgd"], ["itl"], seeds=1)
    assert len(reproduction.compare(cell, tmp_path)[0].finals) == 1
    monkeypatch.undo()
    with pytest.raises(bj.UserError, match="has other data"):
        reproduction.compare(cell, tmp_path)


def test_cells_that_have_no_row_are_counted(tmp_path, capsys):
    command = ["reproduce", "pmnist", "--methods=er,sgd", "--no-train", f"--workdir={tmp_path}"]
    assert cli.main(command) == 0
    table = capsys.readouterr().out
    assert "3 more not run. Left out, with no published figure and no run yet: 3 cells" in table


def test_seeds_of_another_revision_get_their_own_row(tmp_path):
    (cell,) = reproduction.cells("smnist", ["sgd"], ["itl"])
    results = bj.read_results(ROOT / "benchmarks/reproduction" / cell.folder)
    results["runs"][-1]["revision"] = 3
    (tmp_path / cell.folder).mkdir()
    write_results(tmp_path / cell.folder, results)
    earlier, later = reproduction.compare(cell, tmp_path)
    assert earlier.finals + later.finals == [100 * run["final"] for run in results["runs"]]
    assert re.search(r"sgd \(revision 3\) .* 1 of 5", reproduction.reproduction_table([later]))


@pytest.mark.parametrize("benchmark", reproduction.BENCHMARKS)
@pytest.mark.integration
def test_the_docs_show_the_recorded_runs(benchmark, capsys):
    cli.main(["reproduce", benchmark, "--no-train", f"--workdir={ROOT}/benchmarks/reproduction"])
    table = capsys.readouterr().out
    assert "| ok " in table
    assert table in (ROOT / "benchmarks/reproduction/README.md").read_text(encoding="utf-8")
