from contextlib import ExitStack

import numpy as np
import pytest

from tests.cuda import emulator
from tests.libraries import Library, using


@pytest.fixture
def emulate():
    """A function that sends NumPy arrays through a launcher until the test ends."""
    if not emulator.AVAILABLE:
        pytest.skip("the emulation needs g++ on Linux")
    with ExitStack() as stack:

        def start(launcher):
            stack.enter_context(using(emulator.backend(launcher)))
            return launcher

        yield start


@pytest.fixture
def cublas(emulate):
    """In place of `lib`: the route that gives the fast pass to the library's matrix product."""
    launcher = emulate(emulator.launcher("cublas"))
    yield Library("cuda-cublas", np)
    assert "matmul" in launcher.driver.log
