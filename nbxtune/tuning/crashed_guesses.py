"""Skips a guessed config that has crashed on another key, since each new worker takes seconds to start."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

from nbxtune.model.verdicts import Cause, Exclusion, Verdict
from nbxtune.worker.device_worker import CallFailedError
from nbxtune.worker.task import Candidates, Task

_LEFT_OUT = Exclusion(Verdict.UNTRIED, Cause.CRASHED_ELSEWHERE)
_CAUSED_BY_SIZE = (Cause.OUT_OF_MEMORY, Cause.LAUNCH_TIMEOUT)


class CrashedGuesses:
    """The configs whose first launch has crashed on one card. Each card has its own, as it may be faulty."""

    def __init__(self) -> None:
        self._by_kernel: dict[str, set[str]] = defaultdict(set)

    def note(self, task: Task, failure: CallFailedError) -> None:
        out = failure.exclusion
        is_crash = out.verdict == Verdict.FAULT and not failure.worker_survives
        if is_crash and failure.note.step == "screen" and out.reason not in _CAUSED_BY_SIZE:
            self._by_kernel[task.spec.name].add(failure.note.candidate)

    def leave_out(self, task: Task, guesses: Collection[str]) -> Task:
        """Excludes the key's guessed configs that have crashed, unless it has no other that could win."""
        candidates = task.candidates
        crashed = [
            name
            for name in self._by_kernel[task.spec.name]
            if name in guesses and name in candidates.by_id and name != candidates.stored
            if candidates[name].is_unscreened
        ]
        if not (crashed and candidates.contenders) or task.spec.search == "exhaustive":
            return task
        return task.having(candidates.excluding(dict.fromkeys(crashed, _LEFT_OUT)))


def taken_back(candidates: Candidates) -> Candidates | None:
    """Undoes `leave_out` for a key with no winner. Returns None if it has one, or if none was left out."""
    left_out = {name: each for name, each in candidates.by_id.items() if each.exclusion == _LEFT_OUT}
    if candidates.winner or not left_out:
        return None
    return candidates.replacing({name: each._replace(exclusion=None) for name, each in left_out.items()})
