"""Other libraries' own tests and functions, with `gramfit.lstsq` swapped in."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from scipy import signal

import gramfit as gf

SUITES = {
    "numpy": [
        "numpy.polynomial.tests",
        "numpy.lib.tests.test_polynomial",
        "-k",
        "fit",
    ],
    "scipy": [
        "scipy.signal.tests.test_savitzky_golay",
        "scipy.signal.tests.test_fir_filter_design::TestFirls",
        "scipy.signal.tests.test_signaltools::TestDetrend",
    ],
}


@pytest.mark.timeout(300)
@pytest.mark.parametrize("library", SUITES)
def test_their_own_tests_pass(library, tmp_path):
    (tmp_path / "pytest.ini").touch()
    folder = str(Path(__file__).parents[1])
    # Appended, since this folder's `jax` and `torch` would hide the libraries.
    start = f"import sys, pytest; sys.path.append({folder!r}); sys.exit(pytest.main(sys.argv[1:]))"
    plugins = ["-p", "swapped", "-p", f"{library}.conftest", "-p", "no:cacheprovider"]
    run = subprocess.run(
        [sys.executable, "-c", start, "-q", "--noconftest", *plugins, "--pyargs", *SUITES[library]],
        cwd=tmp_path,
        env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert int(re.search(r"gramfit.lstsq had (\d+) calls", run.stdout)[1]) > 100


@pytest.mark.filterwarnings("ignore::gramfit.FitWarning")
def test_long_filters(monkeypatch):
    def responses():
        taps = signal.firls(511, [0, 0.2, 0.3, 1], [1, 1, 0, 0])
        y = np.sin(np.arange(2000) / 300)
        return signal.savgol_filter(y, 501, 4), np.abs(
            signal.freqz(taps, worN=np.r_[0:0.2:50j, 0.3:1:50j], fs=2)[1]
        )

    def swapped(a, b, cond=None, **_):
        calls.append(a.shape)
        return gf.lstsq(a, b, cond)

    theirs, calls = responses(), []
    for module in (scipy.linalg, signal._fir_filter_design, signal._savitzky_golay):
        monkeypatch.setattr(module, "lstsq", swapped, raising=False)
    for ours, want in zip(responses(), theirs, strict=True):
        assert_allclose(ours, want, atol=1e-6)
    assert {(256, 256), (5, 501)} <= set(calls)
