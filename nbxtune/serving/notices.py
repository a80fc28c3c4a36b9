"""Messages to standard error that must not disturb a user's program."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from nbxtune.devices import discovery
from nbxtune.model.text import one_line
from nbxtune.model.verdicts import Tag
from nbxtune.store import settings


def say(tag: Tag | None, text: str) -> None:
    """Prints one line. A closed or full standard error is no reason to raise."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        # One write, so that the lines of several processes do not mix.
        sys.stderr.write(f"{tag.label + ' ' if tag else ''}{one_line(text)}\n")
        sys.stderr.flush()


def explained(miss: str, kernel: str, key: dict[str, Any], device: str) -> str:
    """Appends the text of the user's miss explainer, if one is set, to the message of a miss."""
    if (explainer := settings.miss_explainer()) is None:
        return miss
    try:
        return f"{miss} {explainer(kernel, key, discovery.memory_gb(device)) or ''}".rstrip()
    except Exception as error:
        # A broken explainer must not hide the miss.
        return f"{miss} (The miss explainer failed: {error!r}.)"
