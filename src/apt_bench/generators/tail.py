"""A light stand-in for a decoder's fine blocks, and how it is distilled from them."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Self

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from apt_bench.metrics.distance import Distance
from apt_bench.models.classifier import weights_digest
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.files import BUNDLED, write_atomically

BUNDLED_TAIL = BUNDLED / "generate" / "tail.safetensors"
STRIDE = 8
"""Pixels to a cell of the coarse features, in each direction."""
CROP_CELLS, BATCH, LATE_BATCH = 10, 12, 8
LPIPS_FROM, LPIPS_WEIGHT = 0.7, 0.3
"""LPIPS costs more than the tail itself, so it joins the L1 loss only for the last share of the steps."""
WARM_UP_STEPS = 100


class Tail(nn.Sequential):
    """From `normalised` coarse features to an image in [-1, 1], in about 1.5% of the decoder's arithmetic."""

    def __init__(self, channels: int, teacher: str) -> None:
        """`teacher` is the weights digest of the autoencoder whose fine blocks it stands for."""
        super().__init__(
            nn.Conv2d(channels, 160, 1),
            *(_Block(160), _Block(160), _doubling(160, 80)),
            *(_Block(80), _Block(80), _doubling(80, 48)),
            *(_Block(48), _CappedSilu(48), nn.Conv2d(48, 12, 3, padding=1), nn.PixelShuffle(2)),
        )
        self.teacher, self.digest = teacher, ""

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safe_open(path, "pt") as file:
                state = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (not a dict)
                with torch.device("meta"):
                    tail = cls(state["0.weight"].shape[1], file.metadata()["teacher"])
            tail.load_state_dict(state, assign=True)
        except OSError, SafetensorError, KeyError, TypeError, RuntimeError:
            raise InputError(f"{path} is not a tail that `apt-bench distil` wrote.") from None
        tail.digest = weights_digest(state.values())
        return tail.requires_grad_(False)

    def save(self, path: Path) -> None:
        state = {key: tensor.half().cpu().contiguous() for key, tensor in self.state_dict().items()}
        write_atomically(path, save(state, {"teacher": self.teacher}))


def normalised(features: Tensor) -> Tensor:
    """Over the whole image, so that the tail itself is local and can learn from crops."""
    return F.group_norm(features, math.gcd(32, features.shape[1]))


class _CappedSilu(nn.Module):
    """Training never bounds what a silent channel would do, so an attack that wakes one paints a blotch."""

    ceiling: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("ceiling", torch.full((channels, 1, 1), torch.inf))

    def forward(self, h: Tensor) -> Tensor:
        return F.silu(h.clamp(max=self.ceiling.to(h.dtype)))


class _Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(channels, channels, 3, padding=1)
        self.second = nn.Conv2d(channels, channels, 3, padding=1)
        self.outer, self.inner = _CappedSilu(channels), _CappedSilu(channels)

    def forward(self, h: Tensor) -> Tensor:
        branch: Tensor = self.second(self.inner(self.first(self.outer(h))))
        return h + branch


def _doubling(before: int, after: int) -> nn.Module:
    return nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(before, after, 3, padding=1))


def fit(
    tail: Tail, features: Tensor, images: Tensor, distance: Distance, steps: int, on_step: Callable[[], None]
) -> None:
    """Teaches `tail` to turn N `normalised` feature maps into the teacher's N images, on random crops."""
    device, dtype = features.device, features.dtype
    tail.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    *kernels, _ = (weight for weight in tail.parameters() if weight.ndim == 4)
    rest = [weight for weight in tail.parameters() if all(weight is not kernel for kernel in kernels)]
    # Muon takes matrices, so it is given views of the kernels.
    matrices = [kernel.detach().permute(0, 2, 3, 1).view(len(kernel), -1) for kernel in kernels]
    optimizers = [
        torch.optim.Muon(matrices, lr=3e-3, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.Adam(rest, lr=2e-3),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(one, lambda step: min((step + 1) / WARM_UP_STEPS, 1 - step / steps))
        for one in optimizers
    ]
    for step in range(steps):
        late = step >= LPIPS_FROM * steps
        inputs, targets = _random_crops(features, images, LATE_BATCH if late else BATCH)
        with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
            outputs = tail(inputs).float()
        loss = F.l1_loss(outputs, targets)
        if late:
            ours, theirs = (x[:4, :, STRIDE:-STRIDE, STRIDE:-STRIDE] / 2 + 0.5 for x in (outputs, targets))
            loss = loss + LPIPS_WEIGHT * distance(ours, distance.describe(theirs)).lpips.mean()
        tail.zero_grad()
        loss.backward()
        for matrix, kernel in zip(matrices, kernels, strict=True):
            assert kernel.grad is not None
            matrix.grad = kernel.grad.permute(0, 2, 3, 1).reshape(matrix.shape)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        on_step()
    _set_ceilings(tail, features[:: max(1, len(features) // 60)][:60].float().split(10))


def _random_crops(features: Tensor, images: Tensor, count: int) -> tuple[Tensor, Tensor]:
    inputs, targets = list[Tensor](), list[Tensor]()
    for index in torch.randint(len(features), (count,)).tolist():
        top, left = torch.randint(features.shape[-1] - CROP_CELLS + 1, (2,)).tolist()
        for crops, source, scale in ((inputs, features, 1), (targets, images, STRIDE)):
            y, x, side = scale * top, scale * left, scale * CROP_CELLS
            crops.append(source[index, :, y : y + side, x : x + side])
    return torch.stack(inputs).contiguous(memory_format=torch.channels_last), torch.stack(targets).float()


@torch.no_grad()
def _set_ceilings(tail: Tail, batches: Sequence[Tensor]) -> None:
    """Each channel is capped at the peak that nine in ten of the teacher's images stay under."""
    peaks: dict[nn.Module, list[Tensor]] = {one: [] for one in tail.modules() if isinstance(one, _CappedSilu)}
    hooks = [
        layer.register_forward_pre_hook(lambda layer, inputs: peaks[layer].append(inputs[0].amax((2, 3))))
        for layer in peaks
    ]
    for batch in batches:
        tail(batch)
    for hook, (layer, seen) in zip(hooks, peaks.items(), strict=True):
        hook.remove()
        layer.ceiling = torch.cat(seen).quantile(0.9, dim=0)[:, None, None]
