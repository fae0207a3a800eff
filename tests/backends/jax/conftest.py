import pytest

jax = pytest.importorskip("jax")


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield
