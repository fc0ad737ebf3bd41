"""Noticing and undoing masked gradients, which would make a model look robust to any white-box attack.

The surrogate is the model itself with another backward pass, known as BPDA. It gives the same answers, but
differentiates rounding, and all that comes before its first layer, as the identity. It can also pass
through `no_grad` and `detach`, which hide a part of the model from the gradient.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from apt_bench.models.classifier import Classifier
from apt_bench.photos.pixels import Pixels
from apt_bench.photos.reading import UnreadablePhoto
from apt_bench.photos.source import Photo
from apt_bench.runtime.console import note
from apt_bench.runtime.errors import InputError

TEST_PHOTOS = 8
STEPS = (2 / 255, 8 / 255)
"""Over the small one a network is nearly linear. The large one crosses the levels of coarse rounding."""
LEAST_GAIN = 2.0
"""How many times more a step along a true gradient moves the margin than a random one. Dozens is usual."""
USUAL_SPREAD, SPREADS = 10.0, (0.1, 40.0)
"""From the median logit to the largest: what recipes are tuned for, and the range that is left alone."""
STAIRCASES = {"round", "floor", "ceil", "trunc", "sign"}
TINY_STEPS, DIRECTIONS = (1e-4, 8e-4), 32
"""Far below one level of a pixel, where a network without rounding is linear, and far above fp32's error."""
LEAST_EXPLAINED = 0.5
"""The share of the margin's variance that a gradient must predict. Less would double a squared distance."""
SMOOTH = 0.9
"""The same share, between the two tiny steps. Rounding gives about an eighth."""


def unmasked(classifier: Classifier, photos: Iterable[Photo]) -> Classifier:
    """`with_true_gradient`, and with logits on a usual scale."""
    images = _readable(photos)
    if not images:
        return classifier  # making the set says why none could be read
    return with_true_gradient(_rescaled(classifier, torch.cat(_inputs(classifier, images))), images)


def with_true_gradient(classifier: Classifier, images: Sequence[Pixels]) -> Classifier:
    """The classifier, or a surrogate whose gradient points the way better. Refuses if none does."""
    if classifier.gradient_tested or not classifier.user_code:  # the libraries' networks mask nothing
        return classifier
    best = _best_form(classifier, images)
    if best is None:
        raise InputError(
            f"The gradient of {classifier.name} does not say how its answers change, even with its rounding, "
            "preprocessing and any `no_grad` or `detach` passed over, so an attack would fail and it would "
            "only look robust. Attack a version that runs wholly in PyTorch without the masking step, then "
            "score this one on that SET."
        )
    if best is not classifier:
        note(f"{classifier.name} masks its gradient. The attack passes over the steps that hide it.")
    return replace(best, gradient_tested=True)


def masks_gradient(classifier: Classifier, photos: Iterable[Photo]) -> bool:
    return classifier.user_code and _best_form(classifier, _readable(photos)) is not classifier


def _readable(photos: Iterable[Photo]) -> list[Pixels]:
    images = []
    for photo in photos:
        with suppress(UnreadablePhoto):
            images.append(photo.read())
        if len(images) == TEST_PHOTOS:
            break
    return images


def _inputs(classifier: Classifier, images: Sequence[Pixels]) -> list[Tensor]:
    return [classifier.prepare(pixels)[None].to(classifier.device) for pixels in images[:TEST_PHOTOS]]


def _best_form(classifier: Classifier, images: Sequence[Pixels]) -> Classifier | None:
    inputs = _inputs(classifier, images)
    probe = torch.stack([classifier.prepare(_colours(seed)) for seed in range(4)]).to(classifier.device)
    surrogates = (
        StraightThrough(classifier.network, side, opened)
        for opened in (False, True)
        for side in (None, probe)
    )
    candidates = [classifier, *(replace(classifier, network=one, differentiable=True) for one in surrogates)]
    best, best_effect, tried = None, 0.0, list[Tensor]()
    for candidate in candidates:
        first = _gradient(candidate, inputs[0]).sign()
        # An ordinary model's surrogates have its own gradient, and need no test.
        if first.any() and any((first == earlier).float().mean() > 0.99 for earlier in tried):
            continue
        tried.append(first)
        if (effect := _effect(candidate, inputs)) > 1.1 * best_effect and not _misses_a_part(
            candidate, inputs
        ):
            best, best_effect = candidate, effect
    return best


def _rescaled(classifier: Classifier, inputs: Tensor) -> Classifier:
    """Logits far from the usual scale saturate an attack's loss, or leave it too faint to pull."""
    logits = classifier.score(inputs)
    spread = float((logits.amax(1) - logits.median(1).values).median())
    if not 0 < spread < math.inf or SPREADS[0] <= spread <= SPREADS[1]:
        return classifier
    # A power of two changes no comparison between logits.
    factor = 2.0 ** round(math.log2(USUAL_SPREAD / spread))
    note(f"The attack multiplies the logits of {classifier.name} by {factor:g}, to reach a usual scale.")
    return replace(classifier, network=_Scaled(classifier.network, factor))


class _Scaled(nn.Module):
    def __init__(self, network: nn.Module, factor: float) -> None:
        super().__init__()
        self.network, self.factor = network, factor

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.network(images)
        return logits * self.factor


class StraightThrough(nn.Module):
    """A network with its outputs unchanged, and its rounding differentiated as the identity.

    With a `probe` of prepared images, all that comes before its first learned layer is differentiated as the
    resize and the mix of colour channels that come nearest to it. If it is `opened`, gradients also pass
    through `no_grad`, `inference_mode` and `detach`.
    """

    mixing: Tensor | None

    def __init__(self, network: nn.Module, probe: Tensor | None, opened: bool = False) -> None:
        super().__init__()
        self.network, self.opened = network, opened
        self.register_buffer("mixing", None)
        if probe is not None:
            with torch.no_grad(), _Rewriting(lambda features: self._fit(probe, features)):
                network(probe.clone())

    def forward(self, images: Tensor) -> Tensor:
        opened = (
            _Opening() if self.opened and images.requires_grad and torch.is_grad_enabled() else nullcontext()
        )
        with _Rewriting(lambda features: self._bypass(images, features)), opened:
            logits: Tensor = self.network(images.clone())
        return logits

    def _fit(self, probe: Tensor, features: Tensor) -> Tensor:
        if features.ndim == 4 and len(features) == len(probe):
            sides = F.interpolate(probe, features.shape[2:], mode="bilinear", antialias=True), features
            given, seen = (side.float().movedim(1, -1).flatten(0, 2) for side in sides)
            self.mixing = torch.linalg.pinv(given - given.mean(0)) @ (seen - seen.mean(0))
        return features

    def _bypass(self, images: Tensor, features: Tensor) -> Tensor:
        if self.mixing is None:
            return features
        resized = F.interpolate(images.float(), features.shape[2:], mode="bilinear", antialias=True)
        mixed = (resized.movedim(1, -1) @ self.mixing).movedim(-1, 1)
        return features.detach() + (mixed - mixed.detach()).to(features.dtype)


class _Rewriting(TorchFunctionMode):
    """Lets gradients through staircases, and hands the first learned layer's input to `first_input`."""

    def __init__(self, first_input: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._first_input: Callable[[Tensor], Tensor] | None = first_input

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        learned = name in ("conv2d", "linear") and len(args) > 1 and isinstance(args[1], nn.Parameter)
        if learned and self._first_input:
            args, self._first_input = (self._first_input(args[0]), *args[1:]), None
        output = func(*args, **kwargs or {})
        if name in STAIRCASES and args and args[0].requires_grad:
            return output + (args[0] - args[0].detach())
        return output


class _Opening(TorchFunctionMode):
    """Records every operation for the backward pass, whatever the network's own code asks for."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("detach", "detach_") or (
            getattr(func, "__self__", None) is Tensor.data and name == "__get__"
        ):
            return args[0]
        if name in ("numpy", "__array__"):
            args = args[0].detach(), *args[1:]
        with torch.inference_mode(False), torch.enable_grad():
            return func(*args, **kwargs or {})


def _colours(seed: int) -> Pixels:
    """Smooth, so that a blur or a codec keeps them, with channels that can be told apart."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), dtype=np.uint8)
    return np.array(Image.fromarray(coarse).resize((64, 64), Image.Resampling.BICUBIC))


def _margin(logits: Tensor, classes: Tensor) -> Tensor:
    return logits[:, classes[0]] - logits[:, classes[1]]


@torch.enable_grad()
def _gradient(classifier: Classifier, image: Tensor) -> Tensor:
    """Of its answer's lead over the runner-up. Zero where it has none."""
    image = image.detach().requires_grad_()
    try:
        logits = classifier.logits(image.clone())
        (gradient,) = torch.autograd.grad(_margin(logits, logits[0].topk(2).indices).sum(), image)
    except RuntimeError:
        return torch.zeros_like(image)
    return gradient.nan_to_num()


def _effect(classifier: Classifier, inputs: Sequence[Tensor]) -> float:
    """How far steps along the gradient move the margin, or 0 if they do no better than random steps."""
    std, generator = _std(classifier), torch.Generator().manual_seed(0)
    effects = []
    for image in inputs:
        direction = _gradient(classifier, image).sign() / std
        random = direction * _signs(direction.shape, generator).to(direction)
        steps = [sign * size * way for way in (direction, random) for size in STEPS for sign in (1, -1)]
        logits = classifier.score(torch.cat([image, *(image + step for step in steps)]))
        margins = _margin(logits[1:], logits[0].topk(2).indices).nan_to_num(0, 0, 0).view(2, len(STEPS), 2)
        effects.append(margins[..., 0] - margins[..., 1])
    along, at_random = torch.stack(effects).unbind(1)
    mostly = (along > 0).sum(0) >= 3 * (along < 0).sum(0)
    useful = mostly & (along.sum(0) > LEAST_GAIN * at_random.abs().sum(0))
    return float(along.sum(0)[useful].sum())


def _misses_a_part(classifier: Classifier, inputs: Sequence[Tensor]) -> bool:
    """Whether the margin is smooth, yet finite differences disagree with the gradient.

    The gradient of one branch of several beats a random direction too, so `_effect` cannot show this.
    """
    generator, slopes = torch.Generator().manual_seed(0), []
    for image in inputs:
        shape = math.ceil(DIRECTIONS / len(inputs)), *image.shape[1:]
        ways = _signs(shape, generator).to(image) / _std(classifier)
        classes = classifier.score(image)[0].topk(2).indices
        found = [(ways * _gradient(classifier, image)).sum((1, 2, 3)).cpu()]
        for size in TINY_STEPS:
            up, down = (_margin(classifier.score(image + step * ways), classes) for step in (size, -size))
            found.append((up - down).nan_to_num(0, 0, 0))
        slopes.append(F.normalize(torch.stack(found), dim=1))  # so that each photo weighs the same
    predicted, small, large = torch.cat(slopes, 1)

    def explained(guess: Tensor) -> float:
        return float(F.cosine_similarity(guess, small, 0).clamp_min(0).square())

    return explained(large) >= SMOOTH and explained(predicted) < LEAST_EXPLAINED


def _std(classifier: Classifier) -> Tensor:
    return torch.tensor(classifier.identity.preprocessing.std, device=classifier.device)[:, None, None]


def _signs(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    return 2 * torch.randint(2, shape, generator=generator) - 1
