"""Tells a failing card from a failing config, by asking other cards of its kind.

A failure that they repeat is the config's. One that they do not is a strike against the card.
"""

from __future__ import annotations

import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from nbxtune.runner.stations import Station

# Two cards can be bad at once, so a failure stands only when a third has repeated it, where there is one.
_OPINIONS = 3
_STRIKES_TO_RETIRE = 3
# So that rare mishaps never add up over a long night.
_FORGIVEN_PER_KEY = 0.1


@dataclass(frozen=True)
class Failure:
    station: Station
    charge: Hashable
    """Equal wherever the same thing fails in the same way."""
    text: str
    progress: int
    """How many checks the key had passed there."""
    is_of_one_trial: bool = False


@dataclass
class Case:
    """One key's failures on the cards that it has left."""

    failures: list[Failure] = field(default_factory=list)
    is_final: bool = False
    """What happens where it is now stands."""
    upheld: set[Hashable] = field(default_factory=set)


class ReferredError(Exception):
    """The key is to start again on another card."""

    def __init__(self, station: Station) -> None:
        super().__init__(station.place)
        self.station = station


class Roster:
    def __init__(self, stations: Sequence[Station]) -> None:
        self.retired: set[str] = set()
        self._stations = list(stations)
        self._lock = threading.Lock()
        self._strikes: dict[str, float] = defaultdict(float)
        self._awaited: Counter[str] = Counter()
        self._witnesses: dict[Hashable, set[Station]] = defaultdict(set)
        self._referrals: Counter[Station] = Counter()

    @property
    def serving(self) -> list[Station]:
        return [station for station in self._stations if station.place not in self.retired]

    def is_suspect(self, station: Station) -> bool:
        """Then it takes no new key, since a card that fails fast would go through them all."""
        return self._awaited[station.place] >= _STRIKES_TO_RETIRE

    def retire(self, place: str, *, even_the_last: bool) -> bool:
        with self._lock:
            is_last = all(station.place == place for station in self.serving)
            if place in self.retired or (is_last and not even_the_last):
                return False
            self.retired.add(place)
            return True

    def hear(self, case: Case, failure: Failure) -> Station | None:
        """The station that is to try the key next, or None if the failure stands."""
        with self._lock:
            here, serving = failure.station, self.serving
            self._witnesses[failure.charge].add(here)
            # A kernel with one confirmed fault may have hundreds, and the key cannot move for each.
            is_settled = case.is_final or (failure.is_of_one_trial and bool(case.upheld))
            if not serving or (here in serving and (is_settled or self._is_common(failure.charge, serving))):
                target = here
            else:
                target = self._next_for(case, failure, serving)
            if target is here:
                case.upheld.add(failure.charge)
                return None
            case.failures.append(failure)
            self._awaited[here.place] += 1
            self._referrals[target] += 1
            return target

    def close(self, case: Case, station: Station) -> list[Failure]:
        """The key has got through on this station. Returns the last failure of each card that must go."""
        with self._lock:
            self._strikes[station.place] = max(0.0, self._strikes[station.place] - _FORGIVEN_PER_KEY)
            self._awaited.subtract(failure.station.place for failure in case.failures)
            refuted = [f for f in case.failures if f.charge not in case.upheld and f.station is not station]
            for failure in refuted:
                self._strikes[failure.station.place] += 1
            case.failures, case.is_final, case.upheld = [], False, set()
            return [f for f in refuted if self._strikes[f.station.place] > _STRIKES_TO_RETIRE - 1]

    def _is_common(self, charge: Hashable, serving: list[Station]) -> bool:
        """All cards of one machine may fail for the machine's sake, so another must agree."""
        witnesses = self._witnesses[charge].intersection(serving)
        places, machines = {s.place for s in serving}, {s.machine for s in serving}
        return len({s.place for s in witnesses}) >= min(_OPINIONS, len(places)) and len(
            {s.machine for s in witnesses}
        ) >= min(2, len(machines))

    def _next_for(self, case: Case, failure: Failure, serving: list[Station]) -> Station:
        failures = [*case.failures, failure]
        heard = [f for f in reversed(failures) if f.station in serving]
        places, machines = {f.station.place for f in failures}, {f.station.machine for f in failures}
        fresh = [station for station in serving if station.place not in places]
        if fresh and len(heard) < _OPINIONS:
            return min(
                fresh,
                key=lambda s: (
                    s.machine in machines,
                    self._strikes[s.place] + self._awaited[s.place],
                    self._referrals[s],
                ),
            )
        # They all failed, and not alike. The one that got furthest has shown the others wrong.
        case.is_final = True
        return max(heard, key=lambda f: f.progress).station if heard else serving[0]
