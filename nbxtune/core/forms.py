"""What a proof has seen of a kernel's launches, which is all that may be served."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nbxtune.core.expressions import Expression, ExpressionError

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
class Coverage:
    forms: tuple[LaunchForm, ...] = ()
    readers: dict[str, str] = field(default_factory=dict)
    """The expression that reads each name from a launch's arguments."""
    fixed_sizes: dict[str, list[int | None]] = field(default_factory=dict)
    """Each tensor's shape, with None where it may vary."""
    lookup_only: str = ""
    """Why no launch is served, if none is."""

    @property
    def needs_config(self) -> bool:
        return self.lookup_only == TAKES_CONFIG

    @staticmethod
    def of_key(sizes: Sequence[Coverage], key_names: Iterable[str], shape_names: Iterable[str]) -> Coverage:
        """Joins what was seen at each of a proof's sizes."""
        first, names = sizes[0], list(key_names)
        readers = {
            name: first.readers[name]
            for name in names
            if name in first.readers and all(size.readers.get(name) == first.readers[name] for size in sizes)
        }
        reason = next(filter(None, (size.lookup_only for size in sizes)), "")
        if not reason and (unread := [name for name in names if name not in readers]):
            reason = (
                f"{', '.join(unread)} cannot be read from a launch. "
                f"Say how in the campaign, as in `key: {{{unread[0]}: x.shape[0]}}`"
            )
        forms = (form.without(readers.values()) for size in sizes for form in size.forms)
        # A name that is left out of the key may take any value, and so may the sizes that follow it.
        fixed = {} if set(shape_names) - set(names) else shared_sizes([size.fixed_sizes for size in sizes])
        return Coverage(tuple({repr(form): form for form in forms}.values()), readers, fixed, reason)

    def unproven_sizes(self, shapes: Mapping[str, Sequence[int]]) -> list[str]:
        return [
            f"{name}.shape[{axis}] is {size}, and was proven only as {proven}"
            for name, fixed in self.fixed_sizes.items()
            for axis, (size, proven) in enumerate(zip(shapes.get(name, ()), fixed, strict=False))
            if proven not in (None, size)
        ]

    def read_key(self, arguments: Mapping[str, object]) -> dict[str, object]:
        """A name that cannot be read is left out, so that no key holds the result."""
        values = {}
        for name, text in self.readers.items():
            try:
                values[name] = read(text, arguments)
            except ExpressionError:
                continue
        return values


def shared_sizes(launches: Sequence[Mapping[str, Sequence[int | None]]]) -> dict[str, list[int | None]]:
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
