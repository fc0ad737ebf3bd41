"""What the harness asks of an attack."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from pydantic import JsonValue
from torch import Tensor

from apt_bench.benchmark.classifier import Classifier
from apt_bench.benchmark.distance import Gap
from apt_bench.benchmark.manifest import Network


@dataclass(frozen=True)
class Budget:
    """What no stored edit may exceed."""

    distance: float
    local_distance: float = math.inf

    def share_used(self, gap: Gap) -> Tensor:
        """For each image; above 1 is over budget."""
        return torch.maximum(gap.distance / self.distance, gap.windows.amax(1) / self.local_distance)


class Attack(Protocol):
    """A frozen configuration. It never judges its own success: the harness does, on the stored pixels."""

    @property
    def name(self) -> str: ...

    @property
    def settings(self) -> dict[str, JsonValue]: ...

    @property
    def networks(self) -> dict[str, Network]: ...

    @property
    def budget(self) -> Budget: ...

    def __call__(
        self, classifier: Classifier, images: Tensor, labels: Tensor, seeds: Sequence[int]
    ) -> Tensor:
        """B x 3 x 256 x 256 in [0, 1] to the same. An image is NaN where the computation broke down."""
