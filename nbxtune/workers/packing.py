"""Packs a request for a worker. A key makes a dozen, and its plan would be most of the cost of each."""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
from typing import Any

from nbxtune.core.plan import KernelPlan

_PLANS_KEPT = 64


class RequestPacker:
    def __init__(self) -> None:
        self._last: tuple[KernelPlan, bytes] | None = None

    def pack(self, request: object) -> bytes:
        stream = io.BytesIO()
        pickler = pickle.Pickler(stream)
        pickler.dispatch_table = {**copyreg.dispatch_table, KernelPlan: self._reduce}
        pickler.dump(request)
        return stream.getvalue()

    def _reduce(self, plan: KernelPlan) -> tuple[Any, ...]:
        if self._last is None or self._last[0] is not plan:
            self._last = plan, pickle.dumps(plan)
        return _unpacked_plan, (self._last[1],)


@functools.lru_cache(_PLANS_KEPT)
def _unpacked_plan(packed: bytes) -> Any:
    return pickle.loads(packed)
