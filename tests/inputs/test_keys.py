"""Keys of every kind give the groups that Python's own sorting and equality give."""

import datetime as dt
import enum
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from numpy.testing import assert_array_equal

import gramfit as gf
from gramfit._inputs.keys import as_keys

DAYS = [dt.date(2024, 3, 1), dt.date(1969, 1, 1)]
TIMES = [dt.datetime(2024, 3, 1, 12), dt.datetime(2024, 3, 1, 11)]
# Each is (larger, smaller).
PAIRS = {
    "text": ["größe", "B"],
    "empty text": [" ", ""],
    "integers": [7, -3],
    "integers that floats confuse": [2**62 + 1, 2**62],
    "floats": [np.inf, -0.5],
    "booleans": [True, False],
    "dates": DAYS,
    "times": TIMES,
    "durations": [dt.timedelta(days=2), dt.timedelta(seconds=1)],
    "decimals": [Decimal("1.10"), Decimal("1.01")],
    "bytes": [b"b", b"a"],
}


def assert_groups(by, larger, smaller):
    """`by` holds: larger, smaller, missing, larger."""
    distinct, labels = as_keys(by, 4)
    assert labels.tolist() == [1, 0, -1, 1]
    assert len(distinct) == 2
    if distinct.dtype.kind in "mM" and not isinstance(smaller, np.generic):
        # pandas 2 counts nanoseconds, which Python cannot compare
        distinct = distinct.astype(distinct.dtype.str.replace("ns", "us"))
    assert distinct[0] == smaller
    assert distinct[1] == larger


@pytest.mark.parametrize("kind", PAIRS)
@pytest.mark.parametrize("container", ["list", "objects", "pandas", "category", "polars", "arrow"])
def test_kinds_of_key(kind, container):
    a, b = PAIRS[kind]
    by = [a, b, None, a]
    if container == "objects":
        by = np.array(by, dtype=object)
    elif container == "polars":
        by = pytest.importorskip("polars").Series(by)
    elif container == "arrow":
        by = pytest.importorskip("pyarrow").chunked_array([by[:1], by[1:]])
    elif container != "list":
        pd = pytest.importorskip("pandas")
        by = pd.Series(pd.array(by), index=[3, 2, 1, 0])
        by = by.astype("category") if container == "category" else by
    assert_groups(by, a, b)


@pytest.mark.parametrize(
    "by",
    [
        np.array([2.5, -0.0, np.nan, 2.5]),
        np.array([2.5, 1, np.nan, 2.5], dtype=">f4"),
        np.array([2.5, 1, np.nan, 2.5], dtype=np.longdouble),
        np.array([5, 3, "NaT", 5], dtype="m8[ns]"),
        np.array(["2021", "2020", "NaT", "2021"], dtype="M8[D]"),
        np.array(["b", "a", None, "b"], dtype=np.dtypes.StringDType(na_object=None)),
        np.ma.array([9, 8, 9, 9], mask=[0, 0, 1, 0]),
        ["b", "a", float("nan"), "b"],
        ["a\0", "a", None, "a\0"],
        [10**30, 0.5, None, 10**30],
        [("a", 2), ("a", 1), ("a", None), ("a", 2)],
    ],
    ids=lambda by: repr(by[0]),
)
def test_other_missing_keys(by):
    assert_groups(by, by[0], by[1])


def test_ordered_categories_keep_their_order_and_unused_ones_make_no_group():
    pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")
    values, levels = ["high", "low", None, "high"], ["low", "middle", "high"]
    ordered = pd.Categorical(values, levels, ordered=True)
    for by in (
        ordered,
        pd.Series(ordered),
        pd.Index(ordered),
        pl.Series(values, dtype=pl.Enum(levels)),
    ):
        assert_groups(by, "high", "low")
    for by in (pd.Categorical(values, levels), pl.Series(values, dtype=pl.Categorical)):
        assert as_keys(by, 4).distinct.tolist() == ["high", "low"]


def test_several_columns_of_keys():
    pd, pl = pytest.importorskip("pandas"), pytest.importorskip("polars")
    columns = {"state": ["b", "a", None, "b"], "year": [1, 2, 3, 1]}
    frame = pd.DataFrame(columns)
    structs = pl.DataFrame(columns).to_struct()
    for by in (frame, pd.MultiIndex.from_frame(frame), pl.DataFrame(columns), structs):
        assert_groups(by, ("b", 1), ("a", 2))
    for by in (
        np.array([[2, 0], [1, 5], [np.nan, 0], [2, 0]]),
        [[2, 0], [1, 5], [None, 0], [2, 0]],
    ):
        assert_groups(by, (2, 0), (1, 5))
    assert_groups(frame[["state"]], "b", "a")
    assert_groups(pytest.importorskip("pyarrow").table(columns), ("b", 1), ("a", 2))
    assert_groups(np.array([[2], [1], [np.nan], [2]]).view(np.matrix), 2, 1)


def test_integers_wider_than_numpys():
    pl = pytest.importorskip("polars")
    assert_groups(pl.Series([2**100, 1, None, 2**100], dtype=pl.Int128), 2**100, 1)


def test_time_zones_and_pandas_own_missing_values():
    pd = pytest.importorskip("pandas")
    times = pd.Series([*TIMES, None, TIMES[0]]).dt.tz_localize("Asia/Tokyo")
    for by in (times, times.dt.tz_localize(None).dt.to_period("h"), ["b", "a", pd.NA, "b"]):
        assert_groups(by, by[0], by[1])


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(
    st.sampled_from(["?", "i1", "u1", ">i4", "i8", "u8", "f2", "f8", "U3", "S3"]).flatmap(
        lambda dtype: arrays.arrays(dtype, st.integers(0, 30))
    )
)
def test_any_array(keys):
    distinct, labels = as_keys(keys, len(keys))
    present = keys == keys
    assert distinct.tolist() == sorted(set(keys[present].tolist()))
    assert_array_equal(labels >= 0, present)
    assert_array_equal(distinct[labels[present]], keys[present])


@pytest.mark.parametrize("dtype", ["i8", "f8", "U12"])
def test_enough_keys_to_collide(dtype):
    keys = (np.random.default_rng(0).integers(0, 30_000, 70_000) << 20).astype(dtype)[::-1]
    for got, want in zip(
        as_keys(keys, len(keys)), np.unique(keys, return_inverse=True), strict=True
    ):
        assert_array_equal(got, want)


def test_the_rule_for_missing_keys():
    x, y, by = [0, 1, 5, 2], [1, 3, 0, 5], ["a", "a", None, "a"]
    with pytest.raises(ValueError, match='no key at row 2; pass missing="drop"'):
        gf.grouped(x, y, by)
    for options in ({"missing": "drop"}, {"weights": [1, 1, 0, 1]}):
        fit = gf.grouped(x, y, by, **options)
        assert (fit.groups.tolist(), fit.coef.round(12).tolist()) == (["a"], [[1, 2]])


@pytest.mark.parametrize(
    ("by", "error", "message"),
    [
        ("abc", ValueError, "a key for each of the 3 rows, not 'abc'"),
        (None, ValueError, "a key for each of the 3 rows"),
        ([1, 2], ValueError, r"shape \(2,\)"),
        (np.zeros((2, 3)), ValueError, r"shape \(2, 3\)"),
        ({1, 2, 3}, TypeError, "by is a set"),
        ([1, "1", 2], TypeError, "cannot be sorted"),
        (list(enum.Enum("Colour", "red green blue")), TypeError, "cannot be sorted"),
    ],
)
def test_bad_keys(by, error, message):
    with pytest.raises(error, match=message):
        gf.grouped([0, 1, 2], [1, 3, 5], by)
