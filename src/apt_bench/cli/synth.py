"""`apt-bench synth`."""

import typer

app = typer.Typer(
    help="Draw what a robust classifier has learned.", no_args_is_help=True, rich_markup_mode=None
)
