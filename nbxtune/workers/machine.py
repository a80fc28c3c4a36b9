"""What a rig and a compile pool need from the machine that their workers run on, here or in a cluster."""

from __future__ import annotations

import math
import threading
from typing import Any, Literal, Protocol, TypeAlias

from nbxtune.devices.discovery import DeviceChoice

Role: TypeAlias = Literal["device", "compile", "census"]


class Link(Protocol):
    """The line to one worker."""

    def send(self, message: object) -> None: ...

    def receive(self, give_up_at: float = math.inf) -> Any:
        """Raises WorkerLostError once the worker is gone, and NoWorkersError once its machine is."""

    def end(self) -> int | None: ...


class Machine(Protocol):
    name: str
    """Empty for the machine that the command runs on."""
    choice: DeviceChoice
    halt: threading.Event

    def spawn(self, role: Role, argument: object) -> Link: ...

    def await_start(self) -> int:
        """Comes before all else. Returns how many workers its cores and memory can carry."""
