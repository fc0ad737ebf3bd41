"""Options that describe a user's own model."""

from pathlib import Path
from typing import Annotated

import typer

CheckpointOption = Annotated[
    Path | None,
    typer.Option(
        "--checkpoint", metavar="FILE", help="Your weights for the architecture that --model names."
    ),
]
ClassesOption = Annotated[
    str | None,
    typer.Option(
        "--classes",
        metavar="FILE|DIR|A,B,C",
        help="The model's classes in output order: a file with one name a line, its training folder, or a "
        "list. Default: the model's own, else ImageNet's.",
    ),
]
PreprocessOption = Annotated[
    str | None,
    typer.Option(
        "--preprocess",
        metavar="SPEC",
        help="A model to copy the preprocessing from, or keys such as size=224,crop=0.875,mean=0.5,std=0.5,"
        "interpolation=bicubic. Default: the model's own.",
    ),
]
NameOption = Annotated[
    str | None, typer.Option("--name", metavar="TEXT", help="What sets and results call the model.")
]
