"""`apt-bench leaderboard`."""

import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from apt_bench.cli.options import WorkspaceOption
from apt_bench.runtime.errors import InputError

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from apt_bench.benchmark.result import Result
    from apt_bench.benchmark.workspace import Workspace
    from apt_bench.models.classifier import Classifier
    from apt_bench.photos.pixels import Pixels

RESCORED_ROWS = 16


def command(
    format: Annotated[
        Literal["table", "md", "csv", "latex", "booktabs", "html"] | None,
        typer.Option(
            help=r"booktabs is one compact table to \input. Default: by the suffix of --out, else table."
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="PATH", help="Write to this file, or the site to this folder.")
    ] = None,
    table: Annotated[
        Literal["ranking", "transfer", "sets", "attacks"] | None,
        typer.Option(help="Only this kind. Default: the first three, or the ranking for CSV and booktabs."),
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also plot that table, as .pdf, .svg, .png or .jpg.")
    ] = None,
    distance: Annotated[
        float | None,
        typer.Option(metavar="X", help="Compare attacks at this distance. Default: the median of their own."),
    ] = None,
    sets: Annotated[
        list[str] | None,
        typer.Option(
            "--set", metavar="SET", help="Only this set or release. Repeat it to rank over several."
        ),
    ] = None,
    released: Annotated[bool, typer.Option("--released", help="Show the committed results alone.")] = False,
    results: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Read this folder of results alone.")
    ] = None,
    check: Annotated[
        bool,
        typer.Option(
            "--check",
            help="Validate --results, else the leaderboard/results of this checkout, else the workspace's. "
            "Exits with 1 if a result is invalid or the table beside them is stale.",
        ),
    ] = False,
    rescore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODEL",
            help="With --check: load this model as its results say, and score a few rows again.",
        ),
    ] = None,
    rows: Annotated[
        int, typer.Option(min=1, metavar="N", help="Rows of each result that --rescore scores.")
    ] = RESCORED_ROWS,
    gallery: Annotated[
        int, typer.Option(min=0, max=200, metavar="N", help="Edits of each set in the site's gallery.")
    ] = 8,
    unlicensed_photos: Annotated[
        bool, typer.Option("--unlicensed-photos", help="Let the site show photos with no open licence.")
    ] = False,
    workspace: WorkspaceOption = None,
) -> None:
    """Rank the scored models, show transfer and the sets, or compare attacks."""
    if distance is not None and table != "attacks":
        raise InputError("--distance is where attacks are compared. Add --table attacks.")
    if (rescore and not check) or (rows != RESCORED_ROWS and not rescore):
        raise InputError("--rows belongs to --rescore, and --rescore to --check.")
    if check:
        if format or out or table or sets or plot:
            raise InputError("--check writes no table. Leave out --format, --out, --table, --plot and --set.")
        _check(results, released, workspace, rescore or (), rows)
        return

    from apt_bench.leaderboard.api import Leaderboard, PageOptions, destination
    from apt_bench.reporting.sheet import FORMATS, picture_format
    from apt_bench.runtime.console import note

    if out and out.suffix.lower() in FORMATS:
        raise InputError(f"--out writes tables. For a picture, give --plot {out}.")
    if out:
        out, format = destination(out, format)
    if plot:
        picture_format(plot)
    leaderboard = Leaderboard.load(
        workspace, results=results, released=released, sets=sets or (), distance=distance
    )
    if plot:
        note(f"Wrote {leaderboard.save_plot(plot, table or 'ranking')}")
    width = PageOptions.width if out else shutil.get_terminal_size((PageOptions.width, 0)).columns
    options = PageOptions(width, gallery, unlicensed_photos)
    if out:
        note(f"Wrote {leaderboard.save(out, format, table, options)}")
    else:
        typer.echo(leaderboard.render(format or "table", table, options), nl=False)


def _check(results: Path | None, released: bool, root: Path | None, models: Sequence[str], rows: int) -> None:
    from apt_bench.benchmark.workspace import Workspace
    from apt_bench.leaderboard.check import check, shown_path, store_to_check
    from apt_bench.reporting.tables import counted
    from apt_bench.runtime.errors import did_you_mean
    from apt_bench.runtime.markup import terminal_text

    workspace = Workspace.at(root)
    store = store_to_check(results, released, workspace)
    faults = check(store)
    stored = store.results() if models and not faults else []
    # A set that was made for breaking distances is not released, so it cannot be scored again.
    stored = [result for result in stored if not result.breaking]
    for name in models if not faults else ():
        if not (own := [result for result in stored if result.model.name == name]):
            hint = did_you_mean(name, {result.model.name for result in stored})
            raise InputError(f"{shown_path(store.folder)} has no result of a model called {name!r}.{hint}")
        faults += _rescored_faults(own, workspace, rows)
    if faults:
        typer.echo("\n".join(map(terminal_text, faults)))
        raise typer.Exit(1)
    checked = f"No faults in {counted(len(store.result_paths()), 'result')} in {shown_path(store.folder)}."
    again = f" Up to {counted(rows, 'row')} of each result of {', '.join(models)} scored the same again."
    typer.echo(terminal_text(checked + again * bool(models)))


def _rescored_faults(results: Sequence[Result], workspace: Workspace, rows: int) -> Iterator[str]:
    from apt_bench.benchmark.sets import choose_sets
    from apt_bench.cli.show import load_published
    from apt_bench.leaderboard.check import rescore
    from apt_bench.models.matching import for_classes

    for result in results:
        where = f"{result.model.name} on {result.set.name}"
        if not (classifier := load_published(result.model, result.spec)):
            yield f"{where}: it names no published model with its weights, so it cannot be scored again."
            continue
        (image_set,) = choose_sets(result.set.name, workspace)
        if image_set.manifest.digest != result.set.digest:
            raise InputError(
                f"{image_set.folder} is not the released {result.set.name}. Download that again."
            )

        faults = rescore(
            result, image_set, partial(_probabilities, for_classes(classifier, image_set.classes)), rows
        )
        yield from (f"{where}: {fault}." for fault in faults)


def _probabilities(model: Classifier, images: Sequence[Pixels]) -> NDArray[np.float64]:
    import torch

    return model.score(torch.stack([*map(model.prepare, images)])).double().softmax(1).numpy()
