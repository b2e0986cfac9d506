"""One data set gives the same arrays and, under every method, the same scores in any form."""

import functools
import tempfile

import hypothesis
import hypothesis.strategies as st
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import toys
from jobs import job_of, trained_batch
from scipy import sparse

import bcl_jax as bj
from bcl_jax.methods.table import METHODS
from bcl_jax.sources.array_files import KERAS_NAMES

WORDS = np.array(["ant", "bee", "cat", "dög"])
RNG = np.random.default_rng(0)
# Whole numbers, so that each type holds them. The test split lacks a class, which shifts dummies.
Y_TRAIN, Y_TEST = RNG.permutation(np.arange(32) % 4), RNG.choice([0, 2, 3], 96)
X_TRAIN, X_TEST = (
    (RNG.integers(0, 9, (len(y), 4)) + 4 * np.eye(4)[y]).astype(np.float32)
    for y in (Y_TRAIN, Y_TEST)
)


def frame(x, later):
    """Only the training split's order of columns counts, so the test split has another."""
    return pd.DataFrame(x, columns=list("pqrs"))[list("rpsq" if later else "pqrs")]


INPUTS = {
    "frame": frame,
    "nullable frame": lambda x, later: frame(x, later).astype("Int64"),
    "mixed frame": lambda x, later: frame(x, later).astype({"p": int, "q": object}),
    "series of rows": lambda x, later: pd.Series(list(x)),
    "lists": lambda x, later: x.astype(int).tolist(),
    "float64 and int16": lambda x, later: x.astype(np.int16 if later else np.float64),
    "big-endian columns": lambda x, later: np.asfortranarray(x, ">f2"),
    "masked": lambda x, later: np.ma.masked_less(x, 0),
    "jax": lambda x, later: jnp.asarray(x),
    "sparse": lambda x, later: sparse.coo_array(x) if later else sparse.csr_matrix(x, dtype=int),
}
LABELS = {
    "dummies": lambda y, later: pd.get_dummies(WORDS[y]).iloc[:, :: -1 if later else 1],
    "dummies of numbers": lambda y, later: pd.get_dummies(y + 1, dtype=float),
    "strings, then dummies": lambda y, later: pd.get_dummies(WORDS[y]) if later else WORDS[y],
    "one-hot": lambda y, later: np.eye(4)[y],
    "sparse one-hot": lambda y, later: sparse.csr_array(np.eye(4)[y]),
    "strings": lambda y, later: WORDS[y].tolist(),
    "bytes": lambda y, later: np.char.encode(WORDS[y], "utf-8"),
    "numerals": lambda y, later: (y + 8).astype(str),
    "categorical": lambda y, later: pd.Series(pd.Categorical(WORDS[y], [*WORDS, "unused"])),
    "nullable": lambda y, later: pd.Series(y, dtype="UInt8"),
    "nullable strings": lambda y, later: pd.Series(WORDS[y], dtype="string"),
    "column": lambda y, later: pd.DataFrame({"label": 3.0 * y - 5}),
}


def through_npz(*arrays):
    dataset = bj.Dataset(arrays[:2], arrays[2:])
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/a.npz", **as_dict(*dataset.train, *dataset.test))
        return bj.load_dataset(f"{folder}/a.npz")


def as_dict(*arrays):
    return dict(zip(KERAS_NAMES, arrays, strict=True))


CONTAINERS = {
    "dict": as_dict,
    "tuple": lambda *arrays: arrays,
    "pairs": lambda *arrays: (arrays[:2], arrays[2:]),
    "dataset": lambda *arrays: bj.Dataset(arrays[:2], arrays[2:]),
    "npz": through_npz,
}
# Generative replay draws pixels, so it takes only the forms that can hold uint8.
GENERATIVE = ("dgr", "dgr_distill", "rtf")
UINT8_INPUTS = ("frame", "series of rows", "masked", "jax")
SMALL = {"memory_size": 8, "updates_per_batch": 1, "generator_width": 4, "latents": 2, "width": 8}


def forms(inputs):
    return st.tuples(*(st.sampled_from(list(names)) for names in (inputs, LABELS, CONTAINERS)))


def stream_in(form, dtype=np.float32):
    """The stream of the data in a drawn form, or for None as plain arrays."""
    train, test = X_TRAIN.astype(dtype), X_TEST.astype(dtype)
    if form is None:
        return bj.split_stream((train, Y_TRAIN, test, Y_TEST), 2)
    x, y, container = INPUTS[form[0]], LABELS[form[1]], CONTAINERS[form[2]]
    arrays = x(train, False), y(Y_TRAIN, False), x(test, True), y(Y_TEST, True)
    return bj.split_stream(container(*arrays), 2)


def what_training_sees(stream):
    tasks = [*stream.train_tasks(put=lambda a: a), *stream.test_tasks(put=lambda a: a)]
    arrays = [array for task in tasks for array in (task.inputs, task.rows, task.labels)]
    return arrays, [array.dtype for array in arrays], stream.moments(), stream.sizes


@hypothesis.settings(max_examples=120)
@hypothesis.given(forms(INPUTS))
def test_every_form_reaches_training_as_the_same_arrays(form):
    np.testing.assert_equal(
        what_training_sees(stream_in(form)), what_training_sees(stream_in(None))
    )


@pytest.mark.parametrize(
    "name",
    [n if n == "er" else pytest.param(n, marks=pytest.mark.integration) for n in METHODS],
)
def test_every_method_scores_alike_on_any_form(name):
    method, compiled = METHODS[name], {}
    settings = {key: value for key, value in SMALL.items() if key in method.settings()}
    dtype, inputs = (np.uint8, UINT8_INPUTS) if name in GENERATIVE else (np.float32, INPUTS)

    def scores(form):
        stream = stream_in(form, dtype)
        # The forms share the clean run's programs. The test above compares their moments.
        problem = toys.problem_for(stream, width=4)
        learner = functools.partial(method.bind(settings), problem, optax.sgd(0.2))
        stream = stream.merged() if method.merged else stream
        job = job_of(learner, stream, 2, 8, compiled=compiled)
        return trained_batch(job, [0]).scores

    clean = scores(None)
    assert (clean.test[0, -1] != clean.initial[0]).any()

    @hypothesis.seed(name)
    @hypothesis.settings(max_examples=4)
    @hypothesis.given(forms(inputs))
    def check(form):
        np.testing.assert_array_equal(scores(form).test, clean.test)

    check()
