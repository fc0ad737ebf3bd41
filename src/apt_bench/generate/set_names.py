"""Names for sets that a command makes for its own use."""

from apt_bench.benchmark.files import slug, text_digest
from apt_bench.benchmark.identity import ModelIdentity
from apt_bench.benchmark.photos import PhotoOptions
from apt_bench.generate.keys import Recipe


def keyed_name(
    model: ModelIdentity, label: str, recipe: Recipe, images: str | None, photos: PhotoOptions, seed: int
) -> str:
    """A retrained checkpoint, or another request, gets a name of its own; a repeat gets the same one."""
    request = text_digest(images, repr(photos), recipe.model_dump_json(), seed)
    key, weights = text_digest(request, model.model_dump_json()), model.weights[:8]
    stem = f"{slug(label)}-{slug(model.name)}".removesuffix(f"-{weights}")
    return f"{stem}-{weights}-{key[:6]}"
