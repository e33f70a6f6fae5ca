"""`aptbench ladder`"""

import typer

app = typer.Typer()
