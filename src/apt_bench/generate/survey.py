"""One pass over the photos before any edit: which can be read, and what identifies each."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice

from apt_bench.benchmark.errors import InputError
from apt_bench.benchmark.notes import note
from apt_bench.benchmark.photos import Photo, UnreadablePhoto
from apt_bench.benchmark.pixels import Pixels
from apt_bench.generate.journal import photo_key

READ_AHEAD = 64


@dataclass
class Survey:
    keys: dict[str, str] = field(default_factory=dict)
    """By id, in the source's order."""
    unreadable: dict[str, str] = field(default_factory=dict)
    sample: list[tuple[Pixels, int]] = field(default_factory=list)
    """Photos with their labels, drawn evenly from the whole source."""


def survey(photos: Iterable[Photo], sample_size: int) -> Survey:
    found, remaining = Survey(), iter(photos)
    sample: dict[str, tuple[Pixels, int]] = {}
    with ThreadPoolExecutor() as pool:
        while chunk := list(islice(remaining, READ_AHEAD)):
            for photo, reading in zip(chunk, [pool.submit(photo.read) for photo in chunk], strict=True):
                try:
                    pixels = reading.result()
                except UnreadablePhoto as error:
                    found.unreadable[photo.id] = str(error)
                    note(f"Passing over {photo.id}: {error}")
                    continue
                key = found.keys[photo.id] = photo_key(photo, pixels)
                sample[key] = pixels, photo.label
            # Keys are hashes, so the lowest are a random draw.
            sample = {key: sample[key] for key in sorted(sample)[:sample_size]}
    if not found.keys:
        raise InputError(f"None of the {len(found.unreadable)} photos could be read. The reasons are above.")
    found.sample = list(sample.values())
    return found
