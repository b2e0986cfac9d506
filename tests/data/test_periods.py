"""`period_stream`: dates, the order of files, and where each period is cut."""

import itertools

import numpy as np
import pandas as pd
import pytest

import bcl_jax as bj
from bcl_jax.sources.periods import read_periods

DAYS = pd.date_range("2023-11-01", "2024-02-29")
MONTHS = [0, 30, 61, 92, 121]


def table(dates=DAYS):
    """The one input is the row's place in time."""
    count = len(dates)
    return pd.DataFrame({"date": dates, "x": np.arange(count) + 0.5, "label": np.arange(count) % 2})


def rows(periods):
    """Each period's splits, as the places of their rows."""
    return [[split.x[:, 0].astype(int).tolist() for split in p.splits.values()] for p in periods]


def saved(frame, path):
    path.parent.mkdir(exist_ok=True)
    frame.to_csv(path, index=False)
    return path


BY_MONTH = [
    [list(range(start, end - 6)), list(range(end - 6, end))]
    for start, end in itertools.pairwise(MONTHS)
]


@pytest.mark.parametrize(
    "spelling",
    [
        *("%Y-%m-%d", "%Y/%m/%d %H:%M", "%Y-%m-%dT%H:%M:%SZ", "%Y-%m-%d %H:%M:%S+02:00", "%Y%m%d"),
        *(
            "%d/%m/%Y",
            "%m/%d/%Y %I:%M %p",
            "%m/%d/%y",
            "%d.%m.%Y",
            "%d.%m.%y",
            "%d-%b-%y",
            "%B %d, %Y",
        ),
        "%a, %d %b %Y %H:%M:%S -0500",
    ],
)
def test_dates_in_any_spelling_and_order_give_the_same_months(spelling, tmp_path):
    frame = table(DAYS.strftime(spelling)).sample(frac=1, random_state=0)
    path = saved(frame, tmp_path / "t.csv")
    assert rows(read_periods(path, time="date", every="month")) == BY_MONTH


@pytest.mark.parametrize(
    "frame",
    [
        table(),
        table().set_index("date"),
        table(DAYS.tz_localize("Asia/Tokyo")),
        table(DAYS.date),
        table(DAYS.strftime("%Y%m%d").astype(int)),
    ],
)
def test_a_frames_dates_are_found_without_a_name(frame):
    assert rows(read_periods(frame[::-1], every="month")) == BY_MONTH


def test_unix_times_and_a_separate_time_of_day():
    seconds = (DAYS - pd.Timestamp(0)).total_seconds().astype(int)
    assert rows(read_periods(table(seconds), time="date", every="month")) == BY_MONTH
    hours = pd.date_range("2024-01-13", periods=48, freq="h")
    frame = table(hours.strftime("%d/%m/%Y")).assign(clock=hours.strftime("%H:%M"))[::-1]
    _, (_, test) = rows(read_periods(frame, time=["date", "clock"], every="day"))
    assert test == list(range(43, 48))
    parts = {name: getattr(hours, name)[::-1] for name in ("year", "month", "day", "hour")}
    for time in ["date", "hour"], list(parts):
        own = frame.assign(**parts)[[*time, "x", "label"]]
        assert rows(read_periods(own, time=time, every="day"))[1][1] == test


@pytest.mark.parametrize("start", ["1965", "1995"])
def test_years_of_two_digits_stay_in_order(start):
    dates = pd.date_range(start, periods=100, freq="ME").strftime("%m/%d/%y")
    assert rows(read_periods(table(dates), tasks=1)) == [[list(range(80)), list(range(80, 100))]]


@pytest.mark.parametrize(
    ("every", "sizes"), [("week", [5, 7, 7]), ("quarter", [61, 60]), ("year", [61, 60])]
)
def test_calendar_periods(every, sizes):
    periods = rows(read_periods(table(), every=every))
    assert [len(train + test) for train, test in periods][:3] == sizes  # 1 November is a Wednesday.


def test_a_last_period_of_one_row_joins_the_one_before():
    assert rows(read_periods(table()[:62], every="month"))[-1][-1][-1] == 61


@pytest.mark.parametrize(
    ("dates", "message"),
    [
        (["01/02/2024", "01/03/2024"], "could be 01 February 2024 or 02 January 2024"),
        (["24-01-31", "24-01-30"], "ambiguous"),
        (["13/01/2024", "01/14/2024"], "'01/14/2024', which is no date like the others"),
        (["2024-13-01", "2024-01-01"], "'2024-13-01', which is no date"),
        (["2024-01-01", ""], "Row 1 of table 1 holds ''"),
        (["2024-01-01", "soon"], "'soon'"),
        (["12:30", "12:45"], "no date"),
        (["Jan-24", "Feb-24"], "no date"),
        ([45000, 45001], "tell no month"),
        ([31012024, 1022024], "end in a year"),
        ([12.2023, 1.2024], "end in a year"),
    ],
)
def test_doubtful_dates_are_refused(dates, message):
    with pytest.raises(bj.UserError, match=message):
        bj.period_stream(table(dates * 5), time="date", every="month")


def test_rows_of_one_time_stay_together_whatever_the_tables_order():
    frame = table(DAYS[:20].repeat(7))
    periods = rows(read_periods(frame, tasks=3, validation_fraction=0.2))
    shuffled = frame.sample(frac=1, random_state=0)
    assert rows(read_periods(shuffled, tasks=3, validation_fraction=0.2)) == periods
    splits = [split for train, test, validation in periods for split in (train, validation, test)]
    assert sorted(itertools.chain(*splits)) == list(range(140))
    assert all(max(a) // 7 < min(b) // 7 for a, b in itertools.pairwise(splits))


def test_a_table_without_dates_is_cut_in_its_own_order():
    frame, expected = table()[:20].drop(columns="date"), [list(range(10, 18)), [18, 19]]
    assert rows(read_periods(frame, tasks=2))[1] == expected
    assert rows(read_periods((frame[["x"]].to_numpy(), frame["label"]), tasks=2))[1] == expected


@pytest.mark.parametrize(
    "names",
    [
        ["batch1.csv", "batch2.csv", "batch10.csv.gz", "Batch11.csv"],
        ["2023/11.csv", "2023/12.csv", "2024/1.csv", "2024/2.csv"],
        ["1_nov.csv", "2_dec.csv", "3_jan.csv", "4_feb.csv"],
    ],
)
def test_files_go_in_natural_order(names, tmp_path):
    frame = table().drop(columns="date")
    paths = [saved(frame[MONTHS[n] : MONTHS[n + 1]], tmp_path / f) for n, f in enumerate(names)]
    assert rows(read_periods(tmp_path)) == rows(read_periods(paths[::-1])) == BY_MONTH


@pytest.mark.parametrize("spelling", ["%b", "%m-%Y", "%m-%y", "%d%m%Y"])
def test_names_that_tell_no_order_need_dates_or_a_list(spelling, tmp_path):
    months = [table()[MONTHS[n] : MONTHS[n + 1]] for n in range(4)]
    paths = [saved(m, tmp_path / f"{m['date'].iloc[0]:{spelling}}.csv") for m in months]
    assert rows(read_periods(tmp_path)) == BY_MONTH
    for month, path in zip(months, paths, strict=True):
        saved(month.drop(columns="date"), path)
    assert rows(read_periods(paths)) == BY_MONTH
    with pytest.raises(bj.UserError, match="do not tell the files' order"):
        read_periods(tmp_path)


def test_files_that_overlap_in_time_are_no_periods():
    sensors = [table()[::2], table()[1::2]]
    assert rows(read_periods(sensors, every="month")) == BY_MONTH
    with pytest.raises(bj.UserError, match="overlap in time"):
        read_periods(sensors)


def test_undated_rows_that_stand_class_by_class_are_tested_on_each_classs_end():
    frame = table()[:60].assign(label=np.repeat(["a", "b", "c"], 20))
    ((_, by_class),) = rows(read_periods(frame.drop(columns="date"), tasks=1))
    assert by_class == [*range(16, 20), *range(36, 40), *range(56, 60)]
    assert rows(read_periods(frame, tasks=1))[0][1] == list(range(48, 60))


def test_classes_come_and_go_even_within_a_test():
    labels = np.select([np.arange(121) < 30, np.arange(121) < 59], ["old", "mid"], "new")
    stream = bj.period_stream(table().assign(label=labels), every="month")
    assert [head.labels for head in stream.heads] == [("old",), ("mid", "new"), ("new",), ("new",)]


@pytest.mark.parametrize("history", [1, 2])
def test_later_rows_change_nothing_of_the_earlier_periods(history):
    frame = table().assign(site=np.where(np.arange(121) < 70, ["a", "b"] * 60 + ["a"], "c"))
    whole, early = (read_periods(f, every="month", history=history) for f in (frame, frame[:61]))
    for one, other in zip(whole, early, strict=False):
        assert (one.head, one.columns) == (other.head, other.columns)
        np.testing.assert_array_equal(one.train.x, other.train.x)


def test_a_forecast_sees_only_the_past_and_trains_on_no_label_after_its_first_test_input():
    frame = table().assign(label=np.arange(121) + 0.25)[::-1]
    first, _ = read_periods(frame, tasks=2, history=3, horizon=4)
    assert first.train.x[0].tolist() == [0.5, 0.25, 1.5, 1.25, 2.5, 2.25]
    assert first.train.y[0] == 6.25
    assert first.train.y.max() == first.test.x[0, -1] == first.test.y[0] - 4


def test_a_series_is_forecast_from_its_own_past():
    (period,) = read_periods(table()[["date", "x"]], label="x", tasks=1, history=2, horizon=1)
    assert (period.train.x[0].tolist(), period.train.y[0]) == ([0.5, 1.5], 2.5)


def test_a_forecaster_reads_shifted_frames_by_name_and_learns_later_periods():
    frame = table().assign(label=np.arange(121) / 8, site=["a", "b"] * 60 + ["a"])
    options = {"tasks": 1, "history": 2, "horizon": 1}
    trained = bj.Recipe(lambda n: bj.MLP(n, width=4), steps=2).fit(
        bj.period_stream(frame[:60], **options)
    )
    windows = frame.shift(range(2)).dropna()[:3]
    expected = trained.predict(read_periods(frame, **options)[0].train.x[:3])
    np.testing.assert_array_equal(trained.predict(windows[windows.columns[::-1]]), expected)
    with pytest.raises(bj.UserError, match="x_1"):
        trained.predict(frame)
    assert trained.learn(bj.period_stream(frame[60:], **options)).scores.shape[-1] == 2


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (table(), {"every": "monthly"}, "Did you mean month"),
        (table(), {"every": "month", "tasks": 2}, "not both"),
        (table(), {"every": "day"}, "Most periods have one row"),
        (table(), {"tasks": 100}, "from 1 to 60"),
        (table(), {"time": "day"}, "Unknown column 'day'"),
        (table().drop(columns="date"), {"every": "week"}, "name the table's column of dates"),
        (table().assign(end=DAYS), {}, "'date', 'end' all hold dates"),
        (table(DAYS.repeat(2)), {"history": 2}, "no two rows"),
        (table()[:0], {}, "no rows"),
        ("mnist", {}, "Periods come from a table"),
    ],
)
def test_mistakes_are_named(source, options, message):
    with pytest.raises(bj.UserError, match=message):
        bj.period_stream(source, **options)


def test_a_learner_predicts_from_rows_that_still_have_their_date():
    frame = table().assign(label=lambda own: np.where(own["x"] < 20, "early", "late"))
    trained = bj.Recipe(method=bj.slda).fit(bj.period_stream(frame, tasks=2))
    assert trained.predict(frame.iloc[[0, 100]]).tolist() == ["early", "late"]
