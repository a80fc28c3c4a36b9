"""Launches unedited kernels with their stored winners."""

from __future__ import annotations

import contextlib
import functools
import os
from pathlib import Path
from types import CodeType
from typing import Any

from nbxtune.core.errors import KeyNotCertified
from nbxtune.core.keys import Config, digest
from nbxtune.core.trials import INTERPRETER
from nbxtune.core.verdicts import Tag
from nbxtune.devices import discovery
from nbxtune.launch import intercept, stock_tuner, wrappers
from nbxtune.launch.dispatch import Dispatcher, FirstViable
from nbxtune.launch.fingerprint import caller_of
from nbxtune.launch.route import Route
from nbxtune.serving import lookup
from nbxtune.serving.api import OnMiss
from nbxtune.serving.notices import explained, say
from nbxtune.serving.tally import HITS, MISSES, new_counters
from nbxtune.store import settings
from nbxtune.store.entry import Entry
from nbxtune.store.store import Store
from nbxtune.workers.stored_winners import Miss, StoredWinners

_MOST_MISSES_SAID = 1000

_rules_are_for_good = False
_of_the_command: Server | None = None


def install_rules(*, for_good: bool) -> bool:
    global _rules_are_for_good
    _rules_are_for_good |= for_good
    return stock_tuner.install(_referee)


def _referee(*tuning: Any) -> stock_tuner.Referee:
    # It needs torch, which the program may be in the middle of importing when serving starts.
    from nbxtune.serving.referee import Referee

    return Referee(*tuning)


class Server:
    """In force from when it is made until `close`."""

    def __init__(self, on_miss: OnMiss, shared_folder: Path | None = None) -> None:
        """Under `nbxtune run`, all of a program's processes count and note their misses in one folder."""
        global _of_the_command
        if shared_folder:
            _of_the_command = self
        elif _of_the_command:
            # A program's own `serve()` is still counted, and cannot undo `--strict`.
            shared_folder = _of_the_command._folder
            on_miss = "error" if _of_the_command._on_miss == "error" else on_miss
        self._on_miss: OnMiss = on_miss
        self._folder: Path | None = shared_folder
        self._winners: dict[tuple[object, ...], StoredWinners] = {}
        self._said: set[str] = set()
        self._counts: list[int] | memoryview | None = None
        if shared_folder:
            os.register_at_fork(after_in_child=functools.partial(setattr, self, "_counts", None))
        self._outer = intercept.handler
        self._brought_rules = (
            on_miss == "tune" and not stock_tuner.is_installed() and install_rules(for_good=False)
        )
        intercept.install()
        intercept.handler = self._handler = Dispatcher(self._decide, _epoch).handle

    def close(self) -> None:
        if intercept.handler is not self._handler:
            return
        intercept.handler = self._outer
        if self._outer is None:
            intercept.uninstall()
        if self._brought_rules and not _rules_are_for_good:
            stock_tuner.uninstall()

    def _decide(self, kernel: Any, code: CodeType, args: Any, kwargs: dict[str, Any]) -> intercept.Handler:
        device = INTERPRETER if wrappers.is_interpreted(kernel) else discovery.device_name()
        found = self._winners_for(device).find(kernel, code, args, kwargs)
        if isinstance(found, Miss):
            otherwise = self._tune if self._on_miss == "tune" else FirstViable(kernel, args, kwargs)
            launcher = (wrappers.python_function(kernel).__name__, caller_of(code))
            return functools.partial(self._miss, found, device, launcher, otherwise)
        if wrappers.takes_as_keywords(kernel, args, found.config):
            return functools.partial(self._plain_hit, found.config)
        route = Route(found.config)
        if tuner := wrappers.autotuner(kernel):
            reached = wrappers.at_autotuner(kernel, args, kwargs)
            route.choose = wrappers.always(wrappers.own_config_for(tuner, args, reached, found.config))
        return functools.partial(self._hit, route)

    def _winners_for(self, device: str) -> StoredWinners:
        root = settings.directory()
        if (place := (root, device, _epoch())) not in self._winners:
            self._winners = {known: each for known, each in self._winners.items() if known[2] == place[2]}
            strict = self._on_miss == "error"
            self._winners[place] = StoredWinners(
                root, device, discovery.triton_version(), certified_only=strict
            )
        return self._winners[place]

    def _hit(self, route: Route, stock: Any, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        (self._counts or self._start_counting())[HITS] += 1
        return route(stock, kernel, args, kwargs)

    def _plain_hit(self, config: Config, stock: Any, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """What a route would do, in a third of its time."""
        (self._counts or self._start_counting())[HITS] += 1
        kwargs.update(config)
        return stock(kernel, *args, **kwargs)

    def _miss(
        self,
        miss: Miss,
        device: str,
        launcher: tuple[object, ...],
        otherwise: intercept.Handler,
        *launch: Any,
    ) -> Any:
        counts = self._counts or self._start_counting()
        if any(_is_for_lookup(entry, launcher) for entry in list(lookup.last_answers.values())):
            counts[HITS] += 1
            return otherwise(*launch)
        counts[MISSES] += 1
        if self._on_miss == "error" or self._is_news(miss):
            text = explained(miss.text, miss.kernel, {"dtype": miss.dtype, **miss.shape}, device)
            if self._on_miss == "error":
                raise KeyNotCertified(f"{Tag.MISS.label} {text}")
            is_last = len(self._said) == _MOST_MISSES_SAID
            say(Tag.MISS, f"{text} Further misses are only counted." if is_last else text)
        return otherwise(*launch)

    def _is_news(self, miss: Miss) -> bool:
        if miss.key in self._said or len(self._said) >= _MOST_MISSES_SAID:
            return False
        self._said.add(miss.key)
        try:
            if self._folder:
                (self._folder / f"{digest(miss.key)}.said").touch(exist_ok=False)
        except OSError as error:
            return not isinstance(error, FileExistsError)
        return True

    def _start_counting(self) -> list[int] | memoryview:
        self._counts = [0, 0]
        # A daemon may outlive the command, and so its folder.
        with contextlib.suppress(OSError):
            if self._folder:
                self._counts = new_counters(self._folder, 2)[1]
        return self._counts

    @staticmethod
    def _tune(stock: Any, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return intercept.under(intercept.pass_on, stock, kernel, args, kwargs)


def _epoch() -> int:
    return Store.writes + settings.changes


def _is_for_lookup(entry: Entry | None, launcher: tuple[object, ...]) -> bool:
    """Whether the host code has just been given its config by `lookup`, which is how such entries serve."""
    covers = entry.proof.covers if entry else None
    return bool(covers and covers.lookup_only and any((f.kernel, f.caller) == launcher for f in covers.forms))
