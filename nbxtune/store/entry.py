"""One key's winner and proof, and its form on disk."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from nbxtune.core.coverage import Coverage
from nbxtune.core.events import KeyResult, Outcome
from nbxtune.core.expressions import Expression, ExpressionError
from nbxtune.core.keys import Config, Key, Shape, digest
from nbxtune.core.plan import Against
from nbxtune.core.records import from_data, to_data

FORMAT = 1
REPLACED = "replaced by the key"
_MARK_LENGTH = 8


@dataclass(frozen=True)
class Proof:
    against: Against
    deviation: float
    tolerance: float
    shapes: tuple[Shape, ...]
    """The timed one comes first."""
    skipped_for_memory: tuple[Shape, ...] = ()
    launches: int = 0
    bitwise: bool = False
    """Whether repeated launches agreed bit for bit."""
    covers: Coverage = field(default_factory=Coverage)

    @property
    def status(self) -> Literal["certified", "agreed"]:
        """What an entry with this proof is, until it goes stale or is revoked."""
        return "agreed" if self.against == "application" else "certified"


@dataclass(frozen=True)
class Measurement:
    mode: Literal["cold", "warm"]
    uncertainty_us: float = 0.0
    """One standard error of `time_us`."""
    samples: int = 0
    default_us: float | None = None
    baseline_us: float | None = None
    runner_up: Config | None = None
    runner_up_us: float | None = None
    control_us: float | None = None
    clocks_mhz: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class SearchRecord:
    mode: Literal["exhaustive", "guided", "carried"]
    partial: bool = False
    grid: str = ""
    tried: str = ""
    """The marks of the configs that have a verdict, run together."""

    @property
    def marks(self) -> set[str]:
        return {self.tried[start : start + _MARK_LENGTH] for start in range(0, len(self.tried), _MARK_LENGTH)}


def mark(config: Config) -> str:
    return digest(config)[:_MARK_LENGTH]


def join_marks(marks: Iterable[str]) -> str:
    return "".join(sorted(marks))


@dataclass(frozen=True)
class Entry:
    key: Key
    device: str
    triton: str
    config: Config
    status: Literal["certified", "agreed", "stale", "revoked"]
    time_us: float
    timing: Measurement
    proof: Proof
    search: SearchRecord
    fingerprint: dict[str, str]
    campaign: str
    """The campaign file, relative to the store."""
    where: tuple[str, ...] = ()
    """Sizes for which one of these is false were not proven."""
    reason: str = ""
    """Why it is stale or revoked."""

    @property
    def is_served(self) -> bool:
        return self.status == self.proof.status

    @property
    def is_replaced(self) -> bool:
        return self.reason.startswith(REPLACED)

    def broken_limit(self, shape: Mapping[str, object]) -> str | None:
        """The first expression of `where` that these sizes do not meet."""
        values = {"dtype": self.key.dtype, **self.proof.shapes[0], **shape}
        for text in self.where:
            try:
                if not Expression.parse(text).evaluate(values):
                    return text
            except ExpressionError:
                return text
        return None

    def as_result(self, outcome: Outcome, reason: str = "") -> KeyResult:
        timing = self.timing
        return KeyResult(
            self.key,
            outcome,
            reason,
            self.config,
            self.time_us,
            timing.uncertainty_us,
            timing.default_us,
            timing.baseline_us,
            self.proof.deviation,
            self.search.partial,
            device=self.device,
            triton=self.triton,
        )

    def dumps(self) -> str:
        return json.dumps({"format": FORMAT, **to_data(self)}, indent=1) + "\n"

    @staticmethod
    def loads(text: str | bytes) -> Entry:
        """Raises ValueError, which says what is wrong with the text."""
        try:
            data = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"it is not JSON ({error})") from None
        number = data.get("format") if isinstance(data, dict) else None
        if not isinstance(number, int):
            raise ValueError("it has no format number")
        if number > FORMAT:
            raise NewerFormatError(f"it is of format {number}, and this nbxtune reads up to {FORMAT}")
        entry = from_data(Entry, data)
        if not entry.proof.shapes:
            raise ValueError("its proof lists no shape")
        return entry


class NewerFormatError(ValueError):
    pass
