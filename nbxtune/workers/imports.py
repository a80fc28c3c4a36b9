"""Imports the code that a campaign names. Only workers do this."""

from __future__ import annotations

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

_user_folders: set[str] = set()


def load(ref: CodeRef, campaign_file: Path) -> Any:
    """Raises CampaignError for a module or name that is missing, or that cannot be imported."""
    try:
        thing: Any = _file(ref.where) if isinstance(ref.where, Path) else _module(ref.where, campaign_file)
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


def _module(name: str, campaign_file: Path) -> ModuleType:
    sys.path += [folder for folder in (str(campaign_file.parent), os.getcwd()) if folder not in sys.path]
    return importlib.import_module(name)


@functools.cache
def _file(path: Path) -> ModuleType:
    """Under the name that its neighbours import it by, so that they all share one copy of its kernels."""
    path = path.resolve()
    root, parts = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, parts = root.parent, [root.name, *parts]
    for folder in dict.fromkeys((root, path.parent)):
        _put_first(folder)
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
