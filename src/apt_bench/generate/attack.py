"""What the harness asks of an attack."""

from collections.abc import Sequence
from typing import Protocol

from pydantic import JsonValue
from torch import Tensor

from apt_bench.benchmark.classifier import Classifier
from apt_bench.benchmark.manifest import Network


class Attack(Protocol):
    """A frozen configuration. It never judges its own success: the harness does, on the stored pixels."""

    @property
    def name(self) -> str: ...

    @property
    def settings(self) -> dict[str, JsonValue]: ...

    @property
    def networks(self) -> dict[str, Network]: ...

    @property
    def bound(self) -> float:
        """The distance that no stored edit may exceed."""

    def __call__(
        self, classifier: Classifier, images: Tensor, labels: Tensor, seeds: Sequence[int]
    ) -> Tensor:
        """B x 3 x 256 x 256 in [0, 1] to the same. An image is NaN where the computation broke down."""
