"""Opens the devices of one machine: a worker for each card, and one compile pool for them all."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, field

from nbxtune.core.errors import UsageError
from nbxtune.core.text import count
from nbxtune.workers.machine import Link, Machine
from nbxtune.workers.nursery import NoWorkersError, WorkerLostError
from nbxtune.workers.pool import CompilePool, Shelf
from nbxtune.workers.rig import Rig, WorkerRig

_CENSUS_PATIENCE_S = 120.0


@dataclass(frozen=True, eq=False)
class Station:
    """Where a key runs."""

    rig: Rig
    shelf: Shelf | None = None
    """None where nothing is compiled."""
    place: str = ""
    """Its card. The interpreter's workers on one machine share a place, since they fail alike."""
    machine: str = ""


@dataclass
class Opening:
    stations: list[Station] = field(default_factory=list)
    unusable: dict[str, NoWorkersError] = field(default_factory=dict)
    """By place."""


def open_stations(machine: Machine, jobs: int | None, keys: int, pools: list[CompilePool]) -> Opening:
    """Adds the machine's pool to `pools` as soon as it runs, for the caller to close whatever happens."""
    opening, pool = Opening(), None
    try:
        usual_jobs = machine.await_start()
        jobs = jobs or usual_jobs
        if machine.choice.kind == "interpreter":
            # It compiles nothing and its times mean nothing, so every core can take a key.
            rigs = [(machine.name or "cpu", WorkerRig(machine)) for _ in range(max(1, min(jobs, keys)))]
        else:
            pool = CompilePool(machine, jobs)
            pools.append(pool)
            rigs = _start_cards(machine, pool)
    except NoWorkersError as error:
        return Opening(unusable={machine.name: error})
    for place, rig in rigs:
        try:
            rig.await_device()
        except NoWorkersError as error:
            opening.unusable[place] = error
        else:
            shelf = pool.shelf(rig.info.target) if pool and rig.info.target else None
            opening.stations.append(Station(rig, shelf, place, machine.name))
    opening.stations = [station for station in opening.stations if station.place not in opening.unusable]
    return opening


def _start_cards(machine: Machine, pool: CompilePool) -> list[tuple[str, WorkerRig]]:
    """The first card opens while the others are counted, so that a lone card never waits for the count."""
    asked = machine.choice.cards
    rigs = [WorkerRig(machine, asked[0] if asked else 0)]
    census = None if asked == (0,) else machine.spawn("census", None)
    pool.start()
    # A count of none is a broken driver, of which the first card's worker gives the better account.
    visible = _count(census) if census else 0
    if visible and (missing := [index for index in asked if index >= visible]):
        known = "cuda:0" if visible == 1 else f"cuda:0 to cuda:{visible - 1}"
        raise UsageError(
            f"--device: there is no card cuda:{missing[0]}. This machine shows {count(visible, 'card')}: "
            f"{known}. Name one of those, or check CUDA_VISIBLE_DEVICES."
        )
    indices = asked or range(max(1, visible))
    rigs += [WorkerRig(machine, index) for index in indices[1:]]
    return [(f"{machine.name} cuda:{index}".lstrip(), rig) for index, rig in zip(indices, rigs, strict=True)]


def _count(census: Link) -> int:
    with contextlib.suppress(WorkerLostError):
        visible: int = census.receive(time.monotonic() + _CENSUS_PATIENCE_S)
        census.end()
        return visible
    return 0
