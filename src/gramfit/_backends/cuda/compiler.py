"""NVRTC, and a cache of its results on disk."""

from __future__ import annotations

import ctypes
import hashlib
import os
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_DIGEST = hashlib.sha256().digest_size


def compiled(source: str, options: Sequence[str]) -> bytes:
    """A cubin. A cache that is damaged or cannot be written costs only the time to compile."""
    name = hashlib.sha256(repr((source, tuple(options), version())).encode()).hexdigest()
    with suppress(OSError, RuntimeError):  # the second, if there is no home folder
        kept = (cache_folder() / name).read_bytes()
        if hashlib.sha256(kept[_DIGEST:]).digest() == kept[:_DIGEST]:
            return kept[_DIGEST:]
    image, _ = compile_afresh(source, options)
    with suppress(OSError, RuntimeError):
        cache_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache_folder()) as folder:
            Path(folder, name).write_bytes(hashlib.sha256(image).digest() + image)
            os.replace(Path(folder, name), cache_folder() / name)
    return image


def cache_folder() -> Path:
    if folder := os.environ.get("GRAMFIT_CACHE_DIR"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gramfit"


def compile_afresh(
    source: str, options: Sequence[str], product: str = "CUBIN"
) -> tuple[bytes, str]:
    """The cubin or the PTX, and the log. Other threads run meanwhile."""
    nvrtc, program = _nvrtc(), ctypes.c_void_p()

    def result(name: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{name}")(program, buffer)
        return buffer.raw

    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"gramfit.cu", 0, None, None)
    try:
        texts = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
        failed = nvrtc.nvrtcCompileProgram(program, len(options), texts)
        log = result("ProgramLog").decode(errors="replace").strip("\0\n")
        if failed:
            raise RuntimeError(f"NVRTC {version()} failed: {log}")
        return result(product), log
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


@cache
def version() -> str:
    major, minor = ctypes.c_int(), ctypes.c_int()
    _nvrtc().nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return f"{major.value}.{minor.value}"


@cache
def _nvrtc() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)
