"""`eval --attack`, the one place where `evaluate` and `generate` meet. Only imported when it is asked for."""

from collections.abc import Callable
from pathlib import Path

from apt_bench.benchmark.classifier import Classifier
from apt_bench.benchmark.files import slug, text_digest
from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.photos import PhotoOptions
from apt_bench.benchmark.workspace import Workspace
from apt_bench.generate.recipe import load_recipe, parse_params
from apt_bench.generate.run import make_set


def fresh_set_maker(
    workspace: Workspace,
    images: str | None,
    photos: PhotoOptions,
    recipe: str,
    param: list[str],
    seed: int,
    overwrite: bool,
    allow_low_accuracy: bool,
) -> Callable[[Classifier], ImageSet]:
    params = parse_params(param)
    request = text_digest(images, repr(photos), load_recipe(recipe, params).model_dump_json(), seed)

    def make(classifier: Classifier) -> ImageSet:
        # A retrained checkpoint, or another request, gets a set of its own; a repeat finds the same one.
        model = classifier.identity
        key = text_digest(request, model.model_dump_json())
        stem = f"{slug(Path(recipe).stem.lower())}-{slug(model.name)}"
        weights = model.weights[:8]
        return make_set(
            classifier,
            images,
            recipe=recipe,
            params=params,
            photos=photos,
            seed=seed,
            out=workspace.set_folder(f"{stem.removesuffix(f'-{weights}')}-{weights}-{key[:6]}"),
            workspace=workspace,
            overwrite=overwrite,
            allow_low_accuracy=allow_low_accuracy,
        )

    return make
