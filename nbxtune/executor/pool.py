"""A pool of worker processes that takes calls in order of priority."""

from __future__ import annotations

import asyncio
import functools
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nbxtune.executor.interface import Node, NoWorkersError, Worker, WorkerContext

# Triton's compiler leaks a little with each binary, so a worker is replaced after this many calls.
_CALLS_PER_WORKER = 250


@dataclass(eq=False)
class Job:
    function: Callable[[Any], Any]
    """The function to run. It is called with the worker's state."""
    result: asyncio.Future[Any] = field(default_factory=asyncio.Future)
    """What the function returned, or the exception that ended the call."""
    started_at: float | None = None


class ProcessPool:
    def __init__(self, node: Node, size: int, make_state: Callable[[WorkerContext], Any]) -> None:
        self.size = size
        self.unfinished = 0
        self._spawn = functools.partial(node.spawn, make_state)
        self._queue: asyncio.PriorityQueue[tuple[tuple[float, ...], int, Job]] = asyncio.PriorityQueue()
        self._arrivals = itertools.count()

    def submit(self, function: Callable[[Any], Any], priority: tuple[float, ...]) -> Job:
        """Queues a call. Calls with a lower `priority` run first."""
        self.unfinished += 1
        self.hurry(job := Job(function), priority)
        return job

    def hurry(self, job: Job, priority: tuple[float, ...]) -> None:
        """Moves a waiting job up to this priority. A later priority than its own has no effect."""
        if job.started_at is None:
            self._queue.put_nowait((priority, next(self._arrivals), job))

    async def run(self) -> None:
        """Works through the jobs until it is cancelled."""
        await asyncio.gather(*(self._keep_one_worker() for _ in range(self.size)))

    async def _keep_one_worker(self) -> None:
        while True:
            try:
                worker = await self._spawn()
                await self._use(worker)
                await worker.end()
            except (NoWorkersError, OSError) as error:
                self._finish(await self._next_job(), error)

    async def _use(self, worker: Worker[Any]) -> None:
        for _ in range(_CALLS_PER_WORKER):
            job = await self._next_job()
            try:
                self._finish(job, await worker.call(job.function))
            except Exception as error:
                return self._finish(job, error)
        return None

    async def _next_job(self) -> Job:
        while (job := (await self._queue.get())[2]).started_at is not None:
            pass
        job.started_at = time.monotonic()
        return job

    def _finish(self, job: Job, result: object) -> None:
        self.unfinished -= 1
        job.result.set_result(result)
