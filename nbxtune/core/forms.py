"""What a proof has seen of a kernel's launches, which is all that may be served."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from nbxtune.core.expressions import Expression, ExpressionError
from nbxtune.core.keys import Config, Shape, describe

T = TypeVar("T")

_SMALLEST_TILE = 8
_MOST_SAID = 4
TAKES_CONFIG = "it was tuned through a `config` parameter"


@dataclass(frozen=True)
class Caller:
    """The function that makes a launch."""

    name: str
    digest: str


@dataclass(frozen=True)
class LaunchForm:
    kernel: str
    caller: Caller
    arguments: dict[str, str]
    """Each tensor's dtype and layout, and each constexpr and option that is neither tuned nor in the key."""

    def without(self, names: Collection[str]) -> LaunchForm:
        return replace(self, arguments={n: text for n, text in self.arguments.items() if n not in names})

    def differences(self, proven: LaunchForm) -> list[str]:
        if self.caller.digest != proven.caller.digest:
            other = "another version of it" if self.caller.name == proven.caller.name else proven.caller.name
            return [f"it is launched by {self.caller.name}, and was proven for {other}"]
        return [
            f"{name} is {self.arguments.get(name, 'absent')}, and was proven as "
            f"{proven.arguments.get(name, 'absent')}"
            for name in dict.fromkeys([*self.arguments, *proven.arguments])
            if self.arguments.get(name) != proven.arguments.get(name)
        ]


@dataclass(frozen=True)
class Witnessed:
    """One launch of a proof."""

    form: LaunchForm
    readers: dict[str, str] | None = None
    """For each of the shape's names that can be read from it. None if the call takes a `config`."""
    shapes: dict[str, list[int]] = field(default_factory=dict)
    integers: dict[str, int] = field(default_factory=dict)
    own_values: Config = field(default_factory=dict)
    """What the host code passed for the kernel's tuned parameters."""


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
    """Integers that one of the config's tiles always divided, so that no tail was proven."""
    lookup_only: str = ""
    """Why no launch is served, if none is."""
    other_readers: dict[str, str] = field(default_factory=dict)
    """As `readers`, for the names outside the key that can be read. `where` may limit those too."""
    replaced: tuple[Config, ...] = ()
    """The host code's own values that the config stood in for. It may size a grid or a buffer by them."""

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
        forms = _distinct(launch.form.without(readers.values()) for launch in seen)
        if unread := [name for name in key_names if name not in readers]:
            example = ", ".join(f"{n}: {'...' if n in unread else json.dumps(readers[n])}" for n in key_names)
            reason = (
                f"{', '.join(unread)} cannot be read from a launch. Fill in `key: {{{example}}}` with one of "
                "the kernel's parameters, or an expression of them"
            )
            return Coverage(forms, readers, lookup_only=reason)
        replaced = _distinct(launch.own_values for launch in seen)
        covers = Coverage(forms, readers, other_readers=others, replaced=replaced)
        values = {
            name: {launch.integers.get(name, 0) for launch in seen}
            for name in (seen[0].integers if seen else ())
            if name not in readers.values() and name not in config
        }
        if shape.keys() <= set(key_names):
            ones = tuple(name for name, taken in values.items() if taken == {1})
            return replace(covers, fixed_sizes=_shared_sizes([launch.shapes for launch in seen]), ones=ones)
        # A name that is left out of the key may vary, and so may all that follows from it.
        tiles = _tiles(config)
        divisors = {name: math.gcd(*taken) for name, taken in values.items()}
        multiples = {name: tile for name, gcd in divisors.items() for tile in tiles if gcd and not gcd % tile}
        return replace(covers, multiples=multiples)

    def unproven_replacement(self, own_values: Config, config: Config) -> str:
        if not self.replaced or own_values in self.replaced or own_values.items() <= config.items():
            return ""
        proven = " or ".join(describe(values) or "nothing" for values in self.replaced[:_MOST_SAID])
        return f"it is launched with {describe(own_values)}, and was proven only in place of {proven}"

    def unproven_sizes(self, shapes: Mapping[str, Sequence[int]], integers: Mapping[str, int]) -> list[str]:
        found = [
            (f"{name}.shape[{axis}]", size, proven)
            for name, fixed in self.fixed_sizes.items()
            for axis, (size, proven) in enumerate(zip(shapes.get(name, ()), fixed, strict=False))
            if proven not in (None, size)
        ]
        found += [(name, integers.get(name, 0), 1) for name in self.ones if integers.get(name) != 1]
        return [f"{what} is {value}, and was proven only as {proven}" for what, value, proven in found] + [
            f"{name} is {integers[name]}, and was proven only at multiples of {tile}"
            for name, tile in self.multiples.items()
            if integers.get(name, 0) % tile
        ]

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


def _tiles(config: Config) -> list[int]:
    """The smallest first."""
    sizes = (value for name, value in config.items() if not name.startswith(("num_", "maxnreg")))
    return sorted(size for size in sizes if isinstance(size, int) and size >= _SMALLEST_TILE)


def _shared_sizes(launches: Sequence[Mapping[str, Sequence[int]]]) -> dict[str, list[int | None]]:
    shared = {}
    for name in launches[0] if launches else ():
        axes = zip(*(shapes.get(name, ()) for shapes in launches), strict=False)
        sizes = [seen[0] if len(set(seen)) == 1 else None for seen in axes]
        if any(size is not None for size in sizes):
            shared[name] = sizes
    return shared


def read(text: str, arguments: Mapping[str, object]) -> object:
    return key_value(arguments[text] if text in arguments else Expression.parse(text).evaluate(arguments))


def key_value(argument: object) -> int | float | str | bool | None:
    """An argument as a key spells it, for capturing, proving and serving alike."""
    if hasattr(argument, "__index__") and not isinstance(argument, int) and not hasattr(argument, "stride"):
        return int(argument.__index__())
    if isinstance(argument, float) and argument - argument != 0:
        return str(argument)
    return argument if argument is None or isinstance(argument, int | float | str) else str(argument)
