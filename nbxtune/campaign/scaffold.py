"""Writes the files of `nbxtune init`: the starter campaign, a bundled one, or the nightly job's workflow."""

from __future__ import annotations

import os
from pathlib import Path

from nbxtune.campaign import json_schema
from nbxtune.model.errors import UsageError, did_you_mean

STARTER, MOE, NIGHTLY = "starter", "moe", "nightly"

_HERE = Path(__file__).parent
_SCHEMA = "campaign.schema.json"
_WORKFLOW = ".github/workflows/nightly.yml"
# A wheel has the campaigns and the workflow in `bundled`, at the paths that they have in a checkout.
_BUNDLED = _HERE / "bundled" if (_HERE / "bundled").is_dir() else _HERE.parent.parent


def bundled() -> dict[str, Path]:
    """Returns the bundled campaigns by name."""
    return {file.stem: file for file in sorted(_BUNDLED.glob("campaigns/*.yaml"))}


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
        for file, content in files.items():
            file.parent.mkdir(parents=True, exist_ok=True)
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
    """Returns the files to write, by their paths. A campaign comes before the files that it names."""
    if name == STARTER:
        return {
            "starter.yaml": (_HERE / "starter" / "starter.yaml").read_bytes(),
            "starter.py": (_HERE / "starter" / "starter.py.in").read_bytes(),
            _SCHEMA: json_schema.render().encode(),
        }
    if name == NIGHTLY:
        return {_WORKFLOW: (_BUNDLED / _WORKFLOW).read_bytes()}
    if name not in (campaigns := bundled()):
        hint = did_you_mean(name, [STARTER, MOE, NIGHTLY, *campaigns])
        raise UsageError(f"There is no bundled campaign {name!r}. {hint} A folder is named with --out.")
    return {campaigns[name].name: campaigns[name].read_bytes()}
