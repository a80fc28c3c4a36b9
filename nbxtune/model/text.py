"""Makes users' text safe to print in a terminal and to use in a path."""

from __future__ import annotations

import re

from nbxtune.model.keys import digest

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_UNSAFE_IN_PATH = re.compile(r"[^A-Za-z0-9_=-]+")
LONGEST_SLUG = 80


def one_line(text: str) -> str:
    """Replaces line breaks with spaces, and control characters with their escapes."""
    joined = re.sub(r"\s*[\r\n\t]\s*", " ", text)
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), joined)


def slug(text: str) -> str:
    """Makes a readable file name. Different texts may get the same one."""
    return _UNSAFE_IN_PATH.sub("-", text).strip("-")[:LONGEST_SLUG] or digest(text)


def count(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"
