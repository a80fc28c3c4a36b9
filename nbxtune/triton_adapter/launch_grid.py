"""Finds out which arguments a launch grid depends on, and makes one follow a config that has formulas."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from nbxtune.model import launch_grid
from nbxtune.triton_adapter import wrappers


class GridArguments(dict[str, Any]):
    """The `meta` argument of a grid function. It records the names that the function reads."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read.add(name)
        return super().get(name, default)


def grid_for(kernel: Any, args: Any, kwargs: Mapping[str, Any], config: Mapping[str, Any]) -> tuple[int, ...]:
    """Applies a config's formulas to the grid that the host code passes. Raises `UnknownGridError`."""
    grid, arguments = kwargs["grid"], wrappers.by_name(kernel, args, kwargs)
    return launch_grid.follow(config, grid({**config, **arguments}) if callable(grid) else grid, arguments)


def fixed_grid(grid: Any, meta: Mapping[str, Any], tuned: Collection[str]) -> tuple[int, ...] | None:
    """Returns the grid's sizes, or None if the grid is a function that reads a tuned parameter."""
    recording = GridArguments(meta)
    sizes = grid(recording) if callable(grid) else grid or ()
    return tuple(map(int, sizes)) if recording.read.isdisjoint(tuned) else None
