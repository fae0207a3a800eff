"""The examples in the manual and in the docstrings run as printed."""

import doctest
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import gramfit

ROOT = Path(__file__).parent.parent
PACKAGE = Path(gramfit.__file__).parent
BLOCK = re.compile(r"^```python *\n(.*?)^```", re.MULTILINE | re.DOTALL)  # not title="gpu"
# These need a large download or a particular platform, so the test extra leaves them out.
OPTIONAL = ("torch", "cupy")


def script(page):
    """The page with all but its Python blocks blanked, so a traceback gives the page's lines."""
    text, code = page.read_text("utf-8"), ""
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    return code


PAGES = [
    page
    for page in [*ROOT.glob("README.md"), *sorted(ROOT.glob("docs/*.md"))]
    if page.name != "tutorial.md" and script(page)  # the tutorial's own test gives it its data
]
MODULES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>> " in path.read_text("utf-8")
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, tmp_path, monkeypatch):
    # A process for each page, as a reader has: a page may change JAX's settings or start workers.
    monkeypatch.setenv("MPLBACKEND", "agg")
    (tmp_path / "page.py").write_text(script(page), "utf-8")
    done = subprocess.run(
        [sys.executable, "-X", "utf8", "page.py"],
        cwd=tmp_path,
        capture_output=True,
        encoding="utf-8",
        timeout=300,
    )
    for library in OPTIONAL:
        if done.stderr.endswith(f"No module named {library!r}\n"):
            pytest.skip(f"the rest of the page needs {library}")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", MODULES)
def test_docstrings_run(name, tmp_path, monkeypatch):
    for library in set(OPTIONAL) & set(name.split(".")):
        pytest.importorskip(library)
    monkeypatch.chdir(tmp_path)
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    module = importlib.import_module(name)
    for value in vars(module).values():  # doctest passes over a class that claims another module
        if isinstance(value, type) and f"class {value.__name__}" in inspect.getsource(module):
            monkeypatch.setattr(value, "__module__", name)
    outcome = doctest.testmod(module, optionflags=flags, verbose=False)
    assert outcome.attempted > 0
    assert outcome.failed == 0


def test_blocks_keep_their_order_and_lines(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        'a\n```python\nx = 1\n```\n```python title="gpu"\nno\n```\n'
        "```sh\nno\n```\n```python\ny = x\n```\n"
    )
    lines = dict(enumerate(script(page).splitlines(), 1))
    assert {number: line for number, line in lines.items() if line} == {3: "x = 1", 12: "y = x"}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda p: p.name
)
def test_links_lead_to_files_and_headings(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


@pytest.mark.parametrize("name", gramfit.__all__)
def test_the_api_page_has_every_name_and_signature(name):
    page, value = prose(ROOT / "docs" / "api.md"), getattr(gramfit, name)
    if isinstance(value, type):
        assert f"`{name}`" in page
        return
    parameters = inspect.signature(value).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert f"`{name}{bare}`".replace("'", '"') in page
