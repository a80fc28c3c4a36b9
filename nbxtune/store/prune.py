"""Drops the entries that are no longer served."""

from __future__ import annotations

from nbxtune.core.errors import StoreError
from nbxtune.store.entry import Entry
from nbxtune.store.files import locked
from nbxtune.store.store import Listing, Store


def prune(store: Store, *, dry_run: bool) -> Listing:
    """Returns the entries dropped, and the unreadable files, which stay."""
    listing = store.list()
    unserved = [entry for entry in listing.entries if not entry.is_served]
    # A copy of a file under another name is listed too, and is not the store's to delete.
    by_file = {store.path(e.device, e.triton, e.key): e for e in unserved if _is_filed(store, e)}
    dropped = [entry for entry in by_file.values() if dry_run or _drop(store, entry)]
    return Listing(sorted(dropped, key=lambda e: (e.device, e.triton, e.key.order)), listing.unreadable)


def _is_filed(store: Store, entry: Entry) -> bool:
    try:
        return store.read(entry.device, entry.triton, entry.key) == entry
    except StoreError:
        return False


def _drop(store: Store, entry: Entry) -> bool:
    path = store.path(entry.device, entry.triton, entry.key)
    try:
        with locked(path.parent):
            # A sweep may have stored a new winner since the listing.
            if is_unchanged := _is_filed(store, entry):
                path.unlink()
    except OSError as error:
        raise StoreError(f"Cannot delete {path}: {error.strerror}. Mend that and prune again.") from None
    return is_unchanged
