"""One argument at the door: from whatever was passed to a float array of one backend."""

from __future__ import annotations

from typing import Any

import numpy as np

from gramfit._backends import NUMPY, backend_of, is_dask
from gramfit._core.records import Array
from gramfit._core.seam import Backend


def as_floats(backend: Backend, like: Array | None, value: Any, name: str) -> Array:
    """`value` as a float32, float64 or complex array, on the device of `like` if it must move."""
    xp = backend.xp
    if backend_of(value) is NUMPY:
        value = _from_host(value, name)
        if backend is NUMPY:
            return value
        if backend.widest_float(like) != xp.float64:
            value = value.astype(np.complex64 if value.dtype.kind == "c" else np.float32)
        return xp.asarray(np.require(value, requirements=["C", "W"]), device=backend.device(like))
    if not xp.isdtype(value.dtype, ("real floating", "complex floating")):
        return xp.astype(value, backend.widest_float(value))
    return xp.astype(value, xp.float32) if xp.finfo(value.dtype).bits < 32 else value


def native(backend: Backend, *values: Any) -> Array | None:
    """The first of `values` that is the backend's own array: where the others should go."""
    return next((v for v in values if v is not None and backend_of(v) is backend), None)


def is_complex(xp: Any, array: Array) -> bool:
    return bool(array.dtype == xp.complex128 or array.dtype == xp.complex64)


def _from_host(value: Any, name: str) -> Any:
    if type(value) is np.ndarray and value.dtype in (np.float64, np.float32):
        return value
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a masked array; pass {name}.astype(float).filled(numpy.nan) to ols with "
            'missing="drop", or give the masked rows zero weight'
        )
    if is_dask(value):
        raise TypeError(
            f"{name} is a Dask collection, which only solve, ols and Gram.of take, as X, y or "
            f"weights; use one of those, or pass {name}.compute() if it fits in memory"
        )
    if hasattr(type(value), "tocsr"):
        raise TypeError(f"{name} is a sparse matrix; pass {name}.toarray()")
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not rectangular: its rows differ in length") from error
    kind = array.dtype.kind
    if kind in "mM":
        raise TypeError(f"{name} holds dates or durations; pass numbers, such as seconds")
    if kind == "O":
        return _from_objects(value, array, name)
    if kind in "biu":
        return array.astype(np.float64)
    if kind not in "fc":
        raise TypeError(_not_numbers(name, "text" if kind in "SUT" else str(array.dtype)))
    bits = np.finfo(array.dtype).bits
    if bits > 64:
        raise TypeError(f"{name} is {array.dtype}, which would lose digits; pass float64")
    return array.astype(f"{kind}{max(bits, 32) // (8 if kind == 'f' else 4)}", copy=False)


def _from_objects(value: Any, array: Any, name: str) -> Any:
    """Mixed or nullable data-frame columns, and lists that hold None, Decimal or huge integers."""
    text = next((cell for cell in array.flat if isinstance(cell, str | bytes)), None)
    if text is not None:
        raise TypeError(_not_numbers(name, f"text, such as {text!r}"))
    if hasattr(value, "isna"):
        array = np.where(np.asarray(value.isna()), np.nan, array)
    try:
        return array.astype(np.float64)
    except (TypeError, ValueError) as error:
        raise TypeError(_not_numbers(name, f"values that are not numbers ({error})")) from error


def _not_numbers(name: str, what: str) -> str:
    return f"{name} holds {what}; pass an array of numbers, or use gramfit.lm for categories"
