"""The files that a cluster's nodes need, since they share no file system with the driver."""

from __future__ import annotations

import dataclasses
import io
import os
import pickle
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from nbxtune.core.errors import UsageError
from nbxtune.core.plan import CodeRef, KernelPlan
from nbxtune.core.units import format_size
from nbxtune.workers import node

# Ray keeps the archive in its head node's memory, and refuses one of twice this size.
MOST_BYTES = 250_000_000
_PACKAGE = Path(__file__).parents[2]
# A folder that holds one of these is a Python environment, or the directory of an earlier run.
_NOT_CODE = ("pyvenv.cfg", "conda-meta", "journal.jsonl")


class Shipment:
    def __init__(self, plans: Iterable[KernelPlan], private: Sequence[Path]) -> None:
        roots = {_root_of(path) for path in {path for plan in plans for path in _paths_in(plan)}}
        self._roots = sorted(roots)
        self._private = {folder.resolve() for folder in private}

    def write(self, archive: Path) -> None:
        """nbxtune goes too, so that every node runs the driver's version of it."""
        files = self._files()
        with zipfile.ZipFile(archive, "w", strict_timestamps=False) as packed:
            for file in _PACKAGE.rglob("*.py"):
                packed.write(file, file.relative_to(_PACKAGE.parent))
            for file in files:
                packed.write(file, f"{node.MIRROR_NAME}{file}")

    def dumps(self, message: object) -> bytes:
        """Pickled so that each path into the shipment reads, on a node, as that node's copy."""
        stream = io.BytesIO()
        pickler = pickle.Pickler(stream)
        pickler.dispatch_table = {type(_PACKAGE): self._reduce}
        pickler.dump(message)
        return stream.getvalue()

    def _reduce(self, path: Path) -> tuple[Any, ...]:
        # A relative path is the campaign as the user named it, and is only ever shown.
        return (node.mirrored if path.is_absolute() else Path), (str(path),)

    def _files(self) -> Iterable[Path]:
        sizes: dict[Path, int] = {}
        total = 0
        for root in self._roots:
            for file in self._walk(root, frozenset()) if root.is_dir() else [root]:
                if file not in sizes and file.is_file() and os.access(file, os.R_OK):
                    sizes[file] = file.stat().st_size
                    total += sizes[file]
                if total > MOST_BYTES:
                    largest = max(sizes, key=sizes.__getitem__)
                    raise UsageError(
                        f"--ray sends {root} to every node, and that is over the limit of "
                        f"{format_size(MOST_BYTES)}: {largest} alone is {format_size(sizes[largest])}. "
                        "Move the campaign and its code to a folder of their own, or the large files out."
                    )
        return sizes

    def _walk(self, folder: Path, above: frozenset[Path]) -> Iterator[Path]:
        above |= {folder.resolve()}
        for path in sorted(folder.iterdir()) if os.access(folder, os.R_OK | os.X_OK) else ():
            if path.name.startswith(".") or path.name == "__pycache__":
                continue
            if not path.is_dir():
                yield path
            elif path.resolve() not in above | self._private and not _is_no_code(path):
                yield from self._walk(path, above)


def _is_no_code(folder: Path) -> bool:
    return any(os.path.exists(folder / name) for name in _NOT_CODE)


def _paths_in(value: object) -> Iterator[Path]:
    if isinstance(value, Path):
        yield from [value] if value.is_absolute() else []
    elif isinstance(value, CodeRef) and isinstance(value.where, str):
        # Workers also look for a module in the working directory. Any other must be installed on the nodes.
        top = value.where.partition(".")[0]
        yield from filter(
            Path.exists, (Path.cwd() / top, Path.cwd() / f"{top}.py") if top != "nbxtune" else ()
        )
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _paths_in(item)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            yield from _paths_in(getattr(value, field.name))


def _root_of(path: Path) -> Path:
    """A file goes with its neighbours, which it may import, and with the whole of its package."""
    root = Path(os.path.normpath(path.parent if path.is_file() else path))
    while (root / "__init__.py").is_file() and (root.parent / "__init__.py").is_file():
        root = root.parent
    return root
