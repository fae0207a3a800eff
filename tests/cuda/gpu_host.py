"""The plugin for `pytest --gpu`, on a host that may be unable to install libraries."""

import pytest

NEEDED = ("gramfit", "tests", "numpy", "scipy", "array_api_compat")


def pytest_collection_modifyitems(config, items):
    """Run only the tests that use the GPU, starting with its own."""
    own = [item for item in items if {"cupy", "gpu"}.intersection(item.fixturenames)]
    shared = [item for item in items if {"lib", "lib64"}.intersection(item.fixturenames)]
    kept = dict.fromkeys([*own, *shared])
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    return _excused(report, report.call, collector) if report.failed else report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    return _excused(report, call, item) if report.failed and call.excinfo else report


def _excused(report, call, node):
    """A failure for want of an optional library becomes a skip that names it."""
    error = call.excinfo.value
    while error.__cause__ is not None:
        error = error.__cause__
    if isinstance(error, ModuleNotFoundError) and not str(error.name).startswith(NEEDED):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, str(error))
    return report
