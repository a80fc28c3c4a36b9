"""Checks a launch's sizes and tiles against an entry's guards."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from nbxtune.model.expressions import ExpressionError
from nbxtune.model.guards import Guards
from nbxtune.model.keys import Config, describe
from nbxtune.model.signature import axes_of, read

_VALUES_SHOWN = 4
MOST_PROGRAMS = (2**31 - 1, 65_535, 65_535)
"""Along each axis of a launch grid."""


def unproven_sizes(guards: Guards, sizes: Mapping[str, int], shape: Mapping[str, object]) -> list[str]:
    """Says which of a launch's integers and dimensions (`sizes`) fail a guard, with a sentence for each."""
    exact: dict[str, object] = {**axes_of(guards.fixed_sizes), **dict.fromkeys(guards.ones, 1)}
    exact |= {size: name for size, name in guards.tied.items() if sizes.get(size) != shape.get(name)}
    return [
        f"{name} is {sizes.get(name, 'absent')}, and was proven only as {proven}"
        for name, proven in exact.items()
        if proven not in (None, sizes.get(name))
    ] + [
        f"{name} is {sizes[name]}, and was proven only at multiples of {tile}"
        for name, tile in guards.multiples.items()
        if sizes.get(name, 0) % tile
    ]


def unproven_integers(
    guards: Guards, arguments: Mapping[str, object], strides: Mapping[str, int]
) -> list[str]:
    """Says which of a launch's integers are outside their proven ranges, with a sentence for each."""
    return [
        f"{name} is {value}, and was proven only {proven}"
        for name, proven in guards.ranges.items()
        if isinstance(value := arguments.get(name), int)
        and value not in proven
        and all(strides.get(stride) != value for stride in proven.strides)
    ]


def unproven_overlaps(guards: Guards, overlaps: Sequence[str]) -> list[str]:
    """Says which of a launch's overlaps the most similar launch of the proof did not have."""
    unproven = ([each for each in overlaps if each not in proven] for proven in guards.overlaps or ())
    return [f"{each}, which it did not in the proof" for each in min(unproven, key=len, default=[])]


def beyond_launch_limits(grid: Sequence[int]) -> str:
    for axis, (programs, most) in enumerate(zip(grid, MOST_PROGRAMS, strict=False)):
        if programs > most:
            return (
                f"the stored config would launch {programs} programs along axis {axis}, and a card allows "
                f"{most}. Put that size in the key, and sweep it"
            )
    return ""


def unproven_replacement(
    guards: Guards, own: Config, config: Config, sizes: Mapping[str, int], *, is_grid_fixed: bool
) -> Iterator[str]:
    """Yields each reason why `config` may not replace the values that the host code passes (`own`)."""
    if own.items() <= config.items():
        return
    if guards.replaced and own not in guards.replaced:
        proven = " or ".join(describe(values) or "nothing" for values in guards.replaced[:_VALUES_SHOWN])
        yield f"it is launched with {describe(own)}, and was proven only in place of {proven}"
    if guards.grid_follows and is_grid_fixed:
        yield "its launch grid is a fixed tuple, and was proven only as a function of the config"
    if name := next((name for name, most in guards.ceilings.items() if sizes.get(name, 0) > most), None):
        yield (
            f"{name} is {sizes[name]}, and its launch grid, which ignores the config, was proven only up "
            f"to {guards.ceilings[name]}. Sweep it at a larger size too"
        )


def read_shape(guards: Guards, arguments: Mapping[str, object]) -> dict[str, object]:
    """Returns a launch's sizes under the campaign's names, without any that cannot be read from it."""
    values = {}
    for name, text in (guards.readers | guards.other_readers).items():
        try:
            values[name] = read(text, arguments)
        except ExpressionError:
            continue
    return values
