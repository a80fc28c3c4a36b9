"""Lets a key stop waiting for a config that is slow to compile, where it would lose anyway."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from nbxtune.model.trials import Binary
from nbxtune.rules import slowness
from nbxtune.tuning.compiler import Compiler
from nbxtune.worker.task import Candidates

_POLL_S = 0.25


class LongCompiles:
    """The binaries whose compiles have held up one key for over `slowness.LONG_COMPILE_S`."""

    def __init__(self) -> None:
        self._ids: set[str] = set()

    async def wait_for(self, compiler: Compiler, binaries: Sequence[Binary], *, all_of_them: bool) -> bool:
        """Like `Compiler.wait_for`, but returns True early if only long compiles are left, once for each."""
        while True:
            try:
                async with asyncio.timeout(_POLL_S):
                    await compiler.wait_for(binaries, all_of_them=all_of_them)
            except TimeoutError:
                if new := compiler.long_compiles_among(binaries) - self._ids:
                    self._ids |= new
                    return True
            else:
                return False

    def excluding_hopeless(self, candidates: Candidates) -> Candidates:
        """Excludes the configs that need these binaries, where the others' times say that they would lose."""
        contenders = candidates.contenders.values()
        timed = [(each.trial, min(each.samples_us)) for each in contenders if each.samples_us]
        return candidates.excluding(
            {
                name: exclusion
                for name, each in candidates.by_id.items()
                if self._ids.intersection(each.binaries) and not each.is_compiled
                if name not in (candidates.stored, *candidates.defaults)
                if (exclusion := slowness.not_worth_waiting_for(each.trial, timed))
            }
        )
