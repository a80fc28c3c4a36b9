"""What a proof has seen of a kernel's launches, which is all that may be served."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from nbxtune.core.expressions import ExpressionError
from nbxtune.core.forms import LaunchForm, axes_of, read
from nbxtune.core.keys import Config, Shape, describe

T = TypeVar("T")

_MOST_SAID = 4
TAKES_CONFIG = "it was tuned through a `config` parameter"


@dataclass(frozen=True)
class Witnessed:
    """One launch of a proof."""

    form: LaunchForm
    readers: dict[str, str] | None = None
    """For each of the shape's names that can be read from it. None if the call takes a `config`."""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    integers: dict[str, int] = field(default_factory=dict)
    shape: Shape = field(default_factory=dict)
    own_values: Config = field(default_factory=dict)
    """What the host code passed for the kernel's tuned parameters."""
    fixed_grid: tuple[int, ...] | None = None
    """Its launch grid, unless that follows the config."""


@dataclass(frozen=True)
class Coverage:
    forms: tuple[LaunchForm, ...] = ()
    readers: dict[str, str] = field(default_factory=dict)
    """The expression that reads each of the key's names from a launch's arguments."""
    fixed_sizes: dict[str, list[int | None]] = field(default_factory=dict)
    """Each tensor's shape, with None where it may vary."""
    ones: tuple[str, ...] = ()
    """Integers that were always 1, which Triton compiles in as a constant."""
    multiples: dict[str, int] = field(default_factory=dict)
    """Integers and dimensions that one of the config's tiles always divided, so that no tail was proven."""
    lookup_only: str = ""
    """Why no launch is served, if none is."""
    other_readers: dict[str, str] = field(default_factory=dict)
    """As `readers`, for the names outside the key that can be read. `where` may limit those too."""
    replaced: tuple[Config, ...] = ()
    """The host code's own values that the config stood in for. It may size a grid or a buffer by them."""
    ceilings: dict[str, int] = field(default_factory=dict)
    """Integers and dimensions that always fitted one tile, which hides a grid that was sized for another."""

    tied: dict[str, str] = field(default_factory=dict)
    """Integers and dimensions that moved with one of the key's names, each with that name."""
    grid_follows: bool = False
    """Whether the launch grid always read the config that stood in for the host code's values."""

    @property
    def needs_config(self) -> bool:
        return self.lookup_only == TAKES_CONFIG

    @staticmethod
    def of(seen: Sequence[Witnessed], key_names: Collection[str], shape: Shape, config: Config) -> Coverage:
        if any(launch.readers is None for launch in seen):
            return Coverage(_distinct(launch.form for launch in seen), lookup_only=TAKES_CONFIG)
        # One config serves the whole call, so every launch must be read in the same way.
        ways = {name: {(launch.readers or {}).get(name) for launch in seen} for name in (*key_names, *shape)}
        others = {name: text for name, texts in ways.items() if len(texts) == 1 and (text := texts.pop())}
        readers = {name: others.pop(name) for name in key_names if name in others}
        constants = _tied(seen, readers, _taken([launch.form.arguments for launch in seen], ()))
        forms = _distinct(launch.form.tying(constants).without(readers.values()) for launch in seen)
        if unread := [name for name in key_names if name not in readers]:
            example = ", ".join(f"{n}: {'...' if n in unread else json.dumps(readers[n])}" for n in key_names)
            reason = (
                f"{', '.join(unread)} cannot be read from a launch. Fill in `key: {{{example}}}` with one of "
                "the kernel's parameters, or an expression of them"
            )
            return Coverage(forms, readers, lookup_only=reason)
        settled = {*readers.values(), *config}
        integers = _taken([launch.integers for launch in seen], settled)
        sizes = integers | _taken([axes_of(launch.shapes) for launch in seen], settled)
        covers = Coverage(
            forms,
            readers,
            ones=tuple(name for name, taken in integers.items() if set(taken) == {1}),
            other_readers=others,
            replaced=_distinct(launch.own_values for launch in seen),
            tied=_tied(seen, readers, sizes),
            grid_follows=all(launch.own_values and launch.fixed_grid is None for launch in seen),
        )
        if shape.keys() <= set(key_names):
            return replace(covers, fixed_sizes=_shared_sizes([launch.shapes for launch in seen]))
        # A name that is left out of the key may vary, and so may all that follows from it.
        return replace(covers, multiples=_multiples(sizes, config), ceilings=_ceilings(sizes, seen, config))

    def unproven_sizes(self, sizes: Mapping[str, int], shape: Mapping[str, object]) -> list[str]:
        """`sizes` are a launch's integers and dimensions."""
        exact: dict[str, object] = {**axes_of(self.fixed_sizes), **dict.fromkeys(self.ones, 1)}
        exact |= {size: name for size, name in self.tied.items() if sizes.get(size) != shape.get(name)}
        return [
            f"{name} is {sizes.get(name, 'absent')}, and was proven only as {proven}"
            for name, proven in exact.items()
            if proven not in (None, sizes.get(name))
        ] + [
            f"{name} is {sizes[name]}, and was proven only at multiples of {tile}"
            for name, tile in self.multiples.items()
            if sizes.get(name, 0) % tile
        ]

    def unproven_replacement(
        self, own: Config, config: Config, sizes: Mapping[str, int], *, is_grid_fixed: bool
    ) -> Iterator[str]:
        """Why the config may not stand in for these values of the host code's own."""
        if own.items() <= config.items():
            return
        if self.replaced and own not in self.replaced:
            proven = " or ".join(describe(values) or "nothing" for values in self.replaced[:_MOST_SAID])
            yield f"it is launched with {describe(own)}, and was proven only in place of {proven}"
        if self.grid_follows and is_grid_fixed:
            yield "its launch grid is a fixed tuple, and was proven only as a function of the config"
        if name := next((name for name, most in self.ceilings.items() if sizes.get(name, 0) > most), None):
            yield (
                f"{name} is {sizes[name]}, and its launch grid, which ignores the config, was proven only up "
                f"to {self.ceilings[name]}. Sweep it at a larger size too"
            )

    def read_shape(self, arguments: Mapping[str, object]) -> dict[str, object]:
        """A name that cannot be read is left out, so that no key holds the result."""
        values = {}
        for name, text in (self.readers | self.other_readers).items():
            try:
                values[name] = read(text, arguments)
            except ExpressionError:
                continue
        return values


def _distinct(things: Iterable[T]) -> tuple[T, ...]:
    return tuple({repr(thing): thing for thing in things}.values())


def _taken(launches: Sequence[Mapping[str, T]], left_out: Collection[str]) -> dict[str, list[T]]:
    """Each name's values, in the launches that have it."""
    names = (name for name in (launches[0] if launches else ()) if name not in left_out)
    return {name: [values[name] for values in launches if name in values] for name in names}


def _tied(
    seen: Sequence[Witnessed], key_names: Collection[str], taken: Mapping[str, Sequence[object]]
) -> dict[str, str]:
    """Those that moved with one of the key's names, each with that name."""
    courses = {tuple(str(launch.shape.get(name)) for launch in seen): name for name in key_names}
    moving = {course: name for course, name in courses.items() if len(set(course)) > 1}
    return {each: name for each, values in taken.items() if (name := moving.get(tuple(map(str, values))))}


def _multiples(sizes: Mapping[str, list[int]], config: Config) -> dict[str, int]:
    values = (value for name, value in config.items() if not name.startswith(("num_", "maxnreg")))
    tiles = [value for value in values if isinstance(value, int) and value > 1]
    divisors = {name: math.gcd(*taken) for name, taken in sizes.items() if any(taken)}
    dividing = {name: [tile for tile in tiles if not gcd % tile] for name, gcd in divisors.items()}
    return {name: max(found) for name, found in dividing.items() if found}


def _ceilings(sizes: Mapping[str, list[int]], seen: Sequence[Witnessed], config: Config) -> dict[str, int]:
    tiles = {
        min(own, tile)
        for launch in seen
        for name, own in launch.own_values.items()
        if launch.fixed_grid and type(own) is int and type(tile := config[name]) is int and own != tile
    }
    ceilings = {}
    for name, taken in sizes.items():
        grids = zip(taken, (launch.fixed_grid or () for launch in seen), strict=False)
        has_a_program_each = max(taken) > 1 and all(size in grid for size, grid in grids)
        if not has_a_program_each and (holding := [tile for tile in tiles if tile >= max(taken)]):
            ceilings[name] = min(holding)
    return ceilings


def _shared_sizes(launches: Sequence[Mapping[str, Sequence[int]]]) -> dict[str, list[int | None]]:
    shared = {}
    for name in launches[0] if launches else ():
        axes = zip(*(shapes.get(name, ()) for shapes in launches), strict=False)
        sizes = [seen[0] if len(set(seen)) == 1 else None for seen in axes]
        if any(size is not None for size in sizes):
            shared[name] = sizes
    return shared
