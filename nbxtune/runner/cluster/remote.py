"""A node as a machine: its rigs and its compile pool run in the driver, and only the workers are there."""

from __future__ import annotations

import concurrent.futures
import math
import threading
import time
from collections import deque
from typing import Any

from nbxtune.core.errors import CampaignError
from nbxtune.devices.discovery import DeviceChoice
from nbxtune.runner.cluster.shipment import Shipment
from nbxtune.workers.machine import Role
from nbxtune.workers.nursery import Halted, NoWorkersError, WorkerLostError

_POLL_S = 0.2
# For Ray to schedule the actor and unpack the shipment.
_STARTING_S = 120.0


class Node:
    choice: DeviceChoice

    def __init__(
        self, name: str, actor: Any, greeting: Any, cores: int, shipment: Shipment, halt: threading.Event
    ) -> None:
        self.name, self.halt, self.actor, self.shipment = name, halt, actor, shipment
        self._greeting, self._cores = greeting, cores
        self._give_up_at = time.monotonic() + _STARTING_S
        self.has_started = False

    def await_start(self) -> int:
        self.choice, jobs = self.outcome(self._greeting, self._give_up_at)
        self.has_started = True
        return max(1, min(int(jobs), self._cores))

    def spawn(self, role: Role, argument: object) -> _RemoteWorker:
        return _RemoteWorker(self, self.outcome(self.actor.spawn.remote(role, argument)))

    def outcome(self, call: Any, give_up_at: float = math.inf) -> Any:
        future = call.future()
        while not self.halt.is_set():
            if concurrent.futures.wait([future], _POLL_S).done:
                if error := future.exception():
                    raise NoWorkersError(self._loss(error))
                if isinstance(answer := future.result(), NoWorkersError):
                    raise answer
                return answer
            if time.monotonic() > give_up_at:
                raise NoWorkersError("Ray did not start it in time. Does another job hold its cores or GPUs?")
        raise Halted

    def _loss(self, error: BaseException) -> str:
        if self.has_started:
            return f"The node was lost ({type(error).__name__})."
        last_words = str(error).strip().rpartition("\n")[2].rstrip(".")
        return f"It could not start: {last_words}. Are nbxtune's dependencies installed there?"


class _RemoteWorker:
    def __init__(self, node: Node, number: int) -> None:
        self._node, self._number = node, number
        self._unsent: bytes | None = None
        self._answers: deque[Any] = deque()

    def send(self, message: object) -> None:
        # It goes with the `receive` that follows, which saves a round trip.
        self._unsent = self._node.shipment.dumps(message)

    def receive(self, give_up_at: float = math.inf) -> Any:
        node = self._node
        if not self._answers:
            message, self._unsent = self._unsent, None
            # The two machines' clocks have nothing in common.
            call = node.actor.exchange.remote(self._number, message, give_up_at - time.monotonic())
            self._answers += node.outcome(call)
        answer = self._answers.popleft()
        if isinstance(answer, WorkerLostError | NoWorkersError):
            raise answer
        return (
            CampaignError(f"{answer} (This was on {node.name}.)")
            if isinstance(answer, CampaignError)
            else answer
        )

    def end(self) -> int | None:
        code: int | None = self._node.outcome(self._node.actor.end.remote(self._number))
        return code
