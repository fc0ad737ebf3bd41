"""Projected gradient descent in L∞ on a generator's latent (Lin et al.)."""

from collections.abc import Sequence

from pydantic import (
    NonNegativeInt,
    PositiveFloat,
)
from torch import Tensor

from apt_bench.attacks.attack import Context, Sources
from apt_bench.attacks.descent import Ball
from apt_bench.attacks.pgd import pgd
from apt_bench.attacks.pivots import PivotAttack, PivotConfig


class LatentPgdConfig(PivotConfig):
    radius: PositiveFloat
    steps: NonNegativeInt
    step_share: PositiveFloat

    def build(self, context: Context) -> LatentPgd:
        return LatentPgd(self, **self.parts(context))


class LatentPgd(PivotAttack[LatentPgdConfig]):
    def __call__(self, sources: Sources, images: Tensor, labels: Tensor, seeds: Sequence[int]) -> Tensor:
        config, pivots = self.config, self.pivots(images, labels)

        def render(latents: Tensor) -> Tensor:
            return self.generator.render(pivots | {"latent": latents})

        ball = Ball(pivots["latent"], "linf", config.radius, bounds=None)
        return render(pgd(sources, ball, labels, seeds, config.steps, config.step_share, render))
