"""Where a run's workers are: on this machine, or on the nodes of a cluster."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from nbxtune.workers.machine import Machine
from nbxtune.workers.nursery import Nursery


class Site(Protocol):
    halt: threading.Event
    is_rehearsal: bool
    remark: str

    def prepare(self, campaigns: Sequence[Path], private: Sequence[Path]) -> None:
        """Comes first. The campaigns' code must reach the workers, and the private folders need not."""

    def machines(self, run_directory: Path, jobs: int | None) -> Sequence[Machine]: ...


class ThisMachine:
    def __init__(self, nursery: Nursery) -> None:
        self._nursery = nursery
        self.halt = nursery.halt
        self.is_rehearsal = nursery.choice.kind != "card"
        self.remark = nursery.choice.remark

    def prepare(self, campaigns: Sequence[Path], private: Sequence[Path]) -> None:
        """The workers read the same files."""

    def machines(self, run_directory: Path, jobs: int | None) -> Sequence[Machine]:
        self._nursery.log = run_directory / "workers.log"
        return [self._nursery]
