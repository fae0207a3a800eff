"""One chunk's rows as checked sums, and the checked addition of two of those."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gramfit._api.patterns import sum_present
from gramfit._backends import NUMPY, backend_of
from gramfit._core.merge import triple_sums
from gramfit._core.merge.stream import sum_chunk
from gramfit._core.records import Detail, Problem, Sums, TripleSums
from gramfit._core.seam import Backend, each
from gramfit._core.stored import stored
from gramfit._inputs import complexes
from gramfit._inputs.door import prepare
from gramfit._results.faults import Fault, find_fault
from gramfit._results.fit import Layout

MOST_COLUMNS = 10_000  # the three words of the sums then take 2.4 GB


@stored
class GramState(NamedTuple):
    """Sums, with what the caller's arrays looked like."""

    triple: TripleSums
    layout: Layout
    design_bits: int  # the float width of X, which decides what counts as aliased
    result_bits: int
    is_complex: bool = False  # only within `solve`: the sums are of `complexes.as_real`

    @property
    def p(self) -> int:
        return int(self.triple.guard.shape[-2] - 2)

    @property
    def k(self) -> int:
        shape = self.triple.guard.shape
        return int(shape[-3] if self.layout is Layout.SEPARATE else shape[-1] - self.p - 1)

    @property
    def batch(self) -> tuple[int, ...]:
        return tuple(self.triple.guard.shape[: -3 if self.layout is Layout.SEPARATE else -2])

    def describe(self) -> str:
        """The shapes of the rows, with `n` for their number."""
        axes = "".join(f"{size}, " for size in self.batch) + "n"
        one = "" if self.batch else ","
        y = f"{axes}{one}" if self.layout is Layout.ONE else f"{axes}, {self.k}"
        return f"X ({axes}, {self.p}), y ({y})"


def sum_rows(
    X: Any, y: Any, weights: Any, missing: str, allow_complex: bool = False
) -> tuple[GramState, Fault | None]:
    """The sums of arrays in memory, and `fault_in` them."""
    inputs = prepare(X, y, weights, 0.0, True, Detail.STATISTICS, allow_complex)
    given, backend, options, _, one_response = inputs[:5]
    options, dtype = options._replace(minimum_norm=False), inputs.dtype
    xp = backend.xp
    check_width(given)
    is_complex = complexes.holds_complex(xp, given)  # only for `solve`, which drops nothing
    separate = False
    if missing == "drop":
        triple, given, separate = sum_present(backend, given, options)
    else:
        triple = sum_chunk(backend, complexes.as_real(xp, given) if is_complex else given, options)
    layout = Layout.SEPARATE if separate else Layout.ONE if one_response else Layout.SHARED
    bits = xp.finfo(given.X.dtype).bits, xp.finfo(dtype).bits
    fault = None if separate else fault_in(backend, given, triple.sums)
    return GramState(triple, layout, *bits, is_complex), fault


def check_width(problem: Problem) -> None:
    if problem.X.shape[-1] > MOST_COLUMNS:
        raise ValueError(
            f"X has shape {tuple(problem.X.shape)}, but sums are kept for at most "
            f"{MOST_COLUMNS:,} columns; transpose X if its rows are columns, or fit it in "
            "memory with ols"
        )


def fault_in(backend: Backend, problem: Problem, sums: Sums) -> Fault | None:
    """Name the cell that spoiled the only design or response, while the rows are at hand."""
    if problem.X.ndim > 2 or not backend.concrete(sums.hi):
        return None
    if np.isfinite(backend_of(sums.hi).to_host(sums.hi[-1, :])).all():
        return None
    return find_fault(backend, problem, problem.Y.shape[-1] == 1)


def refuse(fault: Fault | None, takes_missing: bool = True) -> None:
    """Raise what `fault_in` found."""
    if fault is not None:
        raise fault.error(takes_missing)


def add(a: GramState, b: GramState) -> GramState:
    """The sums of the rows of both. Float widths promote, as when the rows are concatenated."""
    if a.describe() != b.describe():
        raise ValueError(
            f"cannot add the sums of {a.describe()} to those of {b.describe()}; "
            "every chunk needs the same columns and responses"
        )
    backend = backend_of(a.triple.guard, b.triple.guard)
    if len({backend_of(s.triple.guard).xp.finfo(s.triple.guard.dtype).bits for s in (a, b)}) > 1:
        raise ValueError(
            "cannot add sums formed in float64 to sums formed on a device without it; "
            "form every chunk's on one kind of device"
        )
    like = next(s.triple.guard for s in (a, b) if backend_of(s.triple.guard) is backend)
    layout = b.layout if b.layout is Layout.SEPARATE else a.layout

    def aligned(side: GramState) -> TripleSums:
        triple = side.triple
        if backend is not NUMPY and backend_of(triple.guard) is NUMPY:
            device = backend.device(like)
            triple = each(lambda v: backend.xp.asarray(np.array(v), device=device), triple)
        return triple if side.layout is layout else triple_sums.separate(backend.xp, triple)

    with backend.scope():
        triple = backend.merge_sums(aligned(a), aligned(b))
    bits = max(a.design_bits, b.design_bits), max(a.result_bits, b.result_bits)
    return GramState(triple, layout, *bits, a.is_complex)
