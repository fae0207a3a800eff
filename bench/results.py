"""The JSON file: the machine, its limits, the absent backends, and one row for each case."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

Row = dict[str, Any]

FORMAT = 1


def key(row: Row) -> tuple[str, str, str]:
    return row["workload"], row["backend"], row["case"]


def is_gramfit(row: Row) -> bool:
    return bool(row["case"].startswith("gf"))


def excuse(row: Row) -> str:
    """Why a row has no figures; empty if it has them."""
    return next((f"{kind}: {row[kind]}" for kind in ("skipped", "failed") if kind in row), "")


@dataclass
class Results:
    machine: dict[str, Any]
    scale: float = 1.0
    limits: dict[str, dict[str, float]] = field(default_factory=dict)  # by device
    absent: dict[str, str] = field(default_factory=dict)  # backend: reason
    rows: list[Row] = field(default_factory=list)

    def add(self, rows: Iterable[Row]) -> None:
        """A case measured again replaces its earlier row, in place."""
        self.rows = list({key(row): row for row in [*self.rows, *rows]}.values())

    def find(self, workload: str, backend: str, case: str) -> Row | None:
        return next((row for row in self.rows if key(row) == (workload, backend, case)), None)

    def save(self, path: Path) -> None:
        """Written beside the file and renamed, so an interrupted run keeps what it had."""
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(path.name + ".part")
        draft.write_text(json.dumps({"format": FORMAT, **asdict(self)}, indent=1, default=str))
        draft.replace(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
            if content.pop("format") != FORMAT:
                raise KeyError("format")
            return cls(**content)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not a result file of `python -m bench`") from error
