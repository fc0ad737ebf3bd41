"""`apt-bench generate`: check the photos and the sources, then edit, judge and save photo by photo."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from pathlib import Path

import torch
from torch import nn

from apt_bench.attacks.attack import Attack, Config, Sources, build_attack
from apt_bench.attacks.recipe import RecipeSource, load_recipe, recipe_name
from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.manifest import Settings
from apt_bench.benchmark.photo_sources import PhotoInput, open_photos
from apt_bench.benchmark.workspace import Workspace
from apt_bench.generate.editing import Editor, is_skipped
from apt_bench.generate.journal import Journal, photo_key, stored_precision
from apt_bench.metrics.distance import Distance, load_distance
from apt_bench.models.classifier import Classifier
from apt_bench.models.identity import ModelIdentity
from apt_bench.models.loading import load_classifier
from apt_bench.models.masking import with_true_gradient
from apt_bench.models.matching import for_classes
from apt_bench.photos.pixels import SIZE, Pixels
from apt_bench.photos.reading import UnreadablePhoto
from apt_bench.photos.source import Photo, PhotoOptions, PhotoSource
from apt_bench.runtime.console import note, progress_bar, worker_rank
from apt_bench.runtime.device import keep_freed_memory
from apt_bench.runtime.errors import EnvironmentFailure, InputError
from apt_bench.runtime.files import slug, text_digest
from apt_bench.runtime.read_ahead import read_ahead
from apt_bench.runtime.timing import timed

Model = str | Path | nn.Module | Classifier
ALL_PHOTOS = PhotoOptions()
LEAST_SIZE, MOST_SIZE = 16, 1024
LEAST_FOR_ACCURACY, MOST_FOR_ACCURACY = 20, 32
NEAR_CHANCE = 0.15
"""The share of the way from chance to perfect accuracy that a model must have come."""
READ_AHEAD = 64


def make_set(
    model: Model | Sequence[Model] = "resnet50",
    images: PhotoInput | None = None,
    *,
    recipe: RecipeSource = "apt",
    params: Mapping[str, object] | None = None,
    photos: PhotoOptions = ALL_PHOTOS,
    size: int | None = None,
    lossy: bool = False,
    seed: int = 0,
    photo_seed: int | None = None,
    out: str | Path | None = None,
    workspace: Workspace | str | Path | None = None,
    reuse: Iterable[ImageSet] = (),
    overwrite: bool = False,
    allow_low_accuracy: bool = False,
    batch_size: int | None = None,
    distance: Distance | None = None,
) -> ImageSet:
    """Edits `images` (default: the bundled photos) until `model`, or each of a list, fails. Stores the set.

    The same call resumes an interrupted run, and joins one that is under way.
    `seed` also draws `photos.per_class`, unless `photo_seed` is given. A photo that a set in `reuse` has
    under equal settings is taken from there. A `lossy` edit is what a small WebP patch gives back.
    """
    config, label = load_recipe(recipe, params), recipe_name(recipe)
    if size is not None and not LEAST_SIZE <= size <= MOST_SIZE:
        raise InputError(f"--size must be from {LEAST_SIZE} to {MOST_SIZE} px, not {size}.")
    workspace, sources = Workspace.at(workspace), _load_sources(model)
    classes, device = sources[0].classes, sources[0].device
    photos = replace(photos, seed=seed if photo_seed is None else photo_seed)

    def opened(options: PhotoOptions) -> PhotoSource:
        blank = config.without_photos(classes, options) if images is None else None
        return blank or open_photos(images, classes, options, workspace)

    chosen = opened(photos)
    size = size or (default_size(sources, chosen) if config.kind == "edits" else SIZE)
    parts = [label, *(source.name for source in sources), *([] if images is None else [chosen.name])]
    folder = Path(out).expanduser() if out else workspace.set_folder("-".join(map(slug, parts))[:200])
    if config.precision == "auto" and not overwrite and (begun_in := stored_precision(folder)):
        config = config.model_copy(update={"precision": begun_in})  # so that any card can resume the set

    distance = distance or load_distance()
    attack = build_attack(label, config, classes, distance, device, workspace.cache, size)
    attack.check(sources)
    originals = attack.originals(chosen, seed)
    listing = list_photos(originals, size)
    settings = Settings(
        recipe_name=attack.name,
        recipe=attack.settings,
        seed=seed,
        sources=tuple(source.identity for source in sources),
        networks=attack.networks,
        classes=classes,
        size=size,
        kind=config.kind,
        budget=attack.budget,
        minimal=attack.minimal,
        lossy=lossy,
    )

    def keys_in_source(ids: set[str]) -> set[str]:
        """Of the photos that `--limit` or `--per-class` left out."""
        wanted = set(map(settings.photo_id, ids))
        whole = opened(replace(photos, limit=None, per_class=None))
        if config.kind == "samples" and images is None:
            whole = opened(replace(photos, limit=len(listing.keys) + len(ids), per_class=None))
        few = [photo for photo in whole if photo.id in wanted]
        found = attack.originals(replace(whole, count=len(few), stream=few.__iter__), seed)
        return {photo_key(p, pixels) for p in found if not isinstance(pixels := _read(size, p), Exception)}

    journal = Journal(
        folder,
        settings,
        listing.keys.values(),
        listing.unreadable,
        overwrite,
        keys_in_source if photos.limit or photos.per_class else None,
        # No digest can tell that a user's code still does what it did.
        afresh=overwrite and any(source.user_code for source in sources),
    )
    with journal.joined() as finished:
        if finished:
            note(f"{folder} is already finished, with {len(finished)} photos.")
            return finished
        for other in reuse:
            journal.take_from(other)
        keep_freed_memory()
        if not allow_low_accuracy:
            check_accuracy(sources, listing, originals.label_advice)
        sample, precision = [pixels for pixels, _ in listing.sample.values()], config.precision_on(device)
        attacked = [with_true_gradient(source, sample).optimized(precision) for source in sources]
        for source in attacked:
            check_gradient(source, size)
        _announce(attack, attacked, size, len(listing.keys) - journal.queue.count())
        editor = Editor(attack, sources, attacked, distance, settings, batch_size)
        diverged = _fill(journal, editor, originals, listing.keys)
        return journal.finish(diverged, {listing.keys[id_] for id_ in diverged})


def keyed_name(
    model: ModelIdentity, label: str, config: Config, images: str | None, photos: PhotoOptions, seed: int
) -> str:
    """For a set that a command makes for its own use: each request has its name, and a repeat the same."""
    request = text_digest(images, repr(photos), config.model_dump_json(), seed)
    key, weights = text_digest(request, model.without_sketch().model_dump_json()), model.weights[:8]
    stem = f"{slug(label)}-{slug(model.name)}".removesuffix(f"-{weights}")
    return f"{stem}-{weights}-{key[:6]}"


def _load_sources(models: Model | Sequence[Model]) -> list[Classifier]:
    """Each answers in the first one's classes."""
    sources: list[Classifier] = []
    for model in [models] if isinstance(models, Model) else models:
        source = load_classifier(model)
        if not source.differentiable:
            raise InputError(
                f"{source.name} has no gradients, so it can only be scored. Generate with its PyTorch form."
            )
        if any(source.identity == other.identity for other in sources):
            raise InputError(f"The panel has {source.name} twice. Name each source once.")
        sources.append(for_classes(source, sources[0].classes) if sources else source)
    if not sources:
        raise InputError("Name at least one model to make the set for.")
    return sources


def default_size(sources: Sources, photos: PhotoSource) -> int:
    """256 px, unless a source would be fed an enlargement, or small photos would be resampled for nothing."""
    steps = [source.identity.preprocessing for source in sources]
    enough = min(MOST_SIZE, max(one.resize if one.size > SIZE else SIZE for one in steps))
    sides = set()
    for photo in islice(photos, MOST_FOR_ACCURACY):
        with suppress(UnreadablePhoto):
            sides.add(photo.side())
    own = sides.pop() if len(sides) == 1 else None
    return own if own and LEAST_SIZE <= own < enough else enough


@dataclass
class PhotoListing:
    keys: dict[str, str] = field(default_factory=dict)
    """By id, in the source's order."""
    unreadable: dict[str, str] = field(default_factory=dict)
    sample: dict[str, tuple[Pixels, int]] = field(default_factory=dict)
    """Photos with their labels, drawn evenly from the whole source."""


def list_photos(photos: Iterable[Photo], size: int) -> PhotoListing:
    """One pass before any edit: which photos can be read, and what identifies each."""
    listing = PhotoListing()
    for photo, pixels in read_ahead(partial(_read, size), photos, READ_AHEAD):
        if isinstance(pixels, UnreadablePhoto):
            listing.unreadable[photo.id] = str(pixels)
            note(f"Passing over {photo.id}: {pixels}")
            continue
        key = listing.keys[photo.id] = photo_key(photo, pixels)
        listing.sample[key] = pixels, photo.label
        if len(listing.sample) > MOST_FOR_ACCURACY:
            del listing.sample[max(listing.sample)]  # keys are hashes, so the lowest are a random draw
    if not listing.keys:
        raise InputError(
            f"None of the {len(listing.unreadable)} photos could be read. The reasons are above."
        )
    return listing


def _read(size: int, photo: Photo) -> Pixels | UnreadablePhoto:
    try:
        return photo.read(size)
    except UnreadablePhoto as error:
        return error


def check_accuracy(sources: Sources, listing: PhotoListing, advice: str) -> None:
    """Stops a run before it spends hours on wrong labels, or stores a set that holds no edit."""
    sample = list(listing.sample.values())
    right = [[source.predict([pixels]) == [label] for pixels, label in sample] for source in sources]
    no_edit = len(sample) == len(listing.keys) and all(map(is_skipped, zip(*right, strict=True)))
    chance = 1 / len(sources[0].classes)
    worst, count = min(zip(sources, map(sum, right), strict=True), key=lambda pair: pair[1])
    near_chance = count / len(sample) < chance + NEAR_CHANCE * (1 - chance)
    if (near_chance and len(sample) >= LEAST_FOR_ACCURACY) or no_edit:
        verdict = "which is near chance" if near_chance else "and no photo would be edited"
        raise InputError(
            f"{worst.name} gets {count} of {len(sample)} clean photos right, {verdict}. "
            f"{advice} The model may also need other --preprocess, or --classes in another order. "
            "If the photos really are this hard, pass --allow-low-accuracy."
        )


@torch.enable_grad()
def check_gradient(classifier: Classifier, size: int = SIZE) -> None:
    """A model that hides its gradient would resist every edit, and look robust."""
    image = _probe(classifier.device, size).requires_grad_()
    try:
        logits = classifier(image)
        (gradient,) = torch.autograd.grad(logits.max() - logits.min(), image)
    except RuntimeError as error:
        raise InputError(
            f"{classifier.name} cannot be differentiated in {classifier.precision} ({error}). Remove any "
            "`detach` or `no_grad` from its forward pass, or try --param precision=fp32."
        ) from None
    if not (gradient.isfinite().all() and gradient.any()):
        raise InputError(
            f"{classifier.name} has a zero or non-finite gradient, so every edit would fail and it would "
            "only look robust. Make the set for a differentiable version, then score it with `eval`."
        )


def _probe(device: torch.device, size: int) -> torch.Tensor:
    return torch.rand(1, 3, size, size, generator=torch.Generator().manual_seed(0)).to(device)


def _announce(attack: Attack[Config], sources: Sources, size: int, photos: int) -> None:
    names, first = " + ".join(source.name for source in sources), sources[0]
    note(f"Editing {photos} photos of {size} px for {names} on {first.device}, in {first.precision}.")
    seconds = attack.slow_seconds(sources, _probe(first.device, size))
    if (hours := photos * seconds / 3600) >= 1:
        note(
            f"This may take up to {hours:,.1f} hours at one photo at a time ({seconds:,.0f} s each). "
            "Ctrl-C is safe: the same command resumes."
        )


def _fill(
    journal: Journal, editor: Editor, photos: Iterable[Photo], keys: Mapping[str, str]
) -> dict[str, str]:
    """Returns once every photo has a row, made here or by other workers, but for those that it returns.

    Their loss was not finite. As `resisted`, they would flatter the model.
    """
    queue, diverged = journal.queue, dict[str, str]()

    def saved() -> Counter[str]:
        return Counter(journal.row(key).status for key in keys.values() if queue.has(key))

    statuses, bar = saved(), progress_bar()
    bar.disable = worker_rank() > 0
    with bar, queue:
        task = bar.add_task("Editing", total=len(keys), completed=statuses.total(), detail=_success(statuses))
        for claimed in queue.rounds(_Readable(photos, keys), lambda photo: keys[photo.id]):
            while batch := list(islice(claimed, editor.batcher.size)):
                with timed() as elapsed:
                    rows = editor.rows(batch)
                edits = sum(row is not None and row.status != "skipped" for row in rows)
                seconds = elapsed.seconds / max(1, edits)
                for photo, row in zip(batch, rows, strict=True):
                    if row is None:
                        diverged[photo.id] = "its loss was not finite"
                        note(
                            f"Passing over {photo.id}: its loss was not finite. "
                            "The same command tries it again."
                        )
                        queue.abandon(keys[photo.id])
                    else:
                        journal.add(keys[photo.id], row, seconds)
                        statuses[row.status] += 1
                bar.update(task, completed=min(len(keys), queue.count()), detail=_success(statuses))
    if diverged and saved().keys() <= {"skipped"}:
        raise EnvironmentFailure(
            "The loss was not finite on any photo. Try --param precision=fp32, or smaller steps."
        )
    return diverged


@dataclass(frozen=True)
class _Readable:
    """Unlike a generator it can be iterated again, which the queue does for a dead worker's photos."""

    photos: Iterable[Photo]
    keys: Mapping[str, str]

    def __iter__(self) -> Iterator[Photo]:
        return (photo for photo in self.photos if photo.id in self.keys)


def _success(statuses: Mapping[str, int]) -> str:
    fooled, edited = statuses["fooled"], statuses["fooled"] + statuses["resisted"]
    return f"fooled {fooled}/{edited} ({fooled / edited:.0%})" if edited else ""
