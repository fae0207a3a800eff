"""A formula's terms. formulaic parses the text, and its operators are given R's meanings."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from formulaic.errors import FormulaParsingError
from formulaic.parser import DefaultOperatorResolver
from formulaic.parser.algos import tokenize, tokens_to_ast
from formulaic.parser.types import Token

from gramfit._core.stored import stored
from gramfit._formula.expression import QUOTED, Call, Variable, names_in

Term = tuple[int, ...]  # positions in Terms.variables, ascending

# What readers call a first column of row names, which has no header; and Arrow a pandas index.
_ROW_NAMES = re.compile(r"\s*|Unnamed: 0")
_INDEX = re.compile(r"__index_level_\d+__")
_PACKAGE = re.compile(r"\b(?:base|stats|splines)::")


@stored
@dataclass(frozen=True, eq=False)
class Terms:
    """A parsed formula. Parsing is cached, so identity is enough to compare and hash it."""

    formula: str
    response: Variable
    variables: tuple[Variable, ...]  # the regressors, in order of appearance
    terms: tuple[Term, ...]  # by degree, then as written
    intercept: bool
    offsets: tuple[Variable, ...]
    removed: tuple[Variable, ...]  # named on the right, but in no term

    @cached_property
    def computed(self) -> tuple[Variable, ...]:
        """The variables that are more than a name."""
        every = (self.response, *self.variables, *self.offsets, *self.removed)
        return tuple(variable for variable in every if not variable.is_name)

    def label(self, term: Term) -> str:
        return ":".join(self.variables[i].label for i in term)


@lru_cache(maxsize=256)
def parse(formula: str, columns: tuple[str, ...], max_terms: int) -> Terms:
    left, right = _sides(formula)
    response = Variable.parse(left)
    taken = set(names_in(response.node))
    taken.update(filter(_ROW_NAMES.fullmatch, columns[:1]), filter(_INDEX.fullmatch, columns))
    others = [name for name in columns if name not in taken]
    expansion = _Expansion(others, max_terms)
    found = sorted(expansion.terms(right), key=len)
    named = list(expansion.variables)
    if any(named[term[0]].node == response.node for term in found if len(term) == 1):
        raise ValueError(
            f"{response.label} is on both sides of {formula!r}; remove it on the right"
        )
    present = {i for term in found for i in term}
    offsets = {i for i in present if _is_offset(named[i])}
    found = [term for term in found if offsets.isdisjoint(term)]
    position = {i: new for new, i in enumerate(sorted({i for term in found for i in term}))}
    return Terms(
        formula,
        response,
        variables=tuple(named[i] for i in position),
        terms=tuple(tuple(position[i] for i in term) for term in found),
        intercept=expansion.intercept,
        offsets=tuple(named[i] for i in sorted(offsets)),
        removed=tuple(v for i, v in enumerate(named) if i not in present),
    )


def _is_offset(variable: Variable) -> bool:
    return isinstance(variable.node, Call) and variable.node.function == "offset"


class _Operators(DefaultOperatorResolver):  # type: ignore[misc]
    @property
    def operators(self) -> list[Any]:
        operators = [copy.copy(operator) for operator in super().operators]
        for operator in operators:
            if operator.symbol == "in":
                operator.precedence = 250  # R binds %in% between * and :
        return operators


def _sides(formula: str) -> tuple[str, Any]:
    """The response's text, which is arithmetic as in R, and the right side's tree."""
    # formulaic counts brackets inside quotes, so it is shown quoted text in hexadecimal.
    masked = QUOTED.sub(lambda m: f"{m[0][0]}\0{m[0][1:-1].encode().hex()}\0{m[0][-1]}", formula)
    left, *right = masked.split("~")
    if len(right) != 1 or not left.strip() or not right[0].strip():
        raise ValueError(f"a formula reads 'response ~ terms', which {formula!r} does not")
    try:
        tokens = list(tokenize(_brace_conditions(_PACKAGE.sub("", right[0]))))
        for token in tokens:
            token.token = _unmask(token.token)
        if (tree := tokens_to_ast(tokens, operator_resolver=_Operators())) is None:
            raise FormulaParsingError("there are no terms")
    except FormulaParsingError as error:
        cause = str(error).splitlines()[0].rstrip(".")
        raise ValueError(
            f"cannot read the formula {formula!r}: {cause}. "
            "Names with spaces or symbols go in backticks, and arithmetic goes in I()"
        ) from None
    return _unmask(left), tree


def _brace_conditions(text: str) -> str:
    """To R `(x > 0)` is a variable, which formulaic takes it for once it reads `{x > 0}`."""
    opened: list[re.Match[str]] = []
    conditions = set()  # where the brackets of the comparisons open
    braced = text
    for mark in re.finditer(r"[\w.]\s*\(|[(){}<>!]|==", text):
        if mark[0][-1] in "({":
            opened.append(mark)
        elif opened and mark[0] in ")}":
            start, end = opened.pop().start(), mark.start()
            if start in conditions:
                braced = f"{braced[:start]}{{{text[start + 1 : end]}}}{braced[end + 1 :]}"
        elif opened and all(bracket[0] == "(" for bracket in opened):  # not within a call
            conditions.add(opened[-1].start())
    return braced


def _unmask(text: str) -> str:
    return re.sub("\0([0-9a-f]*)\0", lambda m: bytes.fromhex(m[1]).decode(), text)


class _Expansion:
    """Wilkinson's operators over a tree, numbering variables as they appear."""

    def __init__(self, others: list[str], max_terms: int) -> None:
        self.variables: dict[Variable, int] = {}
        self.intercept = True
        self._others = others
        self._max_terms = max_terms

    def terms(self, node: Any, adding: bool = True) -> list[Term]:
        # A long sum is a deep tree, so its left spine is walked without recursion.
        steps = []
        while not isinstance(node, Token) and node.operator.symbol in "+-" and len(node.args) == 2:
            steps.append(node)
            node = node.args[0]
        total = dict.fromkeys(self._operand(node, adding))
        for step in reversed(steps):
            if step.operator.symbol == "+":
                total.update(dict.fromkeys(self.terms(step.args[1], adding)))
            else:
                for term in self.terms(step.args[1], not adding):
                    total.pop(term, None)
        return list(total)

    def _operand(self, node: Any, adding: bool) -> list[Term]:
        if isinstance(node, Token):
            return self._leaf(node, adding)
        symbol = node.operator.symbol
        if symbol == "-":
            self.terms(node.args[0], not adding)
            return []
        left = self.terms(node.args[0], adding)
        if symbol == "+":
            return left
        if symbol in ("^", "**"):
            return self._power(left, node)
        right = self.terms(node.args[1], adding)
        if symbol == ":":
            return self._product(left, right, node)
        if symbol == "*":
            return left + right + self._product(left, right, node)
        if symbol == "/":
            return left + self._product([_union(left)], right, node)
        if symbol == "in":
            return self._product(left, [_union(right)], node)
        raise ValueError(f"a linear model has no use for {symbol!r} in {_text(node)}")

    def _leaf(self, token: Token, adding: bool) -> list[Term]:
        if token.kind is Token.Kind.NAME:
            variables = [Variable.column(token.token)]
        elif token.kind is Token.Kind.PYTHON:
            variables = [Variable.parse(token.token)]
        elif token.token == ".":
            variables = [Variable.column(name) for name in self._others]
        elif token.token in ("0", "1"):
            self.intercept = adding == (token.token == "1")
            return []
        else:
            raise ValueError(
                f"{token.token} is not a term; put arithmetic in I(), and such a name in backticks"
            )
        return [(self.variables.setdefault(v, len(self.variables)),) for v in variables]

    def _power(self, base: list[Term], node: Any) -> list[Term]:
        exponent = _text(node.args[1])
        if not exponent.isdecimal() or int(exponent) < 1:
            raise ValueError(
                f"the power in {_text(node)} must be 1, 2, ...; arithmetic goes in I()"
            )
        result = base
        for _ in range(min(int(exponent), len(base)) - 1):
            result = self._product(base, result, node)
        return result

    def _product(self, left: list[Term], right: list[Term], node: Any) -> list[Term]:
        found: dict[Term, None] = {}
        for a in left:
            found.update(dict.fromkeys(_union((a, b)) for b in right))
            if len(found) > self._max_terms:
                raise ValueError(
                    f"the design is too wide: {_text(node)} makes more than "
                    f"{self._max_terms:,} columns; use fewer interactions"
                )
        return list(found)


def _union(terms: Iterable[Term]) -> Term:
    return tuple(sorted({i for term in terms for i in term}))


def _text(node: Any) -> str:
    if isinstance(node, Token):
        return str(node.token)
    parts = [_text(arg) if isinstance(arg, Token) else f"({_text(arg)})" for arg in node.args]
    symbol = {"in": " %in% ", "+": " + "}.get(node.operator.symbol, node.operator.symbol)
    return str(symbol.join(parts) if len(parts) > 1 else symbol + parts[0])
