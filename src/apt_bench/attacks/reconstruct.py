"""The control: the generator's image of the photo, with nothing tuned and no classifier consulted."""

from collections.abc import Sequence

import torch
from pydantic import (
    Field,
)
from torch import Tensor

from apt_bench.attacks.attack import (
    Context,
    Sources,
)
from apt_bench.attacks.pivots import PivotAttack, PivotConfig


class ReconstructConfig(PivotConfig):
    detail: float = Field(ge=0, le=1)

    def build(self, context: Context) -> Reconstruct:
        return Reconstruct(self, **self.parts(context))


class Reconstruct(PivotAttack[ReconstructConfig]):
    @torch.no_grad()
    def __call__(self, sources: Sources, images: Tensor, labels: Tensor, seeds: Sequence[int]) -> Tensor:
        return self.generator.render(self.pivots(images, labels)).lerp(images, self.config.detail)
