"""Reports from folders whose scores the tests choose."""

import html.parser
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import toys
from rich.cells import cell_len
from rich.console import Console

import bcl_jax as bj
from bcl_jax import cli
from bcl_jax.experiment.config import config_values
from bcl_jax.methods.table import METHODS
from bcl_jax.report import names, writing
from bcl_jax.report.comparisons import compare
from bcl_jax.report.folders import open_workdirs
from bcl_jax.report.markup import Picture, html_page
from bcl_jax.report.measures import COLUMNS
from bcl_jax.report.plotting import render
from bcl_jax.report.summary import summary
from bcl_jax.store.keys import KEYS, Role, identity, role
from bcl_jax.store.results import write_results

NAME = "=1+1 <b>a_b</b> & 5% {$x$} \\input|é λ 中"
RELEASED = Path(toys.__file__).with_name("format_1") / "workdir"
RECORDED = Path(toys.__file__).parents[1] / "benchmarks/reproduction"
MEASURED = {
    "scoring": "seen",
    "pooled": 0.61,
    "average_incremental": 0.72,
    "anytime": 0.53,
    "backward_transfer": -0.14,
    "stored_bytes": 4_505_600,
}


@pytest.fixture
def report(cells, tmp_path, capsys, monkeypatch):
    """The command's output at 80 columns, without figures."""
    monkeypatch.setenv("COLUMNS", "80")

    def report(*flags, code=0):
        assert cli.main(["report", str(tmp_path / "runs"), f"--out={tmp_path}/out", *flags]) == code
        return "".join(capsys.readouterr())

    return report


def written(tmp_path, kind="md"):
    return (tmp_path / f"out/tables.{kind}").read_text(encoding="utf-8")


def grids(tmp_path):
    """The header and rows of each table in tables.md."""
    blocks = [block for block in written(tmp_path).split("\n\n") if block.startswith("|")]
    lines = ([line for line in block.splitlines() if "|---" not in line] for block in blocks)
    return [[[cell.strip() for cell in line[1:-1].split(" | ")] for line in own] for own in lines]


def closing_table(workdir):
    console = Console(width=80, color_system=None)
    with console.capture() as captured:
        console.print(summary(bj.read_results(workdir)))
    return captured.get()


@pytest.mark.parametrize(
    ("spec", "source", "points"),
    [
        ("smnist_idl", "mnist", True),
        ("smnist_idl", "wine.csv", False),
        ("smnist_idl:bcl_plus", "mnist", False),
        ("smnist_idl:er", "mnist", False),
    ],
)
def test_the_closing_table_of_bcl_points_to_bcl_plus_on_mnist(folder, spec, source, points):
    table = closing_table(folder(spec, {0: 0.5}, {"data.source": source}))
    assert ("--config smnist_idl:bcl_plus" in " ".join(table.split())) == points


@pytest.mark.parametrize("errors", ["std", "sem", "ci95"])
def test_means_errors_and_differences_paired_by_seed(folder, cells, errors, tmp_path):
    folder("smnist_icl:er", {1: 0.70, 2: 0.82, 3: 0.88, 4: None, 9: 0.5})
    folder("smnist_icl:bcl", {0: 0.6, 1: 0.75})
    folder("smnist_icl:bcl", {1: 0.75, 2: 0.85, 3: 0.95, 4: 0.9})
    er, bcl = cells(errors=errors)
    values = np.array([60, 75, 85, 95, 90])
    sem = scipy.stats.sem(values)
    expected = {"std": values.std(ddof=1), "sem": sem, "ci95": scipy.stats.t.ppf(0.975, 4) * sem}
    assert (float(bcl["mean"]), float(bcl["error"])) == pytest.approx((81, expected[errors]))
    assert [er[key] for key in ("n", "diverged", "pairs", "baseline")] == ["4", "1", "3", "bcl"]
    low, high = scipy.stats.ttest_rel([70, 82, 88], [75, 85, 95]).confidence_interval()
    assert (float(er["difference"]), float(er["difference_ci95"])) == pytest.approx(
        (-5, (high - low) / 2)
    )
    text = (tmp_path / "out/tables.md").read_text(encoding="utf-8")
    assert re.search(r"\| ER +\| 72.50 ± [\d.]+ \(4 of 5\) +\| 4,400 +\| 1,200 +\| 30 ", text)
    assert f"| -5.00 [{low:+.2f}, {high:+.2f}] |" in text
    assert "over 3 pairs" in text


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
    folder("smnist_icl:er", {0: 0.8}, data="a" * 64)
    folder(variant, {1: 0.6}, settings, data * 64)
    first, second = cells()
    assert (first["n"], second["n"], first["error"]) == ("1", "1", "")
    assert first[differs] != second[differs]


def stored_with(workdir, key, value):
    """Sets a key in a workdir's config, whether or not a config may have it."""
    results = bj.read_results(workdir)
    section, _, name = key.rpartition(".")
    (results["config"].setdefault(section, {}) if section else results["config"])[name] = value
    if key == "scoring":
        results["runs"][0]["scoring"] = value
    write_results(workdir, results)


def test_seeds_under_another_softmax_get_another_row(folder, cells):
    folder("smnist_icl:er", {0: 0.8}, {"softmax": "seen"})
    folder("smnist_icl:er", {1: 0.6}, {"softmax": "all"})
    assert [(row["label"], row["n"]) for row in cells()] == [
        ("ER (softmax seen)", "1"),
        ("ER (softmax all)", "1"),
    ]


@pytest.mark.parametrize("key", [*KEYS, "novel", "novel.depth", "train.novel", "data.novel"])
def test_a_keys_role_says_where_a_report_tells_its_values_apart(folder, cells, key):
    folder("smnist_icl:er", {0: 0.8})
    other = folder("smnist_icl:er", {1: 0.6})
    value = config_values(bj.read_results(other)["config"]).get(key)
    changed = {bool: not value, str: "task"}.get(type(value), 7)
    stored_with(other, key, changed)
    rows = cells()
    # The hash identifies the data, under any name.
    if role(key) is Role.FREE or key == "data.source":
        assert [row["n"] for row in rows] == ["2"]
        return
    assert [row["n"] for row in rows] == ["1", "1"]
    fields = {"table": ("benchmark", "protocol"), "column": ("scenario",), "row": ("method",)}
    apart = [level for level, own in fields.items() if any(rows[0][f] != rows[1][f] for f in own)]
    assert apart == [role(key).level]
    found = compare([run for own in open_workdirs(other.parent) for run in own.reported])
    read = {
        (t.title, t.setup, c.label, e.label) for t in found for c in t.columns for e in c.entries
    }
    assert len(read) == 2


def test_a_whole_number_pools_with_its_float(folder, cells):
    for seed, value in enumerate([1, 1.0]):
        stored_with(folder("smnist_icl:er", {seed: 0.8}), "optimizer.weight_decay", value)
    assert [row["n"] for row in cells()] == ["2"]


def test_an_edited_file_of_code_makes_another_row(folder, cells):
    for seed, sha256 in enumerate(["a" * 12, "a" * 12, "b" * 12]):
        workdir = folder("smnist_icl:er", {seed: 0.8}, {"method.name": f"/{seed}/mine.py:xder"})
        write_results(workdir, bj.read_results(workdir) | {"code_sha256": {"mine.py": sha256}})
    assert [(row["label"], row["n"]) for row in cells()] == [
        ("xder (mine.py version aaaaaa)", "2"),
        ("xder (mine.py version bbbbbb)", "1"),
    ]


def test_rows_that_would_read_alike_name_their_folder_or_all_digits(folder, cells):
    for sha256 in "a", "b":
        stored_with(folder("smnist_icl:er", {0: 0.8}), "program.sha256", sha256)
    for rate in 0.1, 0.10000001:
        folder("smnist_icl:ewc", {0: 0.8}, {"optimizer.learning_rate": rate})
    assert [row["label"] for row in cells()] == [
        *("ER (0)", "ER (1)"),
        *("EWC (ewc learning_rate=0.1)", "EWC (ewc learning_rate=0.10000001)"),
    ]


def test_a_stored_config_without_a_compute_dtype_counts_as_float32(folder, cells):
    folder("smnist_icl:er", {0: 0.8}, revision=1)
    results = bj.read_results(older := folder("smnist_icl:er", {1: 0.6}))
    del results["config"]["compute_dtype"]
    write_results(older, results | {"format": 1})
    assert [cell["n"] for cell in cells()] == ["2"]


@pytest.mark.filterwarnings("ignore:Glyph .* missing")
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
    escaped = r"\& 5\% \{\$x\$\} {\textbackslash}input$|$\'e \ensuremath{\lambda} {[}U+4E2D]"
    assert escaped in (out / "tables.tex").read_text(encoding="ascii")
    assert (out / "figures/tasks.pdf").read_bytes().startswith(b"%PDF")


def test_a_users_name_stays_text_in_a_terminal(folder, report):
    name = "[red]x[/red] :smile: \x1b[2J"
    workdir = folder("smnist_icl:er", {0: 0.8}, {"name": name})
    for output in report("--label", "er", name), closing_table(workdir):
        assert "[red]x[/red] :smile: \ufffd[2J" in output


def test_a_name_that_is_not_utf_8_gets_a_replacement_character(folder, cells, tmp_path, capsys):
    for name in "caf\udce8", "caf\udce9":
        folder("smnist_icl:er", {0: 0.8}, {"name": name, "method.name": name})
    assert len(cells()) == 2
    assert cli.main(["report", str(tmp_path / "runs"), f"--out={tmp_path}/out"]) == 0
    for name in "tables.md", "tables.csv", "report.html":
        assert "caf\ufffd" in (tmp_path / "out" / name).read_text(encoding="utf-8")
    assert cli.main(["report", str(tmp_path / "th\udce9")]) == 2
    out, err = capsys.readouterr()
    assert "caf\ufffd" in out and "th\ufffd" in err
    picture = render("a", lambda figure: "caf\udce9", title="caf\udce9")
    assert html_page(["caf\udce9"], [("caf\udce9", [], [picture])]).count("caf\ufffd") >= 3


@pytest.mark.integration
def test_the_latex_compiles_and_fits_five_and_a_half_inches(folder, cells, tmp_path):
    characters = "".join(map(chr, [*range(32, 400), *range(0x390, 0x3D0)])) + "†–—‘’“”…‖∂"
    for name in NAME, "[*]", *(characters[start : start + 8] for start in range(0, 448, 8)):
        folder("smnist_icl:er", {0: 0.8, 1: 0.9}, {"name": name}, **MEASURED)
    for scenario in "itl", "idl":
        folder(f"smnist_{scenario}:bcl_released", {0: 0.5, 1: 0.99, 2: 0.7}, **MEASURED)
        folder(f"smnist_{scenario}:er", {0: 0.2, 1: 0.99, 2: None}, **MEASURED)
    cells()
    (tmp_path / "out/usual.tex").write_text(written(tmp_path, "tex"))
    cells(columns=COLUMNS)
    source = (
        r"\documentclass{article}\usepackage{booktabs,graphicx}\textwidth=5.5in\begin{document}"
    )
    (tmp_path / "out/paper.tex").write_text(source + r"\input{usual}\input{tables}\end{document}")
    command = "pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"
    done = subprocess.run(command, cwd=tmp_path / "out", capture_output=True)
    assert done.returncode == 0, done.stdout
    assert re.findall(rb"Overfull.*|Float too large.*", done.stdout) == []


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


def test_methods_and_scenarios_have_their_papers_names(folder, cells, tmp_path):
    for variant in "icl:derpp", "icl:er_ace", "idl:bcl", "itl:agem":
        folder(f"smnist_{variant}", {0: 0.8})
    folder("smnist_icl:er", {0: 0.8}, {"method.name": "/home/a/mine.py:clser"})
    cells()
    header, *rows = grids(tmp_path)[0]
    assert header[:4] == ["Method", "Task-IL", "Domain-IL", "Class-IL"]
    assert [row[0] for row in rows] == ["DER++", "ER-ACE", "clser", "A-GEM", "BCL"]
    assert written(tmp_path).startswith("Split-MNIST (2 tasks): ")
    assert r"DER++ & {\textendash} & {\textendash} & " in written(tmp_path, "tex")


def test_all_tables_of_a_benchmark_have_one_order_of_rows(folder, cells, tmp_path):
    for variant in "itl:ewc", "itl:er", "icl:derpp", "icl:er", "icl:ewc":
        folder(f"smnist_{variant}", {0: 0.8}, **MEASURED)
    cells()
    orders = {tuple(row[0] for row in rows) for _, *rows in grids(tmp_path)}
    assert orders == {("DER++", "ER", "EWC"), ("ER", "EWC")}


def test_every_built_in_method_has_a_papers_name():
    assert sorted(names.METHODS) == sorted(METHODS)


def test_the_usual_tables_hold_the_metrics_and_the_bytes(folder, cells, tmp_path):
    folder("smnist_icl:er", {0: 0.8}, **MEASURED)
    cells()
    final, further = (dict(zip(*grid, strict=True)) for grid in grids(tmp_path))
    assert (final["Accuracy (%)"], final["Stored bytes"]) == ("80.00", "4.51 MB")
    assert further == {
        "Method": "ER",
        "Pooled": "61.00",
        "Average incremental": "72.00",
        "Anytime": "53.00",
        "Forgetting": "19.00",
        "Generalization": "0.00",
        "Backward transfer": "-14.00",
    }


def test_labels_order_and_columns_by_flag_and_in_python(folder, cells, report, tmp_path):
    folder("smnist_icl:bcl", {0: 0.9})
    folder("smnist_icl:er", {0: 0.8})
    folder("smnist_icl:er", {0: 0.7}, {"method.memory_size": 200})
    report(
        *("--label", "er", "Replay", "--label", "bcl", "Ours", "--label", "Class-IL", "CIL"),
        *("--order", "ER (memory 4,400),er", "--columns", "forgetting,final,updates"),
    )
    assert grids(tmp_path)[0] == [
        ["Method", "Forgetting", "Final", "Updates"],
        ["Replay (memory 4,400)", "19.00", "80.00", "1,200"],
        ["Replay (memory 200)", "29.00", "70.00", "1,200"],
        ["Ours", "**9.00**", "**90.00**", "1,200"],
    ]
    by_flag = written(tmp_path, "tex")
    assert "(2 tasks), CIL: " in by_flag
    cells(
        labels={"er": "Replay", "bcl": "Ours", "Class-IL": "CIL"},
        order=["ER (memory 4,400)", "er"],
        columns=["forgetting", "final", "updates"],
    )
    assert written(tmp_path, "tex") == by_flag


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--label", "derp", "X"], "Did you mean derpp"),
        (["--label", "er", " "], "must be some text"),
        (["--label", "er", "DER++"], "would both read 'DER++'"),
        (["--order", "er,ewc"], "Unknown row to order 'ewc'"),
        (["--columns", "forgeting"], "Did you mean forgetting"),
    ],
)
def test_a_wrong_arrangement_is_refused(folder, report, flags, message, tmp_path):
    folder("smnist_icl:er", {0: 0.8})
    folder("smnist_icl:derpp", {0: 0.8})
    assert message in report(*flags, code=2)
    assert not (tmp_path / "out").exists()


def test_the_best_as_shown_is_bold_and_each_table_has_a_label(folder, cells, tmp_path):
    for method, final in ("bcl", 0.9), ("er", 0.90001), ("ewc", 0.2):
        folder(f"smnist_icl:{method}", {0: final})
    folder("smnist_icl:er", {0: 0.5}, {"model.width": 100})
    cells()
    tex = written(tmp_path, "tex")
    assert re.findall(r"\\textbf\{(.*?)\}", tex) == ["90.00", "90.00", "9.00", "9.00"]
    assert re.findall(r"\\label\{tab:split-mnist-(.*?)\}", tex) == [
        *("final", "metrics", "differences"),
        *("final:2", "metrics:2"),
    ]
    assert tex.count(r"\begin{table}") == 5


def test_the_least_error_is_bold(folder, cells, tmp_path):
    for method, error in ("bcl", 0.012345), ("er", 0.5):
        results = bj.read_results(workdir := folder(f"smnist_icl:{method}", {0: error}))
        write_results(workdir, results | {"metrics": ["mse"] * 2})
    cells()
    assert [row[1] for row in grids(tmp_path)[0]] == ["Squared error", "**0.01235**", "0.5"]


def test_a_run_and_its_report_round_alike(folder, report, tmp_path):
    # Their mean is 77.825, which no float is.
    workdir = folder("smnist_icl:er", {0: float(np.float32(0.7781)), 1: float(np.float32(0.7784))})
    for text in closing_table(workdir), report(), written(tmp_path), written(tmp_path, "tex"):
        assert set(re.findall(r"77\.8\d", text)) == {"77.83"}


@pytest.mark.parametrize(
    ("fields", "differs", "said"),
    [
        ({"scoring": "all"}, "scoring", "all outputs"),
        ({"revision": 2}, "revision", "revision 2"),
    ],
)
def test_runs_under_other_rules_are_never_pooled(folder, cells, fields, differs, said, tmp_path):
    ours = folder("smnist_icl:er", {0: 0.8}, **MEASURED)
    theirs = folder("smnist_icl:er", {1: 0.6}, **MEASURED | fields)
    apart = cells()
    assert [(row["n"], float(row["mean"])) for row in apart] == [("1", 80), ("1", 60)]
    assert apart[0][differs] != apart[1][differs]
    assert said in written(tmp_path)

    results = bj.read_results(ours)
    write_results(ours, results | {"runs": results["runs"] + bj.read_results(theirs)["runs"]})
    shutil.rmtree(theirs)
    assert [row["n"] for row in cells()] == ["1", "1"]
    assert re.search(r"Average accuracy +80\.00 +60\.00\n", closing_table(ours))


def test_revisions_are_named_only_where_they_meet(folder, cells, report, tmp_path):
    folder("smnist_icl:er", {0: 0.8}, **MEASURED)
    folder("smnist_itl:er", {0: 0.9}, **MEASURED)
    assert "revision" not in report().replace(str(tmp_path), "")
    folder("smnist_itl:er", {1: 0.7}, revision=1)
    report("--columns", "updates,final")
    assert [row[:2] for row in grids(tmp_path)[0]] == [
        ["Method", "Updates"],
        ["ER (revision 3)", "1,200"],
        ["ER (revision 1)", "1,200"],
        ["ER", "1,200"],
    ]
    assert "differ between these runs: revision 1, revision 3." in written(tmp_path)


def test_a_run_from_before_one_of_its_methods_keys_pools_with_later_ones(folder, cells):
    results = bj.read_results(earlier := folder("smnist_idl:derpp", {0: 0.8}))
    del results["config"]["method"]["separate_passes"]
    write_results(earlier, results | {"format": 1})
    folder("smnist_idl:derpp", {1: 0.6}, revision=1)
    assert [row["n"] for row in cells()] == ["2"]


def test_every_key_added_since_the_recorded_runs_has_its_default_in_them():
    recorded = (RELEASED.parents[2] / "benchmarks/reproduction").glob("smnist_icl-*")
    for workdir in open_workdirs(recorded):
        settings = workdir.reported[0].settings
        today = config_values(bj.load_config(f"smnist_icl:{settings['method.name']}"))
        added = today.keys() - config_values(workdir.results["config"]).keys()
        compared = (added & identity(today).keys()) - {"data.normalize_by", "scoring"}
        assert {key: settings[key] for key in compared} == {key: today[key] for key in compared}


@pytest.mark.parametrize(
    ("changes", "named"), [({}, False), ({"model.xavier": True, "train.shuffle": False}, True)]
)
def test_a_caption_names_rare_settings_only_when_they_are_used(folder, changes, named):
    (comparison,) = compare(open_workdirs([folder("smnist_icl:er", {0: 0.8}, changes)])[0].reported)
    assert ("xavier" in comparison.setup) == ("shuffle" in comparison.setup) == named


def test_a_caption_says_when_anytime_was_measured_unalike(folder, report, tmp_path):
    folder("smnist_icl:er", {0: 0.8}, **MEASURED)
    folder("smnist_icl:bcl", {0: 0.8}, **MEASURED)
    report()
    assert "how often" not in written(tmp_path)
    folder("smnist_icl:derpp", {0: 0.8}, {"curves.every": 5}, **MEASURED)
    report()
    assert "how often" in written(tmp_path)


def test_a_run_without_a_rule_scored_all_outputs_which_only_class_il_minds(folder, cells):
    for scenario in "icl", "itl":
        folder(f"smnist_{scenario}:er", {0: 0.8})
        folder(f"smnist_{scenario}:er", {1: 0.8}, scoring="all")
        folder(f"smnist_{scenario}:er", {2: 0.8}, scoring="seen")
    assert [(row["scoring"], row["n"]) for row in cells()] == [
        ("", "3"),
        ("all", "2"),
        ("seen", "1"),
    ]


def test_a_released_workdir_reports_once_it_has_finished(cells, tmp_path):
    workdir = shutil.copytree(RELEASED, tmp_path / "runs/stopped")
    with pytest.raises(bj.UserError, match="has finished yet"):
        cells()
    assert cli.main(["resume", str(workdir)]) == 0
    (row,) = cells()
    finals = [100 * run["final"] for run in bj.read_results(workdir)["runs"]]
    assert (row["label"], row["n"], row["scoring"]) == ("ER", "2", "all")
    assert float(row["mean"]) == pytest.approx(np.mean(finals))


def test_released_results_keep_the_released_columns_of_the_csv(cells, tmp_path):
    workdir = shutil.copytree(RECORDED / "smnist_icl-adam", tmp_path / "runs/adam")
    (row,) = cells()
    released = (
        "benchmark protocol metric scenario method n diverged mean error error_kind "
        "stored_examples updates train_seconds baseline pairs difference difference_ci95 settings"
    )
    assert " ".join(list(row)[:18]) == released
    assert [row[key] for key in ("benchmark", "scenario", "method", "pooled", "stored_bytes")] == [
        *("mnist, 5 split tasks", "ICL", "adam"),
        *("", ""),
    ]
    finals = [100 * run["final"] for run in bj.read_results(workdir)["runs"]]
    assert float(row["mean"]) == pytest.approx(np.mean(finals))
    assert grids(tmp_path)[1][0] == ["Method", "Forgetting", "Generalization", "Backward transfer"]


def test_seeds_are_counted_in_the_first_column_that_has_values(folder, cells, tmp_path):
    folder("smnist_icl:er", {0: 0.8, 1: 0.8, 2: None})
    cells(columns=["pooled", "forgetting"])
    assert grids(tmp_path)[0][1] == ["ER", "–", "19.00 ± 0.00 (2 of 3)"]


@pytest.mark.parametrize("label", ["BCL (released code)", "经验回放" * 4, "a_long_name_" * 4])
def test_a_terminal_of_80_columns_breaks_no_name_or_number(folder, report, label, tmp_path):
    for scenario in "itl", "idl", "icl":
        for method, final in ("bcl", 0.9), ("er", 0.4):
            folder(f"smnist_{scenario}:{method}", {0: final, 1: 0.6, 2: 0.3}, **MEASURED)
    output = report("--label", "er", label).partition("Report: ")[0]
    assert max(map(cell_len, output.splitlines())) <= 80
    shown = {cell.strip("*") for _, *rows in grids(tmp_path) for row in rows for cell in row[1:]}
    assert [text for text in (label, *shown) if text not in output] == []


def test_the_closing_table_of_a_wide_sweep_breaks_no_name_or_number(folder, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    point = {"optimizer.learning_rate": 0.0031622776601683794, "method.memory_size": 4400}
    sweep = {key: [value] for key, value in point.items()}
    workdir = folder(
        "smnist_icl:er", {0: 0.8, 1: 0.5}, {"sweep": sweep}, overrides=point, **MEASURED
    )
    output = closing_table(workdir)
    assert max(map(len, output.splitlines())) <= 80
    texts = *point, "0.0031622776601683794", "65.00 ± 21.21", "72.00 ± 0.00", "34.00 ± 21.21"
    assert [text for text in texts if text not in output] == []


def test_copies_of_a_seed_may_differ_only_in_the_tasks_scored_ahead(folder, cells):
    def write(ahead, learned):
        scores = [[0.9, 0.1, ahead], [learned, 0.9, 0.1], [0.5, 0.5, 0.5]]
        folder("smnist_icl:er", {0: 0.5}, {"stream.tasks": 3}, scores=scores)

    write(ahead=0.1, learned=0.8)
    write(ahead=None, learned=0.8)
    assert len(cells()) == 1
    write(ahead=0.1, learned=None)
    with pytest.raises(bj.UserError, match="both hold seed 0"):
        cells()
