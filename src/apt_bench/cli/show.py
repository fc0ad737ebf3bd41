"""`apt-bench show`."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from apt_bench.cli.model_options import ModelFlags
from apt_bench.cli.options import WorkspaceOption, with_option_groups
from apt_bench.runtime.errors import InputError

if TYPE_CHECKING:
    from apt_bench.benchmark.imageset import ImageSet
    from apt_bench.benchmark.result import Result
    from apt_bench.benchmark.workspace import Workspace
    from apt_bench.models.classifier import Classifier
    from apt_bench.models.identity import ModelIdentity, ModelSpec

Shown = tuple["Result", "Classifier | None"]
"""A model's result, and the model if it had to be loaded."""


@with_option_groups
def command(
    source: Annotated[str, typer.Argument(metavar="SET", help="A set's name, folder or Hub repository.")],
    models: ModelFlags,
    result_files: Annotated[
        list[Path] | None,
        typer.Option(
            "--result",
            metavar="FILE",
            exists=True,
            dir_okay=False,
            help="A result file, in place of a --model.",
        ),
    ] = None,
    why: Annotated[
        bool,
        typer.Option(
            "--why", help="Run the model on each part of the edits alone, and on the reversed edits."
        ),
    ] = False,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="A .png, .jpg, .webp, .pdf or .svg file. Default: in the workspace's pictures/.",
        ),
    ] = None,
    limit: Annotated[int, typer.Option(metavar="N", help="Photos in the picture, at most 200.")] = 8,
    order: Annotated[
        Literal["worst", "set"], typer.Option(help="Picture the worst failures, or follow the set's order.")
    ] = "worst",
    labels: Annotated[
        list[str] | None, typer.Option("--label", metavar="CLASS", help="Only this class. Repeatable.")
    ] = None,
    ids: Annotated[
        list[str] | None, typer.Option("--id", metavar="ID", help="Only this photo. Repeatable.")
    ] = None,
    amplify: Annotated[float, typer.Option(metavar="X", help="Multiplies the difference.")] = 4.0,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="Lines in each printed table.")] = 10,
    workspace: WorkspaceOption = None,
) -> None:
    """Picture a set's originals, edits and differences, and list where a model fails.

    The default model is the one that the set was made for. With two, shows the photos that the first lost
    against the second.
    """
    from apt_bench.benchmark.result import Result
    from apt_bench.benchmark.workspace import Workspace
    from apt_bench.leaderboard.show import PictureOptions, SetView, choose_rows
    from apt_bench.reporting.sheet import picture_format
    from apt_bench.runtime.console import note
    from apt_bench.runtime.files import slug

    if result_files and any(vars(models).values()):
        raise InputError("--result already says which model. Leave out --model and its options.")
    if any(vars(models).values()) and not models.model:
        raise InputError("--checkpoint, --classes, --preprocess and --name describe a model. Add --model.")
    if max(len(given or ()) for given in (result_files, models.model, models.checkpoint)) > 2:
        raise InputError("show takes one model, or two to compare.")
    options = PictureOptions(limit, order, amplify)
    if out:
        picture_format(out)
    runs = Workspace.at(workspace)
    image_set = _one_set(source, runs)
    positions = choose_rows(image_set, labels or (), ids or ())

    shown: list[Shown] = [(Result.load(path), None) for path in result_files or ()]
    shown = shown or _named_models(models, image_set, runs, load=why) or [_source_model(image_set, runs)]
    first, *other = (result for result, _ in shown)
    view = SetView.of(image_set, first, positions, *other)
    if why:
        view = view.explained(*(_for_set(result, model, image_set).predict for result, model in shown))
    stem = "-against-".join(slug(result.model.name)[-40:] for result, _ in shown)
    out = view.save(out or runs.root / "pictures" / f"{image_set.name[:120]}-{stem}.png", options)
    typer.echo(view.text(top, shutil.get_terminal_size((100, 0)).columns), nl=False)
    note(f"Wrote {out}")
    if not why:
        note("Add --why for the accuracy under the edits' colour, light and texture alone.")


def load_published(wanted: ModelIdentity, spec: ModelSpec | None) -> Classifier | None:
    """The model that a result or a manifest describes, if a library has those very weights. Runs no file."""
    from apt_bench.benchmark.store import model_key
    from apt_bench.leaderboard.check import is_published
    from apt_bench.models.identity import ModelSpec

    spec = spec or ModelSpec(model=wanted.name)
    if not is_published(spec):
        return None

    from apt_bench.models.loading import ModelOptions, load_classifier

    with suppress(InputError):
        options = ModelOptions(classes=spec.classes, preprocess=spec.preprocess, name=spec.name)
        classifier = load_classifier(spec.model, options)
        return classifier if model_key(classifier.identity) == model_key(wanted) else None
    return None


def _one_set(source: str, workspace: Workspace) -> ImageSet:
    from apt_bench.benchmark.sets import choose_sets, set_infos

    if len(infos := set_infos(source, workspace)) > 1:
        raise InputError(f"{source} holds several sets. Name one: {', '.join(info.name for info in infos)}.")
    return choose_sets(source, workspace)[0]


def _named_models(flags: ModelFlags, image_set: ImageSet, workspace: Workspace, load: bool) -> list[Shown]:
    """A name alone finds a stored result, without torch, unless the model is to be loaded."""
    from apt_bench.leaderboard.show import stored_result

    described = any((flags.checkpoint, flags.classes, flags.preprocess, flags.name))
    stored = (
        {} if described else {name: stored_result(image_set, workspace, name) for name in flags.model or ()}
    )
    if not (described or load) and all(stored.values()):
        return [(result, None) for result in stored.values() if result]

    from apt_bench.models.loading import ModelOptions, load_classifier

    def shown(name: str, options: ModelOptions) -> Shown:
        if (result := stored.get(name)) and not load:
            return result, None
        try:
            classifier = load_classifier(name, options)
        except InputError:
            if result is None:
                raise
            return result, None  # it goes by a name of its own, and its result may say how to load it
        return _scored(classifier, image_set, workspace)

    return [shown(name, options) for name, options in flags.paired()] if flags.model else []


def _source_model(image_set: ImageSet, workspace: Workspace) -> Shown:
    from apt_bench.leaderboard.show import stored_result

    if result := stored_result(image_set, workspace):
        return result, None
    for source in image_set.manifest.settings.sources:
        if classifier := load_published(source, None):
            return _scored(classifier, image_set, workspace)
    raise InputError(
        f"{image_set.name} was made for {image_set.manifest.info.source_names!r}, which has no stored result "
        "and cannot be loaded by that name. Give --model as you gave it to `generate`, with any "
        "--checkpoint, --classes and --preprocess, or name another model."
    )


def _scored(classifier: Classifier, image_set: ImageSet, workspace: Workspace) -> Shown:
    from apt_bench.evaluate.scoring import score

    return score(classifier, image_set, workspace=workspace)[0], classifier


def _for_set(result: Result, loaded: Classifier | None, image_set: ImageSet) -> Classifier:
    from apt_bench.models.matching import for_classes

    if not (classifier := loaded or load_published(result.model, result.spec)):
        raise InputError(
            f"--why runs the model, and {result.model.name!r} cannot be loaded from its result. Give --model "
            "as you gave it to `eval`, with any --checkpoint, --classes, --preprocess and --name."
        )
    return for_classes(classifier, image_set.classes)
