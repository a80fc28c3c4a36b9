"""Reads the value of a flag, or of the argument of the same name in the Python API."""

from __future__ import annotations

from collections.abc import Callable

from nbxtune.model.errors import UsageError


def read_flag(flag: str, parse: Callable[[object], float], written: object) -> float:
    """Raises UsageError, with the flag's name, if `parse` refuses the value."""
    try:
        return parse(written)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None
