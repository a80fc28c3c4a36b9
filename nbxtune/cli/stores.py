"""The commands that read and tidy stores."""

import sys
from typing import Annotated

import typer
from typer import Argument

import nbxtune
from nbxtune.cli import options
from nbxtune.cli.outcome import finish, reporting_errors
from nbxtune.report.screen import Screen
from nbxtune.store.settings import absolute
from nbxtune.store.store import Store

app = typer.Typer()


@app.command(epilog="Example: nbxtune show-store sr/conv2d -v")
def show_store(
    kernel: Annotated[str | None, Argument(help="A kernel's or a campaign's name, or a pattern.")] = None,
    store: options.Store = None,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """List the stored winners."""
    from nbxtune.report import store_view

    with reporting_errors(as_json):
        root = absolute(store) if store else nbxtune.directory()
        listing = store_view.narrowed(Store(root).list(), kernel)
        for message in listing.unreadable:
            Screen(sys.stderr).line(message, "yellow")
        if not as_json:
            store_view.show(Screen(sys.stdout), root, listing.entries, verbose=verbose)
    finish(0, store_view.as_data(root, listing) if as_json else None)
