"""Lists the files that campaigns refer to, for an executor that has to copy them to other machines."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from nbxtune.campaign.load import load_campaigns
from nbxtune.model.spec import CodeRef


def needed_files(campaign_files: Sequence[Path]) -> Iterator[Path]:
    for file in campaign_files:
        # Whether it will be a rehearsal is not known until the cluster has been asked.
        for rehearsal in (False, True):
            for campaign in load_campaigns([file], rehearsal=rehearsal):
                yield from _paths_in([spec.without_grid for spec, _ in campaign.kernels])


def _paths_in(value: object) -> Iterator[Path]:
    if isinstance(value, Path):
        if value.is_absolute():
            yield value
    elif isinstance(value, CodeRef) and isinstance(value.where, str):
        # Workers also look for a module in the working directory. Any other must be installed on the nodes.
        if (top := value.where.partition(".")[0]) != "nbxtune":
            yield from filter(Path.exists, (Path.cwd() / top, Path.cwd() / f"{top}.py"))
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _paths_in(getattr(value, field.name))
