"""Reads a kernel that has `captured`: its keys and inputs are recordings of a program's launches."""

from __future__ import annotations

import json
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from nbxtune.campaign import formulas
from nbxtune.campaign.document import Node
from nbxtune.campaign.kernel import WrittenKernel, require_usable
from nbxtune.campaign.rows import Row, bucket_of
from nbxtune.campaign.schema import CapturedFields, CapturedKey
from nbxtune.model.dtypes import dtype_name
from nbxtune.model.keys import Bucket, Key, Shape, Value
from nbxtune.model.spec import RECORDING, CodeRef, KernelSpec, KeySpec, Problem

_RECORDED = ("call", "inputs", "dtype", "shapes", "key")


@dataclass(frozen=True)
class ExpandedCapture:
    spec: KernelSpec
    keys: tuple[KeySpec, ...]

    def replan(self, key: Key, shape: Shape) -> KeySpec | None:
        return next((replace(each, key=key) for each in self.keys if each.key.identity == key.identity), None)


class CapturedKernel(WrittenKernel):
    @property
    def _captured(self) -> CapturedFields:
        assert self._fields.captured is not None
        return self._fields.captured

    def expand(self) -> ExpandedCapture:
        node = self.node.at("captured")
        folder = self._spec.campaign_file.parent / self._captured.folder
        if not folder.is_dir():
            node.at("folder").fail(
                f"there is no folder {folder}. Keep it beside the campaign, or capture again."
            )
        keys: dict[str, KeySpec] = {}
        for index, written in enumerate(self._captured.keys):
            entry = node.at("keys", index)
            key = self._read_key(written, folder, entry)
            if key.identity in keys:
                entry.fail(f"the key {key.sizes!r} is repeated. Keep only one.")
            if formulas.all_hold(self._spec.shape_conditions, {**written.key, "dtype": key.dtype}):
                keys[key.identity] = self._key_spec(key, written, folder)
        if not keys:
            self.node.at("where").fail(f"`where` leaves no key for {self._spec.name}. Loosen it.")
        spec = replace(self._spec, configs=self._configs.expand(), captured=folder)
        expanded = ExpandedCapture(spec, tuple(keys.values()))
        require_usable(spec, expanded.keys)
        return expanded

    def _read_key(self, written: CapturedKey, folder: Path, node: Node) -> Key:
        for name in written.recordings:
            if not os.path.isfile(folder / f"{name}.json"):
                node.fail(f"{folder} has no recording {name}. Capture again.")
        parts = tuple((name, self._part(name, value, node)) for name, value in written.key.items())
        return Key(self._spec.name, _dtype_of(written), parts)

    def _key_spec(self, key: Key, written: CapturedKey, folder: Path) -> KeySpec:
        """The first recording is timed, and the winner is proven on all of them."""
        shapes = (
            {**written.key, **self._sizes_in(folder, name, written.key), RECORDING: name}
            for name in written.recordings
        )
        timed, *others = (Problem(shape, key.dtype, None) for shape in shapes)
        return KeySpec(key, timed, tuple(others), calls=written.calls or 1)

    def _part(self, name: str, value: Value, node: Node) -> Value | Bucket:
        if name not in self._bucket_rules:
            return value
        if type(value) is not int:
            node.fail(f"{name} is bucketed, and {value!r} is no whole number. Remove its bucket.")
        return bucket_of(name, value, self._bucket_rules[name], node.source)

    def _sizes_in(self, folder: Path, recording: str, names: Collection[str]) -> Shape:
        """Reads the bucketed sizes from a recording, since each of a key's recordings has its own."""
        if not (bucketed := [name for name in names if name in self._bucket_rules]):
            return {}
        try:
            arguments = json.loads((folder / f"{recording}.json").read_bytes())["arguments"]
            return {name: arguments[name] for name in bucketed if type(arguments.get(name)) is int}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            self.node.at("captured").fail(f"the recording {recording} in {folder} is damaged. Capture again.")

    def _read_dtypes(self) -> list[str]:
        return [_dtype_of(written) for written in self._captured.keys]

    def _read_rows(self) -> list[Row]:
        for field in _RECORDED:
            if getattr(self._fields, field) is not None:
                self.node.at(field).fail(f"`captured` stands in for `{field}`. Keep only one of them.")
        if self._fields.invariant:
            self.node.at("invariant").fail(
                "`invariant` needs inputs of any size, and recordings have only their own. Tune this kernel "
                "through a `call`, or use `same_bits`."
            )
        return []

    def _read_shape_names(self) -> Collection[str]:
        return dict.fromkeys(name for written in self._captured.keys for name in written.key)

    def _read_call(self) -> CodeRef:
        return self._code("kernel") or self.node.fail(
            "`captured` needs the `kernel` that was launched. Add it."
        )

    def _code(self, field: str) -> CodeRef | None:
        ref, script = super()._code(field), self._captured.script
        if ref and script and ref.where == (self.node.source.file.resolve().parent / script).resolve():
            return replace(ref, in_script=True)
        return ref


def _dtype_of(written: CapturedKey) -> str:
    """A program may launch with a dtype that nbxtune has no name for. That keeps its recorded spelling."""
    return dtype_name(written.dtype) or written.dtype
