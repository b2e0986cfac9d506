"""Tables as people save them, and other libraries' data sets, give the clean result."""

import numpy as np
import pandas as pd
import pytest
import toys
from PIL import Image

import bcl_jax as bj
from bcl_jax.data.columns import Columns, ReadSettings
from bcl_jax.data.dataset import fingerprint
from bcl_jax.sources.dataset import as_dataset
from bcl_jax.sources.pairs import Reading, TableFiles, table_pair

FRAME = pd.DataFrame(
    {"mass": np.arange(12) / 4, "legs": [2, 4] * 6, "label": ["old hen", "café cat"] * 6}
)
CSV = FRAME.to_csv(index=False)
CLEAN = bj.Dataset((FRAME[["mass", "legs"]], FRAME.label))


def load(tmp_path, text, name="pets.csv", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return bj.load_dataset(tmp_path / name, **options)


SAVED = {
    "plain": CSV,
    "byte-order mark and CRLF": "\ufeff" + CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "semicolons and decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "a title": 'The "label, of pets\nlabel,,\n\n' + CSV,
    "empty rows and columns": CSV.replace("\n", ",,\n,,,,\n\n"),
    "a row of blanks": CSV + "\xa0,\t, \n",
    "an index": FRAME.to_csv(),
    "spaces": CSV.replace(",", " , ").replace("old hen", "old\xa0 hen "),
    "letter case": CSV.replace("label", "Label").replace("old hen", "Old Hen", 1),
    "decomposed letters": CSV.replace("é", "e\u0301", 2),
    "a repeated header": CSV.replace("\n1.0,", "\nmass,legs,label\n1.0,"),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_a_spreadsheet_saves_it_gives_the_clean_result(tmp_path, form):
    data = load(tmp_path, SAVED[form])
    assert (fingerprint(data), data.columns.inputs) == (fingerprint(CLEAN), ("mass", "legs"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CSV.replace("label", "labels"), "Did you mean labels"),
        (CSV.encode("cp1252"), "Line 3 of .* is not UTF-8"),
        (
            "Pets\n" + CSV.replace("0.5,2,old hen", "0.5,2,"),
            "Row 5 .* nothing in the column 'label'",
        ),
        (CSV.replace("0.5,", ","), "Row 4 .* nothing in the column 'mass'"),
        (CSV.replace("0.5,", "oops,"), "Row 4 .* holds 'oops' in 'mass', which is no number. Fix"),
        (CSV.replace("0.5,", "NA,"), "Row 4 .* nothing in the column 'mass'"),
        (CSV.replace("0.5,", "2020_01,"), "Row 4 .* holds '2020_01' in 'mass'"),
        (CSV.replace("0.5,2,old hen", "0.5,2,old, hen"), "in line 4, saw 4. Put cells"),
        ("a;label\n1.250;x\n7;x\n", "'1.250' in 'a', whose mark could stand for thousands"),
        ('a,label\n"1,250",x\n7,x\n', "'1,250' in 'a', whose mark could stand for thousands"),
        ("a,label\n1,y\n2,Y\n", "'Y' and 'y' could be one class or two"),
        ("a,label,label\n1,x,x\n", "2 columns 'label'"),
        ("text,label\nhi,x\nho,x\n", "For texts, name a data.encoder"),
        ('a\tlabel\n"1\tx\n2"\tx\n', "Line 2 .* opens a quote"),
        ('a,label\n1,x\n"my card,x\nlost,x\nmy 5" screen,y\n', "Line 3 .* opens a quote"),
        ('"a","label"\n"1","x"\n"2,"y"\n"3","x\n4,y\n', "Line 4 .* opens a quote"),
        ("a,label\n", "has no rows"),
        ("", "needs a header"),
    ],
)
def test_an_ambiguous_or_broken_table_names_the_cause(tmp_path, text, message):
    with pytest.raises(bj.UserError, match=f"(?s){message}"):
        load(tmp_path, text)


@pytest.mark.parametrize("number", ["1,250.5", "1.250,5", "1\xa0250,5", "1250,5", "1.2505E3"])
def test_thousands_are_read_where_the_decimals_tell_them_apart(tmp_path, number):
    assert load(tmp_path, "a;label\n" + f"{number};x\n" * 2).train.x.tolist() == [[1250.5]] * 2


def test_a_number_may_exceed_any_integer_type(tmp_path):
    assert load(tmp_path, f"a,label\n{2**80},x\n").train.x.tolist() == [[2.0**80]]


def texts_of(tmp_path, text, inputs=None):
    (tmp_path / "a.csv").write_text(text)
    reading = Reading(Columns(encoder="any", source=ReadSettings(inputs=tuple(inputs or ()))))
    (x, y), _ = table_pair(TableFiles([tmp_path / "a.csv"]), "table", reading, labelled=True)
    return x, list(y)


def test_texts_stay_as_they_were_written(tmp_path):
    text = 'id,text,label\n1,NA,007\n2,"a, ""b""\n\nc",7\n3,12,None\n4,=A1,7\n'
    assert texts_of(tmp_path, text) == (
        ["NA", 'a, "b"\n\nc', "12", "=A1"],
        ["007", "7", "None", "7"],
    )


def test_several_columns_of_text_must_be_named_and_are_then_joined(tmp_path):
    text = "subject,body,label\nHi,my card,3.0\n,lost,10\n"
    with pytest.raises(bj.UserError, match=r"2 could\. Name it in data\.inputs"):
        texts_of(tmp_path, text)
    assert texts_of(tmp_path, text, ["subject", "body"]) == (["Hi\nmy card", "lost"], [3, 10])
    with pytest.raises(bj.UserError, match="both an input and the label"):
        texts_of(tmp_path, text, ["body", "Label"])


def test_a_folder_has_a_table_for_each_split_in_any_format(tmp_path):
    FRAME[:6].to_parquet(tmp_path / "train-00000-of-00002.parquet")
    FRAME[6:10].to_parquet(tmp_path / "train-00001-of-00002.parquet")
    test = FRAME[10:].assign(label=FRAME.label.str.upper()).iloc[:, ::-1]
    (tmp_path / "Test.TSV").write_text(test.to_csv(sep="\t"), encoding="utf-8")
    data, x = bj.load_dataset(tmp_path), FRAME[["mass", "legs"]]
    expected = bj.Dataset((x[:10], FRAME.label[:10]), (x[10:], FRAME.label[10:]))
    assert fingerprint(data) == fingerprint(expected)
    with pytest.raises(bj.UserError, match="has a test split"):
        bj.load_dataset(tmp_path, test_fraction=0.5)


def test_a_column_of_paths_is_read_from_the_tables_folder(tmp_path):
    (tmp_path / "photos").mkdir()
    for n in range(4):
        Image.new("RGB", (5 + n, 6), (n, 9, 0)).save(tmp_path / "photos" / f"{n}.png")
    rows = "".join(f"{n},photos\\{n}.png,{n % 2}\n" for n in range(4))
    data = load(tmp_path, f"id,file,label\n{rows}", image_size=2, test_fraction=0.5)
    for x, y in data.train, data.test:
        assert (x.shape, (x[:, 0, 0, 0] % 2).tolist()) == ((2, 2, 2, 3), y.tolist())
    Image.new("L", (9, 7), 5).save(grey := tmp_path / "grey.png")
    for later in [grey], pd.DataFrame({"file": [grey]}):
        x = toys.read_like(data, later)
        np.testing.assert_array_equal(x, np.full((1, 2, 2, 3), 5), strict=False)
        assert x.shape == (1, 2, 2, 3)


@pytest.mark.integration
def test_frames_and_hugging_face_data_sets_are_tables():
    import datasets

    names = datasets.ClassLabel(names=["old hen", "café cat"])
    hub = datasets.Dataset.from_pandas(FRAME.assign(label=[0, 1] * 6)).cast_column("label", names)
    for table in FRAME, hub, datasets.DatasetDict(train=hub):
        assert fingerprint(as_dataset(table)) == fingerprint(CLEAN)
    data = bj.Dataset(hub.select([3, 0]), hub.select([1]), inputs="mass")
    assert (data.train.x.tolist(), data.test.y.tolist()) == ([[0.75], [0.0]], ["café cat"])
    assert bj.Dataset(FRAME, FRAME, label="mass", inputs="legs", regression=True).test.y[1] == 0.25


@pytest.mark.integration
def test_images_of_pytorch_and_hugging_face_get_their_channels_last():
    import datasets
    import torch

    x, y = np.random.default_rng(0).integers(0, 256, (4, 6, 5, 3), np.uint8), np.arange(4) % 2
    tensors = torch.utils.data.TensorDataset(torch.tensor(x).permute(0, 3, 1, 2), torch.tensor(y))
    hub = datasets.Dataset.from_dict({"image": list(map(Image.fromarray, x)), "label": y})
    for form in tensors, hub:
        np.testing.assert_equal(tuple(bj.Dataset(form, form).train), (x, y))


def test_of_a_pair_a_share_of_each_class_is_held_out_on_request():
    x, y = np.arange(30.0), np.repeat([0, 1], [20, 10])
    data = bj.Dataset((x, y), test_fraction=0.1)
    assert (data.test.y.tolist(), sorted([*data.train.x.flat, *data.test.x.flat])) == (
        [0, 0, 1],
        [*x],
    )
    stream = bj.task_stream([(x, y)])
    assert (stream.sizes, len(bj.Dataset((x, y)).with_test(0.2).test.y)) == ((30,), 6)


def test_two_frames_or_a_dict_are_splits_and_two_bare_pairs_are_in_doubt():
    one = FRAME[:1].astype({"label": "category"})
    for form in (FRAME, one), {"train": FRAME, "val": one}:
        assert [len(split.y) for split in as_dataset(form).splits.values()] == [12, 1]
    with pytest.raises(bj.UserError, match="may be one task's training and test"):
        bj.task_stream((CLEAN.train, CLEAN.train))


def test_a_class_of_one_example_is_trained_on():
    data = bj.Dataset((np.arange(6), list("aaaaab")), test_fraction=0.2)
    assert (data.train.y.tolist(), data.test.y.tolist()) == (list("aaaab"), ["a"])


@pytest.mark.parametrize("suffix", [".csv.gz", ".csv.bz2", ".csv.xz", ".csv.zip", ".txt"])
def test_a_packed_table_is_read_and_a_damaged_one_is_named(tmp_path, suffix):
    FRAME.to_csv(path := tmp_path / f"pets{suffix}", sep=";", decimal=",")
    assert fingerprint(bj.load_dataset(path)) == fingerprint(CLEAN)
    path.write_bytes(b"\xff" + path.read_bytes()[:40])
    with pytest.raises(bj.UserError, match="pets"):
        bj.load_dataset(path)


def test_a_packed_table_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("bcl_jax.sources.tables.MAX_UNPACKED", 100)
    FRAME.to_csv(tmp_path / "pets.csv.gz")
    with pytest.raises(bj.UserError, match="unpacks to over 100 bytes"):
        bj.load_dataset(tmp_path / "pets.csv.gz")


def workbook(tmp_path, **sheets):
    with pd.ExcelWriter(tmp_path / "pets.xlsx") as writer:
        pd.DataFrame({"Notes": ["Weighed in May"]}).to_excel(writer, sheet_name="about")
        for name, frame in sheets.items():
            frame.to_excel(writer, sheet_name=name, startrow=2, startcol=1)
            writer.sheets[name]["A1"] = "Our pets"
    return tmp_path / "pets.xlsx"


def test_a_workbook_is_read_from_its_one_sheet_with_labels(tmp_path):
    assert fingerprint(bj.load_dataset(workbook(tmp_path, pets=FRAME))) == fingerprint(CLEAN)
    for sheets, message in [
        ({"may": FRAME, "june": FRAME}, "sheets 'may', 'june'"),
        ({"may": FRAME.assign(born=pd.Timestamp(2020, 1, 2))}, "Row 4 .* in 'born', a date"),
        ({"may": FRAME.replace(0.5, None)}, "Row 6 .* nothing in the column 'mass'"),
    ]:
        with pytest.raises(bj.UserError, match=message):
            bj.load_dataset(workbook(tmp_path, **sheets))


def test_neither_a_header_nor_a_cell_has_a_limit_of_length(tmp_path):
    x = np.arange(18000).reshape(2, 9000) % 7
    wide = pd.DataFrame(x).add_prefix("a long name of gene ").assign(label=["a", "b"])
    np.testing.assert_array_equal(load(tmp_path, wide.to_csv(index=False)).train.x, x)
    long = "a, b\n" * 30_000 + "c"
    (tmp_path / "pets.csv").unlink()
    assert texts_of(tmp_path, f'text,label\n"{long}",x\nhi,y\n')[0] == [long, "hi"]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize(
    ("a", "b", "first"),
    [
        (["1.250", "980"], ["0,5", "2"], 1250),
        (["1.250", "980"], ["01.2024", "02.2024"], None),
        (["1.250", "9.800"], ["0.5", "2"], 1.25),
        (["7.251", "6.125"], ["1,2", "3,4"], None),
        (["1,250", "980"], ["0.5", "2"], 1250),
        (["1,250", "980"], ["0,5", "2"], 1.25),
        (["1.250", "1.250.000"], ["1", "2"], 1250),
        (["1.250", "980"], ["1", "2"], None),
        (["1,250", "2,500"], ["1", "2"], None),
    ],
)
def test_a_mark_is_judged_by_the_other_cells_under_any_delimiter(tmp_path, delimiter, a, b, first):
    text = pd.DataFrame({"a": a, "b": b, "label": "x"}).to_csv(sep=delimiter, index=False)
    if first is None:
        with pytest.raises(bj.UserError, match=r"Row 2 .* could stand for thousands"):
            load(tmp_path, text)
    else:
        assert load(tmp_path, text).train.x[0, 0] == first


def test_three_decimals_throughout_are_plain_only_beside_commas(tmp_path):
    text = "a,label\n7.250,x\n6.125,y\n"
    assert load(tmp_path, text).train.x.tolist() == [[7.25], [6.125]]
    for delimiter in ";\t|":
        with pytest.raises(bj.UserError, match="could stand for thousands"):
            load(tmp_path, text.replace(",", delimiter))


@pytest.mark.integration
def test_hugging_faces_classes_go_by_name_and_its_transforms_are_not_skipped(tmp_path):
    import datasets

    def hub(labels, names):
        plain = datasets.Dataset.from_dict({"a": [1.0, 2.0], "b": [3.0, 4.0], "label": labels})
        return plain.cast_column("label", datasets.ClassLabel(names=names))

    months = hub([0, 1], ["billing", "login"]), hub([0, 1], ["login", "refund"])
    for number, month in enumerate(months):
        month.to_parquet(tmp_path / f"{number}.parquet")
    for tasks in [*months], sorted(tmp_path.iterdir()), [m.data.table for m in months]:
        heads = bj.task_stream(tasks).heads
        assert [head.labels for head in heads] == [("billing", "login"), ("login", "refund")]
    hub([0, -1], ["billing", "login"]).to_parquet(tmp_path / "withheld.parquet")
    with pytest.raises(bj.UserError, match=r"Row 1 .* nothing in the column 'label'"):
        bj.load_dataset(tmp_path / "withheld.parquet")
    with pytest.raises(bj.UserError, match="with_transform"):
        bj.Dataset(months[0].with_transform(lambda batch: batch))
    assert bj.Dataset(months[0].with_format("numpy", ["b", "label"])).columns.inputs == ("b",)
    assert bj.Dataset(months[0].to_iterable_dataset()).head.labels == ("billing", "login")


@pytest.mark.parametrize("form", SAVED)
def test_a_table_longer_than_its_sample_is_read_alike(tmp_path, form, monkeypatch):
    monkeypatch.setattr("bcl_jax.sources.tables._SAMPLE", 4)
    assert fingerprint(load(tmp_path, SAVED[form])) == fingerprint(CLEAN)


def test_late_rows_are_read_as_carefully_as_the_first(tmp_path):
    data = load(tmp_path, "a;b;label\n" + "980;0,5;007\n" * 300 + "1.250;1;7\n")
    assert (data.train.x[-1].tolist(), data.head.labels) == ([1250, 1], ("007", "7"))
    with pytest.raises(bj.UserError, match=r"Row 302 .* could stand for thousands"):
        load(tmp_path, "a;label\n" + "980;007\n" * 300 + "1.250;7\n")


def test_a_later_file_that_proves_no_decimal_mark_has_the_first_ones(tmp_path):
    data = load(tmp_path, "a;b;label\n1.250,5;2,5;x\n")
    (tmp_path / "later.csv").write_text("b;a\n1,250;1.250\n2;980\n")
    assert toys.read_like(data, tmp_path / "later.csv").tolist() == [[1250, 1.25], [980, 2]]
