"""Imports run one way, and `import gramfit` stays light."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import gramfit

PACKAGE = Path(gramfit.__file__).parent
# A part may import from its own line and from those below it.
LAYERS = [
    {"__init__", "__main__", "_config", "_cli"},
    {"plot", "sklearn"},
    {"_formula"},
    {"_api"},
    {"_results"},
    {"_absorb"},
    {"_inputs"},
    {"_backends"},
    {"_core"},
    {"_kernels", "_migrate"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
ARRAY_LIBRARIES = {"jax", "torch", "cupy", "cupyx", "dask"}


def imports(part):
    """`(file, dotted name split up)` of all that a part imports, inside functions too."""
    for path in [*PACKAGE.glob(f"{part}.py"), *(PACKAGE / part).rglob("*.py")]:
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = node.module.split(".") if isinstance(node, ast.ImportFrom) else []
                yield from ((path.name, [*prefix, *a.name.split(".")]) for a in node.names)


def test_every_part_has_a_layer():
    found = {
        path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")
    }
    assert found == set(DEPTH)


@pytest.mark.parametrize("part", sorted(DEPTH))
def test_imports_run_one_way(part):
    own = [(file, name) for file, name in imports(part) if name[0] == "gramfit"]
    upward = [(file, name) for file, name in own if DEPTH.get([*name, ""][1], 0) < DEPTH[part]]
    assert upward == []


@pytest.mark.parametrize("part", sorted(set(DEPTH) - {"_backends"}))
def test_only_the_backends_import_an_array_library(part):
    banned = ARRAY_LIBRARIES | (
        {"numpy", "scipy", "array_api_compat"} if part == "_core" else set()
    )
    assert [(file, name) for file, name in imports(part) if name[0] in banned] == []


def test_import_and_a_fit_load_nothing_but_numpy():
    code = (
        "import sys, numpy; before = set(sys.modules); import gramfit;"
        "gramfit.ols([0, 1, 2], [1, 2, 4]).stderr;"
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    loaded = set(done.stdout.split()) - sys.stdlib_module_names
    assert loaded - {"numpy"} == {"gramfit"}
