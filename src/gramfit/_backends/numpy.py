"""NumPy, on the compiled CPU kernel."""

from __future__ import annotations

from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np

from gramfit._backends.records import Array, Options, Problem, Solution, Sums, Windows
from gramfit._backends.seam import Backend
from gramfit._kernels import loader, threads

GENERIC = Backend("numpy", np, to_host=np.asarray, special=lambda: import_module("scipy.special"))


def tuned(kernel: Any) -> Backend:
    """The NumPy backend on the kernel of one instruction set."""

    def fit(problem: Problem, options: Options) -> Solution:
        fields, _passes = kernel.fit(problem, options, threads.count())
        return Solution._make(fields)

    def exact_sums(problem: Problem, options: Options) -> Sums:
        return Sums._make(kernel.sums(problem, options, True, threads.count()))

    def solve_sums(sums: Sums, ridge: Array | None, options: Options) -> Solution:
        floats = [np.require(field, np.float64, ["C", "A"]) for field in sums[:-1]]
        plain = (*floats, np.require(sums.nobs, np.int64, ["C", "A"]))
        return Solution._make(kernel.solve_sums(plain, ridge, options, threads.count()))

    def grouped(problem: Problem, labels: Array, count: int, options: Options) -> Solution:
        return Solution._make(kernel.grouped(problem, labels, count, options, threads.count()))

    def rolling(problem: Problem, windows: Windows, options: Options) -> Solution:
        fields, _unsettled = kernel.rolling(problem, windows, options, threads.count())
        return Solution._make(fields)

    return replace(
        GENERIC,
        fit=fit,
        exact_sums=exact_sums,
        solve_sums=solve_sums,
        grouped=grouped,
        rolling=rolling,
        shortcut=kernel.shortcut,
    )


KERNEL = loader.chosen()
BACKEND = GENERIC if KERNEL is None else tuned(KERNEL)
