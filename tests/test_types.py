"""A type checker accepts ordinary use, and rejects a misspelling or a string for an array."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

README = Path(__file__).parent.parent / "README.md"
# The other libraries are left unread, which takes a fifth of the time.
SETTINGS = """
[mypy]
strict = True
ignore_missing_imports = True
follow_imports = skip
[mypy-gramfit.*,numpy.*]
follow_imports = silent
"""
USE = """
fit = gf.ols([[0, 1], [1, 0], [2, 2]], (1, 3, 5), weights=range(3), ridge=1, missing="drop")
first: float = float(fit.coef[0] / fit.stderr[0])
errors: np.ndarray = y - X @ (2 * gf.solve(X, y) - fit.coef[1:].round(3))
print(np.linalg.norm(fit.conf_int()[:, 0]), np.isclose(fit.r2, 1).all(), fit.coef.tolist())
gf.olss(X, y)  # rejected
gf.ols(X, y, missing="dorp")  # rejected
gf.ols("X", y)  # rejected
gf.solve("X", y)  # rejected
fit.predict(X, interval="confident")  # rejected
name: str = fit.coef  # rejected
"""


def test_mypy_rejects_the_mistakes_and_nothing_else(tmp_path):
    pytest.importorskip("mypy")
    example = re.search(r"```python\n(.*?)```", README.read_text("utf-8"), re.DOTALL)[1]
    (tmp_path / "use.py").write_text(example + USE, "utf-8")
    (tmp_path / "mypy.ini").write_text(SETTINGS)
    done = subprocess.run(
        [sys.executable, "-m", "mypy", "use.py"], cwd=tmp_path, capture_output=True, text=True
    )
    found = {int(line) for line in re.findall(r"^use.py:(\d+): error", done.stdout, re.MULTILINE)}
    lines = enumerate((example + USE).splitlines(), 1)
    assert found == {number for number, line in lines if "# rejected" in line}, done.stdout
