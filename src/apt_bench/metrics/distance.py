"""The distance that every recipe's d bounds: LPIPS (VGG, v0.1) plus mean squared error on [0, 1]."""

import copy
import warnings
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from safetensors import safe_open
from torch import Tensor, nn

from apt_bench.benchmark.manifest import Network
from apt_bench.models.classifier import weights_digest
from apt_bench.models.torch_files import load_plain
from apt_bench.runtime.downloads import model_file

TRUNK = "timm/vgg16.tv_in1k"
CELLS = 16
"""LPIPS is kept as a grid of this many cells a side, which every layer's map divides into."""


class Gap(NamedTuple):
    """How far each of B images is from its reference."""

    cells: Tensor
    """B x 1 x 16 x 16 LPIPS."""
    mse: Tensor

    @property
    def lpips(self) -> Tensor:
        return self.cells.mean((1, 2, 3))

    @property
    def distance(self) -> Tensor:
        return self.lpips + self.mse

    @property
    def windows(self) -> Tensor:
        """B x 225: LPIPS over 32 x 32 px windows, 16 px apart."""
        return F.avg_pool2d(self.cells, 2, stride=1).flatten(1)


class Distance(nn.Module):
    """The `lpips` network, run so that a reference's features serve many comparisons."""

    def __init__(self, scaling: nn.Module, stages: Sequence[nn.Module], heads: Sequence[Tensor], name: str):
        super().__init__()
        self.scaling = scaling
        self.stages = nn.ModuleList(stages)
        self.heads = nn.ParameterList(head.flatten() for head in heads)
        self.network = Network(name=name, weights=weights_digest(self.parameters()))
        self.eval().requires_grad_(False)

    def on(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Self:
        moved: Self = copy.deepcopy(self).to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        moved.scaling = copy.deepcopy(self.scaling).to(device)
        return moved

    def describe(self, images: Tensor) -> list[Tensor]:
        """B x 3 x 256 x 256 in [0, 1] to the images, then each stage's unit features, channels last."""
        features = self.scaling(2 * images - 1).to(self.heads[0].dtype, memory_format=torch.channels_last)
        description = [images]
        for stage in self.stages:
            features = stage(features)
            vectors = features.permute(0, 2, 3, 1)
            # ε inside the root keeps the gradient finite at a zero vector.
            description.append(vectors * (vectors.square().sum(-1, keepdim=True) + 1e-20).rsqrt())
        return description

    def forward(self, images: Tensor, reference: Sequence[Tensor]) -> Gap:
        """`reference` comes from `describe`."""
        layers = zip(self.describe(images)[1:], reference[1:], self.heads, strict=True)
        maps = [((ours - theirs).square() @ head).float()[:, None] for ours, theirs, head in layers]
        cells = torch.stack([F.adaptive_avg_pool2d(layer, CELLS) for layer in maps]).sum(0)
        return Gap(cells, (images - reference[0]).square().mean((1, 2, 3)))


@cache
def load_distance(pretrained: bool = True) -> Distance:
    """Without `pretrained` the trunk is random, which serves only for timing."""
    import lpips

    # On the meta device `lpips` does not spend seconds initialising a VGG16 classifier that it never uses.
    with torch.device("meta" if pretrained else "cpu"), warnings.catch_warnings(action="ignore"):
        network = lpips.LPIPS(net="vgg", pretrained=False, pnet_rand=True, verbose=False)
    stages = list(network.net.children())
    if pretrained:
        with safe_open(model_file(TRUNK, "model.safetensors"), "pt") as trunk:
            for stage in stages:
                state = {key: trunk.get_tensor(f"features.{key}") for key in stage.state_dict()}
                stage.load_state_dict(state, assign=True)
    heads = load_plain(Path(lpips.__file__).parent / "weights/v0.1/vgg.pth")
    weights = [heads[f"lin{index}.model.1.weight"] for index in range(len(stages))]
    return Distance(
        lpips.ScalingLayer(), stages, weights, name=f"lpips-vgg-0.1:{TRUNK if pretrained else 'random'}"
    )
