"""Linear hypotheses in text, such as "a = b, 2*c - d/2 = 1". They are parsed, never evaluated."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import numpy as np

from gramfit._inputs.labels import listed

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_DEEPEST = 100  # brackets


class _Token(NamedTuple):
    kind: str  # "name", "number", "end", or the sign itself
    text: str
    start: int


def parse(text: str, names: Sequence[str]) -> tuple[Any, Any]:
    """R `(m, q)` and its values `(m,)`. An expression with no `=` is set against 0."""
    with np.errstate(all="ignore"):
        forms = np.array(_Parser(text, names).equations())
    if not np.isfinite(forms).all():
        raise ValueError(f"the hypothesis {text!r} divides by zero, or overflows")
    return forms[:, :-1], 0 - forms[:, -1]


def spelled(row: Any, value: float, names: Sequence[str]) -> str:
    """One row of R as text."""
    terms = [
        f"{'-' if row[j] < 0 else '+'} {'' if abs(row[j]) == 1 else f'{abs(row[j]):g}*'}{names[j]}"
        for j in np.flatnonzero(row).tolist()
    ]
    return f"{' '.join(terms).removeprefix('+ ')} = {value:g}"


def _tokens(text: str, names: Sequence[str]) -> list[_Token]:
    """The longest name wins, since names such as `I(x - 1)` hold signs. One that reads as a
    number needs backticks."""
    words = [name for name in names if name.strip() and not re.fullmatch(_NUMBER, name)]
    known = "|".join(map(re.escape, sorted(words, key=len, reverse=True))) or "(?!)"
    pattern = re.compile(
        rf"`(?P<quoted>[^`]*)`|(?P<name>{known})(?![\w.])|(?P<number>{_NUMBER})(?![\w.])"
        r"|(?P<sign>[-+*/(),])|(?P<equals>==?)|(?P<unknown>[\w.:]+|\S)"
    )
    tokens = []
    for match in pattern.finditer(text):
        group = match.lastgroup or ""
        kinds = {"quoted": "name", "unknown": "name", "equals": "=", "sign": match[0]}
        tokens.append(_Token(kinds.get(group, group), match[group], match.start()))
    return [*tokens, _Token("end", "", len(text))]


class _Parser:
    """Each expression's value is its weights on the coefficients, followed by its constant."""

    def __init__(self, text: str, names: Sequence[str]) -> None:
        self._text, self._names, self._counts = text, list(names), Counter(names)
        self._tokens, self._next = _tokens(text, names), 0

    def equations(self) -> list[Any]:
        forms: list[Any] = []
        while not forms or self._take(","):
            sides = [self._sum(0)]
            while self._take("="):
                sides.append(self._sum(0))
            forms += [left - right for left, right in pairwise(sides)] or sides
        if not self._take("end"):
            self._fail("expected +, -, *, /, = or a comma")
        return forms

    def _take(self, *kinds: str) -> _Token | None:
        token = self._tokens[self._next]
        self._next += token.kind in kinds
        return token if token.kind in kinds else None

    def _fail(self, problem: str) -> NoReturn:
        rest = self._text[self._tokens[self._next].start :]
        place = f"at {rest[:20]!r}" if rest else "at its end"
        raise ValueError(f"cannot read the hypothesis {self._text[:200]!r} {place}: {problem}")

    def _sum(self, depth: int) -> Any:
        form = self._product(depth)
        while sign := self._take("+", "-"):
            form = form + self._product(depth) * (1 if sign.kind == "+" else -1)
        return form

    def _product(self, depth: int) -> Any:
        form = self._factor(depth)
        while sign := self._take("*", "/"):
            other = self._factor(depth)
            if other[:-1].any() and (sign.kind == "/" or form[:-1].any()):
                self._fail("it is not linear; multiply and divide coefficients by numbers only")
            if sign.kind == "/":
                form = form / other[-1]
            else:
                form = other * form[-1] if other[:-1].any() else form * other[-1]
        return form

    def _factor(self, depth: int) -> Any:
        form, sign = np.zeros(len(self._names) + 1), 1
        while token := self._take("+", "-"):
            sign *= 1 if token.kind == "+" else -1
        if token := self._take("number"):
            form[-1] = float(token.text)
        elif token := self._take("name"):
            form[self._place(token.text)] = 1
        elif depth < _DEEPEST and self._take("("):
            form = self._sum(depth + 1)
            if not self._take(")"):
                self._fail("expected )")
        else:
            self._fail("expected a name or a number" if depth < _DEEPEST else "too many brackets")
        return sign * form

    def _place(self, name: str) -> int:
        if self._counts[name] == 1:
            return self._names.index(name)
        self._next -= 1
        if self._counts[name]:
            self._fail(f"more than one coefficient is named {name!r}; pass a matrix")
        self._fail(f"{name!r} is none of the coefficients, which are {listed(self._names)}")
