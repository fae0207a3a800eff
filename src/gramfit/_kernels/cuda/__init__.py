"""The CUDA sources, as NVRTC is given them."""

from __future__ import annotations

import re
from functools import cache
from pathlib import Path

# The error terms of double-doubles depend on each rounding, so nothing may be contracted.
OPTIONS = ("--std=c++17", "--fmad=false", "--device-as-default-execution-space")


@cache
def source(name: str) -> str:
    """This file with its headers written out, in ASCII. One text then says all that is compiled."""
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

    return expanded(Path(__file__).resolve().parent / name)
