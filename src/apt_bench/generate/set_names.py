"""Names for sets that a command makes for its own use, and for the files that a set records."""

import os
from pathlib import Path
from urllib.parse import urlsplit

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


def public_name(source: str) -> str:
    """Without a local file's folders, or a URL's password and query."""
    if "://" in source:
        url = urlsplit(source)
        return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"
    # Unlike Path's, these checks accept text that could not be a file's name.
    path = os.path.expanduser(source)  # noqa: PTH111
    if os.path.exists(path):  # noqa: PTH110
        return Path(path).resolve().name
    return Path(path).name if Path(path).is_absolute() else source
