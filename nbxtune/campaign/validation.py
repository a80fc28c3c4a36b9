"""Checks a parsed campaign against its schema, and turns pydantic's errors into plain messages."""

from __future__ import annotations

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from nbxtune.campaign.document import Node
from nbxtune.campaign.schema import CampaignFields, KernelWithRehearsal, RuleFields, SlowFields, described
from nbxtune.model.errors import did_you_mean

# A top-level field that starts with one of these is ignored, so that it can hold YAML anchors.
_ANCHOR_PREFIXES = ("x-", ".")
# By the first word of pydantic's name for the error.
_WANTED = {
    "dict": "a mapping (name: value)",
    "list": "a list",
    "string": "text",
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
}
# Where each group of fields is written, for the advice on one that is in the wrong place.
_HOMES: dict[str, type[BaseModel]] = {
    "under a kernel": KernelWithRehearsal,
    "under `rules`": RuleFields,
    "under `slow`, in `rules`": SlowFields,
    "at the top level": CampaignFields,
}


def validate(root: Node) -> CampaignFields:
    """Returns the campaign's fields, or fails on the mistake that comes first in the file."""
    data = root.plain()
    if isinstance(data, dict):
        data = {name: value for name, value in data.items() if not name.startswith(_ANCHOR_PREFIXES)}
    try:
        fields = CampaignFields.model_validate(data)
    except ValidationError as errors:
        node, message = min(
            (_explain(root, error) for error in errors.errors()), key=lambda found: found[0].source.line
        )
        node.fail(message)
    return fields


def _explain(root: Node, error: ErrorDetails) -> tuple[Node, str]:
    """Returns the node that an error is about, and the message for it."""
    node, context, kind = root.at(*error["loc"]), error.get("ctx", {}), error["type"]
    path = [step for step in error["loc"] if isinstance(step, str) and not step.startswith("<")]
    found = f"found {described(error['input'])}."
    if kind == "unknown_field":
        name = context["name"]
        home = next((home for home, fields in _HOMES.items() if name in fields.model_fields), None)
        advice = f"It belongs {home}." if home else did_you_mean(name, context["known"])
        node, message = node.at(name), f"unknown field {name!r}. {advice}"
    elif kind == "missing":
        message = f"the field {path.pop()!r} is missing. Add it."
    elif kind == "value_error":
        message = str(context["error"])
    elif kind == "literal_error":
        choices = context["expected"].split("'")[1::2]
        message = f"{found} {did_you_mean(str(error['input']), choices)}"
    elif wanted := _WANTED.get(kind.partition("_")[0]):
        message = f"{found} Write {wanted} here."
    else:
        message = f"{found} {error['msg'].replace('Input', 'It')}."
    return node, f"in {'.'.join(path)!r}, {message}" if path else message
