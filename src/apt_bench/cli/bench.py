"""`apt-bench bench` and `bench-pgd`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from apt_bench.cli.attack_options import ParamOption
from apt_bench.cli.photo_options import ImagesOption, LabelsOption

if TYPE_CHECKING:
    from apt_bench.models.classifier import Classifier

MODELS = {"resnet50": "resnet50", "vit_base_patch16_224": "transformers:google/vit-base-patch16-224"}
"""timm's architecture, and the pretrained model of that shape."""


def command(
    edits: Annotated[
        int | None, typer.Option(min=0, metavar="N", help="Photos to edit. Default: 20, or 128 on a GPU.")
    ] = None,
    images: Annotated[
        list[int] | None,
        typer.Option(min=0, metavar="N", help="Images to score; repeat it. Default: 100, 1000."),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="The classifier to edit for; repeat it for a panel. Default: resnet50."
        ),
    ] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Time the same networks without downloading any.")
    ] = False,
) -> None:
    """Time editing and scoring on this machine, each beside a plain baseline. 0 leaves a part out."""
    import torch

    from apt_bench.evaluate.speed import scoring_speed
    from apt_bench.generate.speed import edit_speed
    from apt_bench.models.loading import load_classifier
    from apt_bench.runtime.device import default_device, fast_dtype

    device = default_device()
    on_gpu = device.type == "cuda"
    hardware = torch.cuda.get_device_name(device) if on_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"{hardware}, torch {torch.__version__}, fastest format {fast_dtype(device)}")
    if count := (128 if on_gpu else 20) if edits is None else edits:
        sources = [load_classifier(name) for name in model or ()] or [_model("resnet50", random_weights)]
        editing = edit_speed(sources, count, pretrained=not random_weights)
        print(
            f"edit, {count} photos in batches of {editing.batch_size}: {editing.edit_seconds:.3f} s each, "
            f"{editing.edit_seconds / editing.decode_seconds:.2f} x one plain fp32 decode "
            f"({editing.decode_seconds:.3f} s){_peak_memory()}",
            flush=True,
        )
    for architecture in MODELS:
        for size in filter(None, images or (100, 1000)):
            speed = scoring_speed(_model(architecture, random_weights), size)
            print(
                f"score, {architecture}, {speed.images} images: plain {speed.plain_fp32 * 1e3:.1f} ms each; "
                f"fp32 {speed.fp32 * 1e3:.1f} ms ({speed.plain_fp32 / speed.fp32:.2f} x as fast); "
                f"bf16 {speed.bf16 * 1e3:.1f} ms ({speed.plain_fp32 / speed.bf16:.2f} x)",
                flush=True,
            )


def _peak_memory() -> str:
    if sys.platform == "win32":
        return ""
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return f"; peak host memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9:.1f} GB"


def _model(architecture: str, random_weights: bool) -> Classifier:
    import timm

    from apt_bench.models.loading import ModelOptions, load_classifier

    if random_weights:
        return load_classifier(timm.create_model(architecture), ModelOptions(preprocess=architecture))
    return load_classifier(MODELS[architecture])


def pgd_command(
    model: Annotated[str, typer.Option(metavar="NAME", help="The classifier to fool.")] = "resnet50",
    images: ImagesOption = None,
    labels: LabelsOption = None,
    count: Annotated[
        int, typer.Option(min=1, metavar="N", help="The first N photos that the model gets right.")
    ] = 100,
    param: ParamOption = None,
) -> None:
    """Compare the success and speed of the pgd recipe with foolbox's."""
    from itertools import islice

    from apt_bench.attacks.pgd import PgdConfig
    from apt_bench.attacks.recipe import load_recipe, parse_params
    from apt_bench.benchmark.photo_sources import open_photos
    from apt_bench.generate.run import check_gradient
    from apt_bench.generate.speed import race_foolbox
    from apt_bench.models.loading import load_classifier
    from apt_bench.photos.reading import UnreadablePhoto
    from apt_bench.photos.source import Photo, PhotoOptions
    from apt_bench.runtime.console import note
    from apt_bench.runtime.errors import InputError

    recipe, classifier = load_recipe("pgd", parse_params(param or [])), load_classifier(model)
    assert isinstance(recipe, PgdConfig)
    check_gradient(classifier)

    def is_right(photo: Photo) -> bool:
        try:
            return classifier.predict([photo.read()]) == [photo.label]
        except UnreadablePhoto as error:
            note(f"Passing over {photo.id}: {error}")
            return False

    source = open_photos(images, classifier.classes, PhotoOptions(labels=labels))
    photos = list(islice(filter(is_right, source), count))
    if not photos:
        raise InputError(f"{classifier.name} gets none of the photos right. {source.label_advice}")
    print(f"{len(photos)} photos, radius {round(255 * recipe.radius)}/255, {recipe.steps} steps")
    trials = race_foolbox(classifier, photos, recipe)
    peer = next(iter(trials.values()))
    for name, trial in trials.items():
        print(
            f"{name}: fooled {trial.fooled / len(photos):.1%}, {trial.seconds / len(photos):.3f} s each "
            f"({peer.seconds / trial.seconds:.2f} x as fast)"
        )
