"""Writes the files of `nbxtune init`: the starter campaign, or a copy of a bundled one."""

from __future__ import annotations

import os
from pathlib import Path

from nbxtune.campaign import json_schema
from nbxtune.model.errors import UsageError, did_you_mean

STARTER, MOE = "starter", "moe"

_HERE = Path(__file__).parent
_SCHEMA = "campaign.schema.json"


def bundled() -> dict[str, Path]:
    """Finds the bundled campaigns: inside the package in a wheel, and in `campaigns/` in a checkout."""
    folder = _HERE / "bundled" if (_HERE / "bundled").is_dir() else _HERE.parent.parent / "campaigns"
    return {file.stem: file for file in sorted(folder.glob("*.yaml"))}


def write(contents: dict[str, bytes], folder: Path) -> list[Path]:
    """Writes all the files or none, and returns their paths."""
    files = {folder / file: content for file, content in contents.items()}
    # Campaigns in one folder share the schema, so one that is already there is no clash.
    if os.path.lexists(folder / _SCHEMA):
        files.pop(folder / _SCHEMA, None)
    if taken := [str(file) for file in files if os.path.lexists(file)]:
        raise UsageError(
            f"Nothing was written, since {' and '.join(taken)} {'are' if taken[1:] else 'is'} already there. "
            "Name another folder with --out."
        )
    written: list[Path] = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for file, content in files.items():
            with open(file, "xb") as stream:
                written.append(file)
                stream.write(content)
    except OSError as error:
        for file in written:
            file.unlink()
        raise UsageError(
            f"Cannot write in {folder}: {error.strerror}. Name another folder with --out."
        ) from None
    return written


def contents_of(name: str) -> dict[str, bytes]:
    """Returns a campaign's files by name, the campaign first."""
    if name == STARTER:
        return {
            "starter.yaml": (_HERE / "starter" / "starter.yaml").read_bytes(),
            "starter.py": (_HERE / "starter" / "starter.py.in").read_bytes(),
            _SCHEMA: json_schema.render().encode(),
        }
    if name not in (campaigns := bundled()):
        hint = did_you_mean(name, [STARTER, MOE, *campaigns])
        raise UsageError(f"There is no bundled campaign {name!r}. {hint} A folder is named with --out.")
    return {campaigns[name].name: campaigns[name].read_bytes()}
