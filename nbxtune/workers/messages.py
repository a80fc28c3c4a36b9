"""How a device worker ends its answers to a request."""

from __future__ import annotations

from dataclasses import dataclass

from nbxtune.core.verdicts import Exclusion
from nbxtune.workers.board import Stage


class Done:
    pass


@dataclass(frozen=True)
class Failed:
    exclusion: Exclusion
    stage: Stage
    position: int
    worker_is_spent: bool
