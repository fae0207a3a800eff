"""The CuPy backend itself, on a stand-in for CuPy. That takes over a process, so each has one."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.cuda import emulator

pytestmark = pytest.mark.skipif(
    not (emulator.AVAILABLE and find_spec("cupy")), reason="needs CuPy, and g++ on Linux"
)

COSTS = """
import json, numpy, tests.cuda.standin as standin, cupy, gramfit
rng, costs = numpy.random.default_rng(0), []
for n in (1000, 17_000):
    X, y = cupy.asarray(rng.normal(size=(4, n))).T, cupy.asarray(rng.normal(size=n))
    for call in (gramfit.solve, gramfit.ols):
        call(X, y)  # the kernels check themselves first
        standin.DEVICE.log.clear()
        call(X, y)
        costs.append(list(standin.DEVICE.log))
fit, gram = gramfit.ols(X, y), gramfit.Gram.of(X[:9], y[:9])
for call in (lambda: fit.stderr, lambda: gram + gram):
    call()
    standin.DEVICE.log.clear()
    call()
    costs.append(list(standin.DEVICE.log))
print(json.dumps(costs))
"""


def python(*arguments):
    command, root = [sys.executable, *arguments], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_every_entry_point():
    options = ["-p", "tests.cuda.standin", "--backend=cupy", "-q", "-p", "no:cacheprovider"]
    output = python("-m", "pytest", *options, "-rs", "tests/cuda/test_device.py")
    assert all("needs a real GPU" in line for line in output.splitlines() if "SKIPPED" in line)


def test_torch_and_jax_reach_the_kernels():
    options = ["-p", "tests.cuda.standin", "-q", "-p", "no:cacheprovider"]
    python("-m", "pytest", *options, "tests/cuda/other_libraries.py")


def test_a_fit_waits_once_and_does_nothing_besides_its_kernels():
    costs = json.loads(python("-c", COSTS))
    assert costs[:2] == [["advance", "read"]] * 2
    assert costs[4:] == [["standard_errors"], ["merge_sums"]]
    for log in costs[2:4]:
        assert (len(log), log.count("read"), "array operation" in log) == (11, 1, False)
