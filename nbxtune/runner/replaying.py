"""Plans for a replay that is given no campaign: the recording's own keys and configs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from nbxtune.core.plan import CodeRef, KernelPlan, KeyPlan, Problem, Rules, Source
from nbxtune.core.trials import INTERPRETER
from nbxtune.devices.replay import Recording


def plans_of(recording: Recording, file: Path) -> list[tuple[KernelPlan, Sequence[KeyPlan]]]:
    source = Source(file, 1)
    rules = Rules(vs_best=None) if recording.device == INTERPRETER else Rules()
    keys: dict[str, dict[str, KeyPlan]] = {}
    for recorded in recording.keys:
        key = recorded.key
        keys.setdefault(key.kernel, {})[key.identity] = KeyPlan(
            key, Problem(recorded.shape, key.dtype, {}), ()
        )
    return [
        (KernelPlan(name, source, file, rules, CodeRef(file, name, source)), list(planned.values()))
        for name, planned in keys.items()
    ]
