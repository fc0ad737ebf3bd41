"""Options that choose photos."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from apt_bench.cli.options import OptionGroup

if TYPE_CHECKING:
    from apt_bench.photos.source import PhotoOptions

ImagesOption = Annotated[
    str | None,
    typer.Option(
        "--images",
        metavar="SOURCE",
        help="A folder of class folders, a flat folder with --labels, a set's name or folder, or a "
        "`datasets` folder or repository (OWNER/NAME[@REVISION]). Default: the 20 bundled photos.",
    ),
]
LabelsOption = Annotated[
    Path | None,
    typer.Option("--labels", metavar="FILE", help="A table with a column of files and a column of labels."),
]
FileColumnOption = Annotated[
    str | None,
    typer.Option(
        "--file-column", metavar="NAME", help="The table's column of files, or the dataset's of pictures."
    ),
]
LabelColumnOption = Annotated[
    str | None,
    typer.Option("--label-column", metavar="NAME", help="The table's or the dataset's column of labels."),
]
LabelBaseOption = Annotated[
    int | None,
    typer.Option(
        "--label-base",
        min=0,
        max=1,
        metavar="0|1",
        help="The number that stands for the model's first class.",
    ),
]
LimitOption = Annotated[
    int | None, typer.Option("--limit", min=1, metavar="N", help="Use only the first N photos.")
]
PerClassOption = Annotated[
    int | None,
    typer.Option("--per-class", min=1, metavar="K", help="Use K photos of each class, drawn by --seed."),
]
SplitOption = Annotated[
    str | None,
    typer.Option(
        "--split",
        metavar="[CONFIG/]SPLIT",
        help="The split of a `datasets` source. Default: the only one, else validation, else test.",
    ),
]


@dataclass(frozen=True)
class PhotoFlags(OptionGroup):
    images: ImagesOption = None
    labels: LabelsOption = None
    label_base: LabelBaseOption = None
    split: SplitOption = None
    limit: LimitOption = None
    per_class: PerClassOption = None
    file_column: FileColumnOption = None
    label_column: LabelColumnOption = None

    def options(self, seed: int = 0) -> PhotoOptions:
        from apt_bench.photos.source import PhotoOptions

        return PhotoOptions(seed=seed, **{key: value for key, value in vars(self).items() if key != "images"})
