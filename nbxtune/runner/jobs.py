"""A job is a generator of steps on one station. It yields whenever it has no use for the device."""

from __future__ import annotations

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from nbxtune.runner.roster import Case
from nbxtune.runner.stations import Station

T = TypeVar("T")


@dataclass
class Wait:
    binaries: set[str]
    kernel: str = ""
    warm_up: Callable[[], None] | None = None
    """Worth doing once for each kernel, if the device would otherwise be idle."""


PAPERWORK = Wait(set())
"""All that is left of the job is to write things down, which must not keep the device waiting."""

Steps: TypeAlias = Generator[Wait, None, T]


@dataclass(eq=False)
class Job:
    steps: Callable[[Station], Steps[None]]
    """Called again, with another station, if the job is moved."""
    case: Case
    home: Station | None = None
    """Where it must run, as long as that card serves."""
