"""The errors that users see. Each message names the cause and the way out."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


class NbxtuneError(Exception):
    """The base of every error that nbxtune raises on purpose."""


class UsageError(NbxtuneError):
    """A bad argument, campaign or store: exit code 2."""


class CampaignError(UsageError):
    """A mistake in a campaign. The message starts with the file and the line."""


class StoreError(UsageError):
    """A store or an entry that cannot be used."""


class KeyNotCertified(NbxtuneError, LookupError):
    """The store has no winner to serve for a key."""


class AllConfigsRefused(NbxtuneError):
    """The backend can build none of an autotuned kernel's configs."""


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Returns a sentence that suggests the nearest choice, or else lists some."""
    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean {by_lower[near[0]]!r}?"
    listed = list(by_lower.values())
    return f"Choose from: {', '.join(listed[:16])}{', ...' if len(listed) > 16 else ''}." if listed else ""
