"""Which photos a study uses, which labels it offers, and who sees what.

Q2 must show a real photo with its class, and a page cannot hide that from its own source. So the photos
are halved: a page asks Q1 and Q3 about one half and Q2 about the other. Within a half the conditions
rotate as a Latin square, so each version of each photo is on exactly one page for Q1 and Q3.
"""

import random
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.rows import Row
from apt_bench.benchmark.selection import column_values, rows_at
from apt_bench.benchmark.severity import at_severity
from apt_bench.photos.classes import Classes, descriptions, imagenet_classes
from apt_bench.photos.pixels import Pixels, decode_png
from apt_bench.reporting.credit import declares_licence
from apt_bench.reporting.tables import counted
from apt_bench.runtime.console import note
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.files import text_digest
from apt_bench.runtime.records import FORMAT_VERSION
from apt_bench.study.key import REAL, Key, Page, Pair, StudiedPhoto, StudiedSet, Version

FEWEST_PHOTOS = 4
PHOTOS_PER_CONTROL_PAIR = 7
SYNONYMS = 3


@dataclass(frozen=True)
class RowSummary:
    """A row without its pixels."""

    position: int
    label: int
    skipped: bool
    licensed: bool


@dataclass(frozen=True)
class IndexedSet:
    image_set: ImageSet
    record: StudiedSet
    rows: dict[str, RowSummary]
    """By the id of the photo that the row stands for."""


@dataclass(frozen=True)
class DrawnPhoto:
    id: str
    label: int
    real: Row | None
    """A row whose `original` is the real photo, if any set has it."""
    edits: dict[str, Row]
    """By set."""

    def pixels(self, condition: str, severity: int) -> Pixels:
        if self.real and condition == REAL:
            return decode_png(self.real.original)
        row = self.edits[condition]
        return at_severity(decode_png(row.original), decode_png(row.image), severity)

    def is_unedited(self, severity: int) -> bool:
        """In any set. A faint edit can round to nothing at a low severity."""
        return any(
            np.array_equal(self.pixels(name, severity), decode_png(row.original))
            for name, row in self.edits.items()
        )


def index_sets(sets: Sequence[ImageSet]) -> list[IndexedSet]:
    if not sets:
        raise InputError("A study needs at least one set, such as `sample`.")
    for image_set in sets:
        if image_set.classes != sets[0].classes:
            raise InputError(
                f"{sets[0].name} and {image_set.name} have different classes. Export a study for each."
            )
        if image_set.manifest.settings.size != sets[0].manifest.settings.size:
            raise InputError(
                f"{sets[0].name} and {image_set.name} have images of different sizes, by which people could "
                "tell them apart. Export a study for each."
            )
    names = Counter(image_set.name for image_set in sets)
    return [
        _index(each, each.name if names[each.name] == 1 else f"{each.name}@{each.manifest.digest[:8]}")
        for each in sets
    ]


def draw_photos(
    sets: Sequence[IndexedSet], count: int, seed: int, unlicensed: bool, severity: int
) -> list[DrawnPhoto]:
    """Up to `count` at random, whether or not their edits fooled the model."""
    shared = set.intersection(*(set(each.rows) for each in sets))
    edited = {name for name in shared if not any(each.rows[name].skipped for each in sets)}
    real = [each for each in sets if each.record.has_real_originals]
    allowed = {name for name in edited if unlicensed or all(s.rows[name].licensed for s in real)}
    waiting = iter(sorted(allowed, key=lambda name: text_digest(seed, name)))

    drawn: dict[str, DrawnPhoto] = {}
    passed_over = 0
    while names := list(islice(waiting, count - len(drawn))):
        columns = [rows_at(s.image_set, [s.rows[name].position for name in names]) for s in sets]
        for name, *rows in zip(names, *columns, strict=True):
            photo = _photo(name, {each.record: row for each, row in zip(sets, rows, strict=True)})
            # A photo that is filed under two ids would let one person see two versions of it.
            content = photo.real.photo_hash if photo.real else name
            if content in drawn or photo.is_unedited(severity):
                passed_over += 1
            else:
                drawn[content] = photo

    reasons = {
        "skipped by a source model": len(shared - edited),
        "without an open licence (if participants may see them, add --unlicensed-photos)": len(
            edited - allowed
        ),
        "drawn but unedited or repeated": passed_over,
    }
    account = f"{'The sets share' if sets[1:] else 'The set has'} {counted(len(shared), 'photo')}."
    if left_out := "; ".join(f"{number:,} {reason}" for reason, number in reasons.items() if number):
        account += f" Left out: {left_out}."
    if len(drawn) < FEWEST_PHOTOS:
        raise InputError(
            f"A study needs {FEWEST_PHOTOS} photos with an edit in every set, and there are {len(drawn)}. "
            f"{account} Make the sets from the same photos, or from more of them."
        )
    note(f"{account} The study has {len(drawn)}{f', not {count}' if len(drawn) < count else ''}.")
    return list(drawn.values())


def _index(image_set: ImageSet, name: str) -> IndexedSet:
    rows = list(column_values(image_set, "id", "label", "status", "license"))
    settings = image_set.manifest.settings
    record = StudiedSet(
        name=name,
        digest=image_set.manifest.digest,
        recipe_name=settings.recipe_name,
        source_model=image_set.manifest.info.source_names,
        has_real_originals=settings.kind == "edits",
        is_panel=len(settings.sources) > 1,
    )
    summaries = {
        settings.photo_id(row["id"]): RowSummary(
            position, row["label"], row["status"] == "skipped", declares_licence(row["license"])
        )
        for position, row in enumerate(rows)
    }
    return IndexedSet(image_set, record, summaries)


def _photo(name: str, rows: Mapping[StudiedSet, Row]) -> DrawnPhoto:
    real = [row for record, row in rows.items() if record.has_real_originals]
    labels = {row.label for row in rows.values()}
    if len(labels) > 1 or len({row.photo_hash for row in real}) > 1:
        raise InputError(
            f"The id {name!r} stands for different {'labels' if len(labels) > 1 else 'photos'} in "
            f"{', '.join(record.name for record in rows)}. Make the sets from the same photos and labels."
        )
    return DrawnPhoto(name, labels.pop(), real[0] if real else None, {s.name: row for s, row in rows.items()})


def design_study(
    sets: Sequence[IndexedSet], photos: Sequence[DrawnPhoto], choices: int, seed: int, severity: int
) -> Key:
    """`photos` come in random order."""
    rng = random.Random(seed)
    texts = label_texts(sets[0].image_set.classes)
    in_use = {texts[row.label] for each in sets for row in each.rows.values()}
    offered = label_lists(texts, in_use, choices, rng)
    lists = sorted({offered[texts[photo.label]] for photo in photos})
    studied = tuple(
        StudiedPhoto(
            id=photo.id,
            label=texts[photo.label],
            label_list=lists.index(offered[texts[photo.label]]),
            fooled={name: row.status == "fooled" for name, row in photo.edits.items()},
        )
        for photo in photos
    )
    # Every field is given, since the study's id covers only those.
    key = Key(
        format_version=FORMAT_VERSION,
        seed=seed,
        sets=tuple(each.record for each in sets),
        photos=studied,
        label_lists=tuple(lists),
        pages=(),
        severity=severity,
    )
    return key.model_copy(update={"pages": tuple(_pages(key, rng))})


def _pages(key: Key, rng: random.Random) -> list[Page]:
    everyone, conditions = range(len(key.photos)), key.conditions
    halves = [everyone[::2], everyone[1::2]] if REAL in conditions else [everyone]
    pages = []
    for turn in range(len(conditions)):
        for half in halves:
            rotated = [conditions[(place + turn) % len(conditions)] for place in range(len(half))]
            singles = list(map(Version, half, rotated, strict=True))
            pairs = _pairs(key, [photo for photo in everyone if photo not in half], rng)
            # The browser shuffles again for each person; this keeps the rotation out of the each.
            rng.shuffle(singles)
            rng.shuffle(pairs)
            pages.append(Page(singles=tuple(singles), pairs=tuple(pairs)))
    return pages


def _pairs(key: Key, photos: Sequence[int], rng: random.Random) -> list[Pair]:
    """Every edit of `photos`, and a few pairs of unrelated photos, so that `yes` is not always right."""
    edits = [Version(photo, each.name) for photo in photos for each in key.sets if each.has_real_originals]
    pairs = [Pair(edit.photo, edit) for edit in edits]
    for photo in rng.sample(photos, -(-len(photos) // PHOTOS_PER_CONTROL_PAIR)):
        if others := [other for other in photos if key.photos[other].label != key.photos[photo].label]:
            pairs.append(Pair(photo, Version(rng.choice(others), REAL)))
    return pairs


def label_texts(classes: Classes) -> list[str]:
    """With synonyms, since few people know a `tench`. Classes with equal text count as one."""
    if not set(classes) <= set(imagenet_classes()):
        return list(classes)
    return [",".join(description.split(",")[:SYNONYMS]) for description in descriptions(classes)]


def label_lists(
    texts: Sequence[str], in_use: Collection[str], size: int, rng: random.Random
) -> dict[str, tuple[str, ...]]:
    """For each label in use, the alphabetical list of `size` labels in which it is offered.

    The labels are dealt into groups that share a list, so a list is no likelier for one member than for
    another. Rivals drawn afresh for each photo would give away any label that recurs.
    """
    used, unused = sorted(set(in_use)), sorted(set(texts) - set(in_use))
    rng.shuffle(used)
    rng.shuffle(unused)
    # The last group is filled up from the first, or else with labels that no photo has.
    ring = used * 2 if len(used) >= size else used + unused
    lists: dict[str, tuple[str, ...]] = {}
    for start in range(0, len(used), size):
        offered = tuple(sorted(ring[start : start + size], key=lambda text: (text.casefold(), text)))
        lists |= dict.fromkeys(used[start : start + size], offered)
    return lists
