"""The emulated kernels under ThreadSanitizer and AddressSanitizer, each in its own process."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cuda import emulator

pytestmark = pytest.mark.skipif(not emulator.AVAILABLE, reason="needs g++ on Linux")

RUNTIMES = {"thread": "libtsan.so", "address": "libasan.so"}
PLANT = """
import sys, numpy
from tests.cuda.emulator import Emulator
Emulator().launch(sys.argv[1], 2, 192, 192 * 8, numpy.zeros(2 * 192))
"""


def python(sanitizer, *arguments):
    settings = {"OPENBLAS_NUM_THREADS": "1", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, *arguments]
    emulator.build(sanitizer)  # here, so that the compiler does not run under the sanitizer
    if sanitizer:
        runtime = subprocess.check_output(["g++", f"-print-file-name={RUNTIMES[sanitizer]}"])
        settings |= {"LD_PRELOAD": runtime.decode().strip(), "GRAMFIT_TEST_SANITIZER": sanitizer}
        settings |= {"TSAN_OPTIONS": "halt_on_error=1", "ASAN_OPTIONS": "detect_leaks=0"}
    root, env = Path(__file__).parents[2], os.environ | settings
    return subprocess.run(command, cwd=root, env=env, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("sanitizer", RUNTIMES)
def test_the_kernels_are_clean(sanitizer):
    tests = [
        f"tests/cuda/test_{name}.py"
        for name in ("routes", "results", "selfcheck", "single", "tiny")
    ]
    tests += ["tests/kernels/test_contract.py"]
    options = ["--backend=emulated", "-xqs", "--assert=plain", "-p", "no:cacheprovider"]
    # These are slow, and reach no layout, barrier or shape that the others do not.
    left_out = "not every_layout and not repeated_values and not twice_the_digits"
    left_out += " and not does_nothing and not every_tiny"
    done = python(sanitizer, "-m", "pytest", *tests, *options, "-k", left_out)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "skipped" not in done.stdout


@pytest.mark.parametrize(
    ("sanitizer", "fault", "report"),
    [
        ("thread", "missing_barrier", "data race"),
        ("thread", "clashing_blocks", "data race"),
        ("address", "global_overrun", "heap-buffer-overflow"),
        ("address", "shared_overrun", "heap-buffer-overflow"),
        (None, "split_barrier", "reached different barriers"),
    ],
)
def test_a_planted_fault_is_caught(sanitizer, fault, report):
    done = python(sanitizer, "-c", PLANT, fault)
    assert done.returncode != 0
    assert report in done.stderr
    assert sanitizer is None or fault in done.stderr
