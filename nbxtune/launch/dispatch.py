"""Decides once for each distinct launch what to do with it, so that a repeated one costs microseconds."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from types import CodeType
from typing import Any, TypeAlias

from nbxtune.core.errors import AllConfigsRefused
from nbxtune.core.keys import describe
from nbxtune.core.verdicts import Verdict
from nbxtune.launch import intercept, wrappers
from nbxtune.launch.failures import classify
from nbxtune.launch.route import Route

Decide: TypeAlias = Callable[[Any, CodeType, Any, dict[str, Any]], intercept.Handler]

_PLAIN = frozenset({int, float, bool, str, type(None)})
_MOST_REMEMBERED = 65_536


class Dispatcher:
    def __init__(self, decide: Decide, epoch: Callable[[], Hashable] = tuple) -> None:
        """What was decided holds for as long as `epoch` gives the same answer."""
        self._decide, self._epoch = decide, epoch
        self._decided: dict[Hashable, tuple[intercept.Handler, object]] = {}

    def handle(self, stock: Any, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if kwargs.get("warmup"):
            return intercept.under(intercept.pass_on, stock, kernel, args, kwargs)
        code, grid = intercept.calling_code(), kwargs.get("grid")
        traits = [v if type(v) in _PLAIN else _traits(v) for v in (*args, *kwargs.values()) if v is not grid]
        # By identity, since hashing a kernel or a code object is slow. The decision keeps them alive.
        signature = (id(kernel), id(code), callable(grid), self._epoch(), *kwargs, *traits)
        if (decided := self._decided.get(signature)) is None:
            if len(self._decided) >= _MOST_REMEMBERED:
                self._decided.clear()
            decided = self._decided[signature] = self._decide(kernel, code, args, kwargs), (kernel, code)
        return decided[0](stock, kernel, args, kwargs)


def _traits(value: Any) -> Hashable:
    try:
        return value.dtype, value.shape, value.stride(), value.data_ptr() & 15, value.get_device()
    except AttributeError:
        if isinstance(value, tuple | list):
            return tuple(item if type(item) in _PLAIN else _traits(item) for item in value)
        if hasattr(value, "block_shape"):
            return _traits((value.base, value.shape, value.strides))
        if hasattr(value, "base") and hasattr(value, "data_ptr"):
            return _traits(value.base), str(value.dtype)
        return repr(value)


class FirstViable:
    """Launches as the program would, except that an autotuned kernel takes the first config that builds."""

    def __init__(self, kernel: Any, args: Any, kwargs: dict[str, Any]) -> None:
        self._configs = wrappers.own_live_configs(kernel, args, kwargs) or [None]
        self._at = 0
        self._route = Route({}, choose=lambda *_: self._configs[self._at])

    @property
    def config(self) -> dict[str, Any]:
        live = self._configs[self._at]
        return {} if live is None else dict(live.all_kwargs())

    def __call__(self, stock: Any, kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        while True:
            at = self._at
            try:
                return self._route(stock, kernel, args, kwargs)
            except Exception as error:
                if len(self._configs) == 1 or (refusal := classify(error)).verdict != Verdict.REFUSED:
                    raise
                if at + 1 == len(self._configs):
                    raise all_refused(
                        kernel, len(self._configs), f"{describe(self.config)}: {refusal}"
                    ) from error
                self._at = at + 1


def all_refused(kernel: Any, configs: int, example: str) -> AllConfigsRefused:
    return AllConfigsRefused(
        f"All {configs} configs of {wrappers.python_function(kernel).__name__} were refused, such as "
        f"{example}. Add a config that this device can build."
    )
