"""torch's and JAX's routes to the CUDA kernels, on the stand-in. test_standin.py starts these.

The emulated device's memory is the host's, so CPU arrays play those of a GPU.
"""

from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gramfit as gf
from tests.cuda import standin

rng = np.random.default_rng(0)
X, y, w = rng.normal(1e3, size=(40, 2)), rng.normal(size=40), rng.random((2, 40))
STREAM = 7


@pytest.fixture
def launches(monkeypatch):
    """The stream of each launch, and the address of each array that the kernels were shown."""
    seen, launch, address = (
        SimpleNamespace(streams=[], addresses=[]),
        *(getattr(standin.DEVICE, name) for name in ("launch", "address")),
    )

    def on_stream(*arguments, **options):
        seen.streams.append(standin.Stream.current)
        return launch(*arguments, **options)

    def at(array):
        seen.addresses.append(address(array))
        return seen.addresses[-1]

    monkeypatch.setattr(standin.DEVICE, "launch", on_stream)
    monkeypatch.setattr(standin.DEVICE, "address", at)
    return seen


def test_torch(monkeypatch, launches):
    torch = pytest.importorskip("torch")

    def results(X):
        fit = gf.ols(X, y, weights=w[0])
        (gradient,) = torch.autograd.grad(gf.solve(X, y, ridge=0.5).sum(), X)
        half = gf.Gram.of(X.detach(), y)
        return fit.coef, fit.stderr, gradient, (half + half).solve()

    leaf = torch.tensor(X, requires_grad=True)
    want, sizes, empty = results(leaf), [], torch.empty
    assert not launches.streams
    for name, value in {
        "is_cpu": False,
        "is_cuda": True,
        "__cuda_array_interface__": property(lambda a: a.numpy().__array_interface__),
    }.items():
        monkeypatch.setattr(torch.Tensor, name, value, raising=False)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=STREAM))
    monkeypatch.setattr(torch.utils.dlpack, "from_dlpack", lambda a: torch.from_numpy(a.get()))
    monkeypatch.setattr(torch, "empty", lambda n, **where: sizes.append(n) or empty(n, **where))
    torch.testing.assert_close(results(leaf), want, rtol=1e-8, atol=1e-12)
    assert set(launches.streams) == {STREAM}
    assert leaf.data_ptr() in launches.addresses
    assert sizes


@pytest.mark.parametrize("x64", [True, False])
def test_jax(monkeypatch, launches, x64):
    jax = pytest.importorskip("jax")
    from gramfit._backends.jax import cuda, primitive
    from tests.backends.jax.compiling import for_gpu, quick

    def results(X, w):
        fit = jax.vmap(lambda w: gf.ols(X, y, weights=w, ridge=0.5))(w)
        return fit.coef, fit.predict(X), fit.stderr

    def launch(options, _, outputs, buffers, launch=cuda.launch):
        def on_device(buffer):
            return SimpleNamespace(__cuda_array_interface__=np.asarray(buffer).__array_interface__)

        launch(
            options, SimpleNamespace(stream=STREAM), *jax.tree.map(on_device, (outputs, buffers))
        )

    def as_on_a_gpu(*operands, call):
        """Less the core's steps for dependent columns, which are slow to compile."""
        return primitive._in_cuda_kernels(*operands, call=call)

    with jax.enable_x64(x64):
        assert "buffer_python_gpu_callback" in for_gpu(results, X, w)
        design = jax.numpy.asarray(X)
        want = quick(results)(design, w)
        jax.clear_caches()
        monkeypatch.setattr(primitive, "_in_cpu_kernel", as_on_a_gpu)
        monkeypatch.setattr(cuda, "launch", launch)
        for ours, theirs in zip(quick(results)(design, w), want, strict=True):
            assert_allclose(ours, theirs, rtol=1e-9 if x64 else 1e-5)
        jax.clear_caches()
    assert set(launches.streams) == {STREAM}
    assert design.unsafe_buffer_pointer() in launches.addresses
