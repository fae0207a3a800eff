"""Figures that need a fresh process: import time, extra memory, and the long stream."""

import io
import json
import os
import re
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np

import gramfit as gf
from bench import problems
from bench.backends import activate
from bench.problems import Problem, Unavailable
from bench.remote import ROOT, ProcessFailed
from bench.solvers import SOLVERS
from bench.timing import clock

Facts = dict[str, Any]

STREAM_CHUNK = 250_000
IMPORT_TIMER = """
import numpy, time
start = time.perf_counter()
import gramfit
imported = time.perf_counter()
gramfit.ols([0, 1, 2], [1, 2, 4]).stderr
print([imported - start, time.perf_counter() - imported])
"""
MEMORY_PROBLEMS: dict[str, Callable[[int, int], Problem]] = {
    "strided": problems.strided,
    "aliased": lambda n, p: problems.aliased(problems.tall(n, p)),
    "wide": problems.wide,
    "clusters": problems.clusters,
}


def import_time(repeats: int) -> Facts:
    """What `import gramfit` adds to NumPy's import, and the first fit, which loads the rest."""
    with TemporaryDirectory() as cache:  # the first run writes bytecode, as an install does
        env = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache}
        times = [_python("-c", IMPORT_TIMER, **env) for _ in range(repeats + 1)]
    seconds, first_fit = np.median(times[1:], axis=0).tolist()
    return {"seconds": seconds, "first_fit": first_fit}


def extra_memory(solver: str, kind: str, n: int, p: int) -> Facts:
    """The rise of peak resident memory during one fit."""
    # glibc would otherwise keep freed blocks resident, and the fit could reuse them unseen.
    return _in_child("memory", solver, kind, n, p, MALLOC_MMAP_THRESHOLD_="65536")


def first_call(backend: str) -> Facts:
    """A process's first fit on a GPU, with no kernels on disk and then with them; and the host's
    time in later fits, when the launcher does nothing."""
    with TemporaryDirectory() as cache:
        settings = {"GRAMFIT_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        cold, warm = (_in_child("first", backend, **settings) for _ in range(2))
    return warm | {"first_fit": cold["first_fit"], "warm_fit": warm["first_fit"]}


def _first_call(name: str) -> Facts:
    from gramfit._backends.cuda.card import card

    problem, backend = problems.bare(1000, 16), activate(name)
    X, y = backend.put(problem.X), backend.put(problem.y)
    facts = {"first_fit": clock(backend.stage(lambda: gf.solve(X, y)))[0]}
    gf.ols(X, y)
    card(0).driver = SimpleNamespace(run=lambda *_: 0)
    for function in gf.solve, gf.ols:
        times = [clock(partial(function, X, y))[0] for _ in range(1000)]
        facts[f"host_{function.__name__}"] = statistics.median(times)
    return facts


def stream(n: int, p: int) -> Facts:
    """Feed `Gram` n generated rows; the peak is that of the whole process."""
    return _in_child("stream", n, p)


def command(n: int) -> Facts:
    """`gramfit fit` on a CSV of ten columns, in turns with pyarrow's own streaming read of it."""
    import pyarrow as pa
    from pyarrow import csv

    rows = min(n, STREAM_CHUNK)
    block = pa.table(list(problems.normals(10, rows)), names=[*"abcdefghi", "y"])
    with TemporaryDirectory() as folder:
        path = Path(folder, "data.csv")
        with csv.CSVWriter(path, block.schema) as writer:
            for _ in range(n // rows):
                writer.write(block)
        turns = [[_in_child(reader, str(path)) for reader in ("command", "read")] for _ in range(2)]
        (ours, theirs), size = zip(*turns, strict=True), path.stat().st_size
    return {
        "x_bytes": size,
        "seconds": min(turn["seconds"] for turn in ours),
        "read_seconds": min(turn["seconds"] for turn in theirs),
        "peak_bytes": max(turn["peak_bytes"] for turn in ours),
    }


def _in_child(*arguments: str | int, **env: str) -> Facts:
    if sys.platform != "linux":
        raise Unavailable("peak memory is read from Linux's /proc")
    facts: Facts = _python("-m", "bench.probes", json.dumps(arguments), **env)
    return facts


def _python(*arguments: str, **env: str) -> Any:
    command = [sys.executable, *arguments]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | env)
    if done.returncode:
        raise ProcessFailed(done.stderr.strip().rpartition("\n")[2] or f"exit {done.returncode}")
    return json.loads(done.stdout)


def _status(field: str) -> int:
    match = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert match
    return 1024 * int(match[1])


def peak_rise(call: Callable[[], object]) -> int:
    """The most resident bytes that `call` held beyond those held before it."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status("VmRSS")
    call()
    return max(0, _status("VmHWM") - before)


def _memory(solver: str, kind: str, n: int, p: int) -> Facts:
    make, adapter = MEMORY_PROBLEMS[kind], SOLVERS[solver].adapter
    tiny = adapter(make(100, 4), np)
    tiny.function(*tiny.arrays)  # loads the code, which is not the fit's memory
    problem = make(n, p)
    job = adapter(problem, np)
    rise = peak_rise(lambda: job.function(*job.arrays))
    return {"shape": [n, p], "x_bytes": problem.X.nbytes, "extra_bytes": rise}


def _stream(n: int, p: int) -> Facts:
    """Each chunk is a new array: one normal sample times a power of two.

    That is far quicker to make than new normals, and leaves the exact solution that of the sample.
    """
    sample = problems.tall(min(STREAM_CHUNK, max(n // 10, 2 * p)), p)
    sample = Problem(sample.X, sample.y, ones=None)
    rows, started = len(sample.y), time.perf_counter()
    total, times = gf.Gram.of(sample.X, sample.y), []
    for scale in np.random.default_rng(0).choice([-2, -1, -0.5, 0.5, 1, 2], max(1, n // rows - 1)):
        X, y = scale * sample.X, scale * sample.y
        seconds, total = clock(lambda: total + gf.Gram.of(X, y))  # noqa: B023
        times.append(seconds)
    coef, tenth = total.solve(), max(1, len(times) // 10)
    return {
        "shape": [int(total.nobs), p],
        "seconds": time.perf_counter() - started,
        "gram_seconds": sum(times),
        "growth": statistics.median(times[-tenth:]) / statistics.median(times[:tenth]),
        "peak_bytes": _status("VmHWM"),
        "digits": sample.digits(coef),
    }


def _command(path: str) -> Facts:
    """The clock takes in the imports of the command, as it does pyarrow's in `_read`."""
    sys.argv[1:] = "fit", path, "y ~ ."
    with redirect_stdout(io.StringIO()):
        seconds, status = clock(lambda: import_module("gramfit._cli").main())
    if status:
        sys.exit(status)
    return {"seconds": seconds, "peak_bytes": _status("VmHWM")}


def _read(path: str) -> Facts:
    return {"seconds": clock(lambda: sum(map(len, import_module("pyarrow.csv").open_csv(path))))[0]}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    name, *rest = json.loads(sys.argv[1])
    children: Any = {"memory": _memory, "stream": _stream, "command": _command, "read": _read}
    print(json.dumps({**children, "first": _first_call}[name](*rest)))
