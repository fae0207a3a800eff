"""The memory limit is the tightest of those that apply."""

import subprocess
import sys

import pytest

from gramfit._backends import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the limits are Linux's")


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": 2**28}),
        ("0::/pod/job", {"pod/memory.max": 2**28, "pod/job/memory.max": "max"}),
        ("5:cpu:/a\n4:memory:/docker/a", {"memory/memory.limit_in_bytes": 2**28}),
    ],
)
def test_a_container_s_limit(groups, files, tmp_path):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert memory.limit(tmp_path) == 2**28


def test_a_job_past_the_process_s_own_limit_is_refused_with_its_size():
    code = (
        "import resource, numpy as np, gramfit as gf; X = np.broadcast_to(1.0, (10**6, 50));"
        "resource.setrlimit(resource.RLIMIT_AS, (2**33, 2**33)); gf.rolling(X, X[:, 0], 60)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "MemoryError: 1,000,000 fits of 50 columns would take" in done.stderr
