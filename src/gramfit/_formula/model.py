"""`Model`: a fit that knows its formula."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gramfit._backends import NUMPY
from gramfit._core.stored import reduced, restored, stored
from gramfit._formula.design import Design
from gramfit._formula.inputs import Inputs
from gramfit._formula.rows import Rows
from gramfit._formula.values import Floats, Mask
from gramfit._migrate import old_names
from gramfit._results.diagnostics import Diagnostics
from gramfit._results.display import Grid, Part, Summary, column
from gramfit._results.faults import announce, warn
from gramfit._results.fit import Fit
from gramfit._results.robust import Robust, as_labels
from gramfit._results.state import State
from gramfit._results.summary import describe

_LINE = 80


@stored
@dataclass
class _Context:
    design: Design
    dropped: int
    log_weights: float
    rows: Rows | None
    inputs: Inputs
    diagnostics: Diagnostics | None = None  # made on first use


def on_host(fit: Fit) -> Fit:
    return Fit(*fit.state.on_host())


class Model(Fit):
    """What `lm` returns: a `Fit` with names, which keeps its rows and predicts from tables.

    With `q` coefficients and `m` complete rows, `names` has `q` entries and the row-by-row values
    are `(m,)`; `kept` says which of the table's rows they are.

    >>> from gramfit import lm
    >>> model = lm("y ~ x", {"x": [0, 1, 2, 3, None], "y": [1.1, 2.9, 4.9, 7.1, 5]})
    >>> model.dropped, model.predict({"x": [10]}, interval="confidence").round(1).tolist()
    (1, [[21.0, 18.7, 23.3]])
    """

    __module__ = "gramfit"
    __slots__ = ("_context",)
    _context: _Context

    @classmethod
    def of(
        cls,
        fit: Fit,
        design: Design,
        *,
        dropped: int = 0,
        log_weights: float = 0.0,
        rows: Rows | None = None,
        inputs: Inputs | None = None,
    ) -> Model:
        """Name a fit of `design`, warning of aliased terms. Without `rows`, pass their totals."""
        if rows is not None:
            dropped, log_weights = rows.dropped, rows.log_weights
        columns, responses = design.names[design.intercept :], design.responses or None
        state = fit.state.on_host()._replace(columns=columns, responses=responses)
        announce(NUMPY, state.solution, names=columns)
        return cls.assembled(state, _Context(design, dropped, log_weights, rows, inputs or {}))

    @classmethod
    def assembled(cls, state: State, context: _Context) -> Model:
        model = cls(*state)
        object.__setattr__(model, "_context", context)
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        return reduced(self, (self.state, replace(self._context, diagnostics=None)))

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        state, context = restored(pickled)
        Fit.__init__(self, *state)
        object.__setattr__(self, "_context", context)

    def __repr__(self) -> str:
        blocks: list[Part] = [self._call()]
        coef = self.coef.reshape(len(self.names), max(1, len(self.design.responses)))
        cells = [[c.replace("NaN", "aliased") for c in column(values)] for values in coef.T]
        widest = max(map(len, [*self.names, *(c for row in cells for c in row)]), default=0)
        step = max(1, _LINE // (widest + 2))
        for start in range(0, len(self.names), step):
            span = slice(start, start + step)
            named = zip(self.design.responses or [""], cells, strict=True)
            rows = [["", *self.names[span]], *([name, *row[span]] for name, row in named)]
            blocks.append(Grid("" if start else "Coefficients:", rows))
        return str(Summary.of([*blocks, [f"({note})" for note in self._notes()]]))

    def _call(self) -> list[str]:
        rows, weights = self._context.rows, self.design.weights
        given = ", weights=..." if rows is not None and rows.weights is not None else ""
        options = given if weights is None else f", weights={weights!r}"
        return ["Call:", f"lm({' '.join(self.formula.split())!r}{options})"]

    def _notes(self) -> list[str]:
        count = self.dropped
        return [f"{count:,} observation{'s' * (count > 1)} deleted due to missingness"] * (
            count > 0
        )

    @property
    def design(self) -> Design:
        return self._context.design

    @property
    def formula(self) -> str:
        return self.design.terms.formula

    @property
    def names(self) -> tuple[str, ...]:
        """The coefficients' names, as R gives them."""
        return self.design.names

    @property
    def aliased(self) -> tuple[str, ...]:
        """The names whose coefficients are NaN, because earlier columns explain theirs."""
        return tuple(self.names[j] for j in np.flatnonzero(self.state.solution.aliased))

    @property
    def dropped(self) -> int:
        """How many rows had a missing value."""
        return self._context.dropped

    @property
    def kept(self) -> Mask:
        """For each of the table's rows, whether it was complete."""
        return self._training.kept.copy()

    @property
    def loglik(self) -> Any:
        """The Gaussian log-likelihood, as R's `logLik`."""
        return super().loglik + self._context.log_weights / 2

    @property
    def _training(self) -> Rows:
        if self._context.rows is None:
            raise ValueError("this model was fitted from a stream, and has not kept its rows")
        return self._context.rows

    @property
    def _plain(self) -> Fit:
        return Fit(*self.state)

    def _diagnose(self, rows: Rows) -> Diagnostics:
        return Diagnostics(self.state, rows.X, rows.y, rows.weights, heading=[self._call()])

    @property
    def _diagnostics(self) -> Diagnostics:
        if self._context.diagnostics is None:
            self._context.diagnostics = self._diagnose(self._training)
        return self._context.diagnostics

    @property
    def fitted(self) -> Floats:
        """The fitted values, offsets included."""
        return self._training.with_offset(self._plain.predict(self._training.X))

    @property
    def residuals(self) -> Any:
        """The response less `fitted`, unweighted."""
        return self._diagnostics.residuals

    @property
    def leverage(self) -> Any:
        """The diagonal of the hat matrix."""
        return self._diagnostics.leverage

    @property
    def std_residuals(self) -> Any:
        """Each residual over its own standard deviation."""
        return self._diagnostics.std_residuals

    @property
    def cooks_distance(self) -> Any:
        return self._diagnostics.cooks_distance

    @property
    def loo_residuals(self) -> Any:
        """Each row's error when it is left out of the fit; NaN where its leverage is 1."""
        return self._diagnostics.loo_residuals

    @property
    def loo_mse(self) -> Any:
        """The weighted mean square of `loo_residuals`."""
        return self._diagnostics.loo_mse

    def robust(self, kind: str | None = None, *, cluster: Any = None) -> Robust:
        """Errors of `kind` "HC0" to "HC3" (the default), or by `cluster`: a label for each row."""
        return self._diagnostics.robust(kind, cluster=self._of_kept_rows(cluster))

    def _of_kept_rows(self, labels: Any) -> Any:
        if isinstance(labels, str):
            raise ValueError(f"pass a label for each row, such as data[{labels!r}]")
        if not hasattr(labels, "__len__"):
            return labels
        kept, labels = self._training.kept, as_labels(labels)
        return labels[kept] if labels.shape == kept.shape else labels

    def cross_validate(self, folds: Any = 10, **options: Any) -> Any:
        """`gramfit.cross_validate` on the model's design. `folds` is a count, or a label a row."""
        from gramfit._api.cross_validate import cross_validate

        rows, intercept, folds = self._training, self.design.intercept, self._of_kept_rows(folds)
        return cross_validate(
            rows.X, rows.y, folds=folds, intercept=intercept, weights=rows.weights, **options
        )

    def predict(
        self,
        X: Any = None,
        *,
        interval: str | None = None,
        level: float = 0.95,
        weights: Any = None,
    ) -> Any:
        """`(n,)` predictions for a table or for the model's rows; NaN where a value is missing.

        `interval="confidence"` or `"prediction"` gives `(n, 3)`: fitted, lower, upper. `weights`,
        a column's name or numbers, are those of the new observations. Rows that an aliased model
        cannot estimate get R's value and a warning; `estimable` marks them.
        """
        rows = self._training if X is None else self._new_rows(X, weights=weights)
        weights = rows.weights if X is not None or weights is None else weights
        values = self._plain.predict(rows.X, interval=interval, level=level, weights=weights)
        values = rows.with_offset(values)
        return values if X is None else rows.spread(values, np.nan)

    def estimable(self, X: Any) -> Any:
        """For each row of a table: whether it is complete, and unaffected by what was aliased."""
        rows = self.design.new_rows(X)
        return rows.spread(self._estimable(rows), False)

    def _estimable(self, rows: Rows) -> Any:
        sound = self._plain.estimable(rows.X)
        return sound[:, 0] if sound.ndim > 1 else sound

    def _new_rows(self, data: Any, start: int = 0, **options: Any) -> Rows:
        rows = self.design.new_rows(data, start, **options)
        if self.aliased and not (sound := self._estimable(rows)).all():
            warn(
                f"{np.count_nonzero(~sound):,} of {len(rows.kept):,} rows cannot be estimated, the "
                f"first being row {start + np.flatnonzero(rows.kept)[np.argmin(sound)]}: their "
                f"predictions take the aliased {_some(self.aliased)} to have no effect"
            )
        return rows

    def squared_error(self, data: Any, start: int = 0) -> tuple[Any, int]:
        """The unweighted sum of squared errors over a table's complete rows, and their count."""
        rows = self._new_rows(data, start, response=True)
        return np.square(self._diagnose(rows).residuals).sum(axis=0), len(rows.y)

    def mse(self, data: Any = None) -> Any:
        """The unweighted mean squared error on a table, or on the model's own rows."""
        if data is None:
            return np.square(self.residuals).mean(axis=0)
        total, count = self.squared_error(data)
        if count == 0:
            raise ValueError("the data has no complete row to score")
        return total / count

    def summary(self, names: Sequence[str] | None = None) -> Summary:
        """R's report, to print; a notebook shows it as HTML."""
        body = describe(self.state, self, names, notes=self._notes())
        return Summary.of([self._call(), self._quartiles(), *body])

    def _quartiles(self) -> Part:
        rows = self._context.rows
        if rows is None or self.design.responses:
            return ""
        w = rows.weights
        errors = self.residuals if w is None else self.residuals[w > 0] * np.sqrt(w[w > 0])
        cells = column(np.quantile(errors, [0, 0.25, 0.5, 0.75, 1]), 5, of_largest=True)
        title = "Residuals:" if w is None else "Weighted residuals:"
        return Grid(title, [["", "Min", "1Q", "Median", "3Q", "Max"], ["", *cells]])


def _some(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:5])) + ", ..." * (len(names) > 5)


__getattr__ = old_names(__name__)
