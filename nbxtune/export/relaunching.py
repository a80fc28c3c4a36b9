"""What the formats share that have to run an entry's code again. They do so in a child process."""

from __future__ import annotations

import multiprocessing
import os
import re
import signal
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from nbxtune.campaign.load import load_key
from nbxtune.devices import discovery
from nbxtune.devices.discovery import DeviceChoice
from nbxtune.devices.targets import KNOWN_CARDS
from nbxtune.model.errors import CampaignError, NbxtuneError
from nbxtune.model.keys import Shape
from nbxtune.model.spec import KernelSpec, KeySpec
from nbxtune.model.trials import INTERPRETER
from nbxtune.store.entry import Entry
from nbxtune.store.store import Store


class NotExportableError(Exception):
    """Says why an entry cannot be written in a format."""


class Job(NamedTuple):
    entry: Entry
    spec: KernelSpec
    key_spec: KeySpec


def job_of(store: Store, entry: Entry) -> Job:
    file = store.campaign_file(entry)
    try:
        planned = file.is_file() and replanned(file, entry, entry.proof.shapes[0])
    except CampaignError as error:
        raise NotExportableError(f"its campaign has a mistake: {error}".rstrip(".")) from None
    if not planned:
        raise NotExportableError(f"its campaign, {file}, is gone or no longer describes it")
    return Job(entry, *planned)


def replanned(file: Path, entry: Entry, shape: Shape) -> tuple[KernelSpec, KeySpec] | None:
    return load_key(file, entry.key.kernel, entry.key, shape, rehearsal=entry.device == INTERPRETER)


def device_for(entry: Entry) -> DeviceChoice:
    """Returns the entry's device if it is here, and otherwise a stand-in on which nothing can be launched."""
    if entry.triton != discovery.triton_version():
        raise NotExportableError(f"it is for Triton {entry.triton}. Export it where that is installed")
    if entry.device == INTERPRETER:
        return discovery.choose("cpu")
    if entry.device == discovery.device_name():
        return discovery.choose("auto")
    for name, card in KNOWN_CARDS.items():
        if card.model in re.split("[ -]", entry.device):
            return DeviceChoice("offline", target=name)
    raise NotExportableError(f"it is for {entry.device}. Export it there")


def in_child_process(function: str, *arguments: Any, variables: Mapping[str, str]) -> Any:
    """Calls `module:function`. Users' code stays out of the main process, so that a crash can be reported."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(_call, function, arguments, variables).result()
        except BrokenProcessPool:
            raise NbxtuneError(
                "The process that ran the winners died, and nothing was written. "
                "`nbxtune certify` finds out why."
            ) from None


def interpreter_variable(entry: Entry) -> dict[str, str]:
    return {"TRITON_INTERPRET": str(int(entry.device == INTERPRETER))}


def _call(function: str, arguments: tuple[Any, ...], variables: Mapping[str, str]) -> Any:
    # Ctrl-C is for the parent to report.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Triton reads some variables as it is imported, which is why the function is passed by name.
    os.environ.update(variables)
    called: Callable[..., Any] = resolve_name(function)
    return called(*arguments)
