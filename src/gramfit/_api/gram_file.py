"""A `Gram` on disk: an `.npz` archive of plain arrays. docs/many-fits.md specifies it."""

from __future__ import annotations

import io
import os
import secrets
import shutil
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from gramfit._api.gram_state import GramState
from gramfit._core.records import Sums, TripleSums
from gramfit._results.fit import Layout

VERSION = 1
_MARK = "gramfit_gram_version"
_HEADER = ("layout", "design_bits", "result_bits")
_ARRAYS = (*Sums._fields, "guard", "doubt")


def write(path: str | os.PathLike[str], state: GramState) -> None:
    """Write NumPy sums beside `path` and rename, so that a reader sees the old file or the new."""
    arrays = dict(zip(_ARRAYS, (*state.triple.sums, *state.triple[1:]), strict=True))
    integers = (VERSION, state.layout.value, state.design_bits, state.result_bits, arrays["nobs"])
    for name, value in zip((_MARK, *_HEADER, "nobs"), integers, strict=True):
        arrays[name] = np.asarray(value, dtype=np.int64)
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".gram-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error
    finally:
        if draft.exists():
            draft.unlink()


def read(path: str | os.PathLike[str]) -> GramState:
    """The sums in `path`, or a ValueError that says why the file holds none."""
    name = repr(os.fspath(path))
    foreign = f"{name} is not a saved Gram; load a file that Gram.save wrote"
    damaged = f"{name} is truncated or damaged; restore it, or sum its rows again"
    with Path(path).open("rb") as file:
        if not b"PK\x03\x04".startswith(file.read(4)):
            raise ValueError(foreign)
        try:
            fields = _members(zipfile.ZipFile(file))
        except Exception as error:  # zipfile has no one exception for a damaged archive
            raise ValueError(f"{damaged} ({error})") from error
    if _MARK not in fields:
        raise ValueError(foreign)
    if fields[_MARK].tolist() != VERSION:
        raise ValueError(
            f"{name} has format version {fields[_MARK]}, and this gramfit reads version "
            f"{VERSION}; upgrade gramfit"
        )
    if not _consistent(fields):
        raise ValueError(f"{damaged} (its arrays do not fit together)")
    *sums, guard, doubt = (fields[key].astype(fields[key].dtype.type) for key in _ARRAYS)
    layout, design_bits, result_bits = (int(fields[key]) for key in _HEADER)
    return GramState(
        TripleSums(Sums(*sums), guard, doubt), Layout(layout), design_bits, result_bits
    )


def _members(archive: zipfile.ZipFile) -> dict[str, Any]:
    """The arrays of ours that the archive has. Reading a member whole verifies its checksum."""
    present = set(archive.namelist())
    return {
        key: np.load(io.BytesIO(archive.read(f"{key}.npy")), allow_pickle=False)
        for key in (_MARK, *_HEADER, *_ARRAYS)
        if {f"{_MARK}.npy", f"{key}.npy"} <= present
    }


def _consistent(fields: dict[str, Any]) -> bool:
    if not fields.keys() >= {*_HEADER, *_ARRAYS} or fields["hi"].ndim < 2:
        return False
    hi, nobs = fields["hi"], fields["nobs"]
    *batch, rows, m = hi.shape
    axes = {"lo": [rows, m], "guard": [rows, m], "row_scale": []}
    axes |= {"shift": [m], "scale": [m], "doubt": [m]}
    layout, *bits = (fields[key].tolist() for key in _HEADER)
    k = m - rows + 1
    return (
        hi.dtype.type in (np.float32, np.float64)
        and all(
            fields[key].shape == (*batch, *shape) and fields[key].dtype == hi.dtype
            for key, shape in axes.items()
        )
        and (nobs.shape, nobs.dtype.kind) == (tuple(batch), "i")
        and bits in ([32, 32], [32, 64], [64, 64])
        and bits[1] <= 8 * hi.itemsize
        and rows >= 2
        and (k >= 0 if layout == 1 else k == 1 and (layout == 0 or (layout == 2 and bool(batch))))
    )
