"""Puts a captured campaign and its recordings in place, so that a stop at any moment harms no earlier one.

    app.yaml                the campaign
    app.launches/*.json     recordings, and the *.bin files that they name. A name is a digest of the content.
                            A kernel that cannot be imported is described in such a file too.
    app.launches/receipt    a digest of each campaign that `capture` has written, to tell an edited one by

New recordings are added beside the old. Then one rename replaces the campaign, and only after that are the
recordings removed that no campaign names any more.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import shutil
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from nbxtune.capture.recording import RecordedLaunch
from nbxtune.capture.seen_launches import SeenKernel
from nbxtune.model.errors import UsageError
from nbxtune.model.keys import digest
from nbxtune.store.files import write_atomically


class Destination:
    def __init__(self, out: Path, *, force: bool) -> None:
        """Raises `UsageError` if writing to `out` would destroy something of the user's."""
        if out.is_dir():
            raise UsageError(
                f"--out {out} is a directory. Name the campaign file to write, such as app.yaml."
            )
        self.out = out
        self.folder = out.with_name(f"{out.stem}.launches")
        self._receipt = self.folder / "receipt"
        self._force = force
        if os.path.lexists(self.folder) and not self._is_our_folder():
            raise UsageError(f"{self.folder} was not made by `capture`. Move it, or name another --out.")
        if not force and self._is_users_file(out):
            raise UsageError(
                f"{out} exists, and is not as `capture` left it. Name another --out, or add --force."
            )

    def choose_file(self, *, is_complete: bool) -> Path:
        """`out`, unless that holds a campaign to keep. Then it is a file beside it, as `app.partial.yaml`."""
        # The user may have edited it while the program ran.
        is_edited = not self._force and self._is_users_file(self.out)
        if not is_edited and (is_complete or not self.out.exists()):
            return self.out
        word = "new" if is_complete else "partial"
        words = itertools.chain([word], (f"{word}-{number}" for number in itertools.count(2)))
        files = (self.out.with_name(f"{self.out.stem}.{each}{self.out.suffix}") for each in words)
        return next(file for file in files if not self._is_users_file(file))

    def with_earlier_recordings(self, kernel: SeenKernel, staging: Path) -> SeenKernel:
        """Keeps an earlier capture's recording of a launch, so that its entry stays current."""

        def earlier(name: str) -> str:
            return self._earlier.get(RecordedLaunch.read(staging, name).outline, name)

        keys = [
            replace(key, recordings=list(dict.fromkeys(map(earlier, key.recordings)))) for key in kernel.keys
        ]
        return replace(kernel, keys=keys)

    @functools.cached_property
    def _earlier(self) -> dict[str, str]:
        """The names of the folder's intact recordings, by their outlines."""
        names = {}
        for file in sorted(self.folder.glob("*.json")):
            with contextlib.suppress(OSError, ValueError):
                recording = RecordedLaunch.read(self.folder, file.stem)
                if all((self.folder / each.file).exists() for each in recording.storages.values()):
                    names[recording.outline] = file.stem
        return names

    def save(
        self, file: Path, text: str, staging: Path, recordings: Collection[str], kernels: Collection[str] = ()
    ) -> None:
        """Writes the campaign, with the named recordings and saved kernels from `staging`."""
        content = text.encode()
        self.folder.mkdir(exist_ok=True)
        with open(self._receipt, "ab") as receipt:
            receipt.write(f"\n{digest(content.hex())}".encode())
        recordings = [name for name in recordings if (staging / f"{name}.json").exists()]
        names = {f"{name}.json" for name in (*recordings, *kernels)}
        for name in recordings:
            names |= {each.file for each in RecordedLaunch.read(staging, name).storages.values() if each.file}
        for name in names:
            # In two steps, since a move is a copy if the folder is a link to another disk.
            os.replace(shutil.move(staging / name, self.folder / f".draft-{name}"), self.folder / name)
        write_atomically(file, content)
        # The capture is saved by now, and an unused recording does no harm.
        with contextlib.suppress(OSError):
            self._remove_unused_recordings(file)

    def _remove_unused_recordings(self, written: Path) -> None:
        """Any campaign beside the folder may name some: the earlier one, or a copy that the user made."""
        suffixes = {".yaml", ".yml", self.out.suffix}
        beside = [file for file in written.parent.iterdir() if file.suffix in suffixes and file.is_file()]
        campaigns = b"".join(file.read_bytes() for file in beside)
        kept = bytearray()
        for recording in self.folder.glob("*.json"):
            if os.fsencode(recording.stem) in campaigns:
                kept += recording.read_bytes()
            else:
                recording.unlink()
        for storage in self.folder.glob("*.bin"):
            if os.fsencode(storage.name) not in kept:
                storage.unlink()

    def _is_our_folder(self) -> bool:
        # A first capture may have been killed just after it made the folder.
        return self._receipt.is_file() or (self.folder.is_dir() and not any(self.folder.iterdir()))

    def _is_users_file(self, file: Path) -> bool:
        """Whether the file exists, and is not one that `capture` wrote."""
        try:
            return digest(file.read_bytes().hex()).encode() not in self._receipt.read_bytes().split()
        except OSError:
            return file.exists()
