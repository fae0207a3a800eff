import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def data_dir():
    """The folder of public reference data: NIST's cases and the prostate files."""
    folder = os.environ.get("GRAMFIT_TEST_DATA")
    if not folder:
        pytest.skip("GRAMFIT_TEST_DATA is unset")
    return Path(folder)
