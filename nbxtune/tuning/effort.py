"""Shares the effort of `grid: auto` among a program's kernels, by their device time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from nbxtune.model.keys import Key
from nbxtune.search.strategy import Batch, Result, Search

# The configs that a program's kernels may try between them beyond their authors' own, and the least for one.
_CONFIGS_IN_ALL, _FEWEST_CONFIGS = 320, 12


class DeviceTimes:
    """The device time that the program spends on each key, as far as that is known yet."""

    def __init__(self) -> None:
        self._us: dict[str, dict[Key, float]] = defaultdict(dict)

    def note(self, key: Key, time_us: float) -> None:
        self._us[key.kernel][key] = time_us

    def share_of(self, kernel: str) -> float:
        total_us = sum(sum(each.values()) for each in self._us.values())
        return sum(self._us[kernel].values()) / total_us if total_us else 1.0


class ProportionateSearch(Search):
    """Ends a search once it has tried as many configs as its kernel's share of the device time earns."""

    def __init__(self, search: Search, times: DeviceTimes, kernel: str, known: Iterable[Result]) -> None:
        self._search, self._times, self._kernel = search, times, kernel
        self._tried, self._is_spent = 0, False
        self.tell(known)
        self._tried_before = self._tried

    def ask(self) -> Batch:
        allowed = max(_FEWEST_CONFIGS, _CONFIGS_IN_ALL * self._times.share_of(self._kernel))
        self._is_spent = self._tried - self._tried_before >= allowed
        return Batch({}) if self._is_spent else self._search.ask()

    def tell(self, results: Iterable[Result]) -> None:
        results = list(results)
        self._tried = len(results)
        self._search.tell(results)

    def wants_more(self) -> bool:
        return not self._is_spent and self._search.wants_more()

    def close(self) -> None:
        self._search.close()
