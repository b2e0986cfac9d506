"""What `--dry-run` makes of people's data and class orders, before anything trains."""

import numpy as np
import pytest
from scipy import sparse

from bcl_jax import cli

X, Y = np.eye(94), np.arange(94) % 47
MANY = X, Y, X, Y
SPARSE = (sparse.csr_matrix(X), Y) * 2
TEXT_THEN_NUMBERS = X, np.char.add("class ", Y.astype(str)), X, Y
BLANK = (X, np.where(Y == 3, "", Y.astype(str))) * 2
CHANNELS_FIRST = (np.zeros((94, 3, 28, 28), np.uint8), Y) * 2
RECURRING = [(X[:2], labels) * 2 for labels in (["ant", "bee"], ["ant", "cat"])]


@pytest.fixture
def dry_run(tmp_path, capsys):
    def dry_run(data, *settings):
        settings = f"data.source={__file__}:{data}", "data.padding=0", *settings
        flags = [f"--config.{setting}" for setting in settings]
        command = "run", "--config=smnist_icl:sgd", "--dry-run", f"--workdir={tmp_path}/run"
        return cli.main([*command, *flags]), " ".join("".join(capsys.readouterr()).split())

    return dry_run


@pytest.mark.parametrize(
    ("data", "settings", "outputs"),
    [
        ("MANY", [], "2 × 10; 3 × 9"),
        ("MANY", ["stream.first_classes=10"], "2 × 10; 3 × 9"),
        ("MANY", ["stream.classes_per_task=10"], "4 × 10; 7"),
        ("MANY", [f"stream.order={list(range(40))}"], "5 × 8"),
        ("MANY", ["stream.order=[9, 8, 7, 6, 5, 4, 3, 2, 1, 0]"], "5 × 2"),
        ("SPARSE", [], "2 × 10; 3 × 9"),
    ],
)
@pytest.mark.integration
def test_what_is_taken(dry_run, data, settings, outputs):
    code, text = dry_run(data, *settings)
    assert code == 0
    assert f"Tasks: 5, with outputs {outputs} Training" in text


@pytest.mark.parametrize(
    ("data", "settings", "ending"),
    [
        ("TEXT_THEN_NUMBERS", [], "Give all labels as one type, with one encoding."),
        ("BLANK", [], "is blank: missing. Give that example a label, or drop it."),
        ("CHANNELS_FIRST", ["data.per_channel"], "Use np.moveaxis(x, 1, -1)."),
        ("CHANNELS_FIRST", ["data.augment=crop_and_flip"], "Use np.moveaxis(x, 1, -1)."),
        ("CHANNELS_FIRST", ["model.name=convnet"], "Use np.moveaxis(x, 1, -1)."),
        ("MANY", ["data.augment=crop_and_flip"], "needs images, not inputs of shape (94,)."),
        ("RECURRING", [], "is a list of tasks, so set stream.kind=given."),
    ],
)
def test_a_refusal_ends_with_its_own_remedy(dry_run, data, settings, ending):
    code, text = dry_run(data, *settings)
    assert code == 2
    assert text.endswith(ending)


def test_given_tasks_may_share_labels(dry_run):
    code, text = dry_run("RECURRING", "stream.kind=given", "stream.tasks=2")
    assert code == 0, text
