"""`apt-bench paper`. A help text starts with the experiments that take the option, if not all do."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from apt_bench.cli.attack_options import AttackFlags
from apt_bench.cli.model_options import FidWeights, ModelFlags
from apt_bench.cli.options import OptionGroup, WorkspaceOption, with_option_groups
from apt_bench.cli.photo_options import PhotoFlags
from apt_bench.runtime.errors import InputError

if TYPE_CHECKING:
    from apt_bench.photos.source import PhotoOptions


def _option(metavar: str, text: str, least: int | None = None) -> object:
    return typer.Option(metavar=metavar, help=text, show_default=False, min=least)


@dataclass(frozen=True)
class RowFlags(AttackFlags):
    """An experiment has a recipe for each row."""

    recipe: Annotated[
        list[str] | None,
        _option(
            "ROW|RECIPE",
            "Run only these rows, in this order: the experiment's own by name, or any recipe, chain or "
            "file.py:function. Repeatable.",
        ),
    ] = None  # type: ignore[assignment]
    param: Annotated[
        list[str] | None,
        _option(
            "[RECIPE.]KEY=VALUE",
            "Change a key in every row and chain stage of that recipe, as in pgd.steps=10. A bare key must "
            "belong to one recipe, except precision.",
        ),
    ] = None
    base: Annotated[
        str, typer.Option(metavar="NAME|FILE", help="The recipe that stands for apt in every row.")
    ] = "apt"
    size: Annotated[
        int | None, _option("PX", "The side of the stored squares. Default: as for `generate`.", 1)
    ] = None
    reuse: Annotated[
        list[str] | None,
        _option(
            "SET",
            "Take edits from this set where its settings and photos are equal. The workspace's sets are "
            "always offered. Repeatable.",
        ),
    ] = None


@dataclass(frozen=True)
class FigureFlags(OptionGroup):
    out: Annotated[
        Path | None,
        _option("FILE", "figures: the picture, also as .pdf or .svg. Default: one in the workspace."),
    ] = None
    show: Annotated[
        int, typer.Option(metavar="N", help="figures: photos in the picture. The table has all.")
    ] = 7
    amplify: Annotated[float, typer.Option(metavar="X", help="figure5: magnify the differences by this.")] = (
        4.0
    )
    plot: Annotated[
        Path | None, _option("FILE", "table3, figure6: the plot. Default: for figure6, one in the workspace.")
    ] = None


@dataclass(frozen=True)
class ReferenceFlags(OptionGroup):
    reference: Annotated[
        str | None, _option("SOURCE", "table5: other real photos, at least as many as are edited.")
    ] = None
    reference_labels: Annotated[Path | None, _option("FILE", "table5: their --labels.")] = None
    reference_split: Annotated[str | None, _option("SPLIT", "table5: their --split.")] = None
    fid_weights: FidWeights = None


@dataclass(frozen=True)
class TrainingFlags(OptionGroup):
    train_images: Annotated[
        str | None, _option("SOURCE", "table4: photos to fine-tune on. --images are held out.")
    ] = None
    train_labels: Annotated[Path | None, _option("FILE", "table4: their --labels.")] = None
    train_limit: Annotated[int | None, _option("N", "table4: their --limit.", 1)] = None
    train_per_class: Annotated[int | None, _option("K", "table4: their --per-class.", 1)] = None
    train_split: Annotated[str | None, _option("SPLIT", "table4: their --split.")] = None
    epochs: Annotated[int | None, _option("N", "table4: as for `finetune`.", 1)] = None
    rate: Annotated[float | None, _option("X", "table4: as for `finetune`.")] = None
    batch_size: Annotated[int | None, _option("N", "table4: as for `finetune`.", 1)] = None


@with_option_groups
def command(
    experiment: Annotated[str, typer.Argument(metavar="EXPERIMENT", help="One of those above.")],
    sets: Annotated[
        list[str] | None,
        typer.Argument(metavar="SET", help="table5: measure these sets, and make none.", show_default=False),
    ] = None,
    *,
    models: ModelFlags,
    victim: Annotated[
        list[str] | None, _option("MODEL", "table2, table3, figures: also score this model. Repeatable.")
    ] = None,
    photos: PhotoFlags,
    rows: RowFlags,
    format: Annotated[
        Literal["table", "md", "csv", "latex", "booktabs", "json"],
        typer.Option(
            help="booktabs is a table to \\input. csv and json have a record for each cell, unrounded."
        ),
    ] = "table",
    json: Annotated[bool, typer.Option("--json", help="The same as --format json.")] = False,
    figure: FigureFlags,
    distance: Annotated[
        list[float] | None,
        _option(
            "D",
            "figure6, diversity: a row in which d binds; repeatable. Default: 0.1 to 0.4, and for diversity "
            "the recipe as it is. table3: where the attacks are compared. Default: their median.",
        ),
    ] = None,
    seeds: Annotated[
        int, typer.Option(metavar="N", help="diversity: edits of each photo, from --seed upwards.")
    ] = 5,
    fid: ReferenceFlags,
    training: TrainingFlags,
    workspace: WorkspaceOption = None,
) -> None:
    """Measure a table or draw a figure of the paper. The same command resumes.

    \b
    table1     accuracy under apt, pgd and ssah
    table2     transfer to each --victim, beside what reconstruction alone costs it
    table3     attacks and their chains, ranked at one distance
    table4     fine-tuning on each attack's edits of --train-images
    table5     FID and KID, against the originals and a --reference
    figure1    edits by apt, lin-pixel, lin-latent, diffusion and song
    figure3    edits for different classifiers
    figure4    ablations
    figure5    apt with the noise attacks
    figure6    the distance d, with a plot
    diversity  LPIPS between the edits of several seeds

    Table 6 is `apt-bench study`. Experiments share their sets, in the workspace's folder `paper`, which
    `eval` and `leaderboard` pass over. Each --model is a classifier to fool, and gets sets of its own. The
    default is resnet50, and for figure3 also ViT-B/16. --label-base holds for every table of labels.
    """
    if json and format not in ("table", "json"):
        raise InputError(f"--json and --format {format} each choose the format. Give only one.")
    sources = models.paired()

    from apt_bench.attacks.recipe import parse_params
    from apt_bench.models.loading import load_classifier
    from apt_bench.paper.experiments import run_experiment
    from apt_bench.paper.options import ExperimentOptions
    from apt_bench.runtime.console import note, worker_rank

    schedule = {"epochs": training.epochs, "rate": training.rate, "batch_size": training.batch_size}
    only_for_others = not photos.images and (fid.reference_labels or training.train_labels)
    options = ExperimentOptions(
        params=parse_params(rows.param or []),
        models=[load_classifier(*source) for source in sources],
        victims=victim or (),
        images=photos.images,
        photos=(replace(photos, label_base=None) if only_for_others else photos).options(),
        size=rows.size,
        seed=rows.seed,
        recipes=rows.recipe or (),
        base=rows.base,
        reuse=rows.reuse or (),
        overwrite=rows.overwrite,
        allow_low_accuracy=rows.allow_low_accuracy,
        workspace=workspace,
        **vars(figure),
        distances=distance or (),
        seeds=seeds,
        sets=sets or (),
        reference=fid.reference,
        reference_photos=_read_like(
            photos, PhotoFlags(fid.reference, fid.reference_labels, split=fid.reference_split)
        ),
        fid_weights=fid.fid_weights,
        train_images=training.train_images,
        train_photos=_read_like(
            photos,
            PhotoFlags(
                training.train_images,
                training.train_labels,
                split=training.train_split,
                limit=training.train_limit,
                per_class=training.train_per_class,
            ),
        ),
        training={key: value for key, value in schedule.items() if value is not None},
    )
    report = run_experiment(experiment, options)
    if worker_rank() == 0:
        typer.echo(
            report.render("json" if json else format, shutil.get_terminal_size((120, 0)).columns), nl=False
        )
        for picture in report.pictures:
            note(f"Wrote {picture}")


def _read_like(photos: PhotoFlags, other: PhotoFlags) -> PhotoOptions:
    """A second table of labels, or another split of the same dataset, has the layout of the first."""
    if other.labels:
        other = replace(other, label_base=photos.label_base)
    if (other.labels and photos.labels) or (other.images and other.images == photos.images):
        other = replace(other, file_column=photos.file_column, label_column=photos.label_column)
    return other.options()
