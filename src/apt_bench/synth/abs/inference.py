"""Finds the latent with which each class's decoder best explains an image, and turns that into logits.

The energy of class c is the least |x - G_c(z)|² + |z|² / 2: the paper's -ℓ*, up to a constant. docs/abs.md
derives from it the estimated lower bound on the L2 distance to an adversarial image.
"""

import math
from typing import Annotated, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import AfterValidator, Field, PositiveFloat
from torch import Tensor, nn

from apt_bench.attacks.descent import Ball, adam_step, descend
from apt_bench.models.identity import Preprocessing
from apt_bench.runtime.device import computing_in
from apt_bench.runtime.records import Record
from apt_bench.synth.abs.vae import LATENTS, PIXELS, Decoder, Training
from apt_bench.synth.digits import SIDE

KEPT_SHARE = 0.9
"""Of the draws from the prior, the likeliest."""
LATENT_RADIUS = 5.0
LR = 0.05
CPU_CHUNK, GPU_CHUNK = 16, 512
"""Images that descend together. A CPU is fastest while their feature maps fit its cache."""
SEARCH_CHUNK = 256
THRESHOLD = 0.5
MOST_CLASSES = 64
"""Each costs 25 MB and a descent for every image."""
TIE_BREAKER = 1e-20


class Search(Record):
    samples: int = Field(default=8000, ge=1, le=100_000)
    steps: int = Field(default=50, ge=0, le=10_000)


class Fit(NamedTuple):
    latents: Tensor
    """B x classes x 8."""
    drawings: Tensor
    """B x classes x 784, decoded from them."""

    def errors(self, images: Tensor) -> Tensor:
        """B x classes squared distances to B x 784 images."""
        return (self.drawings - images[:, None]).square().sum(2)

    def energies(self, images: Tensor, prior: float = 1.0) -> Tensor:
        """B x classes. At the best latents, its gradient in `images` is the minimum's (envelope theorem)."""
        return self.errors(images) + prior * divergence(self.latents)


def divergence(latents: Tensor) -> Tensor:
    """KL from N(z, 1) to the prior."""
    return latents.square().sum(-1) / 2


class Inference(nn.Module):
    """Images are B x 784. Everything is computed in fp32, and no gradient flows back through a search."""

    samples: Tensor
    _drawings: Tensor | None
    _squares: Tensor | None

    def __init__(self, decoder: Decoder, search: Search) -> None:
        super().__init__()
        self.decoder = decoder.eval().requires_grad_(False)
        self.steps = search.steps
        latents = torch.randn(
            int(search.samples / KEPT_SHARE), LATENTS, generator=torch.Generator().manual_seed(0)
        )
        # Saved with the weights, so that another version's random numbers change no answer.
        self.register_buffer("samples", latents[divergence(latents).argsort()[: search.samples]])
        self.register_buffer("_drawings", None, persistent=False)
        self.register_buffer("_squares", None, persistent=False)
        self.register_load_state_dict_post_hook(lambda module, _: module.forget())  # type: ignore[no-untyped-call]

    def fit(self, images: Tensor, prior: float = 1.0) -> Fit:
        """The best sample of each class, refined. `prior` weighs the divergence."""
        with torch.inference_mode(False), torch.no_grad(), computing_in(torch.float32, images.device):
            images = images.detach().clone()
            starts = torch.cat([self._best_samples(chunk, prior) for chunk in images.split(SEARCH_CHUNK)])
            return self.refine(images, starts, self.steps, prior)

    def refine(self, images: Tensor, starts: Tensor, steps: int, prior: float = 1.0) -> Fit:
        def descended(images: Tensor, starts: Tensor) -> Tensor:
            def energies(rows: Tensor) -> Tensor:
                latents = rows.view_as(starts)
                return Fit(latents, self.decoder(latents)).energies(images, prior)

            rows = starts.flatten(0, 1)
            ball = Ball(torch.zeros_like(rows), "l2", LATENT_RADIUS, bounds=None)
            return descend(energies, rows, steps, adam_step(LR), ball.project).view_as(starts)

        latents = torch.cat(list(map(descended, self._chunks(images), self._chunks(starts), strict=True)))
        return Fit(latents, self.decode(latents))

    def decode(self, latents: Tensor) -> Tensor:
        return torch.cat([self.decoder(chunk) for chunk in self._chunks(latents)])

    def decoded_samples(self) -> tuple[Tensor, Tensor]:
        """Classes x samples x 784, and their squared lengths. Decoded once: 25 MB a class."""
        if self._drawings is None or self._squares is None:
            classes = self.decoder.classes
            drawings = self.samples.new_empty(classes, len(self.samples), PIXELS)
            for chunk, place in zip(
                self._chunks(self.samples), self._chunks(drawings.transpose(0, 1)), strict=True
            ):
                place.copy_(self.decoder(chunk[:, None].expand(-1, classes, -1)))
            self._drawings, self._squares = drawings, torch.linalg.vector_norm(drawings, dim=2).square()
        return self._drawings, self._squares

    def forget(self) -> None:
        """Drops the decoded samples."""
        self._drawings = self._squares = None

    def _best_samples(self, images: Tensor, prior: float) -> Tensor:
        # |x|² is the same for every sample, which leaves one matrix product for each class.
        drawings, squares = self.decoded_samples()
        costs = squares + prior * divergence(self.samples)
        best = [
            torch.addmm(cost, images, drawn.T, alpha=-2).argmin(1)
            for cost, drawn in zip(costs, drawings, strict=True)
        ]
        return self.samples[torch.stack(best, 1)]

    def _chunks(self, rows: Tensor) -> tuple[Tensor, ...]:
        return torch.split(rows, GPU_CHUNK if rows.is_cuda else CPU_CHUNK)


def _distinct(classes: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(classes)) < len(classes):
        raise ValueError("two classes have the same name")
    return classes


class Hyperparameters(Record):
    classes: Annotated[
        tuple[str, ...], Field(min_length=2, max_length=MOST_CLASSES), AfterValidator(_distinct)
    ]
    training_images: int = Field(ge=1, le=10**7)
    training: Training
    search: Search
    alpha: PositiveFloat = 440.0
    """Multiplies ℓ*, which is per pixel."""
    eta: PositiveFloat = 3.9e-5


class AbsNetwork(nn.Module):
    """B x (1 or 3) x 28 x 28 in [0, 1] to logits whose softmax is the paper's p(y | x)."""

    preprocess: ClassVar = Preprocessing(
        resize=SIDE, size=SIDE, interpolation="bilinear", mean=(0, 0, 0), std=(1, 1, 1)
    )
    scales: Tensor
    """The binary variant's γ, for each class."""
    seen: Tensor
    """Fingerprints of the training images."""

    def __init__(
        self,
        inference: Inference,
        settings: Hyperparameters,
        scales: Tensor,
        seen: Tensor,
        binary: bool = False,
    ) -> None:
        super().__init__()
        self.inference, self.settings, self.binary = inference, settings, binary
        self.classes = settings.classes
        self.register_buffer("scales", scales)
        self.register_buffer("seen", seen)

    def forward(self, images: Tensor) -> Tensor:
        return offset_logits(self.evidence(images.float().mean(1).flatten(1))[0], self.settings.eta)

    def evidence(self, images: Tensor) -> tuple[Tensor, Fit]:
        """α ℓ* of B x 784 images, which ranks the classes as the logits do but never saturates."""
        images = self.perceived(images)
        fit = self.inference.fit(images)
        return self.weighed(fit.energies(images)), fit

    def perceived(self, images: Tensor) -> Tensor:
        """Gradients pass straight through the threshold: zeros would make every attack fail."""
        return (images >= THRESHOLD) + (images - images.detach()) if self.binary else images

    def weighed(self, energies: Tensor) -> Tensor:
        return -self.settings.alpha / PIXELS * (energies * self.scales if self.binary else energies)

    def extra_repr(self) -> str:
        return f"binary={self.binary}, {self.settings}"


def offset_logits(evidence: Tensor, eta: float) -> Tensor:
    """log(1 + exp(evidence) / η), whose softmax is proportional to exp(evidence) + η.

    Far from every class, p(y | x) rounds to uniform, and its argmax would be class 0. Logits near 0 keep
    their order much longer, and the last term keeps it beyond that without changing any probability.
    """
    return F.softplus(evidence - math.log(eta)) + TIE_BREAKER * torch.reciprocal(1 - evidence)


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
