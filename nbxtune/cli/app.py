"""The `nbxtune` command."""

import json
import sys
from itertools import takewhile
from typing import Annotated, Any

import typer
from typer import Option
from typer.core import TyperGroup

import nbxtune
from nbxtune.cli import programs, publishing, stores, tuning


class _Commands(TyperGroup):
    """Under `--json`, a mistake in the flags gets its document too."""

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:
            # Its class is click's in some versions of typer, and typer's own in others.
            if hasattr(error, "format_message") and "--json" in takewhile("--".__ne__, sys.argv):
                print(json.dumps({"exit_code": 2, "error": error.format_message()}))
            raise


# Plain help, since importing rich's takes longer than all else here.
app = typer.Typer(
    cls=_Commands,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"nbxtune {nbxtune.__version__}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Tunes Triton kernels from a YAML campaign, and stores only winners that it has proven."""


for commands in (tuning, stores, programs, publishing):
    app.add_typer(commands.app)


def main() -> None:
    app(prog_name="nbxtune")
