"""Spells the captured kernels as a campaign, in YAML that is meant to be read and edited."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

from nbxtune.capture.seen_launches import SCRIPT_MARK, SeenKernel, function_name
from nbxtune.model.text import one_line

Fields: TypeAlias = Mapping[str, object]
"""What every kernel is given, beside its recordings."""

AUTO: Fields = {"grid": "auto"}

_HEADER = """\
# Winners are `agreed`: they match the program's own config. To have a kernel's `certified`, give it
#   reference: file.py:function
# which takes the kernel's arguments by name, and writes its outputs in plain torch.
"""


def render(program: str, folder: Path, kernels: list[SeenKernel], lost: list[str], fields: Fields) -> str:
    """The text of a campaign that lies beside its recordings' `folder`. `lost` says what was not captured."""
    return "".join(_pieces(program, folder, kernels, lost, fields))


def kernel_names(kernels: list[SeenKernel]) -> list[str]:
    """Names each kernel after its function, with a number for the second of a name."""
    names = [function_name(kernel.kernel) for kernel in kernels]
    numbers = (names[: place + 1].count(name) for place, name in enumerate(names))
    return [name if number == 1 else f"{name}-{number}" for name, number in zip(names, numbers, strict=True)]


def _pieces(
    program: str, folder: Path, kernels: list[SeenKernel], lost: list[str], fields: Fields
) -> Iterator[str]:
    yield f"# The Triton launches of: {one_line(program)}\n#\n{_HEADER}"
    yield from (f"#\n# Not captured: {one_line(text)}\n" for text in lost)
    yield "\nkernels:"
    for name, kernel in zip(kernel_names(kernels), kernels, strict=True):
        place, _, attribute = kernel.kernel.removeprefix(SCRIPT_MARK).rpartition(":")
        place = os.path.relpath(place, folder.parent.resolve()) if os.path.isabs(place) else place
        if kernel.saved_as:
            place = f"{folder.name}/{kernel.saved_as}.json"
        yield f"\n  {_scalar(name)}:\n"
        if kernel.saved_as:
            yield "    # The program makes this kernel as it runs. This file says how to make it again.\n"
        yield f"    kernel: {_scalar(f'{place}:{attribute}')}\n"
        if kernel.bucketed:
            yield f"    buckets: {{{', '.join(f'{_scalar(size)}: pow2' for size in kernel.bucketed)}}}\n"
        yield from (f"    {name}: {_scalar(value)}\n" for name, value in fields.items())
        if not (kernel.has_configs or "grid" in fields):
            yield "    # It has no config list, so it stays as it is launched. To tune its options:\n"
            yield "    # grid: {num_warps: [1, 2, 4, 8], num_stages: [1, 2, 3, 4]}\n"
        yield f"    captured:\n      folder: {_scalar(folder.name)}\n"
        if kernel.kernel.startswith(SCRIPT_MARK):
            yield f"      script: {_scalar(place)}\n"
        yield "      keys:\n"
        for key in kernel.keys:
            values = ", ".join(f"{_scalar(part)}: {_scalar(value)}" for part, value in key.key.items())
            yield f"        - {{dtype: {key.dtype}, key: {{{values}}}, calls: {key.calls},\n"
            yield f"           recordings: {json.dumps(key.recordings)}}}\n"


def _scalar(value: object) -> str:
    """Spells a value in YAML: a plain word as it is, and anything else as JSON, which YAML also reads."""
    is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z_][\w./-]*(:[\w.]+)?", value, re.ASCII)
    if is_word and str(value).lower() not in ("true", "false", "null"):
        return str(value)
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
