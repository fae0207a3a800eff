"""Which of a file's columns a model needs, and how it uses them."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from gramfit._cli.source import Request
from gramfit._formula import Design, columns_used
from gramfit._formula.design import MAX_COLUMNS
from gramfit._formula.expression import Call, Name, Node
from gramfit._formula.functions import CATEGORICAL
from gramfit._formula.model_frame import columns_of
from gramfit._formula.table import unknown_weights
from gramfit._formula.terms import parse


def for_training(formula: str, weights: str | None, names: Sequence[str]) -> Request:
    names = tuple(dict.fromkeys(names))
    used = columns_used(formula, names)
    if weights is not None and weights not in names:
        raise unknown_weights(weights, names)
    terms = parse(formula, names, MAX_COLUMNS)
    variables = (terms.response, *terms.variables, *terms.offsets)
    needed = {*columns_of(variables, names), weights}
    wanted = {*used, weights}
    if not used:
        raise ValueError(f"the formula {formula!r} uses none of the file's columns")
    return Request(
        columns=[name for name in names if name in wanted],
        factors={name for variable in variables for name in _factors(variable.node)},
        removed=set(used) - needed,
    )


def for_testing(design: Design, training: pa.Schema) -> Request:
    response = columns_of([design.terms.response], design.scope.columns)
    columns = list(dict.fromkeys((*response, *design.inputs)))
    is_text = {name: _is_text(training.field(name).type) for name in columns}
    return Request(columns, is_text=is_text)


def _is_text(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        return _is_text(kind.value_type)
    return not (
        pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind)
    )


def _factors(node: Node) -> Iterator[str]:
    if isinstance(node, Call):
        if node.function in CATEGORICAL and node.args and isinstance(node.args[0], Name):
            yield node.args[0].name
        for argument in node.args:
            yield from _factors(argument)
