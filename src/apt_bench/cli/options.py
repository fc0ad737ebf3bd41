"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

WorkspaceOption = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="Holds sets and results. Default: $APT_BENCH_WORKSPACE, else ./apt-runs."
    ),
]
