"""Run `make gpu` as a cluster node would, with the stand-in in CuPy's place.

The node is this environment without gramfit and the libraries in LACKING. It has no index, and is
brought array-api-compat and the build backend as wheels. One test is made to fail, and CuPy's lstsq
to raise.
"""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
LACKING = ("gramfit", "array_api", "polars", "hypothesis", "xdist", "pytest_timeout", "pandas")
LACKING += ("torch", "jax", "dask", "distributed", "formulaic", "sklearn", "matplotlib")
# Python imports this at start. Processes that will use CuPy get the stand-in.
STARTUP = """
import sys
if {"pytest", "bench", "bench.probes"} & set(sys.orig_argv) and "bench.gpu" not in sys.orig_argv:
    sys.path.insert(0, %r)
    import tests.cuda.standin, cupy
    cupy.linalg.lstsq = lambda *given, **options: 1 / 0
    cupy.cuda.runtime.getDeviceCount = lambda: 1 / 0 if "pytest" in sys.orig_argv else 1
"""
# The emulation is slow, so of the tests that every backend runs, a few stand for the rest.
TESTS = "test_device or test_sums_of_small_integers_are_exact"


def node(folder):
    """The interpreter of an environment that links to this one's other packages."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in entry.name.lower() for name in LACKING):
            (packages / entry.name).symlink_to(entry)
    (folder / "startup").mkdir()
    (folder / "startup" / "sitecustomize.py").write_text(STARTUP % str(ROOT))
    return folder / "bin" / "python"


def check(out):
    cases = list(ElementTree.parse(out / "gpu-tests.xml").iter("testcase"))
    failed = [case.get("name") for case in cases if {"failure", "error"} & {c.tag for c in case}]
    assert failed == ["test_a_second_device"], failed
    assert sum(len(case) == 0 for case in cases) >= 20
    results = json.loads((out / "gpu.json").read_text())
    assert set(results["absent"]) == {"torch-cuda", "jax-cuda"}
    rows = {(row["workload"], row["case"]): row for row in results["rows"]}
    assert rows["gpu-lstsq-16", "lstsq/cond1e8"]["failed"].startswith("ZeroDivisionError")
    ours = [row for (_, case), row in rows.items() if case.startswith("gf.")]
    assert ours.pop(0)["first_fit"] > 0
    assert len(ours) >= 20
    assert all("median" in row and row["digits"] > 5 for row in ours), ours
    assert "CuPy, on an H100" in (out / "gpu.md").read_text("utf-8")


scratch = Path(sys.argv[1]).resolve()
wheels, out, log = scratch / "wheels", scratch / "results", scratch / "gpu.log"
download = [sys.executable, "-m", "pip", "download", "--dest", wheels]
subprocess.run([*download, "array-api-compat", "scikit-build-core"], check=True)
make = ["make", "gpu", f"PYTHON={node(scratch / 'node')}", f"WHEELS={wheels}"]
make += [f"GPU_ARGS=--out {out} --scale 2e-6 --only '{TESTS}'"]
env = os.environ | {"PIP_NO_INDEX": "1", "PYTHONPATH": str(scratch / "node" / "startup")}
with log.open("w") as output:
    status = subprocess.run(make, cwd=ROOT, env=env, stdout=output, stderr=output).returncode
try:
    assert status != 0, "a failing test must fail the command"
    check(out)
except Exception:
    print(log.read_text("utf-8"))
    raise
print("make gpu ran both steps on the stand-in")
