"""Makes the sets of any experiment, in a workspace of their own inside the user's, and measures them."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from itertools import compress
from pathlib import Path
from typing import Self

from filelock import FileLock

from apt_bench.attacks.attack import build_attack
from apt_bench.attacks.recipe import recipe_name
from apt_bench.benchmark.imageset import ImageSet, write_set
from apt_bench.benchmark.manifest import MANIFEST_FILE
from apt_bench.benchmark.photo_sources import open_photos
from apt_bench.benchmark.result import Result
from apt_bench.benchmark.rows import Row
from apt_bench.benchmark.selection import column_values
from apt_bench.benchmark.set_figures import NO_EDITS
from apt_bench.benchmark.sets import choose_sets, is_bare_name
from apt_bench.benchmark.severity import FULL
from apt_bench.benchmark.store import set_key
from apt_bench.benchmark.workspace import SAMPLE, Workspace
from apt_bench.evaluate.held_out import refuse_seen_photos
from apt_bench.evaluate.scoring import Scorer
from apt_bench.generate.journal import LOCK_FILE
from apt_bench.generate.run import default_size, keyed_name, make_set
from apt_bench.metrics.clip import clip_similarities
from apt_bench.metrics.distance import Distance, load_distance
from apt_bench.metrics.scores import Outcomes, Scores
from apt_bench.models.classifier import Classifier
from apt_bench.models.clip import Clip, load_clip
from apt_bench.models.loading import load_classifier
from apt_bench.models.matching import for_classes
from apt_bench.paper.options import ExperimentOptions, Model
from apt_bench.paper.report import Value
from apt_bench.paper.variants import Variant
from apt_bench.photos.pixels import SIZE, Pixels
from apt_bench.photos.reading import UnreadablePhoto
from apt_bench.photos.source import PhotoOptions, PhotoSource
from apt_bench.runtime.console import note
from apt_bench.runtime.errors import EnvironmentFailure, InputError
from apt_bench.runtime.files import text_digest

FOLDER, SELECTIONS = "paper", "selections"


@dataclass(frozen=True)
class Photos:
    images: str | None
    options: PhotoOptions
    source: PhotoSource
    size: int
    """Of every set that is made from them, so that all rows of an experiment start from equal pixels."""

    @classmethod
    def open(
        cls,
        images: str | Path | None,
        options: PhotoOptions,
        models: Sequence[Classifier],
        experiment: ExperimentOptions,
    ) -> Self:
        """Paths and set names are made absolute, so that each spelling of them finds the same sets."""
        options, workspace = replace(options, seed=experiment.seed), Workspace.at(experiment.workspace)
        source = open_photos(images, models[0].classes, options, workspace)
        if images:
            path = Path(images).expanduser()
            if is_bare_name(images) and not path.exists():
                path = workspace.set_folder(str(images))
            images = path.resolve() if path.exists() else images
        size = default_size(models, source) if experiment.size is None else experiment.size
        labels = options.labels and str(Path(options.labels).expanduser().resolve())
        return cls(str(images) if images else None, replace(options, labels=labels), source, size)

    def readable(self) -> Iterator[tuple[str, int, Pixels]]:
        """Ids, labels and pixels. Making a set reports the others."""
        for photo in self.source:
            with suppress(UnreadablePhoto):
                yield photo.id, photo.label, photo.read()


@dataclass(frozen=True, eq=False)
class Edits:
    """One variant's work on one source model. It has no set if the variant is blank."""

    name: str
    variant: Variant
    source: Classifier
    image_set: ImageSet | None


class Runner:
    """Creating one checks the models and the photos."""

    def __init__(self, options: ExperimentOptions, default_models: Sequence[Model]) -> None:
        self.options, self.user_workspace = options, Workspace.at(options.workspace)
        self.workspace = Workspace(self.user_workspace.root / FOLDER)
        self.sources = _distinct(map(load_classifier, options.models or default_models))
        self.models = _distinct([*self.sources, *map(load_classifier, options.victims)])
        self.classes = self.sources[0].classes
        for source in self.sources:
            if not source.differentiable:
                raise InputError(f"{source.name} has no gradients, so it can only be a --victim.")
            if source.classes != self.classes:
                raise InputError("Every --model must have the same classes, in the same order.")
        self.photos = Photos.open(options.images, options.photos, self.sources, options)
        for model in self.models:
            for_classes(model, self.classes)
            if model.trained_on:
                refuse_seen_photos(model, self.photos.source)
        self._reusable = choose_sets(options.reuse, self.user_workspace)
        self._failures: list[Exception] = []

    @cached_property
    def distance(self) -> Distance:
        return load_distance()

    def available(self, variants: Sequence[Variant]) -> list[Variant]:
        """For an experiment that must know its blank rows before it makes any set."""
        checked = list(map(self._checked, variants))
        self._require_a_row(checked)
        return checked

    def edits(self, variants: Sequence[Variant]) -> list[Edits]:
        """Of every variant, for every source model."""
        # Networks load when their row's turn comes, but a wrong one of the user's must not wait that long.
        variants = [
            self._checked(variant) if variant.blank or (index and variant.own_networks) else variant
            for index, variant in enumerate(variants)
        ]
        rows = list(map(self._for_each_source, variants))
        self._require_a_row([row[0].variant for row in rows])
        return [edits for of_source in zip(*rows, strict=True) for edits in of_source]

    def _for_each_source(self, variant: Variant) -> list[Edits]:
        try:
            sets = [self.make(variant, source) for source in self.sources]
        except InputError, EnvironmentFailure:
            if not (variant := self._checked(variant)).blank:
                raise
            sets = [None] * len(self.sources)
        pairs = zip(self.sources, sets, strict=True)
        return [Edits(self.name(variant, source), variant, source, made) for source, made in pairs]

    def _checked(self, variant: Variant) -> Variant:
        """Loads its networks, and makes it blank where they cannot be had or do not fit."""
        name, recipe, distance = recipe_name(variant.recipe), variant.resolved(), self.distance
        device, cache = self.sources[0].device, self.user_workspace.cache
        try:
            if not variant.blank:
                attack = build_attack(name, recipe, self.classes, distance, device, cache, self.photos.size)
                attack.check(self.sources)
        except (InputError, EnvironmentFailure) as error:
            if variant.own_networks and isinstance(error, InputError):
                raise
            self._failures.append(error)
            variant = replace(variant, blank=str(error))
        if variant.blank:
            note(f"Leaving {variant.name} blank. {variant.blank}")
        return variant

    def _require_a_row(self, variants: Sequence[Variant]) -> None:
        if self._failures and all(variant.blank for variant in variants):
            raise self._failures[0]

    def name(self, variant: Variant, source: Classifier) -> str:
        return f"{variant.name} for {source.name}" if len(self.sources) > 1 else variant.name

    def make(
        self, variant: Variant, model: Classifier, photos: Photos | None = None, seed: int | None = None
    ) -> ImageSet | None:
        """Exactly these photos, from a set that every `--limit` shares. `seed` does not choose them."""
        if variant.blank:
            return None
        photos, seed = photos or self.photos, self.options.seed if seed is None else seed
        recipe, unlimited = variant.resolved(), replace(photos.options, limit=None)
        images = photos.images if photos.size == SIZE else f"{photos.images} at {photos.size}"
        label = recipe_name(variant.recipe)
        name = keyed_name(model.identity.without_sketch(), label, recipe, images, unlimited, seed)
        folder = self.workspace.set_folder(name)
        note(f"The set of {variant.name} for {model.name} is {folder}.")
        make_set(
            model,
            # Without photos, a method that makes samples draws its own labels, and would not line up.
            photos.images or (SAMPLE if recipe.kind == "samples" else None),
            recipe=variant.recipe,
            params=variant.params,
            photos=photos.options,
            size=photos.size,
            seed=seed,
            photo_seed=photos.options.seed,
            out=folder,
            workspace=self.user_workspace,
            reuse=[
                *self._reusable,
                *self.user_workspace.sets(),
                *self.workspace.sets(),
                *self._selections(name),
            ],
            overwrite=self.options.overwrite,
            # A model that fine-tuning has ruined is a finding, not a sign of wrong labels.
            allow_low_accuracy=self.options.allow_low_accuracy or model not in self.sources,
            distance=self.distance,
        )
        return self._selection(folder, {photo.id for photo in photos.source})

    def _selections(self, name: str) -> list[ImageSet]:
        """They keep the edits that `--overwrite` drops from a set when it comes with a lower `--limit`."""
        manifests = self.workspace.root.glob(f"{SELECTIONS}/{name}-*/{MANIFEST_FILE}")
        return [ImageSet.open(path.parent) for path in sorted(manifests)]

    def _selection(self, folder: Path, ids: set[str]) -> ImageSet:
        """A copy even of a whole set, whose files another process may replace by extending it."""
        with FileLock(folder / LOCK_FILE):
            stored = ImageSet.open(folder)

            def rows() -> Iterator[Row]:
                return (row for row in stored if photo_id(row.id, stored) in ids)

            key = text_digest(
                *((row.id, row.label, sha256(row.original + row.image).hexdigest()) for row in rows())
            )
            copy = self.workspace.root / SELECTIONS / f"{folder.name}-{key[:12]}"
            if (copy / MANIFEST_FILE).is_file():
                return ImageSet.open(copy)
            manifest = stored.manifest
            unreadable = {
                id_: why for id_, why in manifest.unreadable.items() if photo_id(id_, stored) in ids
            }
            recorded = manifest.versions, manifest.seconds_per_edit
            return write_set(copy, folder.name, manifest.settings, rows(), unreadable, *recorded)


class Metrics:
    """The cells of a table. It scores each model on all the sets at once, so it sees each original once."""

    def __init__(self, runner: Runner, edits: Sequence[Edits], severity: int | None = FULL) -> None:
        """A `severity` of None is all five."""
        self._workspace, self._edits, self._severity = runner.workspace, edits, severity
        self._results: dict[Classifier, dict[str, Result]] = {}

    def result(self, model: Classifier, image_set: ImageSet) -> Result:
        if model not in self._results:
            scorer = Scorer(model, "fp32", self._severity)
            scorer.add([edits.image_set for edits in self._edits if edits.image_set])
            results = scorer.run(self._workspace.store, self._workspace.cache)
            self._results[model] = {set_key(result.set): result for result in results}
        return self._results[model][set_key(image_set.manifest.info)]

    def value(self, metric: str, edits: Edits, model: Classifier | None = None) -> Value:
        """`model` is the one that answers: by default, the source."""
        image_set = edits.image_set
        if image_set is None:
            return Value(metric, blank=edits.variant.blank)
        if metric == "distance":
            rows = column_values(image_set, "status", "distance")
            value = Value.mean(metric, [r["distance"] for r in rows if r["status"] != "skipped"], NO_EDITS)
        elif metric == "clip_similarity":
            value = self._clip_similarity(image_set)
        else:
            result = self.result(model or edits.source, image_set)
            white_box = model is not None and result.white_box and edits.variant.is_attack
            value = replace(score_value(metric, result), white_box=white_box)
        return replace(value, set=str(image_set.folder), photos=len(image_set))

    def clean(self, metric: str, model: Classifier) -> Value:
        """On the photos themselves, unless every set holds samples."""
        edits = min(self._edits, key=lambda one: 2 if one.image_set is None else holds_samples(one.image_set))
        return replace(self.value(metric, edits, model), white_box=False)

    def _clip_similarity(self, image_set: ImageSet) -> Value:
        clip = self._clip
        if isinstance(clip, str):
            return Value("clip_similarity", blank=clip)
        return Value.mean("clip_similarity", clip_similarities(clip, image_set), NO_EDITS)

    @cached_property
    def _clip(self) -> Clip | str:
        """Or the reason why it cannot be had."""
        try:
            return load_clip()
        except (InputError, EnvironmentFailure) as error:
            return str(error)


def score_value(metric: str, result: Result) -> Value:
    rows = Outcomes.of(result)
    if metric in ("confidence", "clean_confidence"):
        answers = result.edited if metric == "confidence" else result.clean
        kept = compress(answers.confidences, (id_ not in result.set.flagged for id_ in result.ids))
        return Value.mean(metric, rows.by_photo(list(kept)).tolist(), "")
    estimate = getattr(Scores.of(result), metric)
    if estimate is None:
        return Value(metric, blank=f"{result.model.name} is right on none of the originals.")
    n = rows.count(rows.clean_right if metric.endswith("success_rate") else None)
    return Value(metric, n, estimate.value, estimate.low, estimate.high)


def holds_samples(image_set: ImageSet) -> bool:
    """Whether its originals were generated for the photos' labels."""
    return image_set.manifest.settings.kind == "samples"


def photo_id(row_id: str, image_set: ImageSet) -> str:
    return image_set.manifest.settings.photo_id(row_id)


def _distinct(models: Iterable[Classifier]) -> list[Classifier]:
    by_name: dict[str, Classifier] = {}
    for model in models:
        if by_name.setdefault(model.name, model).identity != model.identity:
            raise InputError(f"Two different models are called {model.name}. Tell them apart with --name.")
    return list(by_name.values())
