"""SSAH (Luo et al.): pull the image's features from its own towards another's, in high frequencies alone."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import (
    Field,
    NonNegativeFloat,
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
from apt_bench.attacks.descent import Ball, adam_step, descend
from apt_bench.attacks.losses import log_odds
from apt_bench.benchmark.manifest import Network
from apt_bench.benchmark.photo_sources import open_photos
from apt_bench.models.classifier import Classifier, weights_digest
from apt_bench.models.representation import Representation
from apt_bench.photos.classes import imagenet_classes
from apt_bench.photos.tensors import to_tensor

INSIDE = 1 - 1e-5
"""Keeps atanh finite on pure black and white."""


class SsahConfig(Config):
    steps: NonNegativeInt
    rate: PositiveFloat
    nudge: Annotated[Number, Field(ge=0, lt=0.5 / 255)]
    margin: float = Field(ge=0, lt=1)
    low_frequency: NonNegativeFloat

    def build(self, context: Context) -> Ssah:
        # Only their features count, so the bundled photos serve a model of any classes.
        photos = [photo.read() for photo in open_photos(None, imagenet_classes())]
        # Digested on the CPU, since a GPU rounds the division by 255 differently.
        pool = to_tensor(photos, torch.device("cpu"))
        negatives = Network(name="the bundled photos", weights=weights_digest([pool]))
        return Ssah(self, pool.to(context.device), networks={"negatives": negatives})


@dataclass(frozen=True, eq=False)
class Ssah(Attack[SsahConfig]):
    cpu_batch = 10
    pool: Tensor
    """The images from which each photo's negative is drawn. The authors' is the batch, which would make
    an edit depend on its neighbours."""
    _pool_features: dict[Classifier, tuple[Representation, Tensor]] = field(default_factory=dict)

    def check(self, sources: Sources) -> None:
        for source in sources:
            Representation.of(source)

    def __call__(self, sources: Sources, images: Tensor, labels: Tensor, seeds: Sequence[int]) -> Tensor:
        config, low = self.config, F.avg_pool2d(images, 2)
        anchors = {source: self._anchors(source, images) for source in sources}

        def similarity(source: Classifier, edits: Tensor) -> Tensor:
            represent, own, negative = anchors[source]
            features = F.normalize(represent(edits))
            p, n = (features * own).sum(1), (features * negative).sum(1)
            a, b = (p.detach() - config.margin).relu(), (1 + config.margin - n.detach()).relu()
            return (a * p - b * n).relu()

        def loss(u: Tensor) -> Tensor:
            edits = (u.tanh() + 1) / 2
            drift = F.smooth_l1_loss(F.avg_pool2d(edits, 2), low, reduction="none").sum((1, 2, 3))
            return mean_loss(sources, edits, similarity) + config.low_frequency * drift

        def true_class(edits: Tensor) -> Tensor:
            return mean_loss(sources, edits, lambda source, seen: log_odds(source(seen), labels))

        # The loss knows no label, and features also turn away from their own when the true class gains.
        # A step too small to survive rounding sets them off the other way.
        start = Ball(images, "linf", config.nudge).minimise(true_class, int(config.nudge > 0), config.nudge)
        u = descend(loss, (INSIDE * (2 * start - 1)).atanh(), config.steps, adam_step(config.rate))
        return (u.tanh() + 1) / 2

    @torch.no_grad()
    def _anchors(self, source: Classifier, images: Tensor) -> tuple[Representation, Tensor, Tensor]:
        """Each image's own features, and those of the pool's least similar image."""
        if source not in self._pool_features:
            represent = Representation.of(source)
            features = torch.cat([represent(part) for part in self.pool.split(4)])
            self._pool_features[source] = represent, F.normalize(features)
        represent, pool = self._pool_features[source]
        own = F.normalize(represent(images))
        return represent, own, pool[(own @ pool.T).argmin(1)]
