"""Served entries as a Python module of `triton.Config` tables that does not need nbxtune."""

from __future__ import annotations

import ast
import copy
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from nbxtune.core.errors import StoreError
from nbxtune.core.expressions import Expression, ExpressionError
from nbxtune.core.keys import Bucket, Value
from nbxtune.store.entry import Entry

_TEMPLATE = Path(__file__).with_name("templates") / "configs.py.in"
_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")
_RENAMED = {"true": "True", "false": "False", "null": "None", "cdiv": "_cdiv", "next_pow2": "_next_pow2"}


def render(entries: Sequence[Entry]) -> str:
    """The entries come sorted by device, Triton and key."""
    return _TEMPLATE.read_text("utf-8").replace("    # tables\n", "".join(_tables(entries)))


def _tables(entries: Sequence[Entry]) -> Iterator[str]:
    for place, group in itertools.groupby(entries, key=lambda e: (e.device, e.triton, e.key.kernel)):
        yield f"    {place!a}: [\n"
        yield from (f"        {_winner(entry)},\n" for entry in group)
        yield "    ],\n"


def _winner(entry: Entry) -> str:
    parameters = {name: value for name, value in entry.config.items() if name not in _OPTIONS}
    options = [f"{name}={_literal(entry.config[name])}" for name in _OPTIONS if name in entry.config]
    fields = [
        ascii(entry.key.dtype),
        _mapping(dict(entry.key.parts)),
        f"triton.Config({', '.join([_mapping(parameters), *options])})",
        ascii(entry.status),
    ]
    return f"Winner({', '.join([*fields, *([_condition(entry)] if entry.where else [])])})"


def _mapping(values: Mapping[str, Value | Bucket]) -> str:
    return f"{{{', '.join(f'{name!a}: {_literal(value)}' for name, value in values.items())}}}"


def _literal(value: Value | Bucket) -> str:
    if isinstance(value, Bucket):
        return f"range({value.low}, {value.high + 1})"
    return f"float('{value}')" if isinstance(value, float) and not math.isfinite(value) else ascii(value)


def _condition(entry: Entry) -> str:
    try:
        # Parsing admits only arithmetic and comparisons, so no entry can put other code in the module.
        expressions = [Expression.parse(text) for text in entry.where]
    except ExpressionError as error:
        raise StoreError(f"The entry of {entry.key} is damaged: {error} Delete it and sweep again.") from None
    timed = {"dtype": entry.key.dtype, **entry.proof.shapes[0]}
    terms = [ast.unparse(_AsPython(e.names, timed).visit(copy.deepcopy(e.tree))) for e in expressions]
    return f"lambda sizes: {' and '.join(f'({term})' for term in terms)}"


class _AsPython(ast.NodeTransformer):
    """A name that the caller leaves out has its value in the timed shape, as in `lookup`."""

    def __init__(self, names: frozenset[str], timed: Mapping[str, Value]) -> None:
        self._names, self._timed = names, timed

    def visit_Name(self, node: ast.Name) -> ast.expr:
        if node.id not in self._names:
            return ast.Name(_RENAMED.get(node.id, node.id))
        return ast.parse(f"sizes.get({node.id!a}, {_literal(self._timed.get(node.id))})", mode="eval").body
