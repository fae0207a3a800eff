"""The seam: all that the core may ask of an array library beyond the Array API.

Every field has a default that runs eagerly on any conforming library, so a backend lists only
what it does differently.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from gramfit._backends.records import Array, Options, Problem, Solution, Sums, Windows

T = TypeVar("T")


def each(function: Callable[..., Array], first: T, *others: T) -> T:
    """Apply `function` to the matching arrays of nested tuples, passing over None."""
    if first is None:
        return first
    if not isinstance(first, tuple):
        return function(first, *others)  # type: ignore[no-any-return]
    items = [each(function, *group) for group in zip(first, *others, strict=True)]
    return first._make(items) if hasattr(first, "_make") else tuple(items)  # type: ignore[return-value]


def reduce_rows(
    part: Callable[..., T], combine: Callable[[T, T], T], arrays: Sequence[Array | None], rows: int
) -> T:
    """Combine `part` of successive chunks of at most `rows` rows. Rows are axis 1.

    The last array is the weights, and `part` must pass over rows of zero weight. Where it is None,
    a backend may give `part` booleans instead, false for the rows to pass over.
    """
    n = arrays[0].shape[1]  # type: ignore[union-attr]

    def chunk(start: int) -> T:
        span = slice(start, min(start + rows, n))
        return part(*(None if a is None else a[:, span, ...] for a in arrays))

    result = chunk(0)
    for start in range(rows, n, rows):
        result = combine(result, chunk(start))
    return result


def loop(count: int, step: Callable[[Any, T], T], state: T) -> T:
    """Run `state = step(i, state)` for `i` in `range(count)`. Under jit, `i` is an array."""
    for i in range(count):
        state = step(i, state)
    return state


def repeat(xp: Any, step: Callable[[T], tuple[T, Array]], state: T) -> T:
    """Run `state, again = step(state)` until no entry of `again` is true."""
    while True:
        state, again = step(state)
        if not bool(xp.any(again)):
            return state


def redo(xp: Any, needed: Array, function: Callable[..., T], inputs: Any, kept: T) -> T:
    """`function(*inputs)` for the fits where `needed` is true, and `kept` for the others.

    All arrays have the fits along axis 0. `function` must take what varies by fit from `inputs`.
    """
    chosen = xp.nonzero(needed)[0]
    if chosen.shape[0] == 0:
        return kept
    if chosen.shape[0] == needed.shape[0]:
        return function(*inputs)
    fresh = function(*each(lambda a: xp.take(a, chosen, axis=0), inputs))
    place = xp.cumulative_sum(xp.astype(needed, chosen.dtype)) - 1
    place = xp.where(needed, place, xp.zeros_like(place))

    def merge(new: Array, old: Array) -> Array:
        mask = xp.reshape(needed, (-1,) + (1,) * (old.ndim - 1))
        return xp.where(mask, xp.take(new, place, axis=0), old)

    return each(merge, fresh, kept)


def stage(
    function: Callable[[Backend, Any, Any], T], backend: Backend, inputs: Any, options: Any
) -> T:
    """`function(backend, inputs, options)`, compiled once for each `function` and `options`.

    So `function` should be defined at the top of a module, and `options` hashable. `inputs` and
    the result are nested tuples of arrays.
    """
    return function(backend, inputs, options)


def derive(
    function: Callable[[Backend, Any, Any], T],
    surrogate: Callable[[Backend, Any, Any], T],
    backend: Backend,
    inputs: Any,
    options: Any,
) -> T:
    """`function(backend, inputs, options)`, which is never differentiated.

    When a derivative is wanted, `surrogate` takes its place.
    """
    return function(backend, inputs, options)


def route(
    generic: Callable[[Backend, Problem, Options], Solution],
    backend: Backend,
    problem: Problem,
    options: Options,
) -> Solution:
    """The tuned kernel's fit, or else the generic one."""
    return backend.fit(problem, options) or generic(backend, problem, options)


def _to_host(array: Array) -> Any:
    return np.from_dlpack(array, device="cpu")


@dataclass(frozen=True, eq=False)
class Backend:
    """One array library."""

    name: str
    xp: Any
    # Where to create arrays that will meet this one.
    device: Callable[[Array], Any] = lambda array: array.device
    # Whether float64 is to be had, if the library knows that without probing a device.
    has_float64: Callable[[], bool] | None = None
    # False for a traced array, whose values cannot be read.
    concrete: Callable[[Array], bool] = lambda array: True
    to_host: Callable[[Array], Any] = _to_host
    # Entered around all arithmetic: full-precision products, and silence about NaN.
    scope: Callable[[], AbstractContextManager[Any]] = lambda: np.errstate(all="ignore")
    # How many numbers of [1, X, Y] the generic passes handle at a time.
    chunk: int = 2**18
    # `scipy.special`, if its functions take these arrays. They are quicker than the core's.
    special: Callable[[], Any] | None = None

    reduce_rows: Callable[..., Any] = reduce_rows
    # About one row in every `step`.
    sample_rows: Callable[[Array, int], Array] = lambda array, step: array[:, ::step, ...]
    loop: Callable[..., Any] = loop
    repeat: Callable[..., Any] = repeat
    redo: Callable[..., Any] = redo
    stage: Callable[..., Any] = stage
    derive: Callable[..., Any] = derive
    route: Callable[..., Solution] = route
    # The same values, as a constant to differentiation.
    hold: Callable[[Array], Array] = lambda array: array

    # Tuned kernels. The core's own version runs where one answers None.
    fit: Callable[[Problem, Options], Solution | None] = lambda problem, options: None
    exact_sums: Callable[[Problem, Options], Sums | None] = lambda problem, options: None
    solve_sums: Callable[[Sums, Array | None, Options], Solution | None] = (
        lambda sums, ridge, options: None
    )
    # These two give each problem's fits in turn along the one leading axis: a fit for each label
    # in range(count), where the labels are NumPy's int64 and -1 is none; or one for each row.
    grouped: Callable[[Problem, Array, int, Options], Solution | None] = (
        lambda problem, labels, count, options: None
    )
    rolling: Callable[[Problem, Windows, Options], Solution | None] = (
        lambda problem, windows, options: None
    )
    # One small fit straight from the caller's arguments (X, y, weights, ridge, intercept, detail,
    # limits). None unless they are plain float arrays and every status is OK. `limits` are those
    # for a float64 X, for a float32 X alone, and for float32 throughout. Detail.COEF gives the
    # finished coefficients, and more detail a Solution's fields.
    shortcut: Callable[..., Any] = lambda *arguments: None

    @cached_property
    def _info(self) -> Any:
        return self.xp.__array_namespace_info__()

    def widest_float(self, array: Array) -> Any:
        """float64 if the array's device has it, else float32."""
        if self.has_float64 is not None:
            return self.xp.float64 if self.has_float64() else self.xp.float32
        dtypes = self._info.dtypes(device=self.device(array), kind="real floating")
        return dtypes.get("float64", self.xp.float32)
