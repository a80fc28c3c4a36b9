"""Picks the entries that can be stated in nbxtensor's format, and writes their files."""

from __future__ import annotations

import importlib.util
import json
import multiprocessing
import os
import signal
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nbxtune.campaign.load import load_key
from nbxtune.core.errors import NbxtuneError, UsageError
from nbxtune.core.plan import KernelPlan, KeyPlan
from nbxtune.core.trials import INTERPRETER
from nbxtune.devices import discovery
from nbxtune.report.destination import deliver
from nbxtune.store.entry import Entry
from nbxtune.store.store import Store

AUTHOR = "nbxtune"

Job = tuple[Entry, KernelPlan, KeyPlan]


class UnstatableError(Exception):
    """Says why an entry cannot be stated truthfully."""


@dataclass
class Export:
    documents: dict[Path, dict[str, Any]] = field(default_factory=dict)
    refused: list[tuple[Entry, str]] = field(default_factory=list)


def export(store: Store, entries: Sequence[Entry], root: Path, version: str) -> Export:
    jobs: list[Job] = []
    refused: list[tuple[Entry, str]] = []
    for entry in entries:
        try:
            jobs.append(_job(store, entry))
        except UnstatableError as error:
            refused.append((entry, str(error)))
    done = _relaunch_apart(jobs, root, version) if jobs else Export()
    for file in done.documents:
        require_ours(file)
    for file, document in done.documents.items():
        deliver(json.dumps(document, indent=1) + "\n", file)
    return Export(done.documents, [*refused, *done.refused])


def _job(store: Store, entry: Entry) -> Job:
    if entry.status != "certified" or entry.proof.against != "reference":
        raise UnstatableError("it is not certified against an fp64 reference")
    if importlib.util.find_spec("neurobrix") is None:
        raise UnstatableError(
            "the format is only for neurobrix's own kernels, and neurobrix is not installed"
        )
    if (entry.device, entry.triton) != (discovery.device_name(), discovery.triton_version()):
        raise UnstatableError(
            f"its proof has to be made anew, on {entry.device} with Triton {entry.triton}. Export it there"
        )
    file = store.campaign_file(entry)
    planned = file.is_file() and load_key(
        file, entry.key.kernel, entry.key, entry.proof.shapes[0], rehearsal=entry.device == INTERPRETER
    )
    if not planned:
        raise UnstatableError(f"its campaign, {file}, is gone or no longer describes it")
    if planned[0].captured:
        raise UnstatableError("it is of a captured launch. Give its kernel a `call` and `inputs`")
    return entry, *planned


def _relaunch_apart(jobs: list[Job], root: Path, version: str) -> Export:
    """In a process of its own, as all users' code is run."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_relaunch, jobs, root, version).result()
        except BrokenProcessPool:
            raise NbxtuneError(
                "The process that ran the winners died, and nothing was written. "
                "`nbxtune certify` finds out why."
            ) from None


def _relaunch(jobs: list[Job], root: Path, version: str) -> Export:
    # Ctrl-C is for the parent to report.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    if jobs[0][0].device == INTERPRETER:
        os.environ["TRITON_INTERPRET"] = "1"
    from nbxtune.nbxtensor.documents import compile_documents

    return compile_documents(jobs, root, f"{AUTHOR} {version}")


def require_ours(file: Path) -> None:
    if not file.exists():
        return
    try:
        entries = json.loads(file.read_bytes())["entries"].values()
        is_ours = all(
            e["proof"]["engine_version"].startswith(AUTHOR) and "variants" not in e for e in entries
        )
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        is_ours = False
    if not is_ours:
        raise UsageError(
            f"Nothing was written, since {file} holds proofs that are not nbxtune's. "
            "Name another folder with --out."
        )
