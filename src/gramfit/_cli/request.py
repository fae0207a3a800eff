"""Which of a file's columns a model needs, and how it uses them."""

from collections.abc import Collection, Iterable, Iterator, Sequence

import pyarrow as pa

from gramfit._cli.arguments import Job
from gramfit._cli.chunks import Chunks
from gramfit._cli.source import Request
from gramfit._formula import Design
from gramfit._formula.design import MAX_COLUMNS
from gramfit._formula.expression import Call, Name, Variable, walk
from gramfit._formula.functions import CATEGORICAL
from gramfit._formula.model_frame import columns_of, resolve
from gramfit._formula.table import unknown_column, unknown_weights
from gramfit._formula.terms import parse


def for_training(job: Job, names: Sequence[str]) -> Request:
    formula, names = job.formula, tuple(dict.fromkeys(names))
    if job.weights is not None and job.weights not in names:
        raise unknown_weights(job.weights, names)
    for name in job.keys:
        if name not in names:
            raise unknown_column(name, names)
    terms = parse(formula, names, MAX_COLUMNS, job.by)
    used = resolve(terms, names, {})
    variables = (terms.response, *terms.variables, *terms.offsets, *terms.absorbed_variables)
    needed = {*columns_of(variables, names), job.weights, *job.keys}
    wanted = {*used, *needed}
    absorbed = [variable.node for variable in terms.absorbed_variables]
    if not used:
        raise ValueError(f"the formula {formula!r} uses none of the file's columns")
    return Request(
        columns=[name for name in names if name in wanted],
        factors={
            *(name for name, _ in _calls(variables, CATEGORICAL)),
            *(node.name for node in absorbed if isinstance(node, Name)),
            *job.keys,
        },
        removed=set(used) - needed,
        dates={
            name: ""
            for name, call in _calls(variables, {"as.Date"})
            if len(call.args) == 1 and not call.options and name in names
        },
    )


def for_testing(design: Design, training: Chunks) -> Request:
    response = columns_of([design.terms.response], design.scope.columns)
    columns = list(dict.fromkeys((*response, *design.inputs)))
    schema = next(iter(training)).schema
    is_text = {name: not _is_number(schema.field(name).type) for name in columns}
    dates = {name: training.date_formats.get(name, "") for name in training.request.dates}
    return Request(columns, is_text=is_text, dates=dates)


def _is_number(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(
        pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_decimal(kind)
    )


def _calls(variables: Iterable[Variable], functions: Collection[str]) -> Iterator[tuple[str, Call]]:
    """Each call of one of these functions on a bare name, with that name."""
    for node in (node for variable in variables for node in walk(variable.node)):
        if (
            isinstance(node, Call)
            and node.function in functions
            and node.args
            and isinstance(node.args[0], Name)
        ):
            yield node.args[0].name, node
