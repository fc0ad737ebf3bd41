"""Attacks one after another."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pydantic import (
    JsonValue,
    SerializeAsAny,
)
from torch import Tensor

from apt_bench.attacks.attack import Attack, Config, Context, Sources
from apt_bench.photos.tensors import levels


class ChainConfig(Config):
    stages: dict[str, SerializeAsAny[Config]]
    """By name, in the order in which they run."""

    def build(self, context: Context) -> Chain:
        stages = [context.build(*stage) for stage in self.stages.items()]
        networks = {
            f"{stage.name}.{role}": network
            for stage in stages
            for role, network in stage.networks.items()
            if role != "lpips"
        }
        return Chain(self, stages, networks=networks)


@dataclass(frozen=True, eq=False)
class Chain(Attack[ChainConfig]):
    """Each stage keeps its own bound, from its own input. The judge measures the total, which has none."""

    stages: Sequence[Attack[Config]]

    @property
    def settings(self) -> dict[str, JsonValue]:
        own = {f"{stage.name}.{key}": value for stage in self.stages for key, value in stage.settings.items()}
        return {"method": "chain", "stages": [stage.name for stage in self.stages], **own}

    def check(self, sources: Sources) -> None:
        for stage in self.stages:
            stage.check(sources)

    def slow_seconds(self, sources: Sources, image: Tensor) -> float:
        return sum(stage.slow_seconds(sources, image) for stage in self.stages)

    def __call__(self, sources: Sources, images: Tensor, labels: Tensor, seeds: Sequence[int]) -> Tensor:
        """With the same seeds and rounding as alone, so `pgd+apt` starts from the very edit of `pgd`."""
        whole = torch.ones_like(images[:, :1, :1, :1], dtype=torch.bool)
        for stage in self.stages:
            edits = stage(sources, images, labels, seeds)
            whole &= edits.isfinite().all((1, 2, 3), keepdim=True)
            images = (levels(edits) / 255).where(whole, images)
        return images.where(whole, torch.nan)
