"""Finds the name under which another process can import a kernel."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from nbxtune.core.recording import NotCapturableError
from nbxtune.launch import wrappers
from nbxtune.serving.sightings import SCRIPT_MARK


@functools.cache
def locate(kernel: Any, usual_path: tuple[str, ...]) -> str:
    """`module:name`, or `/path/file.py:name` with a mark before it if the file is the program itself.

    `usual_path` is where modules are found without the program's help.
    """
    home = wrappers.python_function(kernel).__globals__
    others = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    for namespace in itertools.chain([home], others):
        if name := next(_names_of(kernel, namespace, look_in_classes=namespace is home), None):
            return f"{_place(namespace, usual_path)}:{name}"
    raise NotCapturableError("no module has it at its top level, so it cannot be imported")


def _names_of(kernel: Any, namespace: Mapping[str, Any], *, look_in_classes: bool) -> Iterator[str]:
    for name, thing in list(namespace.items()):
        thing = thing.__func__ if type(thing) is staticmethod else thing
        for depth, layer in enumerate(wrappers.layers(thing)):
            if layer is kernel:
                yield name + ".fn" * depth
        if look_in_classes and inspect.isclass(thing):
            yield from (f"{name}.{inner}" for inner in _names_of(kernel, vars(thing), look_in_classes=False))


def _place(namespace: Mapping[str, Any], usual_path: tuple[str, ...]) -> str:
    name, file = str(namespace.get("__name__")), os.path.realpath(namespace.get("__file__") or "")
    if not file.endswith(".py") or not os.path.isfile(file):
        raise NotCapturableError("it is not defined in a .py file")
    if name in ("__main__", "__mp_main__"):
        return SCRIPT_MARK + file
    for folder in usual_path:
        stem = os.path.join(folder, *name.split("."))
        if file in map(os.path.realpath, (f"{stem}.py", f"{stem}/__init__.py")):
            return name
    return file
