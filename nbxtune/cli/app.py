"""The `nbxtune` command."""

from typing import Annotated

import typer
from typer import Option

import nbxtune
from nbxtune.cli import programs, publishing, stores, tuning

# Plain help, since importing rich's takes longer than all else here.
app = typer.Typer(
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
