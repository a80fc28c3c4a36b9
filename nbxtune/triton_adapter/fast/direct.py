"""Writes the last part of a generated launch, which stands in for `JITFunction.run`."""

from __future__ import annotations

import enum
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from triton import knobs
from triton.backends.compiler import BaseBackend
from triton.compiler.compiler import CompiledKernel
from triton.runtime import driver

from nbxtune.triton_adapter import versions
from nbxtune.triton_adapter.fast.arguments import Arguments, Grid, is_torch_tensor
from nbxtune.triton_adapter.fast.tree import Path

_ONLY_CARD = "0"
_ABSENT = object()
_HOOKS = ("launch_enter_hook", "launch_exit_hook")


def current_device(path: Path) -> str:
    """Keys on the card that a launch would go to, and returns an expression for it."""
    active, torch = path.constant(driver.active), sys.modules.get("torch")
    is_torchs = torch is not None and driver.active.get_current_device is torch.cuda.current_device
    if torch and is_torchs and torch.cuda.device_count() == 1:
        return _ONLY_CARD
    # torch's function only starts CUDA, which a launch has done, before it calls this one.
    ask = path.constant(torch._C._cuda_getDevice) if torch and is_torchs else f"{active}.get_current_device"
    path.key(device := path.let(f"{ask}()"))
    return device


def is_on_card(tensor: str, device: str) -> tuple[str, str]:
    """Returns a condition that a tensor is on the launch's card, and a quicker one for once it has held.

    Triton asks the driver about each pointer that it is given as a tensor. That translates pinned memory, and
    rejects a tensor on the CPU or on a card that this one cannot reach. It is needless only where this holds.
    """
    is_cuda, is_current = f"{tensor}.is_cuda", f"{tensor}.get_device() == {device}"
    return (is_cuda, is_cuda) if device == _ONLY_CARD else (f"{is_cuda} and {is_current}", is_current)


def has_driver() -> bool:
    return driver._active is not None


def same_driver(path: Path) -> str:
    return f"{path.constant(driver)}._active is {path.constant(driver.active)}"


class Hooks(enum.Enum):
    NONE = enum.auto()
    AROUND_LAUNCH = enum.auto()
    """The binary's launcher calls them. Profilers set these."""
    IN_RUN = enum.auto()
    """`JITFunction.run` calls them, so it cannot be left out."""


def hooks_of(path: Path, jit: Any) -> Hooks:
    """Branches on Triton's knobs, and on which kind of hooks a launch has to call."""
    name, own = path.constant(knobs), f"{path.constant(jit)}.pre_run_hooks"
    found = _hooks(knobs.runtime, jit.pre_run_hooks)
    # A knob that has been set is in its group's `__dict__`. Comparing that is quicker than reading each.
    groups = ("runtime", "compilation")
    test = [f"{name}.{each}.__dict__ == {path.for_test(dict(vars(getattr(knobs, each))))}" for each in groups]
    hooks = (getattr(knobs.runtime, each) for each in _HOOKS)
    test += [f"not {path.for_test(hook)}.calls" for hook in hooks if hook is not None]
    key = [
        f"{path.constant(_hooks)}({name}.runtime, {own})",
        f"{name}.runtime.debug",
        *(f"{name}.compilation.{each}" for each in versions.instrumentation_knobs()),
    ]
    path.key(f"({', '.join(key)})", " and ".join([f"not {own}", *test]) if found is Hooks.NONE else "")
    path.branch()
    return found


def _hooks(runtime: Any, pre_run_hooks: Sequence[Any]) -> Hooks:
    if pre_run_hooks or runtime.add_stages_inspection_hook is not None:
        return Hooks.IN_RUN
    for hook in (runtime.launch_enter_hook, runtime.launch_exit_hook):
        if hook is not None and (type(hook) is not knobs.HookChain or hook.calls):
            return Hooks.AROUND_LAUNCH
    return Hooks.NONE


class DirectLaunch:
    """Hands a launch to the binary that Triton picked for the first launch like it."""

    def __init__(self, path: Path, arguments: Arguments, jit: Any, named: Mapping[str, str]) -> None:
        """`named` has the final arguments and options, whose types have been tested."""
        self._path, self._arguments, self._jit, self._named = path, arguments, jit, named
        self._device = current_device(path)
        self._pointers: dict[str, str] = {}

    def key(self) -> None:
        """Keys on all that Triton picks a binary by."""
        path, jit, named = self._path, self._jit, self._named
        self._arguments.key_kinds(named)
        path.key(f"{path.constant(jit)}.debug")
        backend = jit.device_caches[path.value(self._device)][3]
        is_usual = all(
            getattr(backend, name) is getattr(BaseBackend, name)
            for name in ("get_int_specialization", "get_tensor_specialization")
        )
        values, aligned, integers = self._arguments.variables(named), [], []
        for each in (each for each in jit.params if each.name in values and not each.is_constexpr):
            variable, value = named[each.name], values[each.name]
            by_value, by_alignment = not each.do_not_specialize, not each.do_not_specialize_on_alignment
            if is_usual and is_torch_tensor(value):
                condition, test = is_on_card(variable, self._device)
                if path.value(condition):
                    self._pointers[each.name] = variable
                path.key(condition, test if each.name in self._pointers else "")
                aligned += [variable] * (by_value and by_alignment)
            elif is_usual and type(value) is int:
                integers.append(variable)
                if by_value:
                    path.key(*_integer_key(variable, value, by_alignment))
            elif value is not None and type(value) not in (float, bool):
                self._arguments.key_as_triton_does(variable, backend, each.is_const, by_value, by_alignment)
        self._arguments.key_alignment(aligned)
        self._key_widths(integers)
        path.branch()

    def still_picks(self, binary: Any) -> str | None:
        """Returns a condition that Triton would launch this binary as it stands, or None if it cannot be."""
        path, jit = self._path, self._jit
        cache = jit.device_caches[path.value(self._device)][0]
        key = next((key for key, each in list(cache.items()) if each is binary), None)
        if not isinstance(binary, CompiledKernel) or key is None:
            return None
        kept = path.constant(binary)
        conditions = [
            f"{path.constant(jit)}.device_caches[{self._device}][0].get({path.for_test(key)}) is {kept}",
            f"{kept}._run is {path.constant(binary.run)}",
        ]
        for (name, _), (value, scope) in jit.used_global_vals.items():
            now, then = (
                f"{path.constant(scope)}.get({name!r}, {path.constant(_ABSENT)})",
                path.for_test(value),
            )
            conditions.append(f"({now} is {then} or {now} == {then})")
        return " and ".join(conditions)

    def launch(self, binary: Any, grid: Grid, hooks: Hooks) -> None:
        path, launcher = self._path, binary.run
        stream = f"{path.constant(driver.active)}.get_current_stream({self._device})"
        if hooks is Hooks.AROUND_LAUNCH:
            self._launch_with_hooks(binary, grid, path.let(stream))
            return
        passed = [self._passed(binary, name) for name in self._jit.arg_names]
        values = [f"*{grid.meta}.values()"] if grid.meta else passed
        start = [*grid.sizes, stream, path.constant(binary.function)]
        function, before, is_packed = versions.least_launch(launcher, binary.packed_metadata)
        last = [f"({''.join(f'{each}, ' for each in values)})"] if is_packed else values
        path.do(f"{path.constant(function)}({', '.join([*start, *map(path.constant, before), *last])})")

    def _launch_with_hooks(self, binary: Any, grid: Grid, stream: str) -> None:
        """Makes the call that ends `JITFunction.run`. A kernel's `launch_metadata` function gets tensors."""
        path, kept, sizes = self._path, self._path.constant(binary), ", ".join(grid.sizes)
        passed = ", ".join(self._named[name] for name in self._jit.arg_names)
        values = f"*{grid.meta}.values()" if grid.meta else passed
        told = f"{kept}.launch_metadata({grid.whole}, {stream}, {values})"
        hooks = ", ".join(f"{path.constant(knobs)}.runtime.{each}" for each in _HOOKS)
        start = f"{sizes}, {stream}, {kept}.function, {kept}.packed_metadata"
        path.do(f"{kept}.run({start}, {told}, {hooks}, {values})")

    def _passed(self, binary: Any, name: str) -> str:
        is_pointer = name in self._pointers and str(binary.src.signature.get(name)).startswith("*")
        return self._arguments.pointer(self._pointers[name]) if is_pointer else self._named[name]

    def _key_widths(self, integers: Sequence[str]) -> None:
        """Triton passes an integer as int32, int64 or uint64, whichever is the first to hold it."""
        path, small, tests = self._path, [], []
        for each in integers:
            if 0 <= (value := path.value(each)) < 2**31:
                small.append(each)
            else:
                tests.append(
                    f"{_is_int32(each)} is {-(2**31) <= value < 0} and {each} >> 63 == {value >> 63}"
                )
        tests += [f"not ({' | '.join(small)}) >> 31"] * bool(small)
        if integers:
            path.key(
                f"({''.join(f'{_is_int32(each)}, {each} >> 63, ' for each in integers)})", " and ".join(tests)
            )


def _is_int32(variable: str) -> str:
    return f"({-(2**31)} <= {variable} < {2**31})"


def _integer_key(variable: str, value: int, by_alignment: bool) -> tuple[str, str]:
    """Triton compiles one binary for 1, one for the multiples of 16, and one for the rest."""
    if not by_alignment:
        return f"{variable} == 1", f"{variable} {'==' if value == 1 else '!='} 1"
    test = "{0} == 1" if value == 1 else "{0} & 15 and {0} != 1" if value & 15 else "not {0} & 15"
    return f"({variable} == 1, not {variable} & 15)", test.format(variable)
