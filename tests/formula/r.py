"""R's stored answers (see oracle/answers.R), and the table they were computed on."""

import json
import warnings
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

import gramfit as gf

FOLDER = Path(__file__).parent / "oracle"
ANSWERS = json.loads((FOLDER / "answers.json").read_text(encoding="utf-8"))
TABLE = pd.read_csv(FOLDER / "data.csv")
LIBRARIES = {
    "pandas": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "pandas-arrow": lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.from_pandas,
    "lazy": lambda frame: pl.from_pandas(frame).lazy(),
    "arrow": lambda frame: pa.Table.from_pandas(frame),
    "batch": pa.RecordBatch.from_pandas,
    "dicts": lambda frame: frame.to_dict(),
    "lists": lambda frame: frame.to_dict("list"),
    "arrays": lambda frame: {name: frame[name].to_numpy() for name in frame},
}


def agrees(got, expected, rtol=1e-9, atol=1e-13):
    expected = np.array(expected, dtype=float)
    assert np.shape(got) == expected.shape
    np.testing.assert_allclose(np.asarray(got, dtype=float), expected, rtol=rtol, atol=atol)


@contextmanager
def aliasing(expected):
    """Fits in the block warn if, and only if, that is `expected`."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", gf.FitWarning)
        yield
    assert bool(caught) == expected, [str(warning.message) for warning in caught]
