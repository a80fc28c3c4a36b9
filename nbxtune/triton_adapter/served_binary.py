"""Keeps a winner's binary away from host code that would launch it again with a grid for its own tile.

A launch returns Triton's `CompiledKernel`. Some libraries, SGLang and FlagGems among them, cache that and
launch it directly from then on, where no guard is checked.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_FOR_LAUNCHING = frozenset({"run", "function", "packed_metadata", "launch_metadata"})


class ServedBinary:
    """Describes the winner's `CompiledKernel`, and launches the one for the program's own tiles."""

    __slots__ = ("_compile_own", "_own", "_winner")

    def __init__(self, winner: Any, compile_own: Callable[[], Any]) -> None:
        self._winner = winner
        self._compile_own: Callable[[], Any] | None = compile_own
        self._own: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own_binary() if name in _FOR_LAUNCHING else self._winner, name)

    def __getitem__(self, grid: Any) -> Any:
        return self._own_binary()[grid]

    def _own_binary(self) -> Any:
        if compile_own := self._compile_own:
            own = compile_own()
            own._init_handles()
            # The function holds the first launch's tensors.
            self._own, self._compile_own = own, None
        return self._own
