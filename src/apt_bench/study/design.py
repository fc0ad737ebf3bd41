"""Who sees what.

Q2 must show a real photo with its class, and a page cannot hide that from its own source. So the photos
are halved: a page asks Q1 and Q3 about one half and Q2 about the other. Within a half the conditions
rotate as a Latin square, so each version of each photo is on exactly one page for Q1 and Q3.
"""

import random
from collections.abc import Sequence

from apt_bench.study.key import REAL, Key, Page, Pair, StudiedPhoto, Version
from apt_bench.study.labels import label_lists, label_texts
from apt_bench.study.photos import Photo, Source

PHOTOS_PER_CONTROL_PAIR = 7


def design(sources: Sequence[Source], photos: Sequence[Photo], choices: int, seed: int) -> Key:
    """`photos` come in random order."""
    draws = random.Random(seed)
    texts = label_texts(sources[0].image_set.classes)
    in_use = {texts[entry.label] for source in sources for entry in source.entries.values()}
    offered = label_lists(texts, in_use, choices, draws)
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
    sets = tuple(source.record for source in sources)
    key = Key(seed=seed, sets=sets, photos=studied, label_lists=tuple(lists), pages=())
    return key.model_copy(update={"pages": tuple(_pages(key, draws))})


def _pages(key: Key, draws: random.Random) -> list[Page]:
    everyone, conditions = range(len(key.photos)), key.conditions
    halves = [everyone[::2], everyone[1::2]] if REAL in conditions else [everyone]
    pages = []
    for turn in range(len(conditions)):
        for half in halves:
            rotated = [conditions[(place + turn) % len(conditions)] for place in range(len(half))]
            singles = list(map(Version, half, rotated))
            pairs = _pairs(key, [photo for photo in everyone if photo not in half], draws)
            # The browser shuffles again for each person; this keeps the rotation out of the source.
            draws.shuffle(singles)
            draws.shuffle(pairs)
            pages.append(Page(singles=tuple(singles), pairs=tuple(pairs)))
    return pages


def _pairs(key: Key, photos: Sequence[int], draws: random.Random) -> list[Pair]:
    """Every edit of `photos`, and a few pairs of unrelated photos, so that `yes` is not always right."""
    edits = [Version(photo, each.name) for photo in photos for each in key.sets if each.has_real_originals]
    pairs = [Pair(edit.photo, edit) for edit in edits]
    for photo in draws.sample(photos, -(-len(photos) // PHOTOS_PER_CONTROL_PAIR)):
        if others := [other for other in photos if key.photos[other].label != key.photos[photo].label]:
            pairs.append(Pair(photo, Version(draws.choice(others), REAL)))
    return pairs
