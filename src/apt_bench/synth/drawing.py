"""What a task returns for one model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from apt_bench.synth.canvas import Canvas
from apt_bench.synth.pictures import Picture


class Stage(NamedTuple):
    """A row of pictures on the canvas."""

    title: str
    pictures: Tensor


@dataclass(frozen=True)
class Drawing:
    before: Sequence[Stage]
    """What the task started from."""
    pictures: Tensor
    """N x channels x size x size in [0, 1]."""
    captions: Sequence[str]
    sources: Sequence[Picture] = ()
    """The picture behind each result, which gives it its shape."""
    masks: Sequence[Image.Image] = ()
    """Where only a region of each source changed."""
    figures: dict[str, float] = field(default_factory=dict)

    def images(self, canvas: Canvas, pictures: Tensor) -> list[Image.Image]:
        if not self.sources:
            return [canvas.image(picture) for picture in pictures]
        return [canvas.image(one, source.image) for one, source in zip(pictures, self.sources, strict=True)]

    def results(self, canvas: Canvas) -> list[Image.Image]:
        """A changed region goes back into its source, whose size and other pixels stay as they are."""
        images = self.images(canvas, self.pictures)
        if not self.masks:
            return images
        return [
            Image.composite(image.resize(mask.size, Image.Resampling.BICUBIC), source.image, mask)
            for image, source, mask in zip(images, self.sources, self.masks, strict=True)
        ]


def read_all(canvas: Canvas, pictures: Sequence[Picture]) -> Tensor:
    return torch.stack([canvas.read(picture.image) for picture in pictures])


def regions_of(canvas: Canvas, masks: Sequence[Image.Image]) -> Tensor:
    return torch.stack([canvas.region(mask) for mask in masks])
