"""A sequence of launches, in the words that _kernels/launcher/program.hpp reads."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from gramfit._kernels import cuda

Settings = dict[str, int | str]


@dataclass(frozen=True, order=True)
class Variant:
    """A source file, compiled with `GF_NAME` defined for each of these names and values."""

    file: str
    settings: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, file: str, **settings: int | str) -> Variant:
        texts = (value if isinstance(value, str) else f"{value:d}" for value in settings.values())
        return cls(file, tuple(zip(map(str.upper, settings), texts, strict=True)))

    def __getitem__(self, name: str) -> int:
        return int(dict(self.settings)[name.upper()])


class Launch(NamedTuple):
    variant: Variant
    kernel: str
    blocks: int
    threads: int
    shared: int = 0  # doubles for each block
    argument: int = 0


class Address(NamedTuple):
    """A place in one of the buffers that the program will be run on."""

    buffer: int
    offset: int = 0


Word = int | float | Address | None


def options(variant: Variant, architecture: int) -> tuple[str, ...]:
    """All that the compiler is told."""
    defined = (f"-DGF_{name}={value}" for name, value in variant.settings)
    return (*cuda.OPTIONS, f"-arch=sm_{architecture}", *defined)


@cache
def key(variant: Variant, kernel: str, architecture: int) -> int:
    """The same in every process, so that JAX's persistent cache can hold a program."""
    text = repr((cuda.source(variant.file), options(variant, architecture), kernel))
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8], signed=True)


def assemble(
    record: Iterable[Word],
    launches: Sequence[Launch],
    architecture: int,
    buffers: int,
    fits: int = 1,
    at_once: int = 1,
) -> bytes:
    """`record` is what every kernel is given, after the Call that the launcher fills in."""
    words: list[int | float] = [0, 0]
    addresses: list[int] = []
    for word in record:
        if isinstance(word, Address):
            addresses += len(words), word.buffer
            word = word.offset
        words.append(0 if word is None else word)
    head = len(words), len(addresses) // 2, len(launches), buffers, fits, at_once
    words = [*head, *words, *addresses]
    for variant, kernel, blocks, threads, shared, argument in launches:
        words += key(variant, kernel, architecture), blocks, threads, 8 * shared, argument
    return struct.pack("".join("d" if isinstance(w, float) else "q" for w in words), *words)
