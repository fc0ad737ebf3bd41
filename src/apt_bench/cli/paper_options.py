"""The options of `apt-bench paper`. A help text starts with the experiments that take it, if not all do."""

from pathlib import Path
from typing import Annotated, Literal

import typer


def _option(flag: str, metavar: str, text: str, least: int | None = None) -> object:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False, min=least)


Experiment = Annotated[str, typer.Argument(metavar="EXPERIMENT", help="One of those above.")]
Sets = Annotated[
    list[str] | None,
    typer.Argument(metavar="SET", help="table5: measure these sets, and make none.", show_default=False),
]
Models = Annotated[
    list[str] | None,
    _option(
        "--model",
        "MODEL",
        "The classifier to fool; repeat it for several. Default: resnet50, and for figure3 also ViT-B/16.",
    ),
]
Victims = Annotated[
    list[str] | None,
    _option("--victim", "MODEL", "table2, table3, figures: also score this model. Repeatable."),
]
Recipes = Annotated[
    list[str] | None,
    _option(
        "--recipe",
        "ROW|RECIPE",
        "Run only these rows, in this order: the experiment's own by name, or any recipe, chain or "
        "file.py:function. Repeatable.",
    ),
]
Base = Annotated[str, typer.Option(metavar="NAME|FILE", help="The recipe that stands for apt in every row.")]
Params = Annotated[
    list[str] | None,
    _option(
        "--param",
        "[RECIPE.]KEY=VALUE",
        "Change a key in every row and chain stage of that recipe, as in pgd.steps=10. A bare key must "
        "belong to one recipe, except precision.",
    ),
]
Reuse = Annotated[
    list[str] | None,
    _option(
        "--reuse",
        "SET",
        "Take edits from this set where its settings and photos are equal. The workspace's sets are "
        "always offered. Repeatable.",
    ),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace an earlier set whose photos or networks have changed.")
]
AllowLowAccuracy = Annotated[
    bool, typer.Option("--allow-low-accuracy", help="Go on although clean accuracy is near chance.")
]
Format = Annotated[
    Literal["table", "md", "csv", "latex", "json"],
    typer.Option(help="csv and json have a record for each cell, unrounded."),
]
AsJson = Annotated[bool, typer.Option("--json", help="The same as --format json.")]
Out = Annotated[Path | None, _option("--out", "FILE", "figures: the picture. Default: one in the workspace.")]
Show = Annotated[int, typer.Option(metavar="N", help="figures: photos in the picture. The table has all.")]
Amplify = Annotated[float, typer.Option(metavar="X", help="figure5: magnify the differences by this.")]
Plot = Annotated[Path | None, _option("--plot", "FILE", "figure6: the plot. Default: one in the workspace.")]
Distances = Annotated[
    list[float] | None,
    _option(
        "--distance",
        "D",
        "figure6, diversity: a row in which d binds. Repeatable. Default: 0.1 to 0.4, and for diversity "
        "the recipe as it is.",
    ),
]
Seeds = Annotated[int, typer.Option(metavar="N", help="diversity: edits of each photo, from --seed upwards.")]
Reference = Annotated[
    str | None, _option("--reference", "SOURCE", "table5: other real photos, at least as many as are edited.")
]
ReferenceLabels = Annotated[Path | None, _option("--reference-labels", "FILE", "table5: their --labels.")]
ReferenceSplit = Annotated[str | None, _option("--reference-split", "SPLIT", "table5: their --split.")]
TrainImages = Annotated[
    str | None, _option("--train-images", "SOURCE", "table4: photos to fine-tune on. --images are held out.")
]
TrainLabels = Annotated[Path | None, _option("--train-labels", "FILE", "table4: their --labels.")]
TrainLimit = Annotated[int | None, _option("--train-limit", "N", "table4: their --limit.", 1)]
TrainPerClass = Annotated[int | None, _option("--train-per-class", "K", "table4: their --per-class.", 1)]
TrainSplit = Annotated[str | None, _option("--train-split", "SPLIT", "table4: their --split.")]
Epochs = Annotated[int | None, _option("--epochs", "N", "table4: as for `finetune`.", 1)]
Rate = Annotated[float | None, _option("--rate", "X", "table4: as for `finetune`.")]
BatchSize = Annotated[int | None, _option("--batch-size", "N", "table4: as for `finetune`.", 1)]
