"""The options of `sweep` and `certify`, once they have been read."""

from __future__ import annotations

import random
import time
from dataclasses import dataclass, field
from pathlib import Path

from nbxtune.model.errors import UsageError
from nbxtune.model.keys import Config, Key
from nbxtune.model.spec import SearchName
from nbxtune.rules.regression import DEFAULT_MAX_SLOWDOWN
from nbxtune.tuning.journal import USUAL_FOLDER
from nbxtune.tuning.shards import Shard

_MOST_JOBS = 1024


@dataclass(frozen=True)
class RunOptions:
    store: Path | None = None
    out: Path | None = None
    device: str = "auto"
    only: tuple[str, ...] = ()
    keep_going: bool = False
    jobs: int | None = None
    shard: Shard | None = None
    ray: str | None = None
    budget_s: float | None = None
    seed: int = field(default_factory=lambda: random.SystemRandom().randrange(2**31))
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        if self.jobs is not None and not 1 <= self.jobs <= _MOST_JOBS:
            raise UsageError(f"--jobs must be from 1 to {_MOST_JOBS}. Leave it out to use every core.")

    @property
    def runs_folder(self) -> Path:
        return self.out or USUAL_FOLDER


@dataclass(frozen=True)
class SweepOptions(RunOptions):
    fresh: bool = False
    search: SearchName | None = None
    config: Config | None = None
    same_bits: bool = False
    keys: frozenset[Key] | None = None
    """If given, only these keys are tuned, and a kernel that cannot be loaded does not end the run."""
    settled: frozenset[Key] = frozenset()
    """The keys whose disputed configs are known to be wrong, and so are simply out."""


@dataclass(frozen=True)
class CertifyOptions(RunOptions):
    max_slowdown: float = DEFAULT_MAX_SLOWDOWN
