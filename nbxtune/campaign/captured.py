"""A kernel whose keys and inputs are recordings of a program's launches."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass, replace

from nbxtune.campaign import formulas
from nbxtune.campaign.candidates import require_candidates
from nbxtune.campaign.kernel import WrittenKernel
from nbxtune.campaign.rows import Row
from nbxtune.campaign.schema import CapturedFields
from nbxtune.core.dtypes import dtype_name
from nbxtune.core.keys import Key, Shape
from nbxtune.core.plan import CodeRef, KernelPlan, KeyPlan, Problem
from nbxtune.core.recording import NAME_IN_SHAPE

_RECORDED = ("call", "inputs", "dtype", "shapes", "buckets", "key")


@dataclass(frozen=True)
class ExpandedCapture:
    plan: KernelPlan
    keys: tuple[KeyPlan, ...]

    def replan(self, key: Key, shape: Shape) -> KeyPlan | None:
        return next((replace(each, key=key) for each in self.keys if each.key.identity == key.identity), None)


class CapturedKernel(WrittenKernel):
    @property
    def _captured(self) -> CapturedFields:
        assert self._fields.captured is not None
        return self._fields.captured

    def expand(self) -> ExpandedCapture:
        node = self.node.at("captured")
        folder = self._plan.campaign_file.parent / self._captured.folder
        if not folder.is_dir():
            node.at("folder").fail(
                f"there is no folder {folder}. Keep it beside the campaign, or capture again."
            )
        keys: dict[str, KeyPlan] = {}
        for index, written in enumerate(self._captured.keys):
            for name in written.recordings:
                if not os.path.isfile(folder / f"{name}.json"):
                    node.at("keys", index).fail(f"{folder} has no recording {name}. Capture again.")
            key = Key(self._plan.name, dtype_name(written.dtype) or written.dtype, tuple(written.key.items()))
            if key.identity in keys:
                node.at("keys", index).fail(f"the key {key.sizes!r} is repeated. Keep only one.")
            scope = {**written.key, "dtype": key.dtype}
            if all(formulas.evaluate(condition, scope) for condition in self._plan.shape_conditions):
                timed, *others = (
                    Problem({**written.key, NAME_IN_SHAPE: name}, key.dtype, None)
                    for name in written.recordings
                )
                keys[key.identity] = KeyPlan(key, timed, tuple(others))
        if not keys:
            self.node.at("where").fail(f"`where` leaves no key for {self._plan.name}. Loosen it.")
        plan = replace(self._plan, configs=self._configs.expand(), captured=folder)
        require_candidates(plan, (each.timed for each in keys.values()))
        return ExpandedCapture(plan, tuple(keys.values()))

    def _read_dtypes(self) -> list[str]:
        return [dtype_name(written.dtype) or written.dtype for written in self._captured.keys]

    def _read_rows(self) -> list[Row]:
        for field in _RECORDED:
            if getattr(self._fields, field) is not None:
                self.node.at(field).fail(f"`captured` stands in for `{field}`. Keep only one of them.")
        return []

    def _read_shape_names(self) -> Collection[str]:
        return dict.fromkeys(name for written in self._captured.keys for name in written.key)

    def _read_call(self) -> CodeRef:
        return self._code("kernel") or self.node.fail(
            "`captured` needs the `kernel` that was launched. Add it."
        )

    def _code(self, field: str) -> CodeRef | None:
        ref, script = super()._code(field), self._captured.script
        is_in_script = (
            ref and script and ref.where == (self.node.source.file.resolve().parent / script).resolve()
        )
        return replace(ref, in_script=True) if ref and is_in_script else ref
