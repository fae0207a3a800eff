"""A kernel in another process, reached through driver.cpp."""

import ctypes
import subprocess
from dataclasses import replace

import numpy as np
from numpy.lib.array_utils import byte_bounds

from gramfit._backends.numpy import GENERIC
from gramfit._backends.records import Detail, Solution, Sums


def _integers(*values):
    return np.array(values, dtype=np.int64).tobytes()


def _view(array):
    """The array's own memory and strides, so that the kernel meets the same layout."""
    if array is None:
        return _integers(-1)
    low, high = byte_bounds(array) if array.size else (array.ctypes.data,) * 2
    strides = (*array.strides, 0, 0)[:3]
    header = _integers(high - low, array.ctypes.data - low, *strides, array.itemsize)
    return header + ctypes.string_at(low, high - low)


def _call(command, sums, problem, options, results):
    fits, n, p = problem.X.shape
    arrays = [None if r is None else np.empty((fits, *r[0]), r[1]) for r in results]
    request = _integers(sums, p, problem.Y.shape[-1], options.intercept, options.detail)
    request += np.array(options.limits, dtype=float).tobytes() + b"".join(map(_view, problem))
    request += _integers(fits, n, *(-1 if a is None else a.nbytes for a in arrays))
    reply = subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True).stdout
    for array in arrays:
        if array is not None:
            array.flat, reply = np.frombuffer(reply, array.dtype, array.size), reply[array.nbytes :]
    return arrays


def backend(command):
    def fit(problem, options):
        p, k = problem.X.shape[-1], problem.Y.shape[-1]
        q = p + options.intercept
        square, each = ((q, q), float), ((k,), float)
        results = [((q, k), float), ((k,), np.int32), ((q,), bool), ((), np.int64), ((p,), float)]
        results += [each, square]
        results += [square, each, each] if options.detail >= Detail.STATISTICS else [None] * 3
        results += [square if options.detail >= Detail.FACTOR else None]
        return Solution(*_call(command, False, problem, options, results))

    def exact_sums(problem, options):
        p = problem.X.shape[-1]
        m = 1 + p + problem.Y.shape[-1]
        results = [((p + 2, m), float)] * 2 + [((m,), float)] * 2 + [((), float), ((), np.int64)]
        return Sums(*_call(command, True, problem, options, results))

    return replace(GENERIC, fit=fit, exact_sums=exact_sums)
