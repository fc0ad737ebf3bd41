"""Checks that stop a run before it spends hours on a wrong set, and the estimate of its length."""

import time
from collections.abc import Sequence
from dataclasses import replace

import torch

from apt_bench.benchmark.classifier import Classifier
from apt_bench.benchmark.errors import InputError
from apt_bench.benchmark.pixels import SIZE, Pixels
from apt_bench.generate.apt import Apt

LEAST_FOR_ACCURACY, MOST_FOR_ACCURACY = 20, 32
SLOW_ROUND_SECONDS = 30
NEAR_CHANCE = 0.15
"""The share of the way from chance to perfect accuracy that a model must have come."""


def check_accuracy(classifier: Classifier, sample: Sequence[tuple[Pixels, int]], advice: str) -> None:
    if len(sample) < LEAST_FOR_ACCURACY:
        return
    right = sum(classifier.predict([pixels]) == [label] for pixels, label in sample)
    chance = 1 / len(classifier.classes)
    if right / len(sample) < chance + NEAR_CHANCE * (1 - chance):
        raise InputError(
            f"{classifier.name} gets {right} of {len(sample)} clean photos right, which is near chance. "
            f"{advice} The model may also need other --preprocess, or --classes in another order. "
            "If the photos really are this hard, pass --allow-low-accuracy."
        )


@torch.enable_grad()
def check_gradient(classifier: Classifier) -> None:
    """A model that hides its gradient would resist every edit, and look robust."""
    image = _probe(classifier.device).requires_grad_()
    try:
        logits = classifier(image)
        (gradient,) = torch.autograd.grad(logits.max() - logits.min(), image)
    except RuntimeError as error:
        raise InputError(
            f"{classifier.name} cannot be differentiated in {classifier.precision} ({error}). Remove any "
            "`detach` or `no_grad` from its forward pass, or try --param precision=fp32."
        ) from None
    if not (gradient.isfinite().all() and gradient.any()):
        raise InputError(
            f"{classifier.name} has a zero or non-finite gradient, so every edit would fail and it would "
            "only look robust. Make the set for a differentiable version, then score it with `eval`."
        )


def seconds_per_photo(attack: Apt, classifier: Classifier) -> float:
    """An upper estimate, from one inversion step and one tuning step."""
    image, label = _probe(classifier.device), torch.zeros(1, dtype=torch.long, device=classifier.device)
    one_step = attack.recipe.model_copy(update={"steps": 1, "inversion_steps": 0})
    for _ in range(2):  # the first round loads kernels
        start = time.perf_counter()
        with torch.no_grad():
            attack.generator.invert(image, label, 1)["latent"].cpu()
        inverted = time.perf_counter()
        replace(attack, recipe=one_step, pivot_cache=None)(classifier, image, label, [0]).cpu()
        tuned = time.perf_counter()
        if tuned - start > SLOW_ROUND_SECONDS:
            break
    return (inverted - start) * attack.recipe.inversion_steps + (tuned - inverted) * attack.recipe.steps


def _probe(device: torch.device) -> torch.Tensor:
    return torch.rand(1, 3, SIZE, SIZE, generator=torch.Generator().manual_seed(0)).to(device)
