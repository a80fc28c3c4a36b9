"""The commands that write files for people and for other tools."""

import importlib
import os
import shlex
import sys
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import nbxtune
from nbxtune.cli import options, stores
from nbxtune.cli.outcome import finish, reporting_errors
from nbxtune.core.errors import StoreError, UsageError
from nbxtune.core.text import count
from nbxtune.report.destination import choose_format, deliver
from nbxtune.report.screen import Screen
from nbxtune.store.entry import Entry
from nbxtune.store.store import Store

app = typer.Typer()

_REPORTS = {"markdown": ("md",), "html": ("htm",), "junit": ("xml",)}
_EXPORTS = {"csv": (), "python": ("py",), "nbxtensor": ()}


@app.command(epilog="Example: nbxtune init sr")
def init(
    name: Annotated[str, Argument(help="starter, or a bundled campaign such as sr or gemm.")] = "starter",
    out: Annotated[Path, Option(metavar="DIR", help="Where the files go.")] = Path(),
) -> None:
    """Write a campaign to start from. Nothing is overwritten."""
    from nbxtune.campaign import scaffold

    with reporting_errors(False):
        files = scaffold.write(name, out.expanduser())
        Screen(sys.stdout).line(f"Wrote {', '.join(map(str, files))}.")
        Screen(sys.stdout).line(f"Next: nbxtune sweep {shlex.quote(str(files[0]))}")
    finish(0, None)


@app.command(epilog="Example: nbxtune report --out report.html")
def report(
    run: Annotated[Path, Argument(help="A run's directory, or a folder of runs for its latest.")] = Path(
        "results/runs"
    ),
    form: Annotated[
        str | None,
        Option(
            "--format", metavar="FORMAT", help="markdown, html or junit. [default: by --out, or markdown]"
        ),
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="[default: standard output]")] = None,
    store: Annotated[
        Path | None, Option(metavar="DIR", help="Where the proofs are. [default: the run's store]")
    ] = None,
) -> None:
    """Write a run as Markdown, a web page or JUnit XML."""
    from nbxtune.report import run_record

    with reporting_errors(False):
        chosen = choose_format(form, out, _REPORTS)
        record = run_record.read_run(journal := run_record.find_journal(run.expanduser()))
        if out and out.resolve() in (journal.resolve(), journal.resolve().with_name("results.json")):
            raise UsageError(f"{out} is the run's own record. Name another file with --out.")
        # A run that was made on another machine names a store that is not here.
        own = Path(record.store) if record.store and os.path.isdir(record.store) else None
        record = run_record.with_proofs(record, stores.existing(store) if store else stores.in_force(own))
        _deliver(importlib.import_module(f"nbxtune.report.{chosen}").render(record), out)
    finish(0, None)


@app.command(epilog="Example: nbxtune export sr --out tuned_configs.py")
def export(
    kernel: stores.Kernel = None,
    form: Annotated[
        str | None,
        Option("--format", metavar="FORMAT", help="csv, python or nbxtensor. [default: by --out, or csv]"),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="PATH", help="A file, or a folder for nbxtensor. [default: standard output]"),
    ] = None,
    store: options.Store = None,
) -> None:
    """Write the winners as CSV, a Python module or nbxtensor's store."""
    from nbxtune.report import store_view

    with reporting_errors(False):
        chosen = choose_format(form, out, _EXPORTS)
        if chosen == "nbxtensor" and out is None:
            raise UsageError("nbxtensor's store is a folder. Name one with --out.")
        source = stores.in_force(store)
        listing = store_view.narrowed(source.list(), kernel)
        stores.warn(listing.unreadable)
        entries = [entry for entry in listing.entries if entry.is_served or chosen == "csv"]
        if not entries:
            raise StoreError(
                f"Nothing to export: the store {source.root} serves no entry of {kernel or 'any kernel'}. "
                "`nbxtune show-store` lists what it holds."
            )
        is_whole = not listing.unreadable
        if chosen == "nbxtensor" and out:
            is_whole &= _export_for_neurobrix(source, entries, out.expanduser())
        else:
            _deliver(importlib.import_module(f"nbxtune.report.{chosen}_export").render(entries), out)
    finish(0 if is_whole else 1, None)


def _export_for_neurobrix(store: Store, entries: list[Entry], root: Path) -> bool:
    from nbxtune.nbxtensor import export as nbxtensor

    done = nbxtensor.export(store, entries, root, nbxtune.__version__)
    refusals = Counter((entry.key.kernel, why) for entry, why in done.refused)
    stores.warn(
        f"Left out {count(number, 'entry', 'entries')} of {kernel}: {why}."
        for (kernel, why), number in refusals.items()
    )
    if not done.documents:
        raise UsageError(
            "No entry can be stated truthfully in nbxtensor's format, which is for neurobrix's own kernels. "
            "For others, use --format python."
        )
    for file, document in done.documents.items():
        Screen(sys.stdout).line(f"Wrote {file}: {count(len(document['entries']), 'entry', 'entries')}")
    return not done.refused


def _deliver(text: str, out: Path | None) -> None:
    deliver(text, out and out.expanduser())
    if out:
        Screen(sys.stderr).line(f"Wrote {out}")
