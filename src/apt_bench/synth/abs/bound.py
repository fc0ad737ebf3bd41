"""The estimated lower bound on the L2 distance to an adversarial image. docs/abs.md derives it."""

from typing import NamedTuple

import torch
from torch import Tensor

from apt_bench.synth.abs.inference import Inference


class Bounds(NamedTuple):
    """A distance for each image, which is 0 for a misclassified one."""

    paper: Tensor
    """Drops the other classes' divergences, as the paper does."""
    tight: Tensor
    """Keeps them."""


@torch.no_grad()
def estimate_bounds(inference: Inference, images: Tensor, labels: Tensor) -> Bounds:
    """`images` is N x 784."""
    fit = inference.fit(images)
    energies, true = fit.energies(images), labels[:, None]
    error, energy = fit.errors(images).gather(1, true), energies.gather(1, true)
    # Both searches overestimate each class's least error, so the lower of the two is nearer.
    least_errors = inference.fit(images, prior=0).errors(images).minimum(fit.errors(images))

    def bound(floors: Tensor) -> Tensor:
        return safe_radius(error, energy, floors.scatter(1, true, torch.inf).amin(1, keepdim=True))[:, 0]

    return Bounds(paper=bound(least_errors), tight=bound(energies))


def safe_radius(error: Tensor, energy: Tensor, rival: Tensor) -> Tensor:
    """The ε at which the true class's energy, at most (√error + ε)² + energy - error, meets (√rival - ε)²."""
    return torch.where(rival > energy, (rival - energy) / (2 * (rival.sqrt() + error.sqrt())), 0)
