"""Spans of days follow the calendar of the times' own zone."""

import datetime as dt

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gramfit as gf

pd, pl, pa = map(pytest.importorskip, ["pandas", "polars", "pyarrow"])

ZONE = "America/New_York"
NAIVE = pd.date_range("2024-03-01", "2024-11-20")
DAYS = pd.Series(NAIVE.tz_localize(ZONE))
FORMS = {
    "series": DAYS,
    "index": pd.Index(DAYS),
    "seconds": DAYS.dt.as_unit("s"),
    "category": DAYS.astype("category"),
    "pandas-arrow": DAYS.astype(f"timestamp[s, {ZONE}][pyarrow]"),
    "polars": pl.from_pandas(DAYS),
    "arrow": pa.array(DAYS),
    "list": DAYS.tolist(),
    "offsets": [dt.datetime.fromisoformat(day.isoformat()) for day in DAYS],
}


def sizes(window, on, **options):
    return gf.rolling(np.empty((len(on), 0)), np.arange(len(on)), window, on=on, **options).nobs


@pytest.mark.parametrize("form", FORMS)
def test_a_week_has_seven_days_across_a_change_of_the_clocks(form):
    for span in ("7D", "1w", dt.timedelta(7), pd.Timedelta("7D"), np.timedelta64(7, "D")):
        assert set(sizes(span, FORMS[form])[6:].tolist()) == {7}
    assert set(sizes("168h", FORMS[form])[6:].tolist()) == {7, 8}


def test_so_has_a_halflife():
    y = np.cos(np.arange(len(DAYS)))
    mean = gf.rolling(np.empty((len(y), 0)), y, None, on=DAYS, halflife="7D").coef[12, 0]
    assert_allclose(mean, np.average(y[:13], weights=0.5 ** (np.arange(12, -1, -1) / 7)))


@pytest.mark.parametrize("start", ["2024-03-08", "2024-11-01"])
def test_finer_times_in_any_order_with_gaps(start):
    rng = np.random.default_rng(0)
    times = pd.Series(pd.date_range(start, periods=120, freq="h", tz=ZONE)).sample(
        100, random_state=0
    )
    times, by = times.where(np.arange(100) != 5), rng.integers(0, 2, 100)
    wall = times.dt.tz_localize(None)
    expected = [
        ((by == key) & (times <= t) & (wall > clock - pd.Timedelta("1D"))).sum()
        for key, t, clock in zip(by, times, wall, strict=True)
    ]
    assert sizes("1D", times, by=by, missing="drop").tolist() == expected


def test_a_span_that_is_less_than_any_step_is_refused():
    x, y = np.cos(np.arange(len(NAIVE))), np.sin(np.arange(len(NAIVE)))
    panel = NAIVE[np.arange(len(x)) // 5]
    for options in ({"on": NAIVE}, {"on": panel}, {"on": panel, "by": np.arange(len(x)) % 5}):
        with pytest.raises(ValueError, match=r'less than any step.*"m" is minutes'):
            gf.rolling(x, y, "6m", **options)
    with pytest.raises(ValueError, match="halflife is '6m', which is less than any step"):
        gf.rolling(x, y, None, on=NAIVE, halflife="6m")
    with pytest.raises(ValueError, match="less than any step"):
        gf.rolling(x, y, 30, on=86400 * np.arange(len(x)))
    assert_allclose(gf.rolling(x, y, "1h", on=panel).coef[0], np.polyfit(x[:5], y[:5], 1)[::-1])
