"""StyleGAN-XL as the paper uses it: one optimised latent, then every synthesis weight tuned."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.func import functional_call

from apt_bench.benchmark.distance import Distance
from apt_bench.benchmark.manifest import Network
from apt_bench.benchmark.pixels import SIZE
from apt_bench.generate.generators.protocol import Pivots, Weights, normal_rows, split_by_photo, step_towards
from apt_bench.generate.stylegan import Mapping, Synthesis

PEAK_RATE = 0.05
WARM_UP, DECAY = 0.05, 0.25
"""The shares of the inversion over which its rate rises and falls."""
TRUNCATION = 0.5


class GanGenerator:
    def __init__(self, mapping: Mapping, synthesis: Synthesis, network: Network, distance: Distance) -> None:
        self.network = network
        self._mapping = mapping
        self._synthesis = synthesis
        self._distance = distance

    def weights(self) -> Weights:
        return dict(self._synthesis.named_parameters())

    @torch.enable_grad()
    def invert(self, images: Tensor, labels: Tensor, steps: int) -> Pivots:
        """Eq. 1, from the class's mean w. StyleGAN-XL has no noise input, so LPIPS is the whole loss."""
        reference = self._distance.describe(images)
        w = self._mapping.w_avg[labels].requires_grad_()
        optimizer = torch.optim.Adam([w])
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = inversion_rate((step + 0.5) / steps)
            optimizer.zero_grad()
            self._distance(self._synthesize(w, {}), reference).lpips.sum().backward()
            optimizer.step()
        return {"latent": w.detach()}

    def render(self, pivots: Pivots, weights: Weights) -> Tensor:
        photos = zip(pivots["latent"].split(1), split_by_photo(weights), strict=True)
        return torch.cat([self._synthesize(w, own) for w, own in photos])

    def nearby(
        self, pivots: Pivots, labels: Tensor, draws: Sequence[torch.Generator], radius: float
    ) -> Pivots:
        z = normal_rows([self._mapping.z_dim], draws, labels.device)
        return {"latent": step_towards(pivots["latent"], self._mapping(z, labels, TRUNCATION), radius)}

    def _synthesize(self, w: Tensor, weights: Weights) -> Tensor:
        images = functional_call(self._synthesis, weights, w[:, None].expand(-1, self._synthesis.num_ws, -1))
        resized: Tensor = F.interpolate(images, SIZE, mode="bicubic", antialias=True)
        return resized / 2 + 0.5


def inversion_rate(progress: float) -> float:
    falling = min(1.0, (1 - progress) / DECAY)
    return PEAK_RATE * min(1.0, progress / WARM_UP) * (0.5 - 0.5 * math.cos(math.pi * falling))
