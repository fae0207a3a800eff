"""One variable of a formula, such as `I(2*age^2)`, as a tree of calls with R's label.

Python's parser does the parsing, after R's operators are respelled as Python operators of the
same precedence. Names are swapped for placeholders first, so any text can be a name.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gramfit._core.stored import stored
from gramfit._formula.values import label


@stored
@dataclass(frozen=True)
class Name:
    name: str


@stored
@dataclass(frozen=True)
class Constant:
    value: Any


@stored
@dataclass(frozen=True)
class Call:
    function: str  # operators too, as in R
    args: tuple[Node, ...]
    options: tuple[tuple[str, Node], ...] = ()


Node = Name | Constant | Call


@stored
@dataclass(frozen=True)
class Variable:
    label: str
    node: Node

    @property
    def is_name(self) -> bool:
        return isinstance(self.node, Name)

    @classmethod
    def column(cls, name: str) -> Variable:
        return cls(quote(name), Name(name))

    @classmethod
    def parse(cls, text: str) -> Variable:
        tokens = [(str(m.lastgroup), m[0]) for m in _TOKEN.finditer(text)]
        try:
            node = _convert(ast.parse(_respell(tokens), mode="eval").body, tokens)
        except SyntaxError:
            raise ValueError(
                f"cannot read {text.strip()!r} in the formula; "
                "if it is a column's name, put it in backticks: `my var`"
            ) from None
        return cls(_deparse(tokens), node)


_STRING = r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"""
QUOTED = re.compile(f"{_STRING}|`[^`]+`")
_TOKEN = re.compile(
    rf"""(?P<string>{_STRING})
      | (?P<range>\d+:\d+)
      | (?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?L?)
      | (?P<name>`[^`]+`|[\w.]+)
      | (?P<symbol>%in%|%/%|%%|\*\*|//|[<>=!]=|&&|\|\||\S)""",
    re.VERBOSE,
)
_RESPELLED = {
    **{"^": "**", "%%": "%", "%/%": "//", "%in%": "@", "!": "not"},
    **{"&": "and", "&&": "and", "|": "or", "||": "or"},
}
_OPERATORS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "^", ast.UAdd: "+"},
    **{ast.USub: "-", ast.Mod: "%%", ast.FloorDiv: "%/%", ast.MatMult: "%in%", ast.Not: "!"},
    **{ast.And: "&", ast.Or: "|", ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<="},
    **{ast.Gt: ">", ast.GtE: ">="},
}
_SPACED = {"+", "-", "*", "==", "!=", "<", "<=", ">", ">=", "&", "|", "=", "%in%"}
_RESERVED = {"if", "else", "repeat", "while", "function", "for", "next", "break", "in", "NA"}
_Tokens = list[tuple[str, str]]


def quote(name: str) -> str:
    """A column's name as R shows it: in backticks unless it is a plain word."""
    plain = re.fullmatch(r"(?:[^\W\d_]|\.(?!\d))[\w.]*", name) and name not in _RESERVED
    return name if plain else f"`{name}`"


def walk(node: Node) -> Iterator[Node]:
    yield node
    if isinstance(node, Call):
        for child in (*node.args, *(value for _, value in node.options)):
            yield from walk(child)


def names_in(node: Node) -> list[str]:
    return [part.name for part in walk(node) if isinstance(part, Name)]


def _respell(tokens: _Tokens) -> str:
    """Python source in which `_3` stands for token 3, and `_(...)` keeps brackets in the tree."""
    words = []
    for i, (kind, text) in enumerate(tokens):
        if kind != "symbol":
            words.append(f"_{i}")
        elif text == "(" and (i == 0 or tokens[i - 1][0] != "name"):
            words.append("_(")
        else:
            words.append(_RESPELLED.get(text, text))
    return " ".join(words)


def _convert(tree: ast.expr, tokens: _Tokens) -> Node:
    def each(*children: ast.expr) -> tuple[Node, ...]:
        return tuple(_convert(child, tokens) for child in children)

    def word(placeholder: str | None) -> str:
        if placeholder is None:
            raise SyntaxError
        return "(" if placeholder == "_" else tokens[int(placeholder[1:])][1].strip("`")

    match tree:
        case ast.Name(id=placeholder):
            return _leaf(*tokens[int(placeholder[1:])])
        case ast.Call(func=ast.Name(id=function), args=args, keywords=keywords):
            options = tuple((word(k.arg), _convert(k.value, tokens)) for k in keywords)
            return Call(word(function), each(*args), options)
        case ast.List(elts=items):
            return Call("c", each(*items))
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
            return _binary(_OPERATORS[type(op)], *each(left, right))
        case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
            return Call(_OPERATORS[type(op)], each(operand))
        case ast.BoolOp(op=op, values=values):
            return Call(_OPERATORS[type(op)], each(*values))
        case ast.Compare(left=left, ops=[op], comparators=[right]):
            return Call(_OPERATORS[type(op)], each(left, right))
    raise SyntaxError


def _leaf(kind: str, text: str) -> Node:
    if kind == "name":
        return Name(text.strip("`"))
    if kind == "string":
        return Constant(re.sub(r"\\(.)", r"\1", text[1:-1]))
    if kind == "range":
        return Call(":", tuple(Constant(float(end)) for end in text.split(":")))
    return Constant(float(text.rstrip("L")))


def _binary(operator: str, left: Node, right: Node) -> Call:
    # R binds %op% tighter than * and /, where Python reads them from left to right.
    if operator.startswith("%") and isinstance(left, Call) and left.function in ("*", "/"):
        return Call(left.function, (left.args[0], _binary(operator, left.args[1], right)))
    return Call(operator, (left, right))


def _deparse(tokens: _Tokens) -> str:
    words, after_value = [], False
    for kind, text in tokens:
        if kind == "name":
            words.append(quote(text[1:-1]) if text.startswith("`") else text)
        elif kind == "string":
            words.append(f'"{text[1:-1]}"')
        elif kind == "number" and not text.endswith("L"):
            words.append(_shortest(float(text)))
        elif text in _SPACED and after_value:
            words.append(f" {text} ")
        else:
            words.append({",": ", ", "**": "^"}.get(text, text))
        after_value = kind != "symbol" or text in ")]"
    return "".join(words)


def _shortest(number: float) -> str:
    scientific = re.sub(r"\.?0*e", "e", f"{number:.14e}")
    return min(label(number), scientific, key=len)
