"""Table 4: fine-tunes on each attack's edits, and attacks every model afresh on held-out photos."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields, replace

from filelock import FileLock

from apt_bench import white_box
from apt_bench.attacks.recipe import recipe_name
from apt_bench.benchmark.imageset import ImageSet
from apt_bench.finetune.options import FinetuneOptions
from apt_bench.finetune.run import check_trainable, finetune_model
from apt_bench.models.classifier import Classifier
from apt_bench.models.masking import unmasked
from apt_bench.models.seen import SeenPhotos, fingerprint
from apt_bench.paper.report import Report, Value
from apt_bench.paper.runner import Edits, Metrics, Photos, Runner, holds_samples, score_value
from apt_bench.paper.variants import Variant
from apt_bench.reporting.tables import counted
from apt_bench.runtime.console import note, worker_rank
from apt_bench.runtime.errors import InputError, some_of
from apt_bench.runtime.files import slug, text_digest


def retraining(runner: Runner, variants: Sequence[Variant], report: Report) -> Report:
    options = runner.options
    if options.train_images is None:
        raise InputError("table4 fine-tunes on photos other than --images. Name them with --train-images.")
    if unknown := options.training.keys() - {field.name for field in fields(FinetuneOptions)}:
        raise InputError(f"Fine-tuning has no option {', '.join(sorted(unknown))}.")
    training = replace(FinetuneOptions(seed=options.seed), **options.training)
    for source in runner.sources:
        check_trainable(source)
    photos = Photos.open(options.train_images, options.train_photos, runner.sources, options)
    _refuse_overlap(photos, runner.photos)

    variants = runner.available(variants)
    searches = {variant.name: _search(variant) for variant in variants}
    for source in runner.sources:
        sets = {variant.name: runner.make(variant, source, photos) for variant in variants}
        made = [image_set for image_set in sets.values() if image_set]
        training_sets = {name: [one] if one else [] for name, one in sets.items()}
        if len(made) > 1:
            training_sets[f"all ({', '.join(name for name in sets if sets[name])})"] = made
        # Training comes first: it is quick beside the attacks, and more likely to fail.
        models = {"nothing": source} | {
            name: _tuned(runner, source, name, own, training) for name, own in training_sets.items() if own
        }
        rows = _attacked(runner, models, variants, searches)
        for name in ("nothing", *training_sets):
            if name not in rows:
                reason = next(variant.blank for variant in variants if variant.name == name)
                rows[name] = {key: Value(one.metric, blank=reason) for key, one in rows["nothing"].items()}
            report.rows[f"{name}, from {source.name}" if len(runner.sources) > 1 else name] = rows[name]
    report.notes.extend(
        f"Under {name}, the breaking distance is searched along the edits of {search.name}, as `eval` does."
        for name, search in searches.items()
        if search
    )
    report.notes.append(
        f"Fine-tuned on the edits of {counted(len(photos.source), 'photo')} of {photos.source.name}, with "
        f"their originals as {training.clean_share:.0%} of the examples: "
        f"{counted(training.epochs, 'epoch')}, batches of {training.batch_size}, peak rate "
        f"{training.rate:g}. An epoch has each edit once, so training on several sets takes more steps."
    )
    return replace(report, row_heading="Fine-tuned on")


def _refuse_overlap(training: Photos, held_out: Photos) -> None:
    seen = SeenPhotos().including(fingerprint(pixels) for _, _, pixels in training.readable())
    if shared := [id_ for id_, _, pixels in held_out.readable() if seen.has(pixels)]:
        raise InputError(
            f"--train-images has {len(shared):,} of the held-out photos, or copies of them "
            f"({some_of(shared)}), which would flatter the fine-tuned models. Give --images other photos."
        )


def _tuned(
    runner: Runner, source: Classifier, name: str, sets: Sequence[ImageSet], training: FinetuneOptions
) -> Classifier:
    identity = source.identity.without_sketch().model_dump_json()
    key = text_digest(identity, [one.manifest.digest for one in sets], training)
    folder = runner.workspace.root / "models" / slug(f"{source.name}-{name}-{key[:6]}")
    note(f"The model fine-tuned on {name} is {folder}.")
    # A second process waits and then loads the model. Under torchrun all workers train it together.
    with nullcontext() if worker_rank() else FileLock(runner.workspace.cache / "locks" / f"model-{key[:32]}"):
        return finetune_model(source, sets, out=folder, options=training, workspace=runner.workspace)


def _search(variant: Variant) -> Variant | None:
    """The recipe that `eval --attack` takes breaking distances from, where that is not the attack's own."""
    if variant.blank or recipe_name(variant.recipe) != white_box.FULL_RECIPE:
        return None
    params = {path.rpartition(".")[2]: value for path, value in variant.params.items()}
    search = Variant(recipe_name(white_box.MINIMAL_RECIPE), white_box.MINIMAL_RECIPE, params)
    search.resolved()  # refuses a wrong param before the training
    return search


def _attacked(
    runner: Runner,
    models: Mapping[str, Classifier],
    variants: Sequence[Variant],
    searches: Mapping[str, Variant | None],
) -> dict[str, dict[str, Value]]:
    """A row for each model."""
    # As in `eval --attack`, so that a model that masks its gradient does not look robust.
    targets = {name: unmasked(model, runner.photos.source) for name, model in models.items()}
    edits = {
        name: [
            Edits(variant.name, variant, model, runner.make(variant, targets[name])) for variant in variants
        ]
        for name, model in models.items()
    }
    searched = {
        (name, one.name): runner.make(search, targets[name])
        if (search := searches[one.name])
        else one.image_set
        for name in models
        for one in edits[name]
    }
    rows = {}
    for name, model in models.items():
        metrics = Metrics(runner, edits[name])
        row = rows[name] = {"Clean": metrics.clean("clean_accuracy", model)}
        row |= {f"Accuracy under {one.name}": metrics.value("accuracy", one) for one in edits[name]}
        for one in edits[name]:
            others = [found for other in models if other != name and (found := searched[other, one.name])]
            value = _breaking_distance(runner, metrics, one, searched[name, one.name], others)
            row[f"Breaking distance under {one.name}"] = value
    return rows


def _breaking_distance(
    runner: Runner, metrics: Metrics, edits: Edits, searched: ImageSet | None, others: Sequence[ImageSet]
) -> Value:
    metric, image_set = "breaking_distance", edits.image_set
    if image_set is None or holds_samples(image_set):
        return Value(metric, blank=edits.variant.blank or f"{edits.name} edits no photo.")
    breaking = white_box.breaking_distances(edits.source, image_set, runner.distance, searched, others)
    result = metrics.result(edits.source, image_set).model_copy(update={"breaking": breaking})
    return replace(score_value(metric, result), set=str(image_set.folder), photos=len(image_set))
