"""What a run trains on: checked, copied into one file, and mixed into batches."""

import hashlib
import math
import random
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, Self

import numpy as np
import torch
from pydantic import JsonValue
from torch import Tensor

from apt_bench.benchmark.imageset import ImageSet
from apt_bench.finetune.options import FinetuneOptions
from apt_bench.finetune.training import shuffled
from apt_bench.generate.run import (
    LEAST_FOR_ACCURACY,
    READ_AHEAD,
    PhotoListing,
    check_accuracy,
    default_size,
    list_photos,
)
from apt_bench.models.classifier import Classifier
from apt_bench.models.seen import MOST_PHOTOS, fingerprint
from apt_bench.photos.classes import Classes
from apt_bench.photos.pixels import Pixels, decode_png, encode_png, pixel_digest
from apt_bench.photos.source import Photo, PhotoSource
from apt_bench.photos.tensors import to_tensor
from apt_bench.runtime.errors import EnvironmentFailure, InputError, some_of
from apt_bench.runtime.files import seed_for, text_digest
from apt_bench.runtime.read_ahead import read_ahead

Kind = Literal["edits", "clean"]
_TABLES = """
PRAGMA journal_mode = OFF;
CREATE TABLE edits (digest TEXT, label INTEGER, png BLOB, UNIQUE (digest, label));
CREATE TABLE clean (digest TEXT, label INTEGER, png BLOB, UNIQUE (digest, label));
CREATE TABLE photos (source TEXT, id TEXT, digest TEXT UNIQUE, fingerprint BLOB);
"""


@dataclass(frozen=True)
class Picture:
    source: str
    id: str
    label: int
    original: Pixels
    png: bytes
    """Of the original."""
    edit: bytes | None = None


def set_pictures(image_set: ImageSet, classes: Classes, with_edits: bool) -> Iterator[Picture]:
    """Labels go by name, since a set may have fewer classes than the model, or another order."""
    position = {name: index for index, name in enumerate(classes)}
    for row in image_set:
        edit = row.image if with_edits and row.status != "skipped" else None
        label = position[image_set.classes[row.label]]
        yield Picture(image_set.name, row.id, label, decode_png(row.original), row.original, edit)


def photo_picture(source: str, size: int, photo: Photo) -> Picture:
    pixels = photo.read(size)
    return Picture(source, photo.id, photo.label, pixels, encode_png(pixels))


@dataclass(frozen=True)
class Pictures:
    path: Path

    @classmethod
    def write(cls, path: Path, pictures: Iterable[Picture]) -> Self:
        """A picture that comes twice, as the originals of two sets may, is kept once."""
        partial = path.with_suffix(".partial")
        partial.unlink(missing_ok=True)
        with _connected(partial, "mode=rwc") as store, store:
            store.executescript(_TABLES)
            for one in pictures:
                digest = pixel_digest(one.original)
                photo = (one.source, one.id, digest, fingerprint(one.original))
                store.execute("INSERT OR IGNORE INTO photos VALUES (?, ?, ?, ?)", photo)
                store.execute("INSERT OR IGNORE INTO clean VALUES (?, ?, ?)", (digest, one.label, one.png))
                if one.edit:
                    edit = (hashlib.sha256(one.edit).hexdigest(), one.label, one.edit)
                    store.execute("INSERT OR IGNORE INTO edits VALUES (?, ?, ?)", edit)
        partial.replace(path)
        return cls(path)

    def count(self, kind: Kind) -> int:
        with _connected(self.path) as store:
            return int(store.execute(f"SELECT coalesce(max(rowid), 0) FROM {kind}").fetchone()[0])

    def read(self, places: Sequence[tuple[Kind, int]]) -> list[tuple[Pixels, int]]:
        """Pictures with their labels, by kind and position. Safe to call from threads."""
        with _connected(self.path) as store:
            rows = [
                store.execute(f"SELECT png, label FROM {kind} WHERE rowid = ?", (index + 1,)).fetchone()
                for kind, index in places
            ]
        return [(decode_png(png), label) for png, label in rows]

    def photos(self) -> list[tuple[str, str, str, bytes]]:
        """The source, id, pixel digest and fingerprint of each distinct original."""
        with _connected(self.path) as store:
            return store.execute("SELECT * FROM photos ORDER BY rowid").fetchall()


@contextmanager
def _connected(path: Path, mode: str = "immutable=1") -> Iterator[sqlite3.Connection]:
    """Without locks, which shared file systems often lack: one process writes, and only before any reads."""
    try:
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?nolock=1&{mode}", uri=True)) as store:
            yield store
    except sqlite3.DatabaseError as error:
        raise EnvironmentFailure(
            f"Could not use {path} ({error}). It holds a copy of the training pictures, so it needs as much "
            "space as they do, on a disk that all workers share. Delete it and run the same command again."
        ) from error


@dataclass(frozen=True)
class TrainingData:
    base: Classifier
    options: FinetuneOptions
    sets: Sequence[ImageSet]
    source: PhotoSource | None
    found: PhotoListing
    size: int
    """Of every picture: that of the sets, or where they differ, the one that the model resizes to."""

    @classmethod
    def checked(
        cls, base: Classifier, options: FinetuneOptions, sets: Sequence[ImageSet], source: PhotoSource | None
    ) -> Self:
        known = set(base.classes)
        for image_set in sets:
            if unknown := [name for name in image_set.classes if name not in known]:
                raise InputError(
                    f"{image_set.name} has classes that {base.name} lacks ({some_of(unknown)}). "
                    "Generate a set with this model, or correct its names with --classes."
                )
            if image_set.manifest.counts.get("skipped") == len(image_set) and not options.pgd:
                raise InputError(
                    f"{image_set.name} has no edits: every photo was skipped. "
                    "To train on its photos, pass its folder with --images."
                )
        if sets and source and not (options.clean_share or options.pgd):
            raise InputError("With --clean-share 0, the clean photos of --images would have no effect.")
        # Sets of one source share their photos, so only the largest surely counts.
        if max([len(base.trained_on), len(source or ()), *map(len, sets)]) > MOST_PHOTOS:
            raise too_many_photos()
        sizes = {one.manifest.settings.size for one in sets}
        if source and not sets:
            sizes = {default_size([base], source)}
        size = sizes.pop() if len(sizes) == 1 else base.identity.preprocessing.resize
        return cls(base, options, sets, source, list_photos(source, size) if source else PhotoListing(), size)

    def identity(self) -> dict[str, JsonValue]:
        """By content, so that a run goes on after its data has moved."""
        return {
            "sets": [image_set.manifest.digest for image_set in self.sets],
            "images": text_digest(*self.found.keys.values()) if self.source else None,
        }

    def check_labels(self) -> None:
        if self.source and len(self.found.sample) >= LEAST_FOR_ACCURACY:
            check_accuracy([self.base], self.found, self.source.label_advice)

    def pictures(self) -> Iterator[Picture]:
        def resized(png: bytes) -> bytes:
            return encode_png(self.base.resize(decode_png(png)))

        for image_set in self.sets:
            for one in set_pictures(image_set, self.base.classes, with_edits=not self.options.pgd):
                fits = len(one.original) == self.size
                yield one if fits else replace(one, png=resized(one.png), edit=one.edit and resized(one.edit))
        if self.source:
            readable = (photo for photo in self.source if photo.id in self.found.keys)
            read = partial(photo_picture, self.source.name, self.size)
            yield from (picture for _, picture in read_ahead(read, readable, READ_AHEAD, self.base.device))


def too_many_photos() -> InputError:
    return InputError(f"A model can record at most {MOST_PHOTOS:,} training photos. Use fewer, with --limit.")


LONGEST_SHIFT = 1 / 32
"""Of the side: 8 px of 256."""


class Mixture:
    """An epoch has each edit once, and clean photos in turn up to their share. Without edits, each photo."""

    def __init__(self, pictures: Pictures, options: FinetuneOptions) -> None:
        self.pictures, self.options = pictures, options
        self.edits, self.photos = pictures.count("edits"), pictures.count("clean")
        ratio = options.clean_share / (1 - options.clean_share)
        self.clean = round(self.edits * ratio) if self.edits else self.photos
        self._turns = shuffled(self.photos, options.seed, "clean").numpy()

    def __len__(self) -> int:
        return self.edits + self.clean

    def place(self, epoch: int, index: int) -> tuple[Kind, int]:
        if index < self.edits:
            return "edits", index
        return "clean", int(self._turns[(epoch * self.clean + index - self.edits) % self.photos])

    def batch(self, epoch: int, indices: Tensor) -> tuple[Tensor, Tensor]:
        images, labels = zip(
            *self.pictures.read([self.place(epoch, i) for i in indices.tolist()]), strict=True
        )
        if self.options.augment:
            seeds = (seed_for(self.options.seed, "augment", epoch, index) for index in indices.tolist())
            images = tuple(map(augmented, images, seeds, strict=True))
        return to_tensor(images, torch.device("cpu")), torch.tensor(labels)


def augmented(pixels: Pixels, seed: int) -> Pixels:
    """Moves whole pixels only, since resampling would smooth an edit away."""
    draw = random.Random(seed)
    side = len(pixels)
    shift = math.ceil(LONGEST_SHIFT * side)
    top, left = (draw.randint(0, 2 * shift) for _ in range(2))
    padded = np.pad(pixels, [(shift, shift)] * 2 + [(0, 0)], mode="reflect")
    return padded[top : top + side, left : left + side][:, :: draw.choice((1, -1))]
