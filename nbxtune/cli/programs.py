"""The commands that run a user's program: capture and run."""

import os
import resource
import signal
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

import nbxtune
from nbxtune.cli import options
from nbxtune.cli.outcome import finish, reporting_errors
from nbxtune.core.errors import UsageError
from nbxtune.serving.api import ON_MISS
from nbxtune.store.settings import absolute

app = typer.Typer()

Command = Annotated[
    list[str] | None,
    Argument(metavar="COMMAND", help="The program and its arguments, after --.", show_default=False),
]
# The program's own flags follow its name, with or without `--`.
_PROGRAM_ENDS_FLAGS = {"allow_interspersed_args": False}


@app.command(
    context_settings=_PROGRAM_ENDS_FLAGS, epilog="Example: nbxtune capture --out app.yaml -- python app.py"
)
def capture(
    out: Annotated[Path, Option(metavar="FILE", help="The campaign to write.", show_default=False)],
    command: Command = None,
    force: Annotated[bool, Option("--force", help="Replace a campaign that has been edited.")] = False,
) -> None:
    """Run a program, and write a campaign of its launches."""
    from nbxtune.serving import capturing

    with reporting_errors(as_json=False):
        code = capturing.capture(command or [], out.expanduser(), force=force)
    _end_as_the_program_did(code)


@app.command(context_settings=_PROGRAM_ENDS_FLAGS, epilog="Example: nbxtune run --strict -- python app.py")
def run(
    command: Command = None,
    store: options.Store = None,
    strict: Annotated[
        bool, Option("--strict", help="Raise an error for a launch with no certified winner.")
    ] = False,
    on_miss: Annotated[str | None, Option(metavar="HOW", help="default, tune, or error as --strict.")] = None,
) -> None:
    """Run a program with the stored winners served to it."""
    from nbxtune.serving import programs

    with reporting_errors(as_json=False):
        if on_miss not in (None, *(["error"] if strict else ON_MISS)):
            raise UsageError(f"--on-miss takes one of {', '.join(ON_MISS)}, and --strict means error.")
        root = absolute(store) if store else nbxtune.directory()
        is_named = bool(store or os.environ.get("NBXTUNE_STORE"))
        how = "error" if strict else on_miss or "default"
        code = programs.run_served(command or [], root, how, store_is_named=is_named)
    _end_as_the_program_did(code)


def _end_as_the_program_did(code: int) -> NoReturn:
    if code < 0:
        # The core worth having is the program's.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    finish(code if code >= 0 else 128 - code, None)
