"""`capture`: runs a program, and writes a campaign of its launches."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from nbxtune.core.errors import UsageError
from nbxtune.core.keys import digest
from nbxtune.core.recording import RecordedLaunch
from nbxtune.core.text import count, one_line
from nbxtune.core.verdicts import Tag
from nbxtune.serving import programs
from nbxtune.serving.notices import say
from nbxtune.serving.sightings import SCRIPT_MARK, SeenKernel, function_name, gather

# Holds a digest of the campaign as it was written, by which an edited one is told and kept.
_RECEIPT = "receipt"

_HEADER = """\
# Winners are `agreed`: they match the program's own config. To have a kernel's `certified`, give it
#   reference: file.py:function
# which takes the kernel's arguments by name, and writes its outputs in plain torch.
"""


def capture(command: Sequence[str], out: Path, *, force: bool) -> int:
    """Returns the program's exit code."""
    folder = out.with_name(f"{out.stem}.launches")
    _require_replaceable(out, folder, force=force)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        staging = tempfile.TemporaryDirectory(prefix=".capture-", dir=out.parent, ignore_cleanup_errors=True)
    except OSError as error:
        raise UsageError(f"Cannot write {out}: {error.strerror}. Name another place with --out.") from None
    with staging:
        stage = Path(staging.name).resolve()
        code = programs.run(command, {"capture": True, "folder": str(stage), "home": str(stage.parent)})
        kernels, problems = gather(stage)
        lost = [f"{name} ({count(calls, 'call')}): {why}." for (name, why), calls in problems.items()]
        for text in lost:
            say(None, f"Not captured: {text}")
        if not kernels and not code:
            cause = "could not be captured" if lost else f"launched no Triton kernel. {programs.UNSEEN}"
            raise UsageError(f"Nothing is written, since the program {cause}.")
        if kernels:
            _write(out, folder, stage, kernels, "".join(_campaign(command, out, folder, kernels, lost)))
    keys = [key for kernel in kernels for key in kernel.keys]
    calls = sum(key.calls for key in keys)
    seen = ", ".join([count(len(kernels), "kernel"), count(len(keys), "key"), count(calls, "call")])
    then = f"next: {shlex.join(['nbxtune', 'sweep', str(out)])}" if kernels else "nothing is written"
    say(Tag.SUMMARY, f"captured {seen}; {'the program failed, so some may be missing; ' * bool(code)}{then}")
    return code


def _require_replaceable(out: Path, folder: Path, *, force: bool) -> None:
    if out.is_dir():
        raise UsageError(f"--out {out} is a directory. Name the campaign file to write, such as app.yaml.")
    if os.path.lexists(folder) and not (folder / _RECEIPT).is_file():
        raise UsageError(f"{folder} is in the way, and is no capture's. Move it, or name another --out.")
    with contextlib.suppress(OSError):
        force = force or (folder / _RECEIPT).read_text() == digest(out.read_bytes().hex())
    if out.exists() and not force:
        raise UsageError(
            f"{out} exists, and is not as `capture` left it. Name another --out, or add --force."
        )


def _write(out: Path, folder: Path, stage: Path, kernels: list[SeenKernel], text: str) -> None:
    """The old campaign stays whole until the new one is."""
    names = {name for kernel in kernels for key in kernel.keys for name in key.recordings}
    files = {f"{name}.json" for name in names}
    files |= {
        each.file for n in names for each in RecordedLaunch.read(stage, n).storages.values() if each.file
    }
    content = text.encode()
    (stage / _RECEIPT).write_text(digest(content.hex()))
    (stage / "campaign").write_bytes(content)
    folder.mkdir(exist_ok=True)
    for file in (_RECEIPT, *files):
        shutil.move(stage / file, folder / file)
    os.replace(stage / "campaign", out)
    for old in folder.iterdir():
        if old.suffix in (".json", ".bin") and old.name not in files:
            old.unlink()


def _campaign(
    command: Sequence[str], out: Path, folder: Path, kernels: list[SeenKernel], lost: list[str]
) -> Iterator[str]:
    yield f"# The Triton launches of: {one_line(shlex.join(command))}\n#\n{_HEADER}"
    yield from (f"#\n# Not captured: {one_line(text)}\n" for text in lost)
    yield "\nkernels:"
    names: list[str] = []
    for kernel in kernels:
        names.append(name := function_name(kernel.kernel))
        place, _, attribute = kernel.kernel.removeprefix(SCRIPT_MARK).rpartition(":")
        place = os.path.relpath(place, out.resolve().parent) if os.path.isabs(place) else place
        yield f"\n  {_scalar(name if names.count(name) == 1 else f'{name}-{names.count(name)}')}:\n"
        yield f"    kernel: {_scalar(f'{place}:{attribute}')}\n"
        if not kernel.has_configs:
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
    """JSON is YAML too, but a plain word reads better without quotes."""
    is_word = isinstance(value, str) and re.fullmatch(r"[A-Za-z_][\w./-]*(:[\w.]+)?", value, re.ASCII)
    if is_word and str(value).lower() not in ("true", "false", "null"):
        return str(value)
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
