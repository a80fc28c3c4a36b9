"""The commands as functions. Each imports what it needs when called, so that `import nbxtune` stays light."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from nbxtune.core.errors import UsageError
from nbxtune.core.events import Listener, RunResult
from nbxtune.core.keys import Config
from nbxtune.core.units import parse_duration_s, parse_share
from nbxtune.devices import discovery
from nbxtune.store.settings import PathLike, absolute

if TYPE_CHECKING:
    from nbxtune.core.forecast import Forecast
    from nbxtune.runner.sites import Site
    from nbxtune.workers.nursery import Nursery

Paths = PathLike | Iterable[PathLike]


def sweep(
    *campaigns: Paths,
    store: PathLike | None = None,
    out: PathLike | None = None,
    device: str = "auto",
    only: str | Iterable[str] = (),
    keep_going: bool = False,
    fresh: bool = False,
    budget: str | float | None = None,
    jobs: int | None = None,
    shard: str | tuple[int, int] | None = None,
    ray: bool | str | None = None,
    search: str | None = None,
    config: str | Config | None = None,
    replay: PathLike | None = None,
    seed: int | None = None,
    verbose: bool = False,
    console: TextIO | None = None,
) -> RunResult:
    """Tunes every key of the campaigns that has no current entry, as `nbxtune sweep` does.

    A bad argument, campaign or store raises `NbxtuneError`. All else shows in the result's `exit_code`.
    The tagged lines go to `console`, or else to standard output.
    `shard` is "2/4" or (2, 4). `ray` is a cluster's address, or True for a cluster on this machine.
    """
    began = time.monotonic()
    if not (files := _files(campaigns)) and replay is None:
        raise UsageError("Name a campaign to sweep, as in: nbxtune sweep campaigns/sr.yaml")
    if search not in (None, "exhaustive", "guided"):
        raise UsageError(f"Unknown search {search!r}. Use exhaustive or guided.")
    budget_s = None if budget is None else _read("--budget", parse_duration_s, budget)
    if replay is not None and _address(ray):
        raise UsageError("--replay starts no workers, so it cannot run on Ray. Leave out --ray.")
    with contextlib.ExitStack() as stack:
        site = None if replay is not None else stack.enter_context(_site(device, _address(ray)))
        from nbxtune.runner import selection
        from nbxtune.runner import sweep as runner

        options = runner.SweepOptions(
            **_shared(store, out, only, seed, shard, ray),
            device=device,
            keep_going=keep_going,
            jobs=jobs,
            began=began,
            fresh=fresh,
            budget_s=budget_s,
            search="guided" if search == "guided" else "exhaustive" if search else None,
            config=selection.read_config(config) if isinstance(config, str) else config,
            replay=None if replay is None else Path(replay),
        )
        return runner.sweep(files, options, site, stack.enter_context(_console(console, verbose)))


def certify(
    *campaigns: Paths,
    store: PathLike | None = None,
    out: PathLike | None = None,
    device: str = "auto",
    only: str | Iterable[str] = (),
    keep_going: bool = False,
    max_slowdown: str | float = "10%",
    jobs: int | None = None,
    shard: str | tuple[int, int] | None = None,
    ray: bool | str | None = None,
    seed: int | None = None,
    verbose: bool = False,
    console: TextIO | None = None,
) -> RunResult:
    """Proves and times this device's entries again, as `nbxtune certify` does. It reports as `sweep` does."""
    began = time.monotonic()
    share = _read("--max-slowdown", parse_share, max_slowdown)
    with _site(device, _address(ray)) as site, _console(console, verbose) as listener:
        from nbxtune.runner import certify as runner

        options = runner.CertifyOptions(
            **_shared(store, out, only, seed, shard, ray),
            device=device,
            keep_going=keep_going,
            jobs=jobs,
            began=began,
            max_slowdown=share,
        )
        return runner.certify(_files(campaigns), options, site, listener)


def plan(campaigns: Paths, *, target: str | None, only: Iterable[str], jobs: int | None) -> Forecast:
    from nbxtune.devices import targets

    name = targets.known_name(target) if target else targets.USUAL_CARD
    with _workers(discovery.DeviceChoice("offline", target=name)) as nursery:
        from nbxtune.runner import planning

        return planning.forecast(_files([campaigns]), tuple(only), nursery, jobs=jobs, compiling=bool(target))


def _address(ray: bool | str | None) -> str | None:
    return "local" if ray is True else None if ray is None or ray is False else str(ray).strip() or "local"


@contextlib.contextmanager
def _site(device: str, ray_address: str | None) -> Iterator[Site]:
    if ray_address:
        from nbxtune.runner.cluster.site import Cluster

        with contextlib.closing(Cluster(ray_address, device)) as cluster:
            yield cluster
    else:
        with _workers(discovery.choose(device)) as nursery:
            from nbxtune.runner.sites import ThisMachine

            yield ThisMachine(nursery)


@contextlib.contextmanager
def _workers(choice: discovery.DeviceChoice) -> Iterator[Nursery]:
    from nbxtune.workers.nursery import Nursery

    with contextlib.closing(Nursery(choice)) as nursery:
        yield nursery


@contextlib.contextmanager
def _console(stream: TextIO | None, verbose: bool) -> Iterator[Listener]:
    from nbxtune.report.console import RunConsole

    with contextlib.closing(RunConsole(stream or sys.stdout, verbose=verbose)) as console:
        yield console


def _files(campaigns: Iterable[Paths]) -> list[Path]:
    groups = ([group] if isinstance(group, str | os.PathLike) else group for group in campaigns)
    return [Path(os.path.expanduser(file)) for group in groups for file in group]


def _shared(
    store: PathLike | None,
    out: PathLike | None,
    only: str | Iterable[str],
    seed: int | None,
    shard: object,
    ray: bool | str | None,
) -> dict[str, Any]:
    from nbxtune.runner.shards import Shard

    return {
        "shard": None if shard is None else Shard.read(shard),
        "ray": _address(ray),
        "store": None if store is None else absolute(store),
        "out": None if out is None else Path(os.path.expanduser(out)),
        "only": (only,) if isinstance(only, str) else tuple(only),
        **({} if seed is None else {"seed": seed}),
    }


def _read(flag: str, parse: Any, written: object) -> float:
    try:
        return float(parse(written))
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None
