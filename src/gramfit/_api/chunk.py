"""One chunk's rows as checked sums, and the checked addition of two of those."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from gramfit._api.patterns import tally_present
from gramfit._backends import NUMPY, backend_of
from gramfit._core.merge import tally as tallies
from gramfit._core.merge.stream import tally_rows
from gramfit._core.merge.tally import Tally
from gramfit._core.records import Detail, Problem, Sums
from gramfit._core.seam import Backend, each
from gramfit._inputs import complexes
from gramfit._inputs.door import prepare
from gramfit._results.faults import Fault, find_fault
from gramfit._results.fit import Layout

MOST_COLUMNS = 10_000  # the three words of the sums then take 2.4 GB


class Summed(NamedTuple):
    """A tally, with what the caller's arrays looked like."""

    tally: Tally
    layout: Layout
    design_bits: int  # the float width of X, which decides what counts as aliased
    result_bits: int
    is_complex: bool = False  # only within `solve`: the tally is of `complexes.as_real`

    @property
    def p(self) -> int:
        return int(self.tally.guard.shape[-2] - 2)

    @property
    def k(self) -> int:
        shape = self.tally.guard.shape
        return int(shape[-3] if self.layout is Layout.SEPARATE else shape[-1] - self.p - 1)

    @property
    def batch(self) -> tuple[int, ...]:
        return tuple(self.tally.guard.shape[: -3 if self.layout is Layout.SEPARATE else -2])

    def describe(self) -> str:
        """The shapes of the rows, with `n` for their number."""
        axes = "".join(f"{size}, " for size in self.batch) + "n"
        one = "" if self.batch else ","
        y = f"{axes}{one}" if self.layout is Layout.ONE else f"{axes}, {self.k}"
        return f"X ({axes}, {self.p}), y ({y})"


def sum_rows(
    X: Any, y: Any, weights: Any, missing: str, allow_complex: bool = False
) -> tuple[Summed, Fault | None]:
    """The sums of arrays in memory, and `fault_in` them."""
    inputs = prepare(X, y, weights, 0.0, True, Detail.STATISTICS, allow_complex)
    given, backend, options, _, one_response = inputs[:5]
    options, dtype = options._replace(minimum_norm=False), inputs.dtype
    xp = backend.xp
    check_width(given)
    is_complex = complexes.holds_complex(xp, given)  # only for `solve`, which drops nothing
    separate = False
    if missing == "drop":
        tally, given, separate = tally_present(backend, given, options)
    else:
        tally = tally_rows(backend, complexes.as_real(xp, given) if is_complex else given, options)
    layout = Layout.SEPARATE if separate else Layout.ONE if one_response else Layout.SHARED
    bits = xp.finfo(given.X.dtype).bits, xp.finfo(dtype).bits
    fault = None if separate else fault_in(backend, given, tally.sums)
    return Summed(tally, layout, *bits, is_complex), fault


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


def add(a: Summed, b: Summed) -> Summed:
    """The sums of the rows of both. Float widths promote, as when the rows are concatenated."""
    if a.describe() != b.describe():
        raise ValueError(
            f"cannot add the sums of {a.describe()} to those of {b.describe()}; "
            "every chunk needs the same columns and responses"
        )
    backend = backend_of(a.tally.guard, b.tally.guard)
    if len({backend_of(s.tally.guard).xp.finfo(s.tally.guard.dtype).bits for s in (a, b)}) > 1:
        raise ValueError(
            "cannot add sums formed in float64 to sums formed on a device without it; "
            "form every chunk's on one kind of device"
        )
    like = next(s.tally.guard for s in (a, b) if backend_of(s.tally.guard) is backend)
    layout = b.layout if b.layout is Layout.SEPARATE else a.layout

    def aligned(side: Summed) -> Tally:
        tally = side.tally
        if backend is not NUMPY and backend_of(tally.guard) is NUMPY:
            device = backend.device(like)
            tally = each(lambda v: backend.xp.asarray(np.array(v), device=device), tally)
        return tally if side.layout is layout else tallies.separate(backend.xp, tally)

    with backend.scope():
        tally = backend.stage(tallies.merge, (aligned(a), aligned(b)), None)
    bits = max(a.design_bits, b.design_bits), max(a.result_bits, b.result_bits)
    return Summed(tally, layout, *bits, a.is_complex)
