"""What is asked of `gramfit fit`, checked as far as it can be before the file is read."""

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gramfit._cli.cells import canonical
from gramfit._formula.terms import Terms
from gramfit._results.estimators import checked_kind


@dataclass(frozen=True)
class Job:
    formula: str
    weights: str | None
    by: tuple[str, ...]
    cluster: tuple[str, ...]
    time: str | None
    lags: int | None
    kind: Any
    """That of the robust errors: None for classical ones, and empty for the default."""
    folds: int | None
    backend: Any
    plot: Path | None

    @classmethod
    def of(cls, args: argparse.Namespace) -> "Job":
        weights, time = (name and canonical(name) for name in (args.weights, args.time))
        by, cluster = (tuple(map(canonical, names)) for names in (args.by, args.cluster))
        implied = bool(cluster or time) or args.lags is not None
        kind = "" if args.robust is None and implied else args.robust
        rest = args.lags, kind, args.cv, args.backend, args.plot
        return cls(canonical(args.formula), weights, by, cluster, time, *rest)

    @property
    def keys(self) -> tuple[str, ...]:
        """The columns of labels that the options name."""
        return tuple(dict.fromkeys((*self.by, *self.cluster, *filter(None, [self.time]))))

    @property
    def is_hac(self) -> bool:
        return self.kind == "HAC" or self.time is not None or self.lags is not None

    def check(self, terms: Terms) -> None:
        """Refuse options that do not go together."""
        absorbed = bool(terms.absorbed)
        if len(self.cluster) > 2:
            raise ValueError(f"--cluster takes one column or two, not {len(self.cluster)}")
        if self.kind is not None:
            timed = self.time is not None or self.lags is not None
            checked_kind(
                self.kind or None, clustered=bool(self.cluster), timed=timed, absorbed=absorbed
            )
        if self.by and (self.folds or self.plot):
            raise ValueError("--cv and --plot are for one fit; leave them out, or leave out --by")
        if absorbed and self.folds:
            raise ValueError("--cv cannot hold out the levels of absorbed effects; leave it out")
        if absorbed and self.backend != "numpy":
            raise ValueError("absorbed effects are fitted in NumPy only; leave out --backend")

    def needs_all_rows(self, terms: Terms) -> str | None:
        """What, if anything, cannot be done on a stream."""
        parts = {"absorbed effects": terms.absorbed, "--by": self.by, "HAC errors": self.is_hac}
        return next((name for name, asked in parts.items() if asked), None)
