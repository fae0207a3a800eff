from contextlib import ExitStack

import pytest

from tests.cuda import emulator
from tests.libraries import using


@pytest.fixture
def emulate():
    """A function that sends NumPy arrays through the kernels until the test ends.

    It takes what `emulator.backend` does, and returns the backend.
    """
    if not emulator.AVAILABLE:
        pytest.skip("the emulation needs the launcher, and g++ on Linux")
    with ExitStack() as stack:

        def start(route="whole"):
            stack.enter_context(using(backend := emulator.backend(route)))
            emulator.events()
            return backend

        yield start
