"""The authors' VAE, once for each class. A class is one group of every convolution, so none is shared."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from apt_bench.synth.digits import SIDE

LATENTS = 8
PIXELS = SIDE * SIDE
EPSILON = 1e-5


class Encoder(nn.Sequential):
    """B x classes x 28 x 28, an image for each VAE, to B x classes x 16: means, then log-variances."""

    def __init__(self, classes: int) -> None:
        layers: list[nn.Module] = []
        for before, after, kernel, stride in ((1, 32, 5, 1), (32, 32, 4, 2), (32, 64, 3, 2)):
            convolution = nn.Conv2d(classes * before, classes * after, kernel, stride, groups=classes)
            layers += [convolution, nn.BatchNorm2d(classes * after), Elu()]
        last = nn.Conv2d(classes * 64, classes * 2 * LATENTS, 5, groups=classes)
        super().__init__(*layers, last, nn.Flatten(), nn.Unflatten(1, (classes, 2 * LATENTS)))


class Decoder(nn.Module):
    """B x classes x 8 to B x classes x 784 in [0, 1]. Its maps are 4, 11, 25 and 28 pixels wide."""

    def __init__(self, classes: int, batch_norm: bool = False) -> None:
        super().__init__()
        self.classes = classes
        # With a bias of its own, a transposed convolution takes three times as long on a CPU.
        self.layers = nn.ModuleList(
            nn.ConvTranspose2d(classes * before, classes * after, kernel, stride, groups=classes, bias=False)
            for before, after, kernel, stride in ((LATENTS, 32, 4, 1), (32, 16, 5, 2), (16, 16, 5, 2))
        )
        self.norms = nn.ModuleList(
            nn.BatchNorm2d(classes * width, EPSILON) if batch_norm else Shift(torch.zeros(classes * width))
            for width in (32, 16, 16)
        )
        self.elu = Elu()
        self.kernels = nn.Parameter(torch.empty(classes * 16, 1, 4, 4).uniform_(-1 / 16, 1 / 16))
        self.bias = nn.Parameter(torch.full((classes, 1), -2.0))  # most pixels are black

    def forward(self, latents: Tensor) -> Tensor:
        maps = latents.reshape(len(latents), 1, 1, -1).permute(0, 3, 1, 2)
        for layer, norm in zip(self.layers, self.norms, strict=True):
            maps = self.elu(norm(layer(maps).contiguous(memory_format=torch.channels_last)))
        # A transposed convolution to one channel, in a form that a CPU runs several times as fast.
        maps = torch.conv2d(maps, self.kernels, padding=3, groups=len(self.kernels))
        summed = maps.permute(0, 2, 3, 1).reshape(len(latents), PIXELS, self.classes, -1).sum(3)
        return (summed.mT.contiguous() + self.bias).sigmoid()

    @torch.no_grad()
    def fold_batch_norms(self) -> Self:
        """Ends training: the running statistics go into the convolutions."""
        for index, layer in enumerate(self.layers):
            norm = self.norms[index].state_dict()
            scale = norm["weight"] * (norm["running_var"] + EPSILON).rsqrt()
            by_class = layer.get_parameter("weight").unflatten(0, (self.classes, -1))
            by_class.mul_(scale.view(self.classes, 1, -1, 1, 1))
            self.norms[index] = Shift(norm["bias"] - norm["running_mean"] * scale)
        return self


class Shift(nn.Module):
    """What is left of a folded batch norm. In place."""

    def __init__(self, bias: Tensor) -> None:
        super().__init__()
        self.bias = nn.Parameter(bias)

    def forward(self, maps: Tensor) -> Tensor:
        return maps.add_(self.bias[:, None, None])


class Elu(nn.Module):
    """ELU, in place. On a CPU, PyTorch's own costs more than all the convolutions, and `exp2` very little."""

    def forward(self, values: Tensor) -> Tensor:
        activated: Tensor = _Elu.apply(values)
        return activated


class _Elu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor) -> Tensor:
        slopes = values.clamp(max=0).mul_(math.log2(math.e)).exp2_()
        context.mark_dirty(values)
        context.save_for_backward(slopes)
        return values.relu_().add_(slopes).sub_(1)

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> Tensor:
        slopes: Tensor = context.saved_tensors[0]
        return gradients * slopes
