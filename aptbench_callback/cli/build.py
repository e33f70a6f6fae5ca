"""`aptbench build`"""

import typer

app = typer.Typer()
