"""Attacking the model under test: the sets of `eval --attack`, and the breaking distance.

This is the one place where `generate` and `evaluate` meet.
"""

import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from apt_bench.attacks.attack import build_attack
from apt_bench.attacks.recipe import RecipeSource, load_recipe, recipe_name
from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.photo_sources import open_photos
from apt_bench.benchmark.result import BreakingDistances, Result
from apt_bench.benchmark.rows import Row
from apt_bench.benchmark.selection import RowCursor, column_values
from apt_bench.benchmark.severity import FULL
from apt_bench.benchmark.workspace import Workspace
from apt_bench.evaluate.held_out import refuse_seen_photos
from apt_bench.evaluate.prediction import run_id
from apt_bench.evaluate.scoring import Evaluation, Model, Request
from apt_bench.generate.run import keyed_name, make_set
from apt_bench.metrics.distance import Distance, load_distance
from apt_bench.models.classifier import Classifier
from apt_bench.models.loading import ModelOptions
from apt_bench.models.masking import unmasked
from apt_bench.photos.pixels import Pixels, decode_png
from apt_bench.photos.source import Photo, PhotoOptions
from apt_bench.photos.tensors import to_tensor
from apt_bench.runtime.console import progress_bar, worker_rank
from apt_bench.runtime.device import computing_in
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.files import write_atomically

FULL_RECIPE, MINIMAL_RECIPE = "apt", "apt-minimal"
LEAST_SHARE = 1 / 512
"""Of an edit. This little of any change rounds to nothing."""
BISECTIONS = 8
"""Of the share's logarithm, which finds the share to within 2.5%."""


@dataclass(frozen=True)
class AttackOptions:
    """As `make_set` takes them."""

    images: str | Path | None = None
    recipe: RecipeSource = FULL_RECIPE
    params: Mapping[str, object] = field(default_factory=dict)
    photos: PhotoOptions = field(default_factory=PhotoOptions)
    seed: int = 0
    overwrite: bool = False
    allow_low_accuracy: bool = False
    distance: Distance | None = None


def breaking_distance(
    model: Model,
    images: str | Path,
    *,
    options: ModelOptions | None = None,
    recipe: RecipeSource = MINIMAL_RECIPE,
    params: Mapping[str, object] | None = None,
    photos: PhotoOptions | None = None,
    seed: int = 0,
    overwrite: bool = False,
    allow_low_accuracy: bool = False,
    workspace: Workspace | str | Path | None = None,
    distance: Distance | None = None,
) -> Result:
    """Attacks `model` on `images`, and gives its stored result on that set.

    `Scores.of(result).breaking_distance` is the median, and `result.breaking.distances` has each photo's.
    """
    models = [(model, options or ModelOptions())]
    evaluation = Evaluation(
        Request(Workspace.at(workspace), models, severity=FULL, attack=True, for_gate=True)
    )
    chosen = photos or PhotoOptions()
    attack(
        evaluation,
        AttackOptions(images, recipe, params or {}, chosen, seed, overwrite, allow_low_accuracy, distance),
    )
    [result] = evaluation.run()
    return result


def attack(evaluation: Evaluation, options: AttackOptions) -> None:
    """Gives each model, and a baseline model, a set of its own and its breaking distances on those photos."""
    models = evaluation.scorers
    scorers = [*models, *filter(None, [evaluation.baseline])]
    # `apt` aims at transfer, and goes far beyond the boundary in a direction that is not the shortest.
    recipes = [options.recipe, *([MINIMAL_RECIPE] if options.recipe == FULL_RECIPE else [])]
    for recipe in recipes:
        load_recipe(recipe, options.params)
    if options.images is None and _needs_photos(options):
        with evaluation.gate_rule():
            raise InputError(
                "A gate with --attack needs --images, such as your validation folder. The bundled photos are "
                "a demonstration; `--images sample` names them."
            )
    if evaluation.baseline and len({scorer.classifier.classes for scorer in scorers}) > 1:
        raise InputError("With --attack, the baseline must have the model's classes, in the same order.")
    targets = [_target(scorer.classifier, options, evaluation) for scorer in scorers]
    distance = options.distance or load_distance()
    options = replace(options, distance=distance)
    _refuse_weak_recipe(evaluation.request, options, scorers[0].classifier, distance)
    made: list[list[ImageSet]] = []
    for target in targets:
        # Models are compared on the same pixels, though other preprocessing might choose another size.
        alike = target.identity.preprocessing == targets[0].identity.preprocessing
        size = None if alike else made[0][0].manifest.settings.size
        made.append([_make(target, recipe, options, size, evaluation) for recipe in recipes])

    for scorer, sets in zip(scorers, made, strict=True):
        scorer.own_set = sets[0]
        scorer.add(sets[:1])
        if worker_rank() == 0 and sets[0].manifest.settings.kind == "edits":
            others = [theirs[-1] for theirs in made if theirs is not sets]
            scorer.breaking = breaking_distances(scorer.classifier, sets[0], distance, sets[-1], others)
    for scorer in models:
        scorer.add([other.own_set for other in models if other.own_set], required=False)


def _refuse_weak_recipe(
    request: Request, options: AttackOptions, classifier: Classifier, distance: Distance
) -> None:
    """The gate would refuse too, but only once the edits are made."""
    if refusal := request.gate.refusal_of_minimal_edits:
        name, config = recipe_name(options.recipe), load_recipe(options.recipe, options.params)
        place = classifier.device, request.workspace.cache
        if build_attack(name, config, classifier.classes, distance, *place).minimal:
            raise InputError(f"With the recipe {name}, {refusal}")


def _needs_photos(options: AttackOptions) -> bool:
    return options.images is not None or load_recipe(options.recipe, options.params).kind != "samples"


def _target(classifier: Classifier, options: AttackOptions, evaluation: Evaluation) -> Classifier:
    """The form of the classifier to take gradients from. Refuses photos that it was trained on."""

    def photos() -> Iterable[Photo]:
        drawn = replace(options.photos, seed=options.seed)
        return open_photos(options.images, classifier.classes, drawn, evaluation.request.workspace)

    if classifier.trained_on:
        refuse_seen_photos(classifier, photos())
    for folder in evaluation.training_folders if options.images else ():
        folder.refuse_photos(photos(), classifier.classes, "--images")
    if not (classifier.differentiable or classifier.user_code):
        raise InputError(f"--attack needs gradients, and {classifier.name} gives none. Score it on a SET.")
    return unmasked(classifier, photos()) if _needs_photos(options) else classifier


def _make(
    classifier: Classifier,
    recipe: RecipeSource,
    options: AttackOptions,
    size: int | None,
    evaluation: Evaluation,
) -> ImageSet:
    workspace = evaluation.request.workspace
    images = f"{options.images} at {size}" if size else str(options.images) if options.images else None
    chosen = load_recipe(recipe, options.params)
    name = keyed_name(classifier.identity, recipe_name(recipe), chosen, images, options.photos, options.seed)
    # Edits that only serve the search are no set to score other models on.
    folder = workspace.set_folder(name) if recipe == options.recipe else workspace.cache / "edits" / name
    # No digest covers all that a user's code does, and edits made for other behaviour would flatter it.
    afresh = options.overwrite or classifier.user_code
    if afresh:
        if any(one.folder.resolve() == folder.resolve() for one in evaluation.fixed_sets):
            raise InputError(
                f"--attack is about to make {name} again, so it cannot also be a SET. Leave it out."
            )
        _clear(folder, workspace.cache / "locks" / f"attack-{name}")
    return make_set(
        classifier,
        options.images,
        recipe=recipe,
        params=options.params,
        photos=options.photos,
        size=size,
        seed=options.seed,
        out=folder,
        workspace=workspace,
        reuse=() if afresh else workspace.sets(),
        allow_low_accuracy=options.allow_low_accuracy,
        distance=options.distance,
    )


def _clear(folder: Path, marker: Path) -> None:
    """Once a run, by whichever of its workers comes first."""
    run = run_id()
    with FileLock(f"{marker}.lock"):
        if not (marker.is_file() and marker.read_text() == run):
            if folder.exists():
                shutil.rmtree(folder)
            write_atomically(marker, run.encode())


def breaking_distances(
    classifier: Classifier,
    image_set: ImageSet,
    distance: Distance,
    minimal: ImageSet | None = None,
    others: Sequence[ImageSet] = (),
) -> BreakingDistances:
    """For each row of a set that was made for the classifier, the smallest distance at which it fails.

    The search runs along the edits of `minimal`, which is by default the set itself, and along those that
    `others` have of the same photos. The set's own edit is then the last resort.
    """
    minimal, distance = minimal or image_set, distance.on(classifier.device)
    distances: list[float] = []
    with progress_bar() as progress:
        task = progress.add_task("Breaking distance", total=len(image_set), detail=classifier.name)
        for row, edits in _with_edits(image_set, [minimal, *others]):
            original = decode_png(row.original)
            if classifier.predict([original]) != [row.label]:
                distances.append(0.0)
            else:
                failures = _failures(classifier, row.label, original, edits)
                if not failures and minimal is not image_set:
                    failures = _failures(classifier, row.label, original, [row.image])
                distances.append(_least_distance(distance, original, failures))
            progress.advance(task)
    found = [value for value in distances if value < np.inf]
    # A recipe such as `pgd` bounds something else, so its largest edit stands for the budget.
    largest = max([*found, *(row["distance"] for row in column_values(minimal, "distance"))])
    budget = minimal.manifest.settings.budget.distance or largest or float(np.finfo(np.float32).tiny)
    return BreakingDistances(
        distances=np.minimum(distances, budget).tolist(),
        budget=budget,
        recipe_name=minimal.manifest.settings.recipe_name,
        other_models=tuple(dict.fromkeys(other.manifest.info.source_names for other in others)),
    )


def _with_edits(image_set: ImageSet, sets: Sequence[ImageSet]) -> Iterator[tuple[Row, list[bytes]]]:
    """Each row, with the distinct edits that `sets` have of its photo."""
    positions = [{row["id"]: index for index, row in enumerate(column_values(one, "id"))} for one in sets]
    cursors = [RowCursor(one) for one in sets]
    for row in image_set:
        twins = (cursor[at[row.id]] for cursor, at in zip(cursors, positions, strict=True) if row.id in at)
        yield row, list(dict.fromkeys(twin.image for twin in twins if twin.photo_hash == row.photo_hash))


def _failures(classifier: Classifier, label: int, original: Pixels, edits: Iterable[bytes]) -> list[Pixels]:
    """For each edit along which the classifier fails, the nearest 8-bit image found on which it does."""
    changes = [change for edit in edits if (change := decode_png(edit).astype(np.int16) - original).any()]
    low, high = np.full(len(changes), LEAST_SHARE), np.ones(len(changes))
    failures: dict[int, Pixels] = {}
    for step in range(BISECTIONS + 1 if changes else 0):
        # The search goes on even where the full edit is classified right, since a part of it may not be.
        shares = np.sqrt(low * high) if step else high
        images = [
            (original + (share * change).round()).astype(np.uint8)
            for share, change in zip(shares, changes, strict=True)
        ]
        wrong = np.not_equal(classifier.predict(images), label)
        failures |= {int(index): images[index] for index in np.flatnonzero(wrong)}
        if step:
            low, high = np.where(wrong, low, shares), np.where(wrong, shares, high)
    return list(failures.values())


@torch.no_grad()
def _least_distance(distance: Distance, original: Pixels, images: Sequence[Pixels]) -> float:
    if not images:
        return np.inf
    device = next(distance.parameters()).device
    with computing_in(torch.float32, device):
        reference = distance.describe(to_tensor([original], device))
        return min(float(distance(to_tensor([image], device), reference).distance) for image in images)
