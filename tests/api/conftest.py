import pytest

from tests.libraries import KERNELS, VARIANTS, opened

_NUMPY = [name for name in VARIANTS if name.startswith("numpy-")]


@pytest.fixture(params=_NUMPY)
def cpu(request):
    """NumPy, on each instruction set."""
    with opened(request.param):
        yield


@pytest.fixture(params=[*_NUMPY, "strict", "strict-no-float64", "torch"])
def eager(request):
    """`lib`, but only the libraries that compile nothing for a new shape."""
    backend, module = VARIANTS[request.param]
    if backend not in (request.config.getoption("backend", None) or [backend]):
        pytest.skip(f"{backend} was not asked for")
    pytest.importorskip(module)
    with opened(request.param) as library:
        yield library


@pytest.fixture(params=KERNELS)
def kernel(request):
    return KERNELS[request.param]
