"""Names, reads and writes the single files of a store, and locks out other writers.

An entry is served only from the file that is named for its key.
"""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from nbxtune.model.errors import StoreError
from nbxtune.model.keys import Key, digest
from nbxtune.model.text import LONGEST_SLUG, slug
from nbxtune.store.entry import Entry
from nbxtune.store.migrate import NewerFormatError

_SIZE = re.compile(r"(\w+)=(\d+)(?:-(\d+))?_")

DRAFT_PREFIX = ".draft"
REVOKED_SUFFIX = ".revoked"
_STRAY_SUFFIX = ".stray"
_LOCK_POLL_S = 0.005
_COARSEST_CLOCK_NS = 2_000_000_000


@functools.lru_cache(maxsize=1024)
def folder_name(device: str, triton: str, kernel: str) -> str:
    """Returns the folder of a kernel's entries, relative to the store."""
    return f"{slug(device)}/triton-{slug(triton)}/{kernel_folders(kernel)}"


def kernel_folders(kernel: str) -> str:
    return "/".join(map(slug, kernel.split("/", 1)))


def file_name(key: Key) -> str:
    # The name must not depend on the order in which a campaign lists the key's names.
    sizes = slug("_".join(f"{name}={part}" for name, part in sorted(key.parts)))
    return f"{slug(key.dtype)}_{sizes}_{key.identity[:10]}.json"


def is_entry_name(name: str) -> bool:
    return name.endswith(".json") and not name.startswith(".")


def sizes_in(name: str) -> dict[str, tuple[int, int]]:
    """Reads a key's ranges from its file's name, as far as they are sure, so that few files need opening."""
    text = name.partition("_")[2].rpartition("_")[0]
    # A size counts only if "_" follows it. A name that was cut short gets none: it may end in half a number.
    if len(text) < LONGEST_SLUG:
        text += "_"
    at, sizes = 0, {}
    while found := _SIZE.match(text, at):
        low, high, at = int(found[2]), int(found[3] or found[2]), found.end()
        # The float 1.0 is spelt as the range from 1 to 0 would be.
        sizes[found[1]] = (low, max(low, high))
    return sizes


def entry_files(folder: Path) -> list[str]:
    try:
        return sorted(filter(is_entry_name, os.listdir(folder)))
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise StoreError(unreadable_folder(error)) from None


def unreadable_folder(error: OSError) -> str:
    return f"Cannot read the folder {error.filename}: {error.strerror}. Its entries are not served."


def read_entry(path: str | Path) -> Entry | None:
    """Reads an entry's file. Returns None if it is missing, and raises StoreError if it is unreadable."""
    try:
        with open(path, "rb") as file:
            return Entry.loads(file.read())
    except (OSError, ValueError) as error:
        if isinstance(error, FileNotFoundError) and not os.path.islink(path):
            return None
        newer = isinstance(error, NewerFormatError)
        way_out = "Upgrade nbxtune" if newer else "Restore the file, or delete it and sweep again"
        raise StoreError(f"Cannot read the entry {path}: {error}. It is left as it is. {way_out}.") from None


def version_of(path: str | Path) -> object:
    """Returns a stamp that differs once the file or folder has changed."""
    try:
        status = os.stat(path)
        # A second change within one tick of the file system's clock would leave the same times.
        if time.time_ns() - status.st_ctime_ns < _COARSEST_CLOCK_NS:
            return sorted(os.listdir(path)) if os.path.isdir(path) else Path(path).read_bytes()
    except OSError:
        return None
    # `cp -p` and rsync set the time of modification, but cannot set ctime.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def write_atomically(path: Path, content: bytes) -> None:
    """Replaces a file so that a reader, or a crash, finds either the old content or the new."""
    # A process id would not do, since several hosts may share the folder.
    draft = path.with_name(f"{DRAFT_PREFIX}-{os.urandom(8).hex()}")
    try:
        with open(draft, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def keep_revocation(path: Path, revoked: Entry) -> None:
    """Saves a copy of a revoked entry beside its file, so that `merge` knows of it once it is replaced."""
    kept = path.with_suffix(f".{revoked.revocation}{REVOKED_SUFFIX}")
    if not kept.exists():
        kept.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(kept, revoked.dumps().encode())


def set_aside(stray: Path) -> Path:
    """Renames a file that is not named for its key, so that readers skip it. Returns its new path."""
    kept = stray
    while os.path.lexists(kept):
        kept = kept.with_name(kept.name + _STRAY_SUFFIX)
    return stray.rename(kept)


@contextlib.contextmanager
def locked(root: Path, folder: Path) -> Iterator[None]:
    """Keeps other writers out of one folder of the store at `root`. The lock ends with its process."""
    # Imported here because readers run inside users' programs, and need only the standard library.
    from filelock import FileLock

    # NFS can lock a file between hosts, but not a folder.
    locks = root / ".locks"
    if not (ignore_file := locks / ".gitignore").exists():
        locks.mkdir(parents=True, exist_ok=True)
        ignore_file.write_text("*\n")
    # Anyone who may write to a shared store has to be able to open its locks.
    lock = FileLock(locks / digest(str(folder.relative_to(root))), mode=0o666)
    with lock.acquire(poll_interval=_LOCK_POLL_S):
        yield
