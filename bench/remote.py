"""Solvers that live in another process: R's, and gramfit under a forced instruction set.

Such a process first prints one line: the seconds of its first call, then the coefficients. For
each count that it then reads, it prints the seconds of that many calls. So it takes turns with the
solvers of this process, and neither its start nor the pipe is timed.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bench.backends import activate
from bench.problems import Problem, Unavailable
from bench.solvers import SOLVERS
from bench.timing import Runner, settle, warm_up
from gramfit._kernels import loader

ROOT = Path(__file__).parent.parent
R_SOLVERS = ("r-lm", "r-inverse")


class ProcessFailed(RuntimeError):
    """Its message is the end of what the process wrote to stderr."""


@contextmanager
def r_runner(solver: str, problem: Problem) -> Iterator[Runner]:
    rscript = shutil.which("Rscript")
    if rscript is None:
        raise Unavailable("Rscript is not on PATH")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "data")
        np.vstack([problem.y, problem.X.T], dtype=np.float64).tofile(path)
        arguments = [ROOT / "bench" / "peers.R", solver, path, *problem.X.shape]
        command = [rscript, "--vanilla", *map(str, arguments), "1" if problem.ones else "0"]
        with _converse(command, {}, error_lines=3) as runner:
            yield runner


@contextmanager
def forced_runner(solver: str, isa: str, problem: Problem) -> Iterator[Runner]:
    """gramfit reads GRAMFIT_ISA once, so each instruction set needs its own process."""
    if isa not in loader.available():
        raise Unavailable(f"this processor has no {isa}")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "data.npz")
        np.savez(path, X=problem.X, y=problem.y)
        command = [sys.executable, "-m", "bench.remote", solver, str(path)]
        with _converse(command, {"GRAMFIT_ISA": isa}, error_lines=1) as runner:
            yield runner


@contextmanager
def _converse(command: Sequence[str], env: Mapping[str, str], error_lines: int) -> Iterator[Runner]:
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=errors,
            text=True,
            cwd=ROOT,
            env={**os.environ, **env},
        ) as process,
    ):

        def read() -> list[float]:
            assert process.stdout
            if reply := process.stdout.readline():
                return [float(word) for word in reply.split()]
            process.wait()
            errors.seek(0)
            raise ProcessFailed(
                " ".join(line.strip() for line in errors.readlines()[-error_lines:])
            )

        def burst(count: int) -> list[float]:
            print(count, file=process.stdin, flush=True)
            return read()

        first, *coef = read()
        yield Runner(first, np.array(coef), burst)


def _serve(solver: str, path: str) -> None:
    with np.load(path) as data:
        problem = Problem(data["X"], data["y"])
    runner = warm_up(SOLVERS[solver].adapter(problem, np), activate("numpy"))
    settle()
    print(runner.first, *runner.coef.tolist(), flush=True)
    for count in sys.stdin:
        print(*runner.burst(int(count)), flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
