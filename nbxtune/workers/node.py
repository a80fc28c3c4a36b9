"""Hosts one cluster node's workers for a driver elsewhere, which speaks to them as it does to its own."""

from __future__ import annotations

import contextlib
import itertools
import os
import pickle
import tempfile
import time
from pathlib import Path
from typing import Any

from nbxtune.core.errors import CampaignError, UsageError
from nbxtune.core.trials import DeviceInfo
from nbxtune.devices import discovery
from nbxtune.workers.machine import Role
from nbxtune.workers.messages import Done, Failed
from nbxtune.workers.nursery import Halted, NoWorkersError, Nursery, Worker, WorkerLostError

# Both this package and the driver's files, each under its whole path there, are unpacked side by side.
MIRROR_NAME = "driver-files"
_MIRROR = Path(__file__).parents[2] / MIRROR_NAME

# Answers travel together, but a fault among them must not wait long to be heard.
_GATHERING_S = 0.25
_LOG_BYTES = 2**22
_ENDING = "the run is ending"


def mirrored(path: str) -> Path:
    """Where one of the driver's files is on this node."""
    return _MIRROR / path.lstrip("/")


class NodeHost:
    """Failures are returned, not raised, so that they reach the driver as they are."""

    def __init__(self) -> None:
        self._workers: dict[int, tuple[Role, Worker]] = {}
        self._numbers = itertools.count()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115

    def start(self, device: str, folder: str) -> tuple[discovery.DeviceChoice, int] | NoWorkersError:
        """Returns what it will run on, and how many workers it can carry."""
        try:
            choice = discovery.choose(device)
        except UsageError:
            return NoWorkersError("Ray counts a GPU there, but none is visible.")
        mirrored(folder).mkdir(parents=True, exist_ok=True)
        os.chdir(mirrored(folder))
        self._nursery = Nursery(choice)
        # It has no name, so nothing is left behind however this process ends.
        self._nursery.log = Path(f"/proc/self/fd/{self._log.fileno()}")
        return choice, self._nursery.await_start()

    def spawn(self, role: Role, argument: object) -> int | NoWorkersError:
        number = next(self._numbers)
        try:
            self._workers[number] = role, self._nursery.spawn(role, argument)
        except (NoWorkersError, OSError, Halted) as error:
            return NoWorkersError(str(error) or _ENDING)
        return number

    def exchange(self, number: int, message: bytes | None, patience_s: float) -> list[Any]:
        """Passes on the message, if there is one, and returns one or more of the worker's answers."""
        role, worker = self._workers[number]
        began = time.monotonic()
        answers: list[Any] = []
        try:
            if message is not None:
                worker.send(pickle.loads(message))
            while not answers or (_has_more(role, answers[-1]) and time.monotonic() < began + _GATHERING_S):
                answers.append(_in_the_drivers_terms(worker.receive(began + patience_s)))
        except (WorkerLostError, NoWorkersError) as error:
            del self._workers[number]
            answers.append(error)
        except Halted:
            answers.append(NoWorkersError(_ENDING))
        return answers

    def end(self, number: int) -> int | None:
        with contextlib.suppress(KeyError, NoWorkersError, Halted):
            return self._workers.pop(number)[1].end()
        return None

    def close(self) -> bytes:
        """Returns the end of what the workers printed."""
        self._nursery.close()
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_BYTES))
        return self._log.read()


def _has_more(role: Role, answer: object) -> bool:
    return role == "device" and not isinstance(answer, Done | Failed | CampaignError | DeviceInfo)


def _in_the_drivers_terms(answer: object) -> object:
    if isinstance(answer, CampaignError):
        return CampaignError(str(answer).replace(str(_MIRROR.resolve()), "").replace(str(_MIRROR), ""))
    return answer
