"""The CUDA sources, compiled for the host and driven by the product's own launch code."""

import ctypes
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scipy.linalg import blas, lapack

from gramfit._backends.cupy import plan, results
from gramfit._backends.cupy.backend import Cuda, Launcher
from gramfit._backends.cupy.job import JOB
from gramfit._backends.cupy.plan import MOST_THREADS, Tuning
from gramfit._kernels import cuda

HERE = Path(__file__).parent
AVAILABLE = sys.platform == "linux" and shutil.which("g++") is not None
# More optimisation would copy barriers, which the emulation tells apart by their addresses.
FLAGS = ["-std=c++20", "-Og", "-ffp-contract=off", "-fno-strict-aliasing", "-fPIC", "-shared"]
FLAGS += ["-Wall", "-Werror", "-Wno-unknown-pragmas", "-Wno-maybe-uninitialized"]
FLAGS += ["-U_FORTIFY_SOURCE", "-fno-semantic-interposition"]
# Checks as calls compile in half the time of inline ones.
SANITIZER_FLAGS = ["-g1", "--param=asan-instrumentation-with-call-threshold=0"]
if AVAILABLE and platform.machine() == "x86_64":
    FLAGS += ["-fcf-protection=none"]
    FLAGS += ["-mfma"] * (" fma " in Path("/proc/cpuinfo").read_text())

# Small fits take the routes of large ones. The whole suite runs on ROUTES: as the product has it,
# and cut into segments and factored by the grid. Only this folder's tests take the others.
NARROW = Tuning(wave=2, block_work=0, segment_rows=97)
SEGMENTS = NARROW._replace(widest_in_block=2, panel_rows=5)
ROUTES = {"whole": Tuning(wave=2), "segments": SEGMENTS}
ALL_ROUTES = {
    **ROUTES,
    "narrow": NARROW._replace(launch_work=20_000),
    "cublas": SEGMENTS._replace(widest_fused=0, spare_bytes=2**16),
}
CONSTANTS = ("MOST_THREADS", "PRODUCT_ROWS", "TINY_COLUMNS")
# One build serves every shape of tiny.cu, by reading its constants from the job.
SHAPE = [f"#define GF_{name.upper()} job.spec.{name}" for name in ("p", "k", "intercept")]


def leaves(dtype, path="", start=0):
    """The C++ path, offset and dtype of every plain field."""
    for name, (kind, offset) in dtype.fields.items():
        if kind.names:
            yield from leaves(kind, f"{path}{name}.", start + offset)
        else:
            yield path + name, start + offset, kind


def kernel_names(source):
    return re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", source)


def program():
    kernels = cuda.source(*sorted(set(cuda.FILES.values()))) + (HERE / "faulty.cu").read_text()
    fields = (
        f"{{offsetof(Job, {path}), code<decltype(Job::{path})>()}}" for path, *_ in leaves(JOB)
    )
    return "\n".join(
        [
            '#include "shim.hpp"',
            *SHAPE,
            kernels,
            *(f"EXPORT({name})" for name in kernel_names(kernels)),
            f"static_assert(2 * Change::WORDS == {results.MERGE_WORDS});",
            f'extern "C" const int job_fields[][2] = {{{", ".join(fields)}}};',
            *(f"static_assert({name} == {getattr(plan, name)});" for name in CONSTANTS),
        ]
    )


@cache
def build(sanitizer=None):
    """The shared library, kept by a hash of all that goes into it."""
    flags = FLAGS + ([f"-fsanitize={sanitizer}", *SANITIZER_FLAGS] if sanitizer else [])
    text = program()
    headers = [path.read_text() for path in sorted(HERE.glob("*.hpp"))]
    key = hashlib.sha256(repr([flags, text, headers]).encode()).hexdigest()[:16]
    library = HERE / "__pycache__" / f"emulation-{key}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            command = ["g++", *flags, f"-I{HERE}", "-x", "c++", "-", "-o", f"{folder}/new.so"]
            done = subprocess.run(command, input=text, text=True, capture_output=True)
            assert done.returncode == 0, done.stderr[:6000]
            os.replace(f"{folder}/new.so", library)
    return library


class Entry(ctypes.Structure):
    _fields_ = (("call", ctypes.c_void_p), ("codes", ctypes.c_int * 8))


def code(dtype):
    """As `code<T>()` in shim.hpp."""
    return ord(dtype.kind) + 256 * dtype.itemsize


def dirty(shape, dtype=np.float64):
    """New device memory holds anything. Here that is NaN, or -1."""
    array = np.empty(shape, dtype)
    array.reshape(-1).view(np.uint8)[...] = 0xFF
    return array


class Emulator:
    """A `Driver` whose device is the host. `log` names each launch, product and read."""

    _turn = threading.Lock()  # the fibers are the process's

    def __init__(self):
        self.library = ctypes.CDLL(str(build(os.environ.get("GRAMFIT_TEST_SANITIZER"))))
        self.log, self.dtypes = [], {}
        self.first_blocks = {}  # by kernel: the blocks before are left out
        self.xp = SimpleNamespace(
            empty=dirty,
            asarray=np.array,
            ascontiguousarray=np.ascontiguousarray,
            matmul=self._matmul,
        )
        fields = list(leaves(JOB))
        table = (ctypes.c_int * 2 * len(fields)).in_dll(self.library, "job_fields")
        self.pointers = []
        for (path, offset, kind), (own_offset, own_code) in zip(fields, table, strict=True):
            assert offset == own_offset, f"Job::{path} is at {own_offset}, not {offset}"
            assert code(kind) == (own_code if own_code > 0 else code(np.dtype(np.uint64))), path
            if own_code < 0:
                self.pointers.append((path, offset, -own_code))

    def device_of(self, arrays):
        return 0

    def on(self, device):
        return nullcontext()

    def memory(self):
        return 2**33

    def cholesky(self, matrices, sides):
        """As cuSOLVER, LAPACK stops at a bad pivot and leaves finite numbers."""
        self.log.append("cholesky")
        L = np.array([lapack.dpotrf(A, lower=True)[0] for A in matrices], order="C")
        solved = [blas.dtrsm(1.0, own, B.T, lower=True).T for own, B in zip(L, sides, strict=True)]
        return L, np.array(solved, order="C")

    def address(self, array):
        if isinstance(array, np.generic):  # NumPy copies what CuPy would keep as a 0-d view
            return 0
        self.dtypes[array.ctypes.data] = array.dtype, array.flags.c_contiguous
        return array.ctypes.data if array.size else 0  # as in CuPy

    def read(self, array):
        self.log.append("read")
        return np.array(array)

    def launch(self, name, blocks, threads, shared, *arguments, options=()):
        if name == "tiny_fits":
            spec = arguments[0][0]["spec"]
            assert options == cuda.shape_options(spec["p"], spec["k"], spec["intercept"])
        entry = Entry.in_dll(self.library, f"entry_{name}")
        wanted = [c for c in entry.codes if c]
        given, values = zip(*map(self._passed, arguments), strict=True)
        if list(given) != wanted:
            raise TypeError(f"{name} takes the types {wanted}, but was given {list(given)}")
        assert threads <= MOST_THREADS, "more threads than the kernel's launch bounds"
        self.log.append(name)
        places = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        sizes = map(ctypes.c_long, (self.first_blocks.get(name, 0), blocks, threads, shared))
        with self._turn:
            self.library.launch(ctypes.c_void_p(entry.call), *sizes, places)

    def _passed(self, argument):
        """The type that CuPy would pass, and an array that holds the value."""
        if isinstance(argument, np.ndarray) and argument.dtype.names:
            assert argument.size == 1
            if argument.dtype == JOB:
                self._check_pointers(argument)
            return code(argument.dtype), argument
        if isinstance(argument, np.ndarray):
            assert argument.flags.c_contiguous, "a kernel does not see an array's strides"
            return -code(argument.dtype), np.array([argument.ctypes.data], np.uint64)
        return code(np.asarray(argument).dtype), np.array([argument])

    def _check_pointers(self, job):
        words = job.view(np.uint64)
        for path, offset, wanted in self.pointers:
            if address := int(words[offset // 8]):
                dtype, contiguous = self.dtypes[address]
                if path.endswith(".data"):
                    assert dtype in (np.float32, np.float64), f"{path} is {dtype}"
                elif code(dtype) != wanted or not contiguous:
                    raise TypeError(f"Job::{path} cannot point to this array of {dtype}")

    def _matmul(self, left, right, out):
        assert all(a.flags.c_contiguous for a in (left, right, out)), "CuPy would copy it"
        self.log.append("matmul")
        with np.errstate(all="ignore"):
            return np.matmul(left, right, out=out)


def launcher(route="whole"):
    """By the name of a route, or with a `Tuning`. tests/cuda/test_selfcheck.py has the check."""
    return Launcher(Emulator(), ALL_ROUTES.get(route, route), check=False)


class Emulated(Cuda):
    """CuPy's arrays are aligned, so others are copied as it would."""

    def fit(self, problem, options):
        return super().fit(self._aligned(problem), options)

    def fit_columns(self, problem, options):
        return super().fit_columns(self._aligned(problem), options)

    def exact_sums(self, problem, options):
        return super().exact_sums(self._aligned(problem), options)

    def _aligned(self, problem):
        return problem._make(a if a is None else np.require(a, requirements="A") for a in problem)


def backend(launcher):
    """For `tests.libraries.using`."""
    return Emulated("numpy", np, launcher=launcher)
