"""What the figures show, read from matplotlib's objects."""

import html
import re

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.text import Text

import bcl_jax as bj
from bcl_jax.report import plotting
from bcl_jax.report.score_figures import MAX_CELLS, confusion_matrix
from bcl_jax.store.arrays import Confusion, write_confusion

# Classes c and d came first, and all of their examples are taken for the last class, b.
BIASED = Confusion(
    true=np.array([0, 1, 2, 3]),
    predicted=np.array([0, 1, 1, 1]),
    counts=np.array([10, 10, 10, 20]),
    labels=np.array(list("abcd")),
    tasks=np.array([1, 1, 0, 0]),
)


@pytest.fixture
def figures(tmp_path, monkeypatch):
    """A report's figures by name. They are drawn, but not laid out or saved."""
    drawn = {}

    def render(name, draw, *_):
        drawn[name] = Figure()
        return plotting.Picture(name, draw(drawn[name]), b"", b"")

    monkeypatch.setattr(plotting, "render", render)

    def figures(runs=tmp_path / "runs", **options):
        drawn.clear()
        bj.write_report(runs, tmp_path / "out", **options)
        return dict(drawn)

    return figures


def colors(figure):
    (legend,) = figure.legends
    pairs = zip(legend.get_texts(), legend.legend_handles, strict=True)
    return {text.get_text(): line.get_color() for text, line in pairs}


def test_a_method_keeps_its_colour_whatever_stands_beside_it(folder, figures):
    folder("smnist_icl:ewc", {0: 0.2})
    small = folder("smnist_icl:er", {0: 0.7}, {"method.memory_size": 200})
    folder("smnist_icl:er", {0: 0.8})
    folder("smnist_icl:er", {0: 0.6}, {"method.name": "mine.py:clser"})
    drawn = figures(order=["clser"])
    together = colors(drawn["tasks"])
    assert list(together) == ["clser", "EWC", "ER (memory 200)", "ER (memory 4,400)"]
    assert (len(set(together.values())), colors(drawn["forgetting"])) == (4, together)
    er = {"ER": together["ER (memory 200)"]}
    assert colors(drawn["sweep1-method_memory_size"]) == colors(figures(small)["tasks"]) == er


def test_a_legend_has_the_users_label_and_says_what_bands_are(folder, figures):
    folder("smnist_icl:er", {0: 0.7, 1: 0.8, 2: 0.9})
    figure = figures(errors="sem", labels={"er": "_mine"})["tasks"]
    assert list(colors(figure)) == ["_mine"]
    assert figure.legends[0].get_title().get_text() == "Bands: ± standard error over 3 seeds"


def test_the_confusion_figure_shows_a_bias_towards_the_latest_classes(folder, figures, tmp_path):
    write_confusion(folder("smnist_icl:er", {0: 0.5}), {}, 0, BIASED)
    bars, matrix, _ = figures()["confusion"].axes
    assert [label.get_text() for label in matrix.get_yticklabels()] == list("cdab")
    shares = [[0, 0, 0, 100], [0, 0, 0, 100], [0, 0, 100, 0], [0, 0, 0, 100]]
    np.testing.assert_array_equal(matrix.collections[0].get_array(), shares)
    assert [bar.get_height() for bar in bars.containers[0]] == [0, 100]
    assert bars.patches[-1].get_data().values.tolist() == [60, 40]
    assert r"\includegraphics{figures/confusion.pdf}" in (tmp_path / "out/figures.tex").read_text()


def test_seeds_with_other_class_orders_add_up_by_arrival():
    matrix = confusion_matrix([BIASED, BIASED._replace(tasks=np.array([0, 0, 1, 1]))])
    assert (matrix.labels, matrix.shares[0].tolist()) == (None, [50, 0, 0, 50])


def test_a_thousand_classes_share_cells_that_cross_no_task():
    classes = np.arange(1000)
    matrix = confusion_matrix([Confusion(classes, classes, classes + 1, classes, classes // 125)])
    assert set(matrix.starts) <= set(matrix.edges)
    assert len(matrix.shares) == pytest.approx(MAX_CELLS, abs=8)
    np.testing.assert_array_equal(matrix.shares, 100 * np.eye(len(matrix.shares)))


def labelled(text, **options):
    return plotting.render("name", lambda figure: figure.text(0.1, 0.5, text).get_text(), **options)


def test_a_title_stands_in_the_png_alone():
    bare, titled = labelled("x"), labelled("x", title="Split-MNIST")
    assert (titled.pdf == bare.pdf, titled.png == bare.png) == (True, False)


def test_a_reports_figure_has_no_title_but_a_caption(folder, figures, tmp_path):
    folder("smnist_icl:er", {0: 0.7})
    texts = [text.get_text() for figure in figures().values() for text in figure.findobj(Text)]
    assert [text for text in texts if "MNIST" in text or "Class-IL" in text] == []
    captions = (tmp_path / "out/figures.tex").read_text()
    assert captions.count(r"\caption{Split-MNIST (2 tasks), Class-IL") == 3


@pytest.fixture
def font_manager(monkeypatch):
    """matplotlib's list of fonts, with DejaVu's alone."""
    own = [entry for entry in fontManager.ttflist if "DejaVu" in entry.name]
    monkeypatch.setattr(fontManager, "ttflist", own)
    return fontManager


@pytest.mark.filterwarnings("error")
def test_an_installed_font_draws_chinese(font_manager, tmp_path):
    from fontTools.fontBuilder import FontBuilder
    from fontTools.pens.ttGlyphPen import TTGlyphPen

    font, glyphs = FontBuilder(1000), [".notdef", "zhong"]
    font.setupGlyphOrder(glyphs)
    font.setupCharacterMap({ord("中"): "zhong"})
    font.setupGlyf({name: TTGlyphPen(None).glyph() for name in glyphs})
    font.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable(
        {"familyName": "Noto Sans CJK SC", "styleName": "Regular", "psName": "Hanzi"}
    )
    font.setupOS2()
    font.setupPost()
    font.save(path := str(tmp_path / "hanzi.ttf"))
    font_manager.addfont(path)
    assert b"Hanzi" in labelled("ER 中").pdf


@pytest.mark.usefixtures("font_manager")
def test_warnings_name_a_character_that_the_fonts_and_latex_lack(folder, tmp_path, caplog):
    workdir = folder("smnist_icl:er", {0: 0.7}, forgetting=None)
    with pytest.warns(UserWarning, match="56DE.*missing from font"):
        bj.write_report(workdir, tmp_path / "out", labels={"er": "回"})
    assert ("pdflatex lacks '回'" in caplog.text, "not found" in caplog.text) == (True, False)


@pytest.mark.parametrize(("split", "validation"), [("test", None), ("validation", 0.7)])
def test_captions_name_the_split_of_the_curves(folder, figures, split, validation, tmp_path):
    """A data set may bring its own validation split, so `validation.fraction` stays 0."""
    workdir = folder("smnist_icl:er", {0: 0.7}, validation=validation, anytime=0.6)
    lines = ["seed,task,step,total_step,metric,tested_task,value"]
    for place in "1,1,1", "1,2,2", "2,1,3", "2,2,4":
        cells = "loss,", f"{split}_accuracy,1", f"{split}_accuracy,2"
        lines += [f"0,{place},{own},0.5" for own in cells]
    (workdir / "curves.csv").write_text("\n".join(lines) + "\n")
    assert {"switches", "training"} <= figures().keys()
    page = html.unescape((tmp_path / "out/report.html").read_text("utf-8"))
    assert re.findall(r"sample of (?:the|each task's) (\w+) data", page) == [split] * 3
