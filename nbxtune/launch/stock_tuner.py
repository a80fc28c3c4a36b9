"""Gives a referee a say in each trial of Triton's own autotuner."""

from __future__ import annotations

import contextlib
import copy
import weakref
from collections.abc import Callable
from typing import Any, Protocol

from triton.runtime.autotuner import Autotuner

from nbxtune.launch import wrappers

_WRAPPED = ("_bench", "check_disk_cache")


class Referee(Protocol):
    """Of one tuning: one kernel at one key."""

    @property
    def is_over(self) -> bool: ...

    @property
    def may_be_kept(self) -> bool: ...

    def time(self, config: Any, launch: Callable[[], None], bench: Callable[[], Any]) -> Any:
        """Returns what `bench` does, or infinite times. It is called once for each config, in order."""


class _NotToBeKeptError(Exception):
    pass


_tunings: weakref.WeakKeyDictionary[Any, tuple[object, Referee]] = weakref.WeakKeyDictionary()


def is_installed() -> bool:
    return hasattr(Autotuner._bench, "stock")


def install(appoint: Callable[[Any, dict[str, Any], list[Any]], Referee]) -> bool:
    """`appoint` gets the tuner, the launch's arguments by name, and the configs that will be tried."""
    if not all(hasattr(Autotuner, name) for name in _WRAPPED):
        return False
    if is_installed():
        return True
    stock_bench, stock_check = Autotuner._bench, Autotuner.check_disk_cache

    def bench(tuner: Any, *args: Any, config: Any, **meta: Any) -> Any:
        # Each launch gives the tuner a new `nargs`.
        if tuner not in _tunings or _tunings[tuner][0] is not tuner.nargs:
            configs = wrappers.pruned_configs(tuner, args, meta)
            _tunings[tuner] = tuner.nargs, appoint(tuner, wrappers.by_name(tuner, args, meta), configs)
        referee = _tunings[tuner][1]
        # The trial runs on a copy, whose benchmark is the referee's. Hooks keep to the real tuner.
        stand_in = copy.copy(tuner)
        stand_in.do_bench = lambda launch, quantiles: referee.time(
            config, launch, lambda: tuner.do_bench(launch, quantiles=quantiles)
        )
        try:
            return stock_bench(stand_in, *args, config=config, **meta)
        finally:
            if referee.is_over:
                # So that the arguments can be freed.
                _tunings[tuner] = None, referee

    def check_disk_cache(tuner: Any, key: Any, configs: Any, benchmark: Callable[[], None]) -> Any:
        def judged() -> None:
            benchmark()
            if tuner in _tunings and not _tunings[tuner][1].may_be_kept:
                raise _NotToBeKeptError

        with contextlib.suppress(_NotToBeKeptError):
            return stock_check(tuner, key, configs, judged)
        return False

    for name, wrapper in zip(_WRAPPED, (bench, check_disk_cache), strict=True):
        vars(wrapper)["stock"] = getattr(Autotuner, name)
        setattr(Autotuner, name, wrapper)
    return True


def uninstall() -> None:
    for name in _WRAPPED if is_installed() else ():
        setattr(Autotuner, name, getattr(Autotuner, name).stock)
