"""The `gramfit` command."""

import os
import re
import sys
import warnings

from gramfit import __version__
from gramfit._cli import options

_STATS = {"formulaic", "narwhals", "openpyxl", "pandas", "pyarrow", "tqdm"}
_MOST_WARNINGS = 5
_INTERRUPTED = 130


def main(argv: list[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    args = options.parse(argv, __version__)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            from gramfit._cli.command import run

            output = run(args)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (ImportError, MemoryError, OSError, RecursionError, TypeError, ValueError) as error:
        _tell(_explained(error))
        return 1
    for message in list(dict.fromkeys(str(warning.message) for warning in caught))[:_MOST_WARNINGS]:
        _tell(f"warning: {message}")
    try:
        print(_printable(output, sys.stdout.encoding), flush=True)
    except OSError as error:
        # Python would flush the same text again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            _tell(f"cannot write the result: {error.strerror}")
        return 1
    return 0


def _explained(error: Exception) -> str:
    if isinstance(error, ImportError) and (name := (error.name or "").partition(".")[0]) in _STATS:
        return f'the command needs {name}; install it with: pip install "gramfit[stats]"'
    if isinstance(error, MemoryError):
        return "out of memory; pass --stream, or leave terms out"
    if isinstance(error, RecursionError):
        return "a term of the formula is too long or too deeply nested; compute it beforehand"
    return str(error)


def _tell(message: str) -> None:
    print(_printable("gramfit: " + " ".join(message.splitlines()), "utf-8"), file=sys.stderr)


def _printable(text: str, encoding: str | None) -> str:
    """Text from a file must neither steer the terminal nor fail in its encoding."""
    text = re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", lambda match: ascii(match[0])[1:-1], text)
    return text.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")
