"""Runs any attack over photos: claims them, sets aside the misclassified, edits, judges and saves."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice

import torch

from apt_bench.benchmark.classifier import Classifier
from apt_bench.benchmark.errors import EnvironmentFailure
from apt_bench.benchmark.files import text_digest
from apt_bench.benchmark.notes import progress_bar
from apt_bench.benchmark.photos import Photo
from apt_bench.benchmark.pixels import Pixels
from apt_bench.benchmark.rows import Row
from apt_bench.generate.attack import Attack
from apt_bench.generate.batching import Batcher
from apt_bench.generate.journal import Journal
from apt_bench.generate.judge import Judge, skipped_row, to_pixels, to_tensor

Loaded = tuple[Photo, Pixels]


def photo_seed(seed: int, photo_id: str) -> int:
    """Order, resuming and the number of workers change no draw."""
    return int(text_digest(seed, photo_id)[:15], 16)


def is_first_worker() -> bool:
    return os.environ.get("RANK", "0") == "0"


@dataclass
class Harness:
    attack: Attack
    attacked: Classifier
    """The copy of the judge's classifier that the attack differentiates."""
    judge: Judge
    batcher: Batcher
    seed: int
    _broken: set[str] = field(default_factory=set)

    def fill(self, journal: Journal, photos: Iterable[Photo], keys: Mapping[str, str]) -> None:
        """Returns once the journal has a row for each key, made here or by other workers."""
        statuses = Counter(journal.row(key).status for key in keys.values() if journal.has(key))
        bar = progress_bar()
        bar.disable = not is_first_worker()
        with bar:
            task = bar.add_task(
                "Editing", total=len(keys), completed=statuses.total(), detail=_success(statuses)
            )

            def missing() -> Iterator[Photo]:
                for photo in photos:
                    if photo.id in keys and photo.id not in self._broken and not journal.has(keys[photo.id]):
                        yield photo

            # The second pass waits for other workers' photos, and takes over those of a worker that died.
            for wait in (False, True):
                claims = ExitStack()
                mine = (photo for photo in missing() if journal.claim(keys[photo.id], claims, wait))
                while True:
                    with claims:
                        if not (batch := list(islice(mine, 1 if wait else self.batcher.size))):
                            break
                        for row in self.rows(batch):
                            journal.add(keys[row.id], row)
                            statuses[row.status] += 1
                    bar.update(task, completed=journal.count(), detail=_success(statuses))
        if self._broken:
            names = ", ".join(sorted(self._broken)[:10])
            raise EnvironmentFailure(
                f"The loss was not finite on {len(self._broken)} photos: {names}. All others are saved. "
                "Take these out of the source and run the same command to finish, or start "
                "again with --overwrite and --param precision=fp32 or a lower rate."
            )

    def rows(self, photos: Sequence[Photo]) -> Iterator[Row]:
        originals = [photo.read() for photo in photos]
        right: list[Loaded] = []
        for photo, original, guess in zip(
            photos, originals, self.judge.classifier.predict(originals), strict=True
        ):
            if guess == photo.label:
                right.append((photo, original))
            else:
                yield skipped_row(photo, original)
        for (photo, original), edit in zip(right, self.batcher.map(self._edits, right), strict=True):
            if edit is None:
                self._broken.add(photo.id)
            else:
                yield self.judge.row(photo, original, edit)

    def _edits(self, batch: Sequence[Loaded]) -> list[Pixels | None]:
        images = to_tensor([original for _, original in batch], self.attacked.device)
        labels = torch.tensor([photo.label for photo, _ in batch], device=images.device)
        edits = self.attack(
            self.attacked, images, labels, [photo_seed(self.seed, photo.id) for photo, _ in batch]
        )
        finite = edits.isfinite().flatten(1).all(1).tolist()
        return [pixels if whole else None for pixels, whole in zip(to_pixels(edits), finite, strict=True)]


def _success(statuses: Mapping[str, int]) -> str:
    fooled, edited = statuses["fooled"], statuses["fooled"] + statuses["resisted"]
    return f"fooled {fooled}/{edited} ({fooled / edited:.0%})" if edited else ""
