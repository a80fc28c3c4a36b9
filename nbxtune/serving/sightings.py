"""What a captured program's processes have seen, and which of their recordings a campaign needs."""

from __future__ import annotations

import contextlib
import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

from nbxtune.core.keys import Shape, digest
from nbxtune.core.records import from_data
from nbxtune.serving.tally import read_counters

SCRIPT_MARK = "script "


@dataclass(frozen=True)
class Sighting:
    kernel: str
    """Where it can be imported from, or else its name."""
    has_configs: bool
    dtype: str
    key: Shape
    kind: str
    """Equal for launches that one proof covers and one binary serves."""
    work: int
    """The elements of its tensors."""
    integers: dict[str, int] = field(default_factory=dict)
    """Its integer arguments, and its tensors' dimensions."""
    dtypes: dict[str, str] = field(default_factory=dict)
    """Of each tensor."""
    recording: str = ""
    problem: str = ""


class Divisors(dict[str, int]):
    """What has divided each of the integers in every launch so far. Serving goes no further than that."""

    def lower(self, seen: Sighting) -> bool:
        """Returns whether this launch was more ragged than all before it."""
        now = {name: math.gcd(self.get(name, 0), value) for name, value in seen.integers.items()}
        is_lower = not now.items() <= self.items()
        self.update(now)
        return is_lower


@dataclass(frozen=True)
class SeenKey:
    dtype: str
    key: Shape
    calls: int
    recordings: list[str]
    """The first is the one to time."""


@dataclass(frozen=True)
class SeenKernel:
    kernel: str
    has_configs: bool
    keys: list[SeenKey]


def gather(folder: Path) -> tuple[list[SeenKernel], Counter[tuple[str, str]]]:
    """The kernels in the order of their first launch, and the calls not captured by kernel and reason."""
    kernels: dict[str, dict[str, list[tuple[Sighting, int]]]] = defaultdict(lambda: defaultdict(list))
    problems: Counter[tuple[str, str]] = Counter()
    for file, counts in read_counters(folder).items():
        # A process may have been killed before a line, or in the middle of one.
        with contextlib.suppress(OSError, ValueError), open(file.with_suffix(".sightings"), "rb") as log:
            for line, calls in zip(log, counts, strict=False):
                seen = from_data(Sighting, json.loads(line))
                if seen.problem:
                    problems[function_name(seen.kernel), seen.problem] += calls
                else:
                    kernels[seen.kernel][digest([seen.dtype, seen.key])].append((seen, calls))
    return [
        SeenKernel(
            kernel,
            next(iter(keys.values()))[0][0].has_configs,
            [_choose(each) for alike in keys.values() for each in _by_dtypes(alike)],
        )
        for kernel, keys in kernels.items()
    ], problems


def function_name(kernel: str) -> str:
    return next(part for part in reversed(["kernel", *kernel.rpartition(":")[2].split(".")]) if part != "fn")


def _by_dtypes(launches: list[tuple[Sighting, int]]) -> list[list[tuple[Sighting, int]]]:
    """Triton's own key has every tensor's dtype. Ours spells out those that set launches apart."""
    names = dict.fromkeys(name for seen, _ in launches for name in seen.dtypes)
    telling = [name for name in names if len({seen.dtypes.get(name) for seen, _ in launches}) > 1]
    groups = defaultdict(list)
    for seen, calls in launches:
        dtype = "+".join(
            [seen.dtype, *(f"{name}-{seen.dtypes[name]}" for name in telling if name in seen.dtypes)]
        )
        groups[dtype].append((replace(seen, dtype=dtype), calls))
    return list(groups.values())


def _choose(launches: list[tuple[Sighting, int]]) -> SeenKey:
    """The launch in the middle of the key's work, the smallest, the largest of each kind, and ragged ones."""
    launches = sorted(launches, key=lambda launch: launch[0].work)
    left = sum(seen.work * calls for seen, calls in launches) / 2
    middle = next(seen for seen, calls in launches if (left := left - seen.work * calls) <= 0)
    of_kind = {seen.kind: seen for seen, _ in launches}
    chosen = [middle, launches[0][0], *of_kind.values()]
    divisors = Divisors()
    for seen in chosen:
        divisors.lower(seen)
    chosen += [seen for seen, _ in launches if divisors.lower(seen)]
    calls = sum(calls for _, calls in launches)
    return SeenKey(middle.dtype, middle.key, calls, list(dict.fromkeys(seen.recording for seen in chosen)))
