import pytest

from tests.formula import r


@pytest.fixture
def data():
    return r.TABLE[:60].copy()


@pytest.fixture
def new():
    return r.TABLE[60:].copy()


@pytest.fixture(params=list(r.LIBRARIES))
def convert(request):
    """From a pandas frame to each kind of table."""
    return r.LIBRARIES[request.param]
