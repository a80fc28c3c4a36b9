"""Turns PyYAML's syntax errors into messages that say what to change."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NoReturn

import yaml

from nbxtune.campaign.limits import MAX_NESTING
from nbxtune.model.spec import Source

TOO_DEEP = f"values are nested over the limit of {MAX_NESTING} deep. Flatten them."
_FENCE = re.compile("```|~~~")


def fail_on_syntax(file: Path, text: str, error: yaml.MarkedYAMLError) -> NoReturn:
    """Raises a CampaignError that names the line at fault, and its likely cause."""
    _refuse_markdown_fence(file, text)
    lines = text.rstrip().splitlines() or [""]
    marks = [min(mark.line, len(lines) - 1) for mark in (error.problem_mark, error.context_mark) if mark]
    line, context = marks[0] if marks else 0, error.context or ""
    if "\t" in lines[line] and ("tab" in str(error.problem) or "any token" in str(error.problem)):
        Source(file, line + 1).fail("YAML does not allow a tab here. Indent with spaces.")
    if "nesting" in str(error.problem):
        Source(file, line + 1).fail(TOO_DEEP)
    advice = "Check the indentation, and that each name is followed by a colon and a space."
    # The parser notices these two only later, so the line where the construct began is the one to show.
    if "flow" in context or "quoted" in context:
        line = marks[-1]
        advice = "Close every bracket and quote, and quote an expression that holds brackets or commas."
    elif "simple key" in context:
        line = marks[-1]
    Source(file, line + 1).fail(f"this is not valid YAML: {error.problem} {context}".rstrip() + f". {advice}")


def _refuse_markdown_fence(file: Path, text: str) -> None:
    # A fence that is indented further than the top level may be part of a block of text.
    lines = [(number, line) for number, line in enumerate(text.splitlines(), start=1) if line.strip()]
    margin = min((len(line) - len(line.lstrip()) for _, line in lines), default=0)
    for number, line in lines:
        if fence := _FENCE.match(line, margin):
            Source(file, number).fail(
                f"{fence[0]} is a Markdown code fence, not YAML. Keep only what is between the fences."
            )
