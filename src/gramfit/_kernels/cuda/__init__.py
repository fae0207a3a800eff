"""The CUDA sources, as NVRTC is given them."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

# The error terms of double-doubles depend on each rounding, so nothing may be contracted.
OPTIONS = ("--std=c++17", "--fmad=false")

_KERNELS = {
    "fit.cu": ("advance",),
    "tiny.cu": ("tiny_fits",),
    "passes.cu": ("fast_pass", "exact_pass", "residual_pass", "survey_pass", "gather"),
    "single.cu": ("single_fast_pass", "single_residual_pass"),
    "cublas.cu": ("pack", "collect"),
    "factor.cu": ("write_system", "read_factor", "eliminate_panel", "subtract_panel"),
    "results.cu": ("merge_sums", "standard_errors"),
}
FILES = {kernel: file for file, kernels in _KERNELS.items() for kernel in kernels}


def shape_options(p: int, k: int, intercept: bool) -> tuple[str, ...]:
    """What tiny.cu must also be compiled with."""
    return f"-DGF_P={p}", f"-DGF_K={k}", f"-DGF_INTERCEPT={intercept:d}"


@cache
def source(*names: str) -> str:
    """These files with their headers written out, in ASCII.

    CuPy's disk cache is keyed on the text alone, and would miss a change to an included file.
    It also writes the text to disk in the locale's encoding.
    """
    seen: set[Path] = set()

    def expanded(path: Path) -> str:
        if path in seen:
            return ""
        seen.add(path)
        text = path.read_text(encoding="ascii", errors="ignore").replace("#pragma once", "")
        return f'#line 1 "{path.name}"\n' + re.sub(
            r'^#include "(.+)"$',
            lambda found: (
                expanded((path.parent / found[1]).resolve())
                + f'#line {text.count(chr(10), 0, found.end()) + 2} "{path.name}"'
            ),
            text,
            flags=re.MULTILINE,
        )

    return "".join(expanded(Path(__file__).resolve().parent / name) for name in names)
