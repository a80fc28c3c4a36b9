"""Reads a run back from its directory, however the run ended."""

from __future__ import annotations

import contextlib
import json
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nbxtune.core.errors import StoreError, UsageError
from nbxtune.core.events import CandidateResult, KeyFinished, KeyResult, Outcome
from nbxtune.core.records import from_data
from nbxtune.core.text import count
from nbxtune.core.verdicts import Tag, Verdict
from nbxtune.store.entry import Entry
from nbxtune.store.store import Store

_JOURNAL = "journal.jsonl"
_FORMAT = 1
_RUN_NAME = re.compile(r"(\d{4})(\d\d)(\d\d)-(\d\d)(\d\d)\d\d-([a-z]+)-")
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, RecursionError)


@dataclass(frozen=True)
class KeyRecord:
    result: KeyResult
    device: str
    triton: str
    candidates: tuple[CandidateResult, ...] = ()
    seconds: dict[str, float] = field(default_factory=dict)
    compile_s: float = 0.0
    entry: Entry | None = None
    """The store's, if it holds this winner."""


@dataclass
class RunRecord:
    name: str
    command: str = "run"
    began: str = ""
    devices: list[tuple[str, str]] = field(default_factory=list)
    """Each kind of card, with its Triton."""
    remark: str = ""
    keys: list[KeyRecord] = field(default_factory=list)
    notices: list[tuple[Tag | None, str]] = field(default_factory=list)
    startup_s: float = 0.0
    seconds: float = 0.0
    exit_code: int | None = None
    """None if the journal has no end."""
    store: str | None = None
    unreadable_entries: int = 0
    damaged_lines: int = 0

    @property
    def troubles(self) -> list[str]:
        """What went wrong with the run as a whole."""
        found = [text for tag, text in self.notices if tag == Tag.FAULT]
        if self.exit_code is None:
            found.append(
                "The journal has no end: the run was stopped, or is still going. "
                "Only the keys that it had finished are shown."
            )
        if self.exit_code == 130:
            found.append("The run was interrupted. The same command resumes it.")
        if self.damaged_lines:
            found.append(f"{count(self.damaged_lines, 'line')} of the journal could not be read.")
        if self.unreadable_entries:
            number = count(self.unreadable_entries, "entry", "entries")
            found.append(f"{number} could not be read. `nbxtune show-store` says why.")
        return found


def find_journal(place: Path) -> Path:
    """`place` is a journal, a run's directory, or a folder of runs, of which the latest is meant."""
    if os.path.isfile(place):
        return place.with_name(_JOURNAL) if place.name == "results.json" else place
    if os.path.isfile(place / _JOURNAL):
        return place / _JOURNAL
    if journals := list(place.glob(f"*/{_JOURNAL}")) if os.path.isdir(place) else []:
        return max(journals, key=_recency)
    raise UsageError(
        f"There is no run in {place}. Run `nbxtune sweep CAMPAIGN` first, "
        "or name the folder given to its --out."
    )


def _recency(journal: Path) -> tuple[str, int]:
    # A copy or a checkout changes files' times, so the name counts first.
    named = _RUN_NAME.match(journal.parent.name)
    return named[0][:15] if named else "", journal.stat().st_mtime_ns


def read_run(journal: Path) -> RunRecord:
    run = RunRecord(journal.resolve().parent.name)
    if named := _RUN_NAME.match(run.name):
        run.began, run.command = "{}-{}-{} {}:{}".format(*named.groups()), named[6]
    whole_lines = events = 0
    try:
        with open(journal, "rb") as lines:
            for line in filter(bytes.strip, lines):
                whole_lines += line.endswith(b"\n") or not line.startswith(b'{"')
                try:
                    _take(run, json.loads(line), journal)
                    events += 1
                except _DAMAGE:
                    run.damaged_lines += 1
    except OSError as error:
        raise UsageError(f"Cannot read {journal}: {error.strerror}. Name a run's directory.") from None
    if whole_lines and not events:
        raise UsageError(f"{journal} is not a run's journal. Name a run's directory.")
    run.keys += _never_begun(run, journal.with_name("results.json"))
    run.keys.sort(key=lambda record: (record.device, record.triton, record.result.key.order))
    return run


def with_proofs(run: RunRecord, store: Store) -> RunRecord:
    """The journal does not repeat the proofs, so they are the store's."""

    def proven(record: KeyRecord) -> KeyRecord:
        with contextlib.suppress(StoreError):
            entry = store.read(record.device, record.triton, record.result.key)
            if entry and entry.config == record.result.config:
                return replace(record, entry=entry)
        return record

    return replace(run, keys=[proven(record) for record in run.keys])


def _take(run: RunRecord, event: dict[str, Any], journal: Path) -> None:
    kind, at = event["event"], from_data(float, event["at"])
    if event["format"] > _FORMAT:
        raise UsageError(f"{journal} was written by a newer nbxtune. Upgrade nbxtune to report it.")
    run.seconds = max(run.seconds, at)
    if kind == "RunStarted":
        device, triton, run.remark = from_data(list[str], [event["device"], event["triton"], event["remark"]])
        run.devices.append((device, triton))
        run.startup_s = run.startup_s or at
    elif kind == "Notice":
        run.notices.append((event["tag"] and Tag(event["tag"]), from_data(str, event["text"])))
    elif kind == "KeyFinished":
        run.keys.append(_key_record(run, event))
    elif kind == "RunFinished":
        run.exit_code, run.unreadable_entries = from_data(
            list[int], [event["exit_code"], event["unreadable_entries"]]
        )
        run.command = from_data(str, event["command"])
        run.store = event["store"] and from_data(str, event["store"])


def _key_record(run: RunRecord, event: dict[str, Any]) -> KeyRecord:
    result = event["result"]
    result["outcome"] = Outcome(result["outcome"])
    for candidate in event.get("candidates", ()):
        for judged in filter(None, (candidate, candidate["exclusion"])):
            judged["verdict"] = Verdict(judged["verdict"])
    finished = from_data(KeyFinished, event)
    device, triton = run.devices[0] if run.devices else ("", "")
    return KeyRecord(
        finished.result,
        from_data(str, result.get("device") or device),
        from_data(str, result.get("triton") or triton),
        finished.candidates,
        finished.seconds,
        from_data(float, event.get("compile_s") or 0.0),
    )


def _never_begun(run: RunRecord, results: Path) -> list[KeyRecord]:
    """Keys that the run did not reach are in its results, and not in its journal."""
    seen = {(record.device, record.triton, record.result.key) for record in run.keys}
    try:
        rows = json.loads(results.read_bytes())["keys"] if run.exit_code is not None else []
        records = [_key_record(run, {"result": row}) for row in rows]
    except (OSError, *_DAMAGE):
        return []
    return [record for record in records if (record.device, record.triton, record.result.key) not in seen]
