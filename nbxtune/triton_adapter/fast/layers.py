"""Writes what a kernel's `@triton.heuristics` and `@triton.autotune` layers do, down to the launch itself."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any

from triton import Config
from triton.runtime.autotuner import Autotuner, Heuristics
from triton.runtime.jit import JITFunction

from nbxtune.triton_adapter import intercept, versions, wrappers
from nbxtune.triton_adapter.configured_launch import is_taken_over
from nbxtune.triton_adapter.fast import direct
from nbxtune.triton_adapter.fast.arguments import (
    PLAIN,
    Arguments,
    Call,
    Grid,
    UnusualLaunchError,
    dict_of,
    is_torch_tensor,
)
from nbxtune.triton_adapter.fast.library_runs import is_same_as_autotuner_run, lock_and_inner_run
from nbxtune.triton_adapter.fast.reading import names_read_by
from nbxtune.triton_adapter.fast.tree import Path
from nbxtune.triton_adapter.picks import Picks
from nbxtune.triton_adapter.winner import Winner

_AXES = 3


@dataclass(frozen=True)
class Ending:
    """What to do once the kernel has been launched."""

    statements: Sequence[str] = ()
    """They may read and replace `result`."""
    on_error: str = ""
    """An expression of `error`. If there is one, it gives the result of a launch that Triton did not make."""


class Layers:
    """Writes one launch of one kernel onto a path."""

    def __init__(
        self,
        path: Path,
        kernel: Any,
        picks: Picks,
        inside: Callable[[Winner | None], intercept.Handler],
        drop: Callable[[], None],
    ) -> None:
        """`inside` gives the handler for the layers under a library's own `run`. `drop` clears the tree."""
        self.path, self.kernel, self.arguments = path, kernel, Arguments(path, kernel)
        self._picks, self._inside, self._drop = picks, inside, drop
        *_, self._jit = wrappers.layers(kernel)
        self._grids: dict[str, Sequence[str]] = {}
        self._grid_calls: list[str] = []

    def are_unchanged(self, is_run_given: bool) -> list[str]:
        """Returns conditions that the layers are as they are now. A caller may supply the first's `run`."""
        constant, conditions = self.path.constant, []
        for at, layer in enumerate(wrappers.layers(self.kernel)):
            name = constant(layer)
            if at or not is_run_given:
                conditions.append(f"type({name}).run is {constant(type(layer).run)}")
                conditions.append(
                    f"'run' {'in' if 'run' in vars(layer) else 'not in'} {constant(vars(layer))}"
                )
            if layer is not self._jit:
                conditions.append(f"{name}.fn is {constant(layer.fn)}")
            if isinstance(layer, Heuristics):
                conditions.append(f"{name}.values == {constant(dict(layer.values))}")
            if isinstance(layer, Autotuner):
                conditions.append(f"{name}.keys == {constant(copy.copy(layer.keys))}")
                conditions.append(f"{name}.configs == {constant(copy.copy(layer.configs))}")
        return [*conditions, direct.same_driver(self.path)] if self.is_compiled else conditions

    @property
    def is_compiled(self) -> bool:
        return isinstance(self._jit, JITFunction) and direct.has_driver()

    def key_device(self) -> None:
        if self.is_compiled:
            direct.current_device(self.path)

    def key_types(self, call: Call) -> None:
        """Tests the types of the arguments, and the form of the grid."""
        path, grid = self.path, call.kwargs["grid"]
        self.arguments.key_types({**self.arguments.bound(call), "grid": grid})
        path.branch()
        if path.is_variable(grid) and type(value := path.value(grid)) is FunctionType:
            path.key_identity(f"{grid}.__code__")
        elif path.is_variable(grid) and type(value) in (tuple, list):
            path.key(f"len({grid})")

    def at_autotuner(self, call: Call) -> Call:
        """Applies the heuristics outside the kernel's autotuner, if it has one."""
        for layer in wrappers.layers(self.kernel) if wrappers.autotuner(self.kernel) else ():
            if isinstance(layer, Autotuner):
                break
            if isinstance(layer, Heuristics):
                call = self._with_heuristics(layer, call, {})
        return call

    def resolved(self, call: Call, config: Any, values: Mapping[str, Any]) -> Call:
        """Returns what the `@triton.jit` function gets under a config and values. It runs no hook."""
        for layer in wrappers.layers(self.kernel):
            if isinstance(layer, Autotuner):
                call = self._with(call, {**config.all_kwargs(), **values})
            elif isinstance(layer, Heuristics):
                call = self._with_heuristics(layer, call, values)
        return self._with(call, values)

    def with_grid(self, call: Call, sizes: Sequence[str]) -> Call:
        grid = f"({''.join(f'{size}, ' for size in sizes)})"
        self._grids[grid] = sizes
        return call.with_keywords({"grid": grid})

    def grid(self, call: Call, meta: Mapping[str, str]) -> Grid:
        """Evaluates the launch grid. A function gets `meta`."""
        path, grid, changeable = self.path, call.kwargs["grid"], None
        if grid in self._grids:
            return Grid(grid, [*self._grids[grid], "1", "1"][:_AXES], str(len(self._grids[grid])))
        value = path.value(grid)
        if type(value) in (tuple, list) and value:
            sizes = [path.let(f"{grid}[{at}]") if at < len(value) else "1" for at in range(_AXES)]
            return Grid(grid, sizes, str(len(value)))
        if callable(value):
            text, may_write = self.arguments.called_with(grid, meta, value), names_read_by(value) is None
            # A grid function may fill a descriptor for its config, so the last call must be the launch's.
            if self._grid_calls[-1:] != [text] or may_write:
                self._grid_calls.append(text)
            if may_write:
                changeable = path.let(dict_of(meta), len(self._grid_calls))
            grid = path.let(f"{grid}({changeable})" if may_write else text, len(self._grid_calls))
        rank = path.let(f"len({grid})")
        later = (path.let(f"{grid}[{at}] if {rank} > {at} else 1") for at in range(1, _AXES))
        return Grid(grid, [path.let(f"{grid}[0]"), *later], rank, changeable)

    def parameters(self, call: Call) -> dict[str, str]:
        """Returns what a grid function is given: the kernel's parameters, without the launch options."""
        return {
            name: each for name, each in self.arguments.bound(call).items() if name in self._jit.arg_names
        }

    def launch(self, run: Any, call: Call, winner: Winner | None, ending: Ending) -> Any:
        """Ends the path with the launch, and makes it. `run` is the first layer's."""
        return self._launch(self.kernel, run, call, winner, ending)

    def _launch(self, layer: Any, run: Any, call: Call, winner: Winner | None, ending: Ending) -> Any:
        path, values = self.path, winner.values if winner else {}
        if locked := lock_and_inner_run(run):
            with path.inside(f"{path.constant(run.__globals__)}[{locked[0]!r}]"):
                return self._launch(layer, intercept.unwrapped(locked[1]), call, winner, ending)
        if is_same_as_autotuner_run(path, run, layer):
            return self._launch(layer, intercept.unwrapped(Autotuner.run), call, winner, ending)
        is_tritons = run in intercept.stock_runs and (winner or versions.is_known(run))
        if is_taken_over(run, layer) and not winner and not self._picks.may_benchmark(layer):
            return self._end_as_written(run, layer, call, ending)
        if not (is_tritons or (winner and is_taken_over(run, layer))):
            intercept.install()
            call = self._with(call, values) if layer is self._jit else call
            inside = path.constant(path.once(functools.partial(self._inside, winner)))
            return self.end_with(
                f"{path.constant(intercept.under)}({inside}, {self._source(run, layer, call)})", ending
            )
        if layer is self._jit:
            return self._launch_jit(run, self._with(call, values), ending)
        is_heuristics = isinstance(layer, Heuristics)
        inner = (
            self._with_heuristics(layer, call, values) if is_heuristics else self._tuned(layer, call, winner)
        )
        if inner is None:
            return self._end_as_written(run, layer, call, ending)
        return self._launch(layer.fn, intercept.stock_run(layer.fn), inner, winner, ending)

    def tuner_key(self, tuner: Any, call: Call) -> str:
        """Returns the key of the autotuner's own cache."""
        path = self.path
        self.key_types(call)
        named = {
            name: each for name, each in call.by_name(tuner.arg_names).items() if name in tuner.arg_names
        }
        parts = [named[name] for name in tuner.keys if name in named]
        for each in named.values():
            if is_torch_tensor(value := path.value(each)) and path.is_variable(each):
                path.key(f"{each}.dtype")
                parts.append(repr(str(value.dtype)))
            elif type(value) not in PLAIN and hasattr(value, "dtype"):
                parts.append(f"str({each}.dtype)")
        path.branch()
        return path.let(f"({''.join(f'{part}, ' for part in parts)})")

    def _tuned(self, tuner: Any, call: Call, winner: Winner | None) -> Call | None:
        """Applies the autotuner's config. Returns None if Triton has to find that."""
        path, name = self.path, self.path.constant(tuner)
        if winner:
            config, chosen, listed = winner.config, path.constant(winner.config), path.constant(winner.listed)
            if winner.pick and len(tuner.configs) > 1:
                key, pick = self.tuner_key(tuner, call), path.constant(self._picks.pick)
                picking = f"{pick}({name}, {key}, {path.constant(winner.pick)}, {call.source})"
                path.do(f"if {key} not in {name}.cache: {picking}")
        else:
            has_choice = len(tuner.configs) > 1
            chosen = listed = path.let(
                f"{name}.cache.get({self.tuner_key(tuner, call)})" if has_choice else f"{name}.configs[0]"
            )
            config = self._key_config(chosen)
            if config is None or not config.all_kwargs().keys().isdisjoint(call.by_name(tuner.arg_names)):
                return None
        path.do(f"{name}.best_config = {chosen}")
        call = self._with(call, {**config.all_kwargs(), **(winner.values if winner else {})})
        if config.pre_hook is not None:
            path.branch()
            path.do(f"{listed}.pre_hook({dict_of(call.by_name(tuner.arg_names))})")
            path.forget()
        return call

    def current_winner(self, find: Callable[[], Winner]) -> Winner:
        """Returns what `find` gives, and keys on the contents of the listed config that it is made from."""
        path, keyed = self.path, None
        # After an edit, the winner may be made from another config of the list.
        while (winner := path.once(find)).listed is not keyed:
            self._key_config(path.constant(keyed := winner.listed))
        return winner

    def _key_config(self, variable: str) -> Any:
        """Keys on what a `triton.Config` holds, since libraries change them and make them anew."""
        path, config = self.path, self.path.value(variable)
        is_plain = _contents(config) is not None
        now = path.for_test({**vars(config), "kwargs": dict(config.kwargs)}) if is_plain else ""
        test = f"{variable} is {path.for_test(config)} and {variable}.__dict__ == {now}" if is_plain else ""
        path.key(f"{path.constant(_contents)}({variable})", test)
        path.branch()
        return config if is_plain else None

    def _with_heuristics(self, layer: Any, call: Call, values: Mapping[str, Any]) -> Call:
        for name, heuristic in layer.values.items():
            meta = call.by_name(layer.arg_names) | self._constants(values)
            text = self.arguments.called_with(self.path.constant(heuristic), meta, heuristic)
            call = call.with_keywords({name: self.path.let(text, name)})
        return call

    def _launch_jit(self, run: Any, call: Call, ending: Ending) -> Any:
        path, jit = self.path, self._jit
        through = f"{path.constant(intercept.pass_on)}({self._source(run, jit, self._with_known_grid(call))})"
        named = self.arguments.bound(call)
        try:
            self.arguments.require_valid(call)
            if not (self.is_compiled and run in intercept.stock_runs and versions.is_known(run)):
                raise UnusualLaunchError
            hooks = direct.hooks_of(path, jit)
            if hooks is direct.Hooks.IN_RUN or not named.keys() >= {*jit.arg_names}:
                raise UnusualLaunchError
            self.key_types(call)
            launch = direct.DirectLaunch(path, self.arguments, jit, named)
            launch.key()
        except UnusualLaunchError:
            return self.end_with(through, ending)

        def write(binary: Any) -> None:
            if binary is None or (condition := launch.still_picks(binary)) is None:
                # The launch has raised, or the binary is still to come, as under `AsyncCompileMode`. Such
                # launches go through Triton until one succeeds.
                self._finish(through, ending, f"if result is not None: {path.constant(self._drop)}()")
                return
            # Triton compiles it again, or raises its error for a changed global.
            path.write(f"if not ({condition}): {path.constant(self._drop)}(); result = {through}")
            with path.block("else:"):
                launch.launch(binary, self.grid(call, self.parameters(call)), hooks)
                path.write(f"result = {path.constant(binary)}")
            path.finish(*ending.statements, "return result")

        return self._run_now(through, ending, write)

    def _with_known_grid(self, call: Call) -> Call:
        """Spares Triton a second call of a grid function that the guards have just called."""
        grid = call.kwargs["grid"]
        if (
            not self._grid_calls
            or grid in self._grids
            or names_read_by(function := self.path.value(grid)) is None
        ):
            return call
        text = self.arguments.called_with(grid, self.parameters(call), function)
        is_last = self._grid_calls[-1] == text
        return call.with_keywords({"grid": self.path.let(text, len(self._grid_calls))}) if is_last else call

    def _end_as_written(self, run: Any, layer: Any, call: Call, ending: Ending) -> Any:
        as_written = self.path.constant(self._picks.launch_as_written)
        return self.end_with(f"{as_written}({self._source(run, layer, call)})", ending)

    def end_with(self, expression: str, ending: Ending) -> Any:
        self.path.branch()
        self._finish(expression, ending)
        return self._run_now(expression, ending, lambda _: None)

    def _finish(self, expression: str, ending: Ending, *then: str) -> None:
        launching = [f"result = {expression}"]
        if ending.on_error:
            launching = [f"try: {launching[0]}", f"except Exception as error: return {ending.on_error}"]
        self.path.finish(*launching, *then, *ending.statements, "return result")

    def _run_now(self, expression: str, ending: Ending, on_result: Callable[[Any], None]) -> Any:
        path = self.path
        path.run([])
        try:
            result = path.value(expression)
        except Exception as error:
            on_result(None)
            if not ending.on_error:
                raise
            return path.run([f"result = {ending.on_error}"], error=error)
        on_result(result)
        return path.run(ending.statements, result=result)

    def _source(self, run: Any, layer: Any, call: Call) -> str:
        return f"{self.path.constant(run)}, {self.path.constant(layer)}, {call.source}"

    def _with(self, call: Call, values: Mapping[str, Any]) -> Call:
        return call.with_values(self._jit.arg_names, self._constants(values))

    def _constants(self, values: Mapping[str, Any]) -> dict[str, str]:
        return {name: self.path.constant(value) for name, value in values.items()}


def _contents(config: Any) -> object:
    """Returns None for anything but a `triton.Config` whose values can be hashed."""
    if getattr(type(config), "all_kwargs", None) is not Config.all_kwargs:
        return None
    # The hook is read at each launch. A new one may close over tensors, which a key would keep alive.
    contents = (*config.all_kwargs().items(), config.pre_hook is None)
    try:
        hash(contents)
    except TypeError:
        return None
    return contents
