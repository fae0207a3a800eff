"""A pytest plugin that puts `gramfit.lstsq` in place of NumPy's and SciPy's."""

import numpy as np
import scipy.linalg
from numpy.lib import _polynomial_impl

import gramfit as gf

calls = []


def numpy_lstsq(a, b, rcond=None):
    calls.append(np.shape(a))
    return gf.lstsq(a, b, rcond)


def scipy_lstsq(a, b, cond=None, **_):
    return numpy_lstsq(a, b, cond)


# SciPy's signal module binds the name when it is imported, which is later than this.
np.linalg.lstsq = _polynomial_impl.lstsq = numpy_lstsq
scipy.linalg.lstsq = scipy_lstsq


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"gramfit.lstsq had {len(calls)} calls")
