"""Reports from folders whose scores the tests choose."""

import csv
import html.parser
import re
import shutil
import subprocess

import numpy as np
import pytest
import scipy.stats

import bcl_jax as bj
from bcl_jax import cli
from bcl_jax.common.results import FORMAT, write_results
from bcl_jax.experiment.config import update
from bcl_jax.report import writing
from bcl_jax.report.markup import Picture

NAME = "=1+1 <b>a_b</b> & 5% {$x$} \\input|é λ 中"


@pytest.fixture
def folder(tmp_path):
    """Writes a workdir of two tasks, with each seed's final accuracy. None has diverged."""

    def folder(variant, finals, settings=(), data="a" * 64):
        config = bj.load_config(variant)
        update(config, {"stream.tasks": 2, **dict(settings)})
        runs = [
            {
                "seed": seed,
                "overrides": {},
                "status": "ok" if final else "diverged",
                "updates": 1200,
                "scores": [[0.99, 0.0], [final, final]],
                "initial_scores": [0.1, 0.1],
                "final": final,
                "forgetting": final and 0.99 - final,
                **dict.fromkeys(["backward_transfer", "forward_transfer", "validation"]),
                "environment": 0,
            }
            for seed, final in finals.items()
        ]
        results = {
            "format": FORMAT,
            "config": config.to_dict(),
            "metrics": ["accuracy"] * 2,
            "runs": runs,
            "groups": [{"overrides": {}, "runs": len(runs), "train_seconds": 30.0 * len(runs)}],
            "data_sha256": data,
            **{key: [] for key in ("trials", "selection", "environments")},
            **{key: {} for key in ("method_configs", "timing", "code_sha256")},
        }
        write_results(path := tmp_path / f"runs/{len(list(tmp_path.glob('runs/*')))}", results)
        return path

    return folder


@pytest.fixture
def cells(tmp_path, monkeypatch):
    """The rows of tables.csv, from a report without figures."""
    monkeypatch.setattr(writing, "column_figures", lambda *args, **kwargs: ())
    monkeypatch.setattr(writing, "sweep_figures", lambda *args: ())

    def cells(**options):
        bj.write_report(tmp_path / "runs", tmp_path / "out", **options)
        with (tmp_path / "out/tables.csv").open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))

    return cells


@pytest.mark.parametrize("errors", ["std", "sem", "ci95"])
def test_means_errors_and_differences_paired_by_seed(folder, cells, errors, tmp_path):
    folder("smnist_icl:er", {1: 0.70, 2: 0.82, 3: 0.88, 4: None, 9: 0.5})
    folder("smnist_icl:bcl", {0: 0.6, 1: 0.75})
    folder("smnist_icl:bcl", {1: 0.75, 2: 0.85, 3: 0.95, 4: 0.9})
    er, bcl = cells(errors=errors)
    values = np.array([60, 75, 85, 95, 90])
    sem = scipy.stats.sem(values)
    expected = {"std": values.std(), "sem": sem, "ci95": scipy.stats.t.ppf(0.975, 4) * sem}
    assert (float(bcl["mean"]), float(bcl["error"])) == pytest.approx((81, expected[errors]))
    assert [er[key] for key in ("n", "diverged", "pairs", "baseline")] == ["4", "1", "3", "bcl"]
    low, high = scipy.stats.ttest_rel([70, 82, 88], [75, 85, 95]).confidence_interval()
    assert (float(er["difference"]), float(er["difference_ci95"])) == pytest.approx(
        (-5, (high - low) / 2)
    )
    text = (tmp_path / "out/tables.md").read_text(encoding="utf-8")
    assert re.search(r"\| er +\| 72.50 ± [\d.]+ \(4 of 5\) +\| 4,400 +\| 1,200 +\| 30 ", text)
    assert f"| -5.00 [{low:+.2f}, {high:+.2f}] (3) " in text


@pytest.mark.parametrize(
    ("variant", "settings", "data", "differs"),
    [
        ("smnist_icl:er,quick", {}, "a", "benchmark"),
        ("smnist_icl:er", {}, "b", "protocol"),
        ("smnist_icl:er", {"model.width": 100}, "a", "protocol"),
        ("smnist_icl:er", {"stream.order_seed": 1}, "a", "protocol"),
        ("smnist_icl:er", {"validation.fraction": 0.1}, "a", "protocol"),
        ("smnist_icl:er", {"compute_dtype": "bfloat16"}, "a", "protocol"),
        ("smnist_icl:er", {"train.epochs": 4}, "a", "scenario"),
        ("smnist_itl:er", {}, "a", "scenario"),
        ("smnist_icl:er", {"method.memory_size": 200}, "a", "method"),
        ("smnist_icl:er", {"optimizer.learning_rate": 0.1}, "a", "method"),
    ],
)
def test_other_protocols_are_never_pooled(folder, cells, variant, settings, data, differs):
    folder("smnist_icl:er", {0: 0.8})
    folder(variant, {1: 0.6}, settings, data * 64)
    first, second = cells()
    assert (first["n"], second["n"], first["error"]) == ("1", "1", "")
    assert first[differs] != second[differs]


def test_a_stored_config_without_a_compute_dtype_counts_as_float32(folder, cells):
    folder("smnist_icl:er", {0: 0.8})
    results = bj.read_results(older := folder("smnist_icl:er", {1: 0.6}))
    del results["config"]["compute_dtype"]
    write_results(older, results)
    assert [cell["n"] for cell in cells()] == ["2"]


def test_a_users_name_stays_text_in_every_format(folder, tmp_path):
    for name in NAME, "plain":
        folder("smnist_icl:er", {0: 0.8, 1: 0.9}, {"name": name, "method.name": name})
    out = tmp_path / "out"
    assert cli.main(["report", str(tmp_path / "runs"), f"--out={out}"]) == 0
    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = texts.append
    parser.feed((out / "report.html").read_text(encoding="utf-8"))
    assert NAME in texts
    sources = [given["src"][:22] for tag, given in tags if "src" in given or "href" in given]
    assert sources == ["data:image/png;base64,"] * 3
    assert f"'{NAME}" in (out / "tables.csv").read_text(encoding="utf-8")
    assert r"\<b\>a_b\</b\> \& 5% {\$x\$} \\input\|é" in (out / "tables.md").read_text("utf-8")
    escaped = r"\& 5\% \{\$x\$\} \textbackslash{}input\textbar{}\'{e} $\lambda$ {[}U+4E2D]"
    assert escaped in (out / "tables.tex").read_text(encoding="ascii")
    assert (out / "figures/tasks.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="It needs pdflatex.")
def test_the_latex_compiles(folder, cells, tmp_path):
    for name in NAME, "[*]", "".join(map(chr, range(32, 400))):
        folder("smnist_icl:er", {0: 0.8, 1: 0.9}, {"name": name})
    cells()
    source = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{tables}"
    (tmp_path / "out/paper.tex").write_text(source + r"\end{document}")
    command = "pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"
    done = subprocess.run(command, cwd=tmp_path / "out", capture_output=True)
    assert done.returncode == 0, done.stdout


def test_a_named_baseline_has_no_stand_in(folder, cells):
    for variant in "smnist_itl:bcl", "smnist_itl:adam", "smnist_icl:er", "smnist_icl:adam":
        folder(variant, {0: 0.8})
    assert [(c["baseline"], c["pairs"]) for c in cells(baseline="er")] == [
        *[("", "0")] * 2,
        ("er", "0"),
        ("er", "1"),
    ]


def test_a_report_replaces_its_own_figures_and_no_others(folder, cells, tmp_path, monkeypatch):
    folder("smnist_icl:er", {0: 0.8})
    for name in "old", "new":
        picture = Picture(name, "", b"", b"")
        monkeypatch.setattr(writing, "sweep_figures", lambda *args, own=picture: [own])
        cells()
        (tmp_path / "out/figures/mine.png").touch()
    assert {path.stem for path in tmp_path.glob("out/figures/*.p??")} == {"new", "mine"}


def test_mistakes_are_named(folder, cells, tmp_path):
    with pytest.raises(bj.UserError, match=r"holds no results\.json"):
        cells()
    folder("smnist_icl:er", {})
    with pytest.raises(bj.UserError, match="has finished yet"):
        cells()
    folder("smnist_icl:er", {0: None})
    assert cells()[0]["mean"] == ""
    with pytest.raises(bj.UserError, match="Unknown baseline 'ewc'"):
        cells(baseline="ewc")
    folder("smnist_icl:er", {0: 0.5})
    with pytest.raises(bj.UserError, match="both hold seed 0"):
        cells()
