"""An entry holds one key's winner and its proof. This module defines it, and its JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from nbxtune.model.events import KeyResult, Outcome
from nbxtune.model.expressions import Expression, ExpressionError
from nbxtune.model.guards import Guards
from nbxtune.model.json_data import from_data, to_data
from nbxtune.model.keys import Config, Key, Shape, digest
from nbxtune.model.launch_grid import LAUNCH_GRID
from nbxtune.model.spec import Against, Timing, Values

FORMAT = 2
"""The newest that is read. An entry is written in the oldest whose readers enforce all its guards."""
_REPLACED = "replaced by the key"
_MARK_LENGTH = 8


@dataclass(frozen=True)
class Proof:
    against: Against
    deviation: float
    tolerance: float
    shapes: tuple[Shape, ...]
    """The shapes that were checked. The one that was timed comes first."""
    skipped_for_memory: tuple[Shape, ...] = ()
    launches: int = 0
    bitwise: bool = False
    """Whether repeated launches agreed bit for bit."""
    covers: Guards = field(default_factory=Guards)
    values: Values | None = None
    """The campaign's `values`. None in an entry of the first release, which had none of the checks below."""
    kinds_of_values: int = 0
    """How many kinds were checked beside the declared values."""
    addresses_checked: bool = False
    """Whether an access outside a buffer would have been seen, at every size."""
    caveats: dict[str, str] = field(default_factory=dict)
    """What the kernel gets wrong under its default config too: the details, by cause."""
    same_bits: bool = False
    """Whether its outputs had to equal the default config's, bit for bit."""
    invariant: tuple[str, ...] = ()
    """The sizes that an output row's bits had to be independent of."""

    @property
    def keeps_bits(self) -> bool:
        return self.same_bits or bool(self.invariant)

    @property
    def status(self) -> Literal["certified", "agreed"]:
        """The status of an entry with this proof, until it goes stale or is revoked."""
        return "agreed" if self.against == "application" else "certified"

    def with_checks_of(self, newer: Proof) -> Proof:
        """Returns this proof with what a newer one found on varied values and about addresses.

        A proof of the first release takes the newer guards too.
        """
        return replace(
            self,
            covers=newer.covers if self.values is None else self.covers,
            values=newer.values,
            kinds_of_values=newer.kinds_of_values,
            addresses_checked=newer.addresses_checked,
            caveats=newer.caveats,
        )


@dataclass(frozen=True)
class Measurement:
    mode: Timing
    uncertainty_us: float = 0.0
    """One standard error of `time_us`."""
    samples: int = 0
    default_us: float | None = None
    baseline_us: float | None = None
    runner_up: Config | None = None
    runner_up_us: float | None = None
    control_us: float | None = None
    clocks_mhz: dict[str, int] = field(default_factory=dict)
    overhead_us: float = 0.0
    """What the timer itself adds to each of the times. A profiler's times are shorter by this."""
    other_bits_us: float | None = None
    """The time of the fastest config that is out for its bits alone."""
    default: Config | None = None
    """Under `grid: auto`, the best of the program's own configs. A launch that misses gets it."""


@dataclass(frozen=True)
class SearchRecord:
    mode: Literal["exhaustive", "guided", "carried"]
    partial: bool = False
    grid: str = ""
    tried: str = ""
    """The `mark` of each config that has been tried, joined into one string."""

    @property
    def marks(self) -> set[str]:
        return {self.tried[start : start + _MARK_LENGTH] for start in range(0, len(self.tried), _MARK_LENGTH)}


def mark(config: Config) -> str:
    """Returns a short hash of a config, by which an entry records that it has been tried."""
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
        """Whether it is stale because an overlapping key took its place."""
        return self.reason.startswith(_REPLACED)

    @property
    def order(self) -> tuple[object, ...]:
        """Sorts entries for a reader: by device, Triton and key."""
        return self.device, self.triton, self.key.order

    def replaced_by(self, key: Key) -> Entry:
        """Returns this entry, made stale in favour of an overlapping key."""
        return replace(self, status="stale", reason=f"{_REPLACED} {key.sizes}")

    def revokes(self, other: Entry) -> bool:
        """Whether this entry shows another of its key to be wrong: the same config, for the same code."""
        is_same_winner = (self.config, self.fingerprint) == (other.config, other.fingerprint)
        return self.status == "revoked" and is_same_winner

    def broken_limit(self, shape: Mapping[str, object]) -> str | None:
        """Returns the first expression of `where` that these sizes do not meet, or None."""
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
            caveats=self.proof.caveats,
        )

    def dumps(self) -> str:
        needs_format_2 = LAUNCH_GRID in self.config or self.timing.mode == "clean"
        number = 1 if self.proof.covers.fits_format_1 and not needs_format_2 else FORMAT
        return json.dumps({"format": number, **to_data(self)}, indent=1) + "\n"

    @staticmethod
    def loads(text: str | bytes) -> Entry:
        """Parses an entry's file. Raises a ValueError that says what is wrong with it."""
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
    """The entry was written by a newer nbxtune."""
