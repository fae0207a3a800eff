"""The check that kernels make of themselves at first use on a device."""

import numpy as np
import pytest

import gramfit as gf
from gramfit._backends.cupy import selfcheck
from gramfit._backends.cupy.backend import Launcher
from gramfit._backends.cupy.plan import TINY_COLUMNS
from gramfit._backends.cupy.selfcheck import Route
from tests.cuda import emulator

WHOLE, FUSED = Route(False, False, False, None), Route(True, False, False, None)
WIDE, TINY = Route(True, True, True, None), Route(False, False, False, (4, 1, False))
HOMES = {
    **dict.fromkeys(["advance"], WHOLE),
    **dict.fromkeys(["tiny_fits"], TINY),
    **dict.fromkeys(["fast_pass", "exact_pass", "residual_pass", "survey_pass", "gather"], FUSED),
    **dict.fromkeys(["pack", "collect", "write_system", "read_factor"], WIDE),
    **dict.fromkeys(["eliminate_panel", "subtract_panel"], WIDE),
    **dict.fromkeys(["single_fast_pass", "single_residual_pass"], FUSED._replace(single=True)),
    **dict.fromkeys(["merge_sums", "standard_errors"], None),
}


@pytest.fixture
def device(emulate):
    return emulator.Emulator()


@pytest.mark.parametrize(
    "route", [*dict.fromkeys(HOMES.values()), WIDE._replace(cublas=False)], ids=str
)
def test_sound_kernels_pass(device, route):
    selfcheck.verify(device, route)
    assert {name for name, home in HOMES.items() if home == route} <= set(device.log)


def test_every_tiny_shape_passes(device):
    shapes = [(p, k) for p in range(1, TINY_COLUMNS) for k in range(1, TINY_COLUMNS - p)]
    for p, k in shapes:
        for intercept in (False, True):
            selfcheck.verify(device, TINY._replace(tiny=(p, k, intercept)))
    assert device.log.count("tiny_fits") >= 4 * len(shapes)


@pytest.mark.parametrize("kernel", HOMES)
def test_a_kernel_that_does_nothing_is_caught(device, kernel):
    device.xp.empty = np.zeros
    device.first_blocks[kernel] = 2**30
    with pytest.raises(RuntimeError, match="failed their check on this GPU"):
        selfcheck.verify(device, HOMES[kernel])


def test_a_library_that_loses_digits_is_caught_before_any_fit(emulate, device):
    def narrow(left, right, out):
        out[...] = (left @ right) * (1 + 1e-7 * np.tri(*out.shape[1:]))

    device.xp.matmul = narrow
    emulate(Launcher(device, emulator.ALL_ROUTES["cublas"]))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="failed their check"):
            gf.ols(np.vander(np.arange(9.0), 4)[:, :3], np.arange(9.0))


def test_each_device_is_checked_once(emulate, device):
    emulate(Launcher(device))
    x, launches = np.arange(9.0), []
    for number in (0, 0, 1):
        device.device_of = lambda arrays, number=number: number
        device.log.clear()
        gf.ols(x, x % 2)
        launches.append(device.log.count("advance"))
    assert launches == [4, 1, 4]
