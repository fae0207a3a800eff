"""A stand-in for CuPy on the emulated device: `pytest -p tests.cuda.standin --backend cupy`.

Values are NumPy's, but the rules are those of the installed CuPy: its names and signatures, the
scalars that it takes, no silent trips to or from the host, and no work off the current device.
"""

import inspect
import sys
from contextlib import contextmanager, suppress
from enum import Enum
from functools import partial
from types import ModuleType, SimpleNamespace

import cupy as real
import numpy as np
from cupy._core._scalar import CScalar
from scipy.linalg import blas

from tests.cuda import emulator

DEVICE = emulator.Emulator()
_current = [0]
_TAKE_HOST_ARRAYS = {"array", "asarray", "take", "__getitem__", "__setitem__"}
_WAIT = {"nonzero", "unique", "item", "tolist", "__bool__", "__int__", "__float__", "__format__"}


class Device:
    __hash__ = None

    def __init__(self, device=None):
        self.id = _current[-1] if device is None else getattr(device, "id", device)

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __enter__(self):
        _current.append(self.id)

    def __exit__(self, *error):
        _current.pop()

    def synchronize(self):
        DEVICE.log.append("read")

    mem_info = (DEVICE.memory(), DEVICE.memory())


class Stream:
    """`Stream.current` holds the handle of the one in use."""

    current = 0

    @classmethod
    def from_external(cls, other):
        stream = cls()
        version, stream.ptr = other.__cuda_stream__()
        assert version == 0
        return stream

    def __enter__(self):
        self.before, Stream.current = Stream.current, self.ptr

    def __exit__(self, *error):
        Stream.current = self.before


class MemoryPool:
    """The stand-in's allocations come from the allocator in use, as CuPy's do."""

    in_use = None

    def __init__(self):
        self.sizes = []

    def malloc(self, size):
        self.sizes.append(size)

    def total_bytes(self):
        return sum(self.sizes)


@contextmanager
def using_allocator(allocator):
    before, MemoryPool.in_use = MemoryPool.in_use, allocator
    try:
        yield
    finally:
        MemoryPool.in_use = before


def _empty(shape, dtype=float):
    values = emulator.dirty(shape, dtype)
    if MemoryPool.in_use:
        MemoryPool.in_use(values.nbytes)
    return ndarray(values)


class ndarray:
    __module__ = "cupy"
    __hash__ = None

    def __init__(self, values, device=None):
        self._values, self.device = np.asarray(values), Device(device)

    def __getattr__(self, name):
        if name.startswith("_") or not hasattr(real.ndarray, name):
            raise AttributeError(f"CuPy's arrays have no attribute {name!r}")
        value = getattr(self._values, name)
        if callable(value):
            return partial(_call, name, getattr(np.ndarray, name), self)
        return ndarray(value, self.device) if isinstance(value, np.ndarray) else value

    def __array__(self, *arguments, **options):
        raise TypeError("CuPy does not convert to NumPy unasked")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return _call(ufunc.__name__, getattr(ufunc, method), *inputs, **options)

    def __iter__(self):
        return (self[i] for i in range(len(self._values)))

    def __len__(self):
        return len(self._values)

    @property
    def data(self):
        return SimpleNamespace(ptr=DEVICE.address(self._values))

    def get(self):
        return DEVICE.read(self._values)


def _operand(value, name):
    if isinstance(value, ndarray):
        return value._values
    if isinstance(value, tuple | list):
        return type(value)(_operand(item, name) for item in value)
    if hasattr(value, "__cuda_array_interface__"):  # of host memory, as the device is the host
        interface = value.__cuda_array_interface__ | {"version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=value))
    if hasattr(value, "__cupy_get_ndarray__"):
        return value.__cupy_get_ndarray__()._values
    if isinstance(value, np.ndarray | Enum) and name not in _TAKE_HOST_ARRAYS:
        CScalar(value)  # raises CuPy's own error
    if isinstance(value, np.ndarray) and name in ("array", "asarray"):
        return value.copy(order="K")
    return value


def _result(value, sources):
    """A view stays on its array's device. Anything else is computed on the current one."""
    if isinstance(value, tuple):
        return tuple(_result(item, sources) for item in value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if sources and np.may_share_memory(value, sources[0]._values):
        return ndarray(value, sources[0].device)
    assert np.size(value) == 0 or all(a.device == Device() for a in sources), "not on this device"
    DEVICE.log.append("array operation")
    return ndarray(value)


def _call(name, function, /, *arguments, **options):
    if name in _WAIT:
        DEVICE.log.append("read")
    if name == "__getitem__":  # an entry is a view too
        array, key = arguments
        key = key if isinstance(key, tuple) else (key,)
        arguments = array, key if any(part is ... for part in key) else (*key, ...)
    options = {key: _operand(value, name) for key, value in options.items()}
    with np.errstate(all="ignore"):
        value = function(*_operand(arguments, name), **options)
    return _result(value, [a for a in arguments if isinstance(a, ndarray)])


def _method(name):
    return lambda *arguments: _call(name, getattr(np.ndarray, name), *arguments)


_BINARY = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor"]
_OTHERS = "eq ne lt le gt ge neg abs invert bool int float complex format str repr getitem setitem"
for _name in [*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS.split()]:
    setattr(ndarray, f"__{_name}__", _method(f"__{_name}__"))


def _function(name, theirs, ours):
    signature = None
    with suppress(ValueError, TypeError):
        signature = inspect.signature(theirs)

    def function(*arguments, **options):
        if signature is not None:
            signature.bind(*arguments, **options)
        return _call(name, ours, *arguments, **options)

    return function


def _module(theirs, ours, **own):
    """What the two libraries share: types and constants as they are, functions wrapped."""
    module = ModuleType(theirs.__name__)
    module.__spec__ = theirs.__spec__
    for name in set(dir(theirs)) & set(dir(ours)):
        value = getattr(theirs, name)
        if not name.startswith("_") and not isinstance(value, ModuleType):
            plain = isinstance(value, type) or not callable(value)
            setattr(module, name, value if plain else _function(name, value, getattr(ours, name)))
    vars(module).update(own)
    return module


class RawKernel:
    def __init__(self, code, name, options):
        assert name in emulator.kernel_names(code)
        self.name, self.shape = name, tuple(o for o in options if o.startswith("-D"))

    def __call__(self, grid, block, arguments, *, shared_mem):
        assert all(a.device == Device() for a in arguments if isinstance(a, ndarray))
        values = [a._values if isinstance(a, ndarray) else a for a in arguments]
        DEVICE.launch(self.name, *grid, *block, shared_mem, *values, options=self.shape)


def _cholesky(a):
    q = a.shape[-1]
    stack = a._values.reshape(-1, q, q)
    return ndarray(DEVICE.cholesky(stack, stack)[0].reshape(a.shape))


def _solve_triangular(a, b, *, lower, overwrite_b, check_finite):
    assert (lower, check_finite, a.shape[:-1]) == (True, False, b.shape[:-1])
    stacks = (c._values.reshape(-1, *c.shape[-2:]) for c in (a, b))
    solved = [blas.dtrsm(1.0, L, B, lower=True).T for L, B in zip(*stacks, strict=True)]
    return ndarray(np.array(solved).reshape(b.mT.shape).mT)


def install():
    """Take CuPy's place for the rest of the process."""
    runtime = SimpleNamespace(
        CUDARuntimeError=RuntimeError,
        getDevice=lambda: _current[-1],
        getDeviceCount=lambda: 2,
        getDeviceProperties=lambda device: {"name": b"emulation on the host"},
    )
    cuda = SimpleNamespace(
        runtime=runtime,
        using_allocator=using_allocator,
        UnownedMemory=lambda ptr, size, owner, device_id: owner,
        MemoryPointer=lambda mem, offset: mem,
        **{kind.__name__: kind for kind in (Device, Stream, MemoryPool)},
    )
    assert all(hasattr(real.cuda, name) for name in vars(cuda))
    sys.modules["cupy.linalg"] = linalg = _module(real.linalg, np.linalg, cholesky=_cholesky)
    # The real one cannot be imported without cuBLAS.
    sys.modules["cupyx.scipy.linalg"] = SimpleNamespace(solve_triangular=_solve_triangular)
    sys.modules["cupy.fft"] = fft = _module(real.fft, np.fft)
    sys.modules["cupy"] = _module(
        real,
        np,
        linalg=linalg,
        fft=fft,
        ndarray=ndarray,
        RawKernel=RawKernel,
        cuda=cuda,
        empty=_empty,
        asnumpy=ndarray.get,
        is_available=lambda: True,
        __version__=real.__version__,
        __path__=[],
    )


install()
