"""The commands that write files for people and for other tools."""

import typer

app = typer.Typer()
