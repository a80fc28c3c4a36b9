"""Python runs this as it starts, in every process of a program under `nbxtune run` or `capture`.

It waits for the program to import Triton, which reads its settings from the environment only then.
"""

from __future__ import annotations

import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = os.path.dirname(os.path.dirname(_HERE))


class _AwaitingTriton:
    def __init__(self) -> None:
        self._usual_path = list(sys.path)
        self._is_searching = False

    def find_spec(self, name: str, *_: object) -> object:
        if name != "triton" or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_start(module: object) -> None:
                execute(module)  # type: ignore[arg-type]
                self._start()

            vars(spec.loader)["exec_module"] = execute_and_start
        return spec

    def _start(self) -> None:
        sys.meta_path.remove(self)  # type: ignore[arg-type]
        # The program's Python need not be the one that nbxtune is installed in.
        if "nbxtune" not in sys.modules:
            spec = importlib.util.spec_from_file_location("nbxtune", os.path.join(_PACKAGE, "__init__.py"))
            assert spec and spec.loader
            sys.modules["nbxtune"] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules["nbxtune"])
        from nbxtune.serving.inside import follow_orders

        follow_orders(os.environ["NBXTUNE_ORDERS"], self._usual_path)


def _run_the_one_that_this_hides() -> None:
    ours = sys.modules.pop(__name__)
    try:
        import sitecustomize  # type: ignore[import-not-found] # noqa: F401
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    if sys.hexversion >= 0x030B0000 and "NBXTUNE_ORDERS" in os.environ:
        sys.meta_path.insert(0, _AwaitingTriton())  # type: ignore[arg-type]
    _run_the_one_that_this_hides()
