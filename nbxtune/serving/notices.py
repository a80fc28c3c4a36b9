"""What nbxtune says from inside a user's program."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

from nbxtune.core.text import one_line
from nbxtune.core.verdicts import Tag
from nbxtune.devices import discovery
from nbxtune.store import settings


def say(tag: Tag | None, text: str) -> None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        # One write, so that the lines of several processes do not mix.
        sys.stderr.write(f"{tag.label + ' ' if tag else ''}{one_line(text)}\n")
        sys.stderr.flush()


def explained(miss: str, kernel: str, key: dict[str, Any], device: str) -> str:
    """With the miss explainer's text, if there is one."""
    if (explainer := settings.miss_explainer()) is None:
        return miss
    try:
        return f"{miss} {explainer(kernel, key, discovery.memory_gb(device)) or ''}".rstrip()
    except Exception as error:
        # The miss is what the caller has to hear of.
        return f"{miss} (The miss explainer failed: {error!r}.)"
