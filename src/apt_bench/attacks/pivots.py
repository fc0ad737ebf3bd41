"""What attacks that use a generator share: finding each photo's pivot, and keeping it for the next set."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import (
    Field,
    NonNegativeInt,
)
from safetensors.torch import load, save
from torch import Tensor

from apt_bench.attacks.attack import (
    Attack,
    Config,
    Context,
    Sources,
)
from apt_bench.generators.loading import Family
from apt_bench.generators.protocol import Generator, Pivots
from apt_bench.models.classifier import weights_digest
from apt_bench.runtime.files import text_digest, write_atomically
from apt_bench.runtime.timing import timed

SLOW_STEPS, SLOW_ROUND_SECONDS = 50, 30


class PivotConfig(Config):
    """Of a method that starts from a generator's reconstruction of the photo."""

    family: Family
    generator: str
    inversion_steps: NonNegativeInt
    denoising_steps: int = Field(ge=1, le=50)

    def parts(self, context: Context, tail: str = "none") -> dict[str, Any]:
        """The fields of a `PivotAttack`."""
        generator = context.generators.load(self.family, self.generator, self.denoising_steps, tail)
        decisive = self.family, self.denoising_steps, context.precision, context.distance.network.weights
        cache = PivotCache(context.cache / "pivots", repr((*decisive, context.classes)))
        return {"generator": generator, "networks": {"generator": generator.network}, "pivot_cache": cache}


@dataclass(frozen=True)
class PivotCache:
    folder: Path
    context: str
    """Whatever else decides a pivot, besides the generator's weights, the photo and the steps."""

    def invert(self, generator: Generator, images: Tensor, labels: Tensor, steps: int) -> Pivots:
        key = (self.context, generator.network.weights, steps)
        paths = [
            self.folder / f"{text_digest(key, weights_digest([image]), label)}.safetensors"
            for image, label in zip(images.cpu(), labels.tolist(), strict=True)
        ]
        stored = [load(path.read_bytes()) if path.is_file() else {} for path in paths]
        if missing := [index for index, own in enumerate(stored) if not own]:
            found = generator.invert(images[missing], labels[missing], steps)
            for row, index in enumerate(missing):
                stored[index] = {name: tensor[row].cpu().contiguous() for name, tensor in found.items()}
                if stored[index]["latent"].isfinite().all():
                    write_atomically(paths[index], save(stored[index]))
        return {name: torch.stack([own[name] for own in stored]).to(images.device) for name in stored[0]}


@dataclass(frozen=True, eq=False)
class PivotAttack[PivotConfigT: PivotConfig](Attack[PivotConfigT]):
    """An attack that starts from a generator's reconstruction of the photo."""

    generator: Generator
    pivot_cache: PivotCache | None = field(default=None, kw_only=True)

    @torch.no_grad()
    def pivots(self, images: Tensor, labels: Tensor) -> Pivots:
        if self.pivot_cache:
            return self.pivot_cache.invert(self.generator, images, labels, self.config.inversion_steps)
        return self.generator.invert(images, labels, self.config.inversion_steps)

    def slow_seconds(self, sources: Sources, image: Tensor) -> float:
        return extrapolated_seconds(replace(self, pivot_cache=None), sources, image)


def extrapolated_seconds(attack: Attack[Config], sources: Sources, image: Tensor) -> float:
    """For the many steps of a generator, from one step of inversion and one of the attack."""
    keys = dict(attack.config)
    steps: int = keys.get("steps", 0)
    inversion_steps: int = keys.get("inversion_steps", 0)
    if steps + inversion_steps < SLOW_STEPS:
        return 0
    label = torch.zeros(1, dtype=torch.long, device=image.device)
    one_step = replace(attack, config=attack.config.model_copy(update={"steps": 1, "inversion_steps": 0}))
    for _ in range(2):  # the first round loads kernels
        with timed() as inversion, torch.no_grad():
            if inversion_steps and isinstance(attack, PivotAttack):
                attack.generator.invert(image, label, 1)["latent"].cpu()
        with timed() as step:
            one_step(sources, image, label, [0]).cpu()
        if inversion.seconds + step.seconds > SLOW_ROUND_SECONDS:
            break
    return inversion.seconds * inversion_steps + step.seconds * steps
