"""Clean feature mixup (Byun et al.) and skipped blocks: each view meets a slightly different network.

An edit must then outweigh the photo's own evidence, and cannot rest on one block, so it transfers better.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from itertools import count

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from apt_bench.models.classifier import Classifier

MIXED_FROM = 0.45
"""The share of the depth from which blocks are mixed. Earlier features depend too much on the view."""
MOST_CLEAN = 0.75
RESIDUAL_COSINE = 0.5
"""A block can be skipped only if its output is at least this like its input."""

Hook = Callable[[int, Tensor, Tensor], Tensor]
"""From a block's place in the order of calls, its input and its output, to the output that goes on."""


class Mixup:
    """For one source and one batch of photos. It leaves a network without repeated blocks as it is."""

    @torch.no_grad()
    def __init__(self, source: Classifier, photos: Tensor, mixup: float, skip: float) -> None:
        """`mixup` and `skip` are the chances, for each block and view."""
        self._blocks, self._chances = repeated_blocks(source), torch.tensor([mixup, skip])
        self._device = photos.device
        outputs, residual = list[Tensor](), list[Tensor]()

        def record(_: int, before: Tensor, after: Tensor) -> Tensor:
            outputs.append(after.clone())
            if before.shape == after.shape and len(after) == len(photos):
                residual.append(F.cosine_similarity(before.float().flatten(1), after.float().flatten(1)))
            else:
                residual.append(photos.new_zeros(len(photos)))
            return after

        with _hooked(self._blocks, record):
            source(photos)
        self._residual = [cosines.cpu() > RESIDUAL_COSINE for cosines in residual]
        self._clean = {
            place: output
            for place, output in enumerate(outputs[:-1])
            if place >= MIXED_FROM * len(outputs) and len(output) == len(photos)
        }

    @contextmanager
    def applied(self, rngs: Sequence[torch.Generator], views: int) -> Iterator[None]:
        """To one forward pass of `views` views of each photo."""
        widths = [_channels(clean).numel() for clean in self._clean.values()]
        draws = torch.stack([torch.rand(views, len(self._residual), 2, generator=rng) for rng in rngs])
        shares = MOST_CLEAN * torch.stack([torch.rand(views, sum(widths), generator=rng) for rng in rngs])
        shares_at = dict(zip(self._clean, shares.to(self._device).split(widths, -1), strict=True))
        chosen = draws < self._chances
        for place, residual in enumerate(self._residual):
            chosen[:, :, place, 1] &= residual[:, None]
        # Decided here, since asking a GPU inside each block would make it wait.
        used, chosen = chosen.any((0, 1)).tolist(), chosen.to(self._device)

        def perturb(place: int, before: Tensor, after: Tensor) -> Tensor:
            mixed, skipped = used[place] if place < len(used) else (False, False)
            if skipped:
                after = before.where(chosen[:, :, place, 1].view(-1, *[1] * (after.ndim - 1)), after)
            if mixed and (clean := self._clean.get(place)) is not None:
                share = (shares_at[place] * chosen[:, :, place, :1]).view(-1, *_channels(clean))
                after = after.lerp(clean.repeat_interleave(views, 0).to(after.dtype), share.to(after.dtype))
            return after

        with _hooked(self._blocks, perturb):
            yield


def _channels(features: Tensor) -> torch.Size:
    """The shape of one value for each channel: a map has them first, and a row of tokens last."""
    if features.ndim == 4:
        return torch.Size([features.shape[1], 1, 1])
    return torch.Size([1] * (features.ndim - 2) + [features.shape[-1]])


@lru_cache(maxsize=16)
def repeated_blocks(source: Classifier) -> list[nn.Module]:
    """The network's repeated unit: the commonest kind of stacked module that holds most of its weights."""
    kinds: dict[type, list[nn.Module]] = defaultdict(list)
    for stack in source.network.modules():
        for block in stack.children() if isinstance(stack, nn.Sequential | nn.ModuleList) else ():
            # TorchScript takes no hooks.
            if list(block.children()) and not isinstance(block, torch.jit.ScriptModule):
                kinds[type(block)].append(block)

    def size(modules: list[nn.Module]) -> int:
        return sum(weight.numel() for weight in nn.ModuleList(modules).parameters())

    most = size([source.network]) / 2
    return max((kind for kind in kinds.values() if len(kind) > 1 and size(kind) > most), key=len, default=[])


@contextmanager
def _hooked(blocks: Sequence[nn.Module], hook: Hook) -> Iterator[None]:
    places = count()

    def call(_: nn.Module, inputs: tuple[object, ...], output: object) -> object:
        # Some of transformers' blocks return their features first in a tuple.
        after = output[0] if type(output) is tuple else output
        if not (inputs and isinstance(inputs[0], Tensor) and isinstance(after, Tensor) and after.ndim > 1):
            return output
        after = hook(next(places), inputs[0], after)
        return (after, *output[1:]) if type(output) is tuple else after

    with ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.register_forward_hook(call))
        yield
