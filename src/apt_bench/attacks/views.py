"""Random views of an image. An edit that fools a classifier in all of them tends to fool others too."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor

from apt_bench.attacks.attack import Sources, shared
from apt_bench.attacks.mixup import Mixup
from apt_bench.models.classifier import Classifier

ZOOM = (0.47, 1.1)
"""The image's side, as a share of the view's."""


def view_logits(
    sources: Sources,
    images: Tensor,
    rngs: Sequence[torch.Generator],
    views: int,
    own_view: bool = True,
    mixups: Sequence[Mixup] = (),
) -> Tensor:
    """B x sources x views x classes. The first is each source's own view, unless that is turned off.

    A panel shares the views out, down to two for each source. `mixups` has one for each source, or none.
    """
    views = min(views, max(2, views // len(sources)))
    own_view |= views == 1
    logits = []
    for index, copy in enumerate(shared(images, len(sources))):
        with mixups[index].applied(rngs, views) if mixups else nullcontext():
            logits.append(_logits(sources[index], copy, rngs, own_view, views - own_view))
    return torch.stack(logits, 1)


def _logits(
    source: Classifier, images: Tensor, rngs: Sequence[torch.Generator], own: bool, random: int
) -> Tensor:
    seen = source.resize_and_crop(images)[:, None]
    views = [seen] if own else []
    if random:
        maps = _random_maps(random, rngs).to(images.device)
        copies = seen.expand(-1, random, -1, -1, -1).flatten(0, 1)
        grid = F.affine_grid(maps, list(copies.shape), align_corners=False)
        views.append(F.grid_sample(copies, grid, align_corners=False).unflatten(0, (-1, random)))
    logits: Tensor = source.logits(source.normalize(torch.cat(views, 1).flatten(0, 1)))
    return logits.reshape(len(images), -1, logits.shape[-1])


def _random_maps(count: int, rngs: Sequence[torch.Generator]) -> Tensor:
    """`count` affine maps of 2 x 3 for each image, from a view to the image."""
    zoom, shift_x, shift_y, flip = torch.stack([torch.rand(4, count, generator=rng) for rng in rngs], 1)
    # One zoom from each equal slice of the range: a few views then cover it evenly.
    scale = 1 / (ZOOM[0] + (ZOOM[1] - ZOOM[0]) * (torch.arange(count) + zoom) / count)
    slack, zero = (1 - scale).abs(), torch.zeros_like(scale)
    across = [scale.where(flip < 0.5, -scale), zero, slack * (2 * shift_x - 1)]
    down = [zero, scale, slack * (2 * shift_y - 1)]
    return torch.stack(across + down, dim=-1).view(-1, 2, 3)
