"""Five strengths of each edit. They follow from the two stored images, so nothing more is stored."""

from collections.abc import Iterable, Iterator

import numpy as np

from apt_bench.benchmark.rows import Row
from apt_bench.photos.pixels import Pixels, decode_png
from apt_bench.runtime.errors import InputError

SEVERITIES = (1, 2, 3, 4, 5)
FULL = SEVERITIES[-1]
NUMPY_LINE = "((original.astype(int) * (5 - k) + edit.astype(int) * k + 2) // 5).astype('uint8')"
"""`at_severity`, as cards and docs show it."""


def at_severity(original: Pixels, edit: Pixels, k: int) -> Pixels:
    """`original + k/5 (edit - original)`, to the nearest level. Fifths never tie, so every machine agrees."""
    return ((original.astype(np.int16) * (5 - k) + edit.astype(np.int16) * k + 2) // 5).astype(np.uint8)


def reversed_edit(original: Pixels, edit: Pixels) -> Pixels:
    """As large a change in the opposite direction: the control for plain damage."""
    return np.asarray((2 * original.astype(np.int16) - edit).clip(0, 255), np.uint8)


def severity_images(image_set: Iterable[Row], severity: int) -> Iterator[tuple[Pixels, int]]:
    """Each row's image at that severity, with its label."""
    check_severity(severity)
    return (
        (at_severity(decode_png(row.original), decode_png(row.image), severity), row.label)
        for row in image_set
    )


def check_severity(severity: int) -> None:
    if severity not in SEVERITIES:
        raise InputError(f"There is no severity {severity!r}. Choose a whole number from 1 to {FULL}.")
