"""From photos to rows: set aside the misclassified, edit the rest, and judge the 8-bit result in fp32."""

import io
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageFilter
from torch import Tensor

from apt_bench.attacks.attack import Attack, Config, Sources, budget_used, photo_seed
from apt_bench.attacks.losses import log_odds
from apt_bench.benchmark.manifest import Settings
from apt_bench.benchmark.patches import through_lossy_patch
from apt_bench.benchmark.rows import Row
from apt_bench.metrics.distance import Distance
from apt_bench.models.classifier import Classifier
from apt_bench.photos.pixels import Pixels, encode_png, photo_hash
from apt_bench.photos.source import Photo
from apt_bench.photos.tensors import to_pixels, to_tensor
from apt_bench.runtime.batching import Batcher
from apt_bench.runtime.device import computing_in
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.read_ahead import in_threads

JPEG_QUALITY = 30
BLUR_SIGMA = 1.0
PATCH_BYTES_PER_PIXEL = 0.23
"""15 kB at 256 px."""
LOSSY_SHARES = (1.0, 0.92, 0.8, 0.6)

Loaded = tuple[Photo, Pixels]


class Stored(NamedTuple):
    pixels: Pixels
    patch: bytes | None = None
    distance: float = 0.0
    local_distance: float = 0.0


class Editor:
    def __init__(
        self,
        attack: Attack[Config],
        sources: Sources,
        attacked: Sources,
        distance: Distance,
        settings: Settings,
        batch_size: int | None = None,
    ) -> None:
        """`sources` judge the edits, and `attacked` are the copies of them that the attack differentiates."""
        self._attack, self._sources, self._attacked = attack, sources, attacked
        self._settings, self._device = settings, sources[0].device
        self._distance = distance.on(self._device)
        self.batcher = Batcher(self._device, batch_size, attack.cpu_batch)

    def rows(self, photos: Sequence[Photo]) -> list[Row | None]:
        """In order. None stands for a photo on which the attack broke down."""
        loaded = in_threads(lambda photo: (photo, photo.read(self._settings.size)), photos, self._device)
        skipped = [is_skipped(~wrong) for wrong in self._wrong(loaded)]
        to_edit = [one for one, skip in zip(loaded, skipped, strict=True) if not skip]
        edited = iter(self.batcher.map(self._edited_rows, to_edit))
        return [
            self._unedited_row(*one) if skip else next(edited)
            for one, skip in zip(loaded, skipped, strict=True)
        ]

    def _wrong(self, images: Sequence[Loaded]) -> NDArray[np.bool_]:
        """Images x sources."""
        guesses = [source.predict([pixels for _, pixels in images]) for source in self._sources]
        wrong: NDArray[np.bool_] = np.not_equal(guesses, [photo.label for photo, _ in images]).T
        return wrong

    def _unedited_row(self, photo: Photo, original: Pixels) -> Row:
        png = encode_png(original)
        return Row(
            *(photo.id, photo.label, png, png, "skipped", 0.0, 0.0, False, False),
            author=photo.author,
            page=photo.page,
            license=photo.license,
            photo_hash=photo_hash(original),
            fooled_sources=(False,) * len(self._sources),
        )

    def _edited_rows(self, batch: Sequence[Loaded]) -> list[Row | None]:
        photos, originals = zip(*batch, strict=True)
        images = to_tensor(originals, self._device)
        labels = torch.tensor([photo.label for photo in photos], device=self._device)
        seeds = [photo_seed(self._settings.seed, photo.id) for photo in photos]
        edits = self._attack(self._attacked, images, labels, seeds)
        finite = edits.isfinite().flatten(1).all(1).tolist()
        rows = self._judged(photos, originals, to_pixels(edits.nan_to_num()))
        for index, row in enumerate(rows):
            for source, fooled in zip(self._attacked, row.fooled_sources, strict=True):
                if finite[index] and not fooled:
                    _refuse_flat(source, images[index : index + 1], labels[index : index + 1], row.id)
        return [row if whole else None for row, whole in zip(rows, finite, strict=True)]

    @torch.no_grad()
    def _stored(self, originals: Sequence[Pixels], edits: Sequence[Pixels]) -> list[Stored]:
        """An edit over budget is discarded. Where its lossy patch may be the cause, it is first shortened."""
        stored, left = [Stored(original) for original in originals], list(range(len(edits)))
        for share in LOSSY_SHARES if self._settings.lossy else (1.0,):
            pairs = [(originals[index], edits[index]) for index in left]
            tried = in_threads(partial(self._as_stored, share), pairs, self._device)
            with computing_in(torch.float32, self._device):
                reference = self._distance.describe(to_tensor([pair[0] for pair in pairs], self._device))
                gap = self._distance(to_tensor([one.pixels for one in tried], self._device), reference)
            measures = torch.stack(
                [budget_used(self._attack.budget, gap), gap.distance, gap.windows.amax(1)], 1
            )
            for index, one, (used, whole, local) in zip(left.copy(), tried, measures.tolist(), strict=True):
                if used <= 1:
                    stored[index] = one._replace(distance=whole, local_distance=local)
                    left.remove(index)
            if not left:
                break
        return stored

    def _as_stored(self, share: float, pair: tuple[Pixels, Pixels]) -> Stored:
        original, edit = pair
        if not self._settings.lossy:
            return Stored(edit)
        shortened = (original + share * (edit.astype(np.int16) - original)).round().astype(np.uint8)
        most = round(PATCH_BYTES_PER_PIXEL * self._settings.size**2)
        return Stored(*through_lossy_patch(original, shortened, max_bytes=most))

    def _judged(self, photos: Sequence[Photo], originals: Sequence[Pixels], edits: list[Pixels]) -> list[Row]:
        stored = self._stored(originals, edits)
        edits = [one.pixels for one in stored]
        copies = in_threads(lambda edit: (edit, after_jpeg(edit), after_blur(edit)), edits, self._device)
        forms = [(photo, form) for photo, three in zip(photos, copies, strict=True) for form in three]
        verdicts = self._wrong(forms).reshape(len(photos), 3, -1).tolist()

        def row(index: int) -> Row:
            plain, jpeg, blur = verdicts[index]
            return replace(
                self._unedited_row(photos[index], originals[index]),
                image=encode_png(edits[index]),
                status="fooled" if all(plain) else "resisted",
                distance=stored[index].distance,
                local_distance=stored[index].local_distance,
                fooled_after_jpeg=all(jpeg),
                fooled_after_blur=all(blur),
                fooled_sources=tuple(plain),
                patch=stored[index].patch,
            )

        return in_threads(row, range(len(edits)), self._device)


@torch.enable_grad()
def _refuse_flat(source: Classifier, image: Tensor, label: Tensor, photo_id: str) -> None:
    """A photo that resists because the attack had nothing to follow is no sign of robustness."""
    image = image.detach().requires_grad_()
    (gradient,) = torch.autograd.grad(log_odds(source(image), label).sum(), image)
    if not gradient.any():
        raise InputError(
            f"{source.name} has no gradient on {photo_id}, so it would only look robust. If it ends in a "
            "softmax, whose small outputs round to zero, have it return logits."
        )


def is_skipped(right: ArrayLike) -> bool:
    """From whether each source gets the original right: a photo is skipped when most do not."""
    return bool(np.mean(np.asarray(right)) < 0.5)


def after_jpeg(pixels: Pixels) -> Pixels:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=JPEG_QUALITY)
    return np.array(Image.open(buffer))


def after_blur(pixels: Pixels) -> Pixels:
    return np.array(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(BLUR_SIGMA)))
