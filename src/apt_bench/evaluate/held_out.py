"""A model is never scored on photos that it was fine-tuned on, nor gated on those of its training folder."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Self
from weakref import WeakKeyDictionary

from apt_bench.benchmark.imageset import ImageSet
from apt_bench.models.class_lists import is_folder, read_classes
from apt_bench.models.classifier import Classifier
from apt_bench.models.seen import SeenPhotos
from apt_bench.photos.classes import Classes
from apt_bench.photos.folders import photo_ids, walk
from apt_bench.photos.pixels import SIZE, Pixels, decode_png
from apt_bench.photos.reading import UnreadablePhoto, read_photo
from apt_bench.photos.source import Photo
from apt_bench.runtime.errors import InputError, some_of
from apt_bench.runtime.read_ahead import read_ahead

READ_AHEAD = 32
HELD_OUT_WORDS = re.compile(
    r"(?<![a-z])(val|valid|validation|test|testing|dev|eval|h[eo]ld.?out)(set)?(?![a-z])"
)
_CLEARED: WeakKeyDictionary[SeenPhotos, set[str]] = WeakKeyDictionary()
"""The digests of the sets that hold none of these photos, since a baseline's sets are checked twice."""


def refuse_seen_set(classifier: Classifier, image_set: ImageSet) -> None:
    if not classifier.trained_on:
        return
    cleared = _CLEARED.setdefault(classifier.trained_on, set())
    if image_set.manifest.digest not in cleared:
        _refuse(classifier, ((row.id, partial(decode_png, row.original)) for row in image_set), "its")
        cleared.add(image_set.manifest.digest)


def refuse_seen_photos(classifier: Classifier, photos: Iterable[Photo]) -> None:
    _refuse(classifier, ((photo.id, photo.read) for photo in photos), "the attack's")


def _refuse(classifier: Classifier, photos: Iterable[tuple[str, Callable[[], Pixels]]], whose: str) -> None:
    def is_seen(photo: tuple[str, Callable[[], Pixels]]) -> bool:
        try:
            return classifier.trained_on.has(photo[1]())
        except UnreadablePhoto:
            return False

    checked = [(id_, seen) for (id_, _), seen in read_ahead(is_seen, photos, READ_AHEAD, classifier.device)]
    if ids := [id_ for id_, seen in checked if seen]:
        raise InputError(
            f"{classifier.name} was fine-tuned on {len(ids):,} of {whose} {len(checked):,} photos, or on "
            f"copies of them ({some_of(ids)}), so a score would flatter it. Use photos that it has not seen, "
            "as in `eval --attack --images HELD_OUT`."
        )


@dataclass(frozen=True)
class TrainingFolder:
    """The folder that `--classes` names, unless its name says that it is held out, as `data/val` does."""

    path: Path
    subfolders: dict[str, str]
    """By class."""

    @classmethod
    def of(cls, classifier: Classifier) -> Self | None:
        if not ((folder := classifier.class_folder) and is_folder(folder)):
            return None
        name = folder.name.lower()
        if HELD_OUT_WORDS.search(name) and "train" not in name:
            return None
        names = read_classes(folder)
        # ImageNet's classes go by their synsets, whatever the folders are called.
        renamed = dict(zip(classifier.origin.outputs, names, strict=False))
        return cls(folder, renamed | dict(zip(names, names, strict=True)))

    def refuse_set(self, image_set: ImageSet) -> None:
        photos = (Photo(row.id, row.label, file=row.original) for row in image_set)
        self.refuse_photos(photos, image_set.classes, image_set.name, image_set.manifest.settings.size)

    def refuse_photos(self, photos: Iterable[Photo], classes: Classes, whose: str, size: int = SIZE) -> None:
        """Only a file with the photo's class and name is opened, since the folder may hold millions."""

        @cache
        def files(label: int) -> dict[str, list[Path]]:
            found: dict[str, list[Path]] = {}
            if subfolder := self.subfolders.get(classes[label]):
                folder = self.path / subfolder
                for id_, file in photo_ids(folder, walk(folder)).items():
                    found.setdefault(PurePosixPath(id_).name, []).append(folder / file)
            return found

        def is_inside(photo: Photo) -> bool:
            twins = files(photo.label).get(PurePosixPath(photo.id).name, ())
            try:
                return any((read_photo(twin, size) == photo.read(size)).all() for twin in twins)
            except UnreadablePhoto:
                return False

        if ids := [photo.id for photo, inside in read_ahead(is_inside, photos, READ_AHEAD) if inside]:
            raise InputError(
                f"{len(ids):,} photos of {whose} ({some_of(ids)}) are in {self.path}, which --classes "
                "names as the training folder, so they would flatter the model. Use photos that it has not "
                "seen. If it was not trained on that folder, give --classes a file or a list of the names."
            )
