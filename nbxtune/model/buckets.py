"""The rules that round a size up to a bucket. Under every rule, size 0 has a bucket to itself."""

from __future__ import annotations

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from nbxtune.model.keys import Bucket

# (up to, step). Past the last limit, there are four buckets from each power of two to the next.
_FINE_STEPS = ((64, 1), (256, 16), (1024, 32), (8192, 128), (16384, 512), (32768, 1024), (65536, 2048))


def next_pow2(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


class BucketRule(ABC):
    def bucket(self, size: int) -> Bucket:
        """Returns the bucket that holds a size. Raises ValueError if there is none."""
        if size < 0:
            raise ValueError(f"{size} is negative, so no bucket holds it. Use a size of 0 or more.")
        return self._positive(size) if size else Bucket(0, 0)

    def covering(self, first: int, last: int) -> Iterator[Bucket]:
        """Yields every bucket that holds a size from `first` to `last`, in order."""
        while first <= last:
            bucket = self.bucket(first)
            yield bucket
            first = bucket.high + 1

    @abstractmethod
    def _positive(self, size: int) -> Bucket: ...


@dataclass(frozen=True)
class Pow2(BucketRule):
    def _positive(self, size: int) -> Bucket:
        high = next_pow2(size)
        return Bucket(high // 2 + 1, high)


@dataclass(frozen=True)
class Step(BucketRule):
    step: int

    def __post_init__(self) -> None:
        if self.step < 1:
            raise ValueError(f"a step of {self.step} makes no buckets. Use 1 or more.")

    def _positive(self, size: int) -> Bucket:
        high = size + -size % self.step
        return Bucket(high - self.step + 1, high)


@dataclass(frozen=True)
class Fine(BucketRule):
    def _positive(self, size: int) -> Bucket:
        step = next((step for limit, step in _FINE_STEPS if size <= limit), next_pow2(size) // 8)
        return Step(step).bucket(size)


@dataclass(frozen=True)
class Edges(BucketRule):
    edges: tuple[int, ...]
    """Each bucket's highest size."""

    def __post_init__(self) -> None:
        if not self.edges or any(low >= high for low, high in pairwise((-1, *self.edges))):
            raise ValueError("bucket edges must be sizes that rise. List them like [64, 256, 1024].")

    def _positive(self, size: int) -> Bucket:
        index = bisect_left(self.edges, size)
        if index == len(self.edges):
            raise ValueError(
                f"{size} is beyond the last bucket, which ends at {self.edges[-1]}. "
                f"Add an edge of {size} or more, or use a smaller size."
            )
        return Bucket(self.edges[index - 1] + 1 if index else 1, self.edges[index])
