"""The commands that run a user's program: capture and run."""

import typer

app = typer.Typer()
