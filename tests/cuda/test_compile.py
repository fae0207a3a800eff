"""NVRTC compiles every kernel as CuPy would ask it to. No driver is needed."""

import re

import pytest

from gramfit._backends.cupy.job import JOB
from gramfit._kernels import cuda

nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc")

ADDED_BY_CUPY = ["-ftz=true", "--device-as-default-execution-space"]
# Some versions of NVRTC spill a few addresses outside the loops: up to 52 bytes, counted thrice.
FEW_REGISTERS = 3 * 64
REPORT = re.compile(r"properties for (\w+)\n.*?(\d+) bytes stack.*?(\d+) bytes spill.*?(\d+) bytes")


def compiled(source, architecture, shape=(4, 1, True)):
    """The log, the PTX, and each function's bytes of stack, spill stores and spill loads."""
    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    options = [*cuda.OPTIONS, *ADDED_BY_CUPY, f"-arch={architecture}", "--ptxas-options=-v"]
    options += cuda.shape_options(*shape) if "tiny_fits(" in source else ()
    try:
        nvrtc.compileProgram(program, options)
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    log, ptx = nvrtc.getProgramLog(program), nvrtc.getPTX(program).decode()
    nvrtc.destroyProgram(program)
    return log, ptx, {name: sum(map(int, sizes)) for name, *sizes in REPORT.findall(log)}


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("file", sorted(set(cuda.FILES.values())))
def test_kernels_compile_into_registers(file, architecture):
    log, ptx, local_bytes = compiled(cuda.source(file), architecture)
    kernels = [name for name, home in cuda.FILES.items() if home == file]
    assert sorted(local_bytes) == sorted(kernels)
    assert max(local_bytes.values()) <= FEW_REGISTERS, log
    assert "warning" not in log
    assert "smem" not in log, "the launches count on all of a block's 48 KiB"
    for name in kernels if file != "results.cu" else ():
        assert f"{name}_param_0[{JOB.itemsize}]" in ptx

    # What the emulation could not show.
    assert "add.rn.f64" in ptx
    assert not re.search(r"\b(add|sub|mul)\.f64", ptx), "without .rn, ptxas may fuse it"
    # Products in floats are tried only on columns for which flushing cannot matter.
    assert (".ftz." in ptx) == (file == "single.cu"), "float32 subnormals would be lost"
    assert not re.search(r"\b(atom|red)\.\S*f64", ptx), "the order of summation would vary"
    assert not re.search(r"\b(shfl|vote|match|activemask)\.", ptx), "warps are not emulated"


def test_a_spill_is_noticed():
    source = """
    extern "C" __global__ void __launch_bounds__(1024, 2) greedy(volatile double* x) {
        double held[40];
        for (int i = 0; i < 40; ++i) held[i] = x[i];
        for (int i = 0; i < 40; ++i) x[i] = held[39 - i];
    }"""
    assert compiled(source, "sm_90")[2]["greedy"] > FEW_REGISTERS
