"""Commands that draw conclusions from run folders."""

import typer

app = typer.Typer()
