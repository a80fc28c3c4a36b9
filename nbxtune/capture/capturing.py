"""`nbxtune capture`: runs a program, and writes a campaign of its launches."""

from __future__ import annotations

import contextlib
import math
import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nbxtune.capture import campaign_text
from nbxtune.capture.campaign_text import Fields
from nbxtune.capture.destination import Destination
from nbxtune.capture.seen_launches import SeenKernel, gather
from nbxtune.model.errors import NbxtuneError, UsageError
from nbxtune.model.text import count
from nbxtune.model.verdicts import Tag
from nbxtune.serving import programs
from nbxtune.serving.boot import sitecustomize as boot
from nbxtune.serving.notices import say

_COMPILED = (
    "The program uses torch.compile, and was run eagerly to see its own Triton kernels. "
    "Those that Inductor generates are left to it."
)


@dataclass(frozen=True)
class Capture:
    file: Path | None
    """The campaign that was written, which may lie beside the one asked for. None if nothing was seen."""
    exit_code: int
    """The program's, which is negative if a signal ended it. It is 0 if the time limit ended it."""
    was_stopped: bool
    """Whether the user stopped the program, as with Ctrl-C."""
    kernels: Sequence[SeenKernel] = ()


def capture(
    command: Sequence[str],
    out: Path,
    *,
    force: bool,
    stop_after_s: float = math.inf,
    fields: Fields | None = None,
    is_swept_next: bool = False,
    variables: Mapping[str, str] | None = None,
) -> Capture:
    """Raises if the program succeeded and the capture did not."""
    destination, fields = Destination(out, force=force), fields or {}
    with staging_folder(out) as staging:
        options = {"campaign_folder": str(staging.parent), "grid": str(fields.get("grid", ""))}
        ran = programs.run(command, "nbxtune.capture.inside", staging, options, variables, stop_after_s)
        if ran.exit.timed_out:
            ran = replace(ran, exit=replace(ran.exit, code=0))
        if boot.COMPILES in ran.flags:
            say(None, _COMPILED)
        kernels, lost = read_staged(staging)
        if not kernels:
            cause = "no launch could be captured" if lost else ran.why_no_launches()
            if ran.exit.timed_out and not (lost or ran.hook_failed):
                cause = "--stop-after ended the program before any launch was seen. Give it more time"
            if ran.exit.code:
                say(Tag.SUMMARY, f"captured {_totals(kernels)}; nothing is written, since {cause}.")
                return Capture(None, ran.exit.code, ran.exit.was_stopped)
            raise (NbxtuneError if ran.hook_failed else UsageError)(f"Nothing is written, since {cause}.")
        # Ctrl-C is how a server is meant to end under `tune`.
        shortfall = "" if is_swept_next and ran.exit.was_stopped else _why_incomplete(ran)
        file = destination.choose_file(is_complete=not shortfall)
        write_campaign(shlex.join(command), destination, file, staging, kernels, lost, fields)

    summary = [f"captured {_totals(kernels)}"]
    if ran.exit.timed_out:
        summary.append("--stop-after ended the program")
    if shortfall:
        summary.append(f"{shortfall}, so some may be missing")
    if file != out:
        summary.append(f"{out} is kept, and renaming {file} replaces it")
    if shortfall or not is_swept_next:
        summary.append(f"next: {shlex.join(['nbxtune', 'sweep', str(file)])}")
    say(Tag.SUMMARY, "; ".join(summary))
    if ran.hook_failed and not ran.exit.code:
        raise NbxtuneError(
            "The capture is incomplete, for the reason given above. Mend that, and run it again."
        )
    return Capture(file, ran.exit.code, ran.exit.was_stopped, kernels)


def read_staged(staging: Path) -> tuple[list[SeenKernel], list[str]]:
    """Returns the kernels that were recorded. Also prints and returns a sentence for each that was not."""
    kernels, problems = gather(staging)
    lost = [f"{name} ({count(calls, 'call')}): {why}." for (name, why), calls in problems.items()]
    for text in lost:
        say(None, f"Not captured: {text}")
    return kernels, lost


def write_campaign(
    program: str,
    destination: Destination,
    file: Path,
    staging: Path,
    kernels: list[SeenKernel],
    lost: list[str],
    fields: Fields,
) -> None:
    try:
        if "grid" in fields:
            kernels = [destination.with_earlier_recordings(kernel, staging) for kernel in kernels]
        text = campaign_text.render(program, destination.folder, kernels, lost, fields)
        recordings = {name for kernel in kernels for key in kernel.keys for name in key.recordings}
        destination.save(
            file, text, staging, recordings, {each.saved_as for each in kernels if each.saved_as}
        )
    except OSError as error:
        raise NbxtuneError(_cannot_write(file, error)) from None


@contextlib.contextmanager
def staging_folder(out: Path) -> Iterator[Path]:
    """Where the program's processes write. It is beside `out`, since /tmp is often too small for tensors."""
    with contextlib.ExitStack() as stack:
        try:
            out.parent.mkdir(parents=True, exist_ok=True)
            made = tempfile.TemporaryDirectory(prefix=".capture-", dir=out.parent, ignore_cleanup_errors=True)
            programs.prepare(folder := Path(stack.enter_context(made)).resolve())
        except OSError as error:
            raise UsageError(_cannot_write(out, error)) from None
        yield folder


def _why_incomplete(ran: programs.ProgramRun) -> str:
    """Empty if the capture holds a whole run of the program."""
    if ran.exit.was_stopped:
        return "the program was stopped"
    if ran.exit.code:
        return "the program failed"
    return "recording failed" if ran.hook_failed else ""


def _totals(kernels: list[SeenKernel]) -> str:
    keys = [key for kernel in kernels for key in kernel.keys]
    calls = sum(key.calls for key in keys)
    return ", ".join([count(len(kernels), "kernel"), count(len(keys), "key"), count(calls, "call")])


def _cannot_write(file: Path, error: OSError) -> str:
    return f"Cannot write {file}: {error.strerror}. Name another place with --out."
