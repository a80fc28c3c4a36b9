"""Expressions that know where they were written, and the line between an expression and a bare word."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NoReturn, TypeAlias

from nbxtune.campaign.limits import MAX_SIZE
from nbxtune.core.dtypes import dtype_name
from nbxtune.core.errors import did_you_mean
from nbxtune.core.expressions import Expression, ExpressionError
from nbxtune.core.keys import Value, describe
from nbxtune.core.plan import Condition, Source

Formula: TypeAlias = Condition
"""An expression with its source, whatever it computes."""

_CONSTANT_WORDS = frozenset({"None", "True", "False", "null", "true", "false"})


def parse(text: str, source: Source) -> Formula:
    try:
        return Formula(Expression.parse(text), source)
    except ExpressionError as error:
        source.fail(str(error))


def evaluate(formula: Formula, scope: Mapping[str, object]) -> Any:
    try:
        return formula.expression.evaluate(scope)
    except ExpressionError as error:
        formula.source.fail(f"{values_used(formula, scope)}{error}")


def values_used(formula: Formula, scope: Mapping[str, object]) -> str:
    """The opening of a message about a formula's result."""
    used = {name: value for name, value in scope.items() if name in formula.expression.names}
    return f"at {describe(used)}, " if used else ""


def require_names(formula: Formula, known: Collection[str]) -> None:
    for name in sorted(formula.expression.names):
        if name not in known:
            advice = f"To mean the dtype, quote it: '{name}'." if dtype_name(name) else ""
            formula.source.fail(
                f"unknown name {name!r} in `{formula.expression}`. {advice or did_you_mean(name, known)}"
            )


def is_word(text: str, names: Collection[str]) -> bool:
    """Whether a string stands for itself, because it is one word and no name."""
    if text in names or text in _CONSTANT_WORDS:
        return False
    return text.isidentifier() or (text.startswith("torch.") and dtype_name(text) is not None)


def refuse_near_miss(word: str, names: Iterable[str], source: Source, likeness: float) -> None:
    for name in names:
        if name.lower() == word.lower() or difflib.SequenceMatcher(a=name, b=word).ratio() >= likeness:
            refuse_word(word, [name], source, "is nearly one")


def refuse_word(word: str, names: Iterable[str], source: Source, reason: str) -> NoReturn:
    advice = did_you_mean(word, names) or "Write a number."
    source.fail(f"{word!r} is not a name of the shape, but {reason}. {advice} For text, write \"'{word}'\".")


def read_value(written: Value, names: Collection[str], source: Source) -> Value | Formula:
    """A value that is no bare word. An expression that names nothing is worked out at once."""
    if not isinstance(written, str):
        return written
    formula = parse(written, source)
    require_names(formula, names)
    return formula if formula.expression.names else evaluate(formula, {})


def as_whole(value: Value) -> Value:
    """`1e3` and `M / 2` are floats, but are meant as sizes."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < MAX_SIZE else value


def as_size(value: Value) -> int | None:
    size = as_whole(value)
    return size if type(size) is int and 0 <= size <= MAX_SIZE else None
