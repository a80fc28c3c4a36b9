"""The commands that run kernels: sweep, certify and plan."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import nbxtune
from nbxtune import _commands
from nbxtune.cli import options
from nbxtune.cli.outcome import finish, for_people, reporting_errors
from nbxtune.core.records import to_data
from nbxtune.report.screen import Screen

app = typer.Typer()

Campaigns = Annotated[list[Path] | None, Argument(metavar="CAMPAIGN...", show_default=False)]


@app.command(epilog="Example: nbxtune sweep campaigns/sr.yaml --budget 10m --keep-going")
def sweep(
    campaigns: Campaigns = None,
    store: options.Store = None,
    out: options.Out = None,
    device: options.Device = "auto",
    only: options.Only = None,
    keep_going: options.KeepGoing = False,
    fresh: Annotated[bool, Option("--fresh", help="Tune keys that are current too.")] = False,
    budget: Annotated[str | None, Option(metavar="TIME", help="End after this long, such as 10m.")] = None,
    jobs: options.Jobs = None,
    search: Annotated[
        str | None, Option(metavar="HOW", help="exhaustive or guided, whatever the campaign says.")
    ] = None,
    config: Annotated[
        str | None, Option(metavar="VALUES", help="Try only this config, and store nothing.")
    ] = None,
    replay: Annotated[
        Path | None, Option(metavar="RUN", help="Search on a run's recorded samples, with no GPU.")
    ] = None,
    seed: options.Seed = None,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Tune every key that has no current entry."""
    with reporting_errors(as_json):
        result = nbxtune.sweep(
            campaigns or (),
            store=store,
            out=out,
            device=device,
            only=only or (),
            keep_going=keep_going,
            fresh=fresh,
            budget=budget,
            jobs=jobs,
            search=search,
            config=config,
            replay=replay,
            seed=seed,
            verbose=verbose,
            console=for_people(as_json),
        )
    finish(result.exit_code, result.as_data() if as_json else None)


@app.command(epilog="Example: nbxtune certify --max-slowdown 5%")
def certify(
    campaigns: Campaigns = None,
    store: options.Store = None,
    out: options.Out = None,
    device: options.Device = "auto",
    only: options.Only = None,
    keep_going: options.KeepGoing = False,
    max_slowdown: Annotated[
        str, Option(metavar="PERCENT", help="A winner this much slower has regressed.")
    ] = "10%",
    jobs: options.Jobs = None,
    seed: options.Seed = None,
    verbose: options.Verbose = False,
    as_json: options.Json = False,
) -> None:
    """Prove and time this device's entries again."""
    with reporting_errors(as_json):
        result = nbxtune.certify(
            campaigns or (),
            store=store,
            out=out,
            device=device,
            only=only or (),
            keep_going=keep_going,
            max_slowdown=max_slowdown,
            jobs=jobs,
            seed=seed,
            verbose=verbose,
            console=for_people(as_json),
        )
    finish(result.exit_code, result.as_data() if as_json else None)


@app.command(epilog="Example: nbxtune plan campaigns/fp4.yaml --target sm_100")
def plan(
    campaigns: Annotated[list[Path], Argument(metavar="CAMPAIGN...", show_default=False)],
    target: Annotated[
        str | None, Option(metavar="CARD", help="Compile for sm_80, sm_90, sm_100, gfx942...")
    ] = None,
    only: options.Only = None,
    jobs: options.Jobs = None,
    as_json: options.Json = False,
) -> None:
    """Check a campaign and count its work, with no GPU."""
    from nbxtune.report import forecast_view

    with reporting_errors(as_json):
        forecast = _commands.plan(campaigns, target=target, only=only or (), jobs=jobs)
        forecast_view.show(Screen(for_people(as_json)), forecast)
    finish(forecast.exit_code, to_data(forecast) if as_json else None)
