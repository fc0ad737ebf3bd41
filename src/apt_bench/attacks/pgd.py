"""Projected gradient descent in L∞ on the pixels (Madry et al.)."""

from collections.abc import Callable, Sequence
from typing import Annotated

from pydantic import (
    AfterValidator,
    NonNegativeInt,
    PositiveFloat,
)
from torch import Tensor

from apt_bench.attacks.attack import (
    Attack,
    Config,
    Context,
    Number,
    Sources,
    mean_loss,
)
from apt_bench.attacks.descent import Ball, seeded_rngs
from apt_bench.attacks.losses import log_odds


def _whole_levels(radius: float) -> float:
    """Rounding to 8 bits would carry an edit past any other radius, or leave part of it unspent."""
    if not 0 < radius < 1:
        raise ValueError("it is on a scale of 0 to 1; write 4 levels as 4/255")
    levels = round(255 * radius)
    if not levels or abs(255 * radius - levels) > 0.02:
        raise ValueError(
            f"{radius} is {255 * radius:.2f} levels of an 8-bit image; "
            f"write a whole number of them, such as {max(1, levels)}/255"
        )
    return levels / 255


class PgdConfig(Config):
    radius: Annotated[Number, AfterValidator(_whole_levels)]
    steps: NonNegativeInt
    step_share: PositiveFloat

    def build(self, context: Context) -> Pgd:
        return Pgd(self)


class Pgd(Attack[PgdConfig]):
    cpu_batch = 10

    def __call__(self, sources: Sources, images: Tensor, labels: Tensor, seeds: Sequence[int]) -> Tensor:
        ball = Ball(images, "linf", self.config.radius)
        return pgd(sources, ball, labels, seeds, self.config.steps, self.config.step_share)


def pgd(
    sources: Sources,
    ball: Ball,
    labels: Tensor,
    seeds: Sequence[int],
    steps: int,
    step_share: float,
    render: Callable[[Tensor], Tensor] = lambda images: images,
) -> Tensor:
    """Sign steps up the cross-entropy, from a random start. `render` turns the ball's points into images."""

    def loss(points: Tensor) -> Tensor:
        return mean_loss(sources, render(points), lambda source, images: log_odds(source(images), labels))

    return ball.minimise(loss, steps, step_share * ball.radius, ball.random_points(seeded_rngs(seeds)))
