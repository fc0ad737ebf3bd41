"""Pivots on disk, so that a set for a second classifier skips inversion."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load, save
from torch import Tensor

from apt_bench.benchmark.classifier import weights_digest
from apt_bench.benchmark.files import text_digest, write_atomically
from apt_bench.generate.generators.protocol import Generator, Pivots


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
