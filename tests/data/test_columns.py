"""Which columns of a table are inputs, and what becomes of words, dates and gaps among them."""

import numpy as np
import pandas as pd
import pytest
import toys

import bcl_jax as bj

ROWS = 60
RNG = np.random.default_rng(0)
SORTED = pd.DataFrame({"noise": RNG.normal(size=ROWS), "label": np.repeat(["a", "b"], ROWS // 2)})
BIRDS = pd.DataFrame(
    {
        "island": ["Dream", "Biscoe", "dream ", "Biscoe"],
        "mass": [3.5, 4.0, 5.0, 6.0],
        "sex": ["male", None, "female", "male"],
        "label": ["x", "y", "x", "y"],
    }
)


@pytest.mark.parametrize(
    "column",
    [
        *({name: range(ROWS)} for name in ("Unnamed: 0", "Unnamed: 0.1", "__index_level_0__")),
        *({name: np.arange(ROWS) * 3 + 7} for name in ("index", "Id", "PassengerId", "id_student")),
        {"notes": None},
        {"X": range(1, ROWS + 1)},
        {"sample": np.delete(np.arange(1001, 1002 + ROWS), 7)},
        {"patient_id": np.arange(ROWS) * 7 // 8},
        {"id": [f"N{n}" for n in range(ROWS)]},
        {"label_text": np.repeat(["ant", "bee"], ROWS // 2)},
        {"label_id": np.repeat([0, 1], ROWS // 2)},
    ],
    ids=lambda column: next(iter(column)),
)
def test_a_column_that_is_empty_or_gives_the_label_away_is_no_input(tmp_path, column):
    frame = SORTED.assign(**column)
    frame.to_csv(tmp_path / "a.csv", index=False)
    for form in frame, tmp_path / "a.csv", (frame.drop(columns="label"), frame.label):
        data = bj.Dataset(form)
        assert data.columns.inputs == ("noise",)
        np.testing.assert_array_equal(toys.read_like(data, frame[:1]), data.train.x[:1])


def test_row_numbers_are_inputs_if_they_are_named_and_other_counts_always():
    frame = SORTED.assign(id=range(ROWS))
    for inputs in ["noise", "id"], "*":
        assert bj.Dataset(frame, inputs=inputs).columns.inputs == ("noise", "id")
    kept = {"step": range(ROWS), "index": RNG.normal(size=ROWS), "sensor_id": [1, 2, 3] * 20}
    kept["air_quality_index"] = RNG.permutation(500)[:ROWS]
    frame = pd.DataFrame(kept | {"label": ["a", "b"] * 30})
    assert bj.Dataset(frame).columns.inputs == tuple(kept)


def test_words_become_one_hot_and_a_gap_or_a_later_word_is_all_zeros():
    data = bj.Dataset(BIRDS)
    assert data.columns.inputs == (
        *("island == biscoe", "island == dream", "mass", "sex == female", "sex == male"),
    )
    assert data.train.x[:2].tolist() == [[0, 1, 3.5, 0, 1], [1, 0, 4, 0, 0]]
    later = pd.DataFrame({"sex": [np.nan] * 2, "mass": [1, 2], "island": ["Torgersen", "DREAM"]})
    expected = [[0, 0, 1, 0, 0], [0, 1, 2, 0, 0]]
    assert toys.read_like(data, later).tolist() == expected
    alone = bj.Dataset(later.assign(sex="other", label="x", island=["Torgersen", "DREAM"])[1:])
    assert toys.read_like(data, alone).tolist() == expected[1:]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        *(
            ([form.format(n % 3 + 1) for n in range(ROWS)], "a date or time")
            for form in ("2024-01-0{}", "0{}.02.2024", "1/{}/24", "{} Jan 2024", "May {}", "1{}:30")
        ),
        (pd.date_range("2024", periods=ROWS), "a date or time"),
        ([f"{n % 3}%" for n in range(ROWS)], "no number"),
        ([f"${n % 3},200" for n in range(ROWS)], "no number"),
        ([f"{n % 15} years" for n in range(ROWS)], "no number"),
        ([{"a": 1}] * ROWS, "can only be the one input"),
        ([f"{n % 15} kg" for n in range(ROWS)], "no number"),
        (["n.d."] * 40 + [f"{n}.5" for n in range(20)], "no number"),
        ([f"name{n}" for n in range(ROWS)], "no category"),
        (["where is my new card", "I lost my card today"] * 30, "no category"),
    ],
    ids=lambda value: value if isinstance(value, str) else str(value[0]),
)
def test_what_is_no_category_is_refused_with_its_column_and_row(cells, message):
    with pytest.raises(bj.UserError, match=f"Row 0 .* in 'odd', .*{message}"):
        bj.Dataset(SORTED.assign(odd=cells))


def test_names_with_digits_and_declared_categories_are_categories():
    frame = SORTED.assign(
        cabin=["1st", "2nd"] * 30,
        age=["18-25", "26-35"] * 30,
        desk=[f"1.{n % 12} {'abcdefghijkl'[n % 12]}" for n in range(ROWS)],
        team=["junior 1", "junior 2"] * 30,
        answer=["Yes", "No", "NO"] * 20,
        zone=pd.Categorical([10, 20] * 30),
        doors=pd.Categorical(["2", "4", "5more"] * 20),
    )
    data = bj.Dataset(frame)
    assert data.train.x.shape == (ROWS, 26)
    assert (
        toys.read_like(data, frame[:2].assign(doors=[2, 4])).tolist() == data.train.x[:2].tolist()
    )


def test_one_refusal_names_every_fault_of_the_inputs():
    frame = BIRDS.assign(mass=[1, None, 3, None], beak=[1, None, 2, 3], day="2024-05-01")
    with pytest.raises(bj.UserError, match=r"(?s)2 in all: 1, 3\..*'mass', 'beak'.*in 'day'"):
        bj.Dataset(frame)


def test_a_later_column_of_numbers_may_not_turn_into_words():
    with pytest.raises(bj.UserError, match="holds 'heavy' in 'mass', which is no number"):
        bj.task_stream([BIRDS, BIRDS.assign(mass="heavy")])
    with pytest.raises(bj.UserError, match="mix words and numbers in 'mass'"):
        bj.task_stream([BIRDS, bj.Dataset(BIRDS.assign(mass="heavy"))])


def test_a_count_or_a_copy_of_the_labels_is_found_in_any_order_and_under_a_shorter_name():
    frame = SORTED.assign(X=range(ROWS), target=np.repeat([0, 1], ROWS // 2))
    frame = frame.rename(columns={"label": "target_name"}).sample(frac=1, random_state=0)
    assert bj.Dataset(frame, label="target_name").columns.inputs == ("noise",)


def test_words_that_tell_the_label_under_another_name_stay_and_are_named(caplog):
    data = bj.Dataset(SORTED.assign(colour=np.repeat(["red", "blue"], ROWS // 2)))
    assert len(data.columns.inputs) == 3 and "'colour' tells the label exactly" in caplog.text
