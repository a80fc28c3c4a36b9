"""Reads and writes the entries of one store."""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from nbxtune.core.errors import StoreError
from nbxtune.core.keys import Key
from nbxtune.core.text import LONGEST_SLUG, slug
from nbxtune.store.entry import REPLACED, Entry, NewerFormatError
from nbxtune.store.files import locked, write_atomically
from nbxtune.store.neighbours import Neighbours

_SIZE = re.compile(r"(\w+)=(\d+)(?:-(\d+))?_")


@dataclass
class Listing:
    entries: list[Entry] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)
    """A message for each file that could not be read."""


class Store:
    writes = 0
    """Counts this process's writes to any store, so that its readers know when to look again."""

    def __init__(self, root: Path) -> None:
        if root.exists() and not root.is_dir():
            raise StoreError(f"The store {root} is a file. Name a directory with --store.")
        self.root = root
        self._neighbours: dict[Path, Neighbours] = {}

    def folder(self, device: str, triton: str, kernel: str) -> Path:
        return self.root.joinpath(slug(device), f"triton-{slug(triton)}", *map(slug, kernel.split("/", 1)))

    def path(self, device: str, triton: str, key: Key) -> Path:
        # The name must not depend on the order in which a campaign lists the key's names.
        sizes = slug("_".join(f"{name}={part}" for name, part in sorted(key.parts)))
        return self.folder(device, triton, key.kernel) / f"{slug(key.dtype)}_{sizes}_{key.identity[:10]}.json"

    def read(self, device: str, triton: str, key: Key) -> Entry | None:
        """Raises StoreError for a file that is there and cannot be read."""
        return read_entry(self.path(device, triton, key))

    def list(self, under: Path | None = None) -> Listing:
        listing = Listing()
        for folder, folders, names in os.walk(under or self.root):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for name in sorted(filter(_is_entry_name, names)):
                try:
                    if entry := read_entry(os.path.join(folder, name)):
                        listing.entries.append(entry)
                except StoreError as error:
                    listing.unreadable.append(str(error))
        return listing

    def of_kernel(self, device: str, triton: str, kernel: str) -> Listing:
        listing = self.list(self.folder(device, triton, kernel))
        # Unlike names can share a folder.
        wanted = (device, triton, kernel)
        listing.entries = [e for e in listing.entries if (e.device, e.triton, e.key.kernel) == wanted]
        return listing

    def update(
        self, device: str, triton: str, key: Key, change: Callable[[Entry | None], Entry | None]
    ) -> None:
        """Under the lock, writes what `change` makes of the entry that is there now, unless that is None."""
        path = self.path(device, triton, key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with locked(path.parent):
            before = read_entry(path)
            after = change(before)
            if after is None or after == before:
                return
            neighbours = self._retire_overlapping(path, after) if after.is_served else None
            write_atomically(path, after.dumps())
            if neighbours:
                neighbours.add(path.name, after.key)
                neighbours.seal()
            Store.writes += 1

    def amend(self, entry: Entry, amended: Entry) -> None:
        """Replaces an entry, unless another writer has replaced it first."""
        self.update(entry.device, entry.triton, entry.key, lambda now: amended if now == entry else None)

    def require_writable(self) -> None:
        """So that a sweep does not learn of a read-only store after its work."""
        try:
            self.root.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.root).close()
        except OSError as error:
            raise StoreError(
                f"Cannot write to the store {self.root}: {error.strerror}. Name another with --store."
            ) from None

    def relative(self, campaign_file: Path) -> str:
        return os.path.relpath(campaign_file.resolve(), self.root.resolve())

    def campaign_file(self, entry: Entry) -> Path:
        return (self.root.resolve() / entry.campaign).resolve()

    def _retire_overlapping(self, path: Path, newcomer: Entry) -> Neighbours:
        """Comes before the newcomer's write, so that a crash never leaves two entries serving one size."""
        neighbours = self._neighbours.setdefault(path.parent, Neighbours(path.parent))
        unseen = () if neighbours.is_sealed else set(entry_files(path.parent)) - neighbours.names
        for name in sorted({*unseen, *neighbours.overlapping(newcomer.key)} - {path.name}):
            try:
                other = read_entry(path.parent / name)
            except StoreError:
                continue
            if other is None:
                continue
            neighbours.add(name, other.key)
            if other.is_served and other.key.overlaps(newcomer.key):
                retired = replace(other, status="stale", reason=f"{REPLACED} {newcomer.key.sizes}")
                write_atomically(path.parent / name, retired.dumps())
        return neighbours


def entry_files(folder: Path) -> list[str]:
    try:
        return sorted(filter(_is_entry_name, os.listdir(folder)))
    except OSError:
        return []


def sizes_in(file_name: str) -> dict[str, tuple[int, int]]:
    """Those of a key's sizes that its file's name shows for sure, so that most files need not be opened."""
    text = file_name.partition("_")[2].rpartition("_")[0]
    # A name that was cut short may end in half a number.
    text, at, sizes = text if len(text) >= LONGEST_SLUG else f"{text}_", 0, {}
    while found := _SIZE.match(text, at):
        low, high, at = int(found[2]), int(found[3] or found[2]), found.end()
        # The float 1.0 is spelt as the range from 1 to 0 would be.
        sizes[found[1]] = (low, max(low, high))
    return sizes


def _is_entry_name(name: str) -> bool:
    return name.endswith(".json") and not name.startswith(".")


def read_entry(path: str | Path) -> Entry | None:
    try:
        with open(path, "rb") as file:
            return Entry.loads(file.read())
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        newer = isinstance(error, NewerFormatError)
        way_out = "Upgrade nbxtune" if newer else "Restore the file, or delete it and sweep again"
        raise StoreError(f"Cannot read the entry {path}: {error}. It is left as it is. {way_out}.") from None
