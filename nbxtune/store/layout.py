"""Names the folder and the file of each entry. An entry is served from that file and from no other."""

from __future__ import annotations

import functools
import re

from nbxtune.model.keys import Key
from nbxtune.model.text import LONGEST_SLUG, slug

_SIZE = re.compile(r"(\w+)=(\d+)(?:-(\d+))?_")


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
