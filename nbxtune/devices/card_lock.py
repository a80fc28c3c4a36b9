"""Makes all runs on one machine take turns on a card, so that none is timed while another uses it."""

from __future__ import annotations

import fcntl
import os
import tempfile


class CardLock:
    def __init__(self, card_id: str) -> None:
        # Not TMPDIR, which two jobs on one machine often do not share.
        folder = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
        path = os.path.join(folder, f"nbxtune-{card_id}.lock")
        try:
            # Linux may refuse O_CREAT on another user's file there, even though it exists.
            self._handle = os.open(path, os.O_RDONLY)
        except FileNotFoundError:
            self._handle = os.open(path, os.O_RDONLY | os.O_CREAT)
            os.fchmod(self._handle, 0o444)

    def __enter__(self) -> None:
        fcntl.flock(self._handle, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        fcntl.flock(self._handle, fcntl.LOCK_UN)
