"""Imports the code that a campaign names. Only workers do this."""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.util
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from nbxtune.core.errors import did_you_mean
from nbxtune.core.keys import digest
from nbxtune.core.plan import CodeRef
from nbxtune.workers import definitions

_user_folders: set[str] = set()


def load(ref: CodeRef, campaign_file: Path) -> Any:
    """Raises CampaignError for a module or name that is missing, or that cannot be imported."""
    sys.path += [folder for folder in (str(campaign_file.parent), os.getcwd()) if folder not in sys.path]
    try:
        thing: Any
        if not isinstance(ref.where, Path):
            thing = importlib.import_module(ref.where)
        else:
            thing = _definition(ref.where, ref.name.partition(".")[0]) if ref.in_script else _file(ref.where)
    except (Exception, SystemExit) as error:
        ref.source.fail(f"cannot import {ref.where}: {_describe(error)}. {_way_out(ref, error)}")
    for part in ref.name.split("."):
        if not hasattr(thing, part):
            names = [
                name for name, value in vars(thing).items() if callable(value) and not name.startswith("__")
            ]
            ref.source.fail(f"{ref} does not exist: there is no {part!r}. {did_you_mean(part, names)}")
        thing = getattr(thing, part)
    return thing


@functools.cache
def _file(path: Path) -> ModuleType:
    """Under the name that its neighbours import it by, so that they all share one copy of its kernels."""
    path = path.resolve()
    parts = _make_importable(path)
    name = ".".join(parts)
    if all(part.isidentifier() for part in parts) and _origin(name) == path:
        return importlib.import_module(name)
    # Its name is taken, as `select.py` is, or is no identifier.
    spec = importlib.util.spec_from_file_location(f"campaign_code_{digest(str(path))}", path)
    if spec is None or spec.loader is None:
        raise ImportError("it is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.cache
def _definition(script: Path, name: str) -> ModuleType:
    """A module with what one name needs of a script, since importing it would run the program."""
    module = ModuleType(f"campaign_code_{digest([str(script), name])}")
    module.__file__ = str(script)
    module.__package__ = ".".join(_make_importable(script)[:-1])
    sys.modules[module.__name__] = module
    needed = definitions.needed_for(name, ast.parse(script.read_bytes(), script))
    exec(compile(needed, script, "exec", dont_inherit=True), vars(module))
    return module


def _make_importable(path: Path) -> list[str]:
    """Returns the parts of its dotted name."""
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    for folder in dict.fromkeys((root, path.parent)):
        _put_first(folder)
    return parts


def _origin(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ModuleNotFoundError, ValueError):
        return None
    return Path(spec.origin).resolve() if spec and spec.origin else None


def _put_first(folder: Path) -> None:
    """Another campaign's `helpers.py` must not answer for this folder's."""
    others = _user_folders - {str(folder)}
    for name, module in list(sys.modules.items()) if others else ():
        top = name.partition(".")[0]
        file = vars(module).get("__file__") or "" if isinstance(module, ModuleType) else ""
        is_theirs = any(file.startswith((f"{other}/{top}.py", f"{other}/{top}/")) for other in others)
        if is_theirs and ((folder / f"{top}.py").exists() or (folder / top / "__init__.py").exists()):
            del sys.modules[name]
    _user_folders.add(str(folder))
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]


def _describe(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" ({os.path.basename(frames[-1].filename)}:{frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"


def _way_out(ref: CodeRef, error: BaseException) -> str:
    if not isinstance(error, ModuleNotFoundError):
        return "Mend that, so that the code can be imported."
    if str(ref.where).startswith(error.name or "/"):
        return "Install it, check its spelling, or name a file beside the campaign as `file.py:name`."
    return f"Install {error.name}."
