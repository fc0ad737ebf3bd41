"""Attacks for a model that is too slow to query thousands of times.

Each round searches a cheap stand-in made at the latest image. Only the real model declares a success. Images
are B x 784, and scores B x classes with the highest winning. A `state` has one row for each image.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from apt_bench.attacks.losses import margins
from apt_bench.models.classifier import Classifier
from apt_bench.runtime.errors import InputError
from apt_bench.synth.abs.inference import AbsNetwork, divergence
from apt_bench.synth.abs.regions import Metric, Region, distances, region_around
from apt_bench.synth.abs.vae import LATENTS
from apt_bench.synth.digits import SIDE

FOLLOWING_STEPS = 8
NUDGE = 0.1
"""The step in each latent over which the decoder's slope is measured."""
GRADIENT_STEPS = 20
SEARCH_STEPS, VARIATIONS = 50, 16


@dataclass(frozen=True)
class StandIn:
    score: Callable[[Tensor], Tensor]
    """B x P x 784 candidates, near each image, to B x P x classes."""
    drawings: Tensor | None = None
    """B x classes x 784, where the model draws."""


class Victim(Protocol):
    @property
    def binary(self) -> bool: ...

    def judge(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The real model's scores, and the state."""

    def follow(self, images: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """Nearly the same, but cheaply from the state of images nearby."""

    def stand_in(self, state: Tensor) -> StandIn: ...


@dataclass(frozen=True)
class PlainVictim:
    """A feed-forward classifier is cheap enough to stand in for itself."""

    classifier: Classifier
    binary: bool = False

    def judge(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return self._score(images[:, None])[:, 0], images[:, :0]

    def follow(self, images: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        return self.judge(images)

    def stand_in(self, state: Tensor) -> StandIn:
        return StandIn(self._score)

    def _score(self, candidates: Tensor) -> Tensor:
        images = candidates.reshape(-1, 1, SIDE, SIDE).expand(-1, 3, -1, -1)
        return self.classifier(images).view(*candidates.shape[:2], -1)


@dataclass(frozen=True)
class AbsVictim:
    """The state is each class's latent. The scores are those before the offset, which would hide progress."""

    network: AbsNetwork

    @property
    def binary(self) -> bool:
        return self.network.binary

    def judge(self, images: Tensor) -> tuple[Tensor, Tensor]:
        evidence, fit = self.network.evidence(images)
        return evidence, fit.latents

    def follow(self, images: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        images = self.network.perceived(images)
        fit = self.network.inference.refine(images, state, FOLLOWING_STEPS)
        return self.network.weighed(fit.energies(images)), fit.latents

    def stand_in(self, state: Tensor) -> StandIn:
        """With each decoder taken as linear near its latent, G + J d, the best d has a closed form.

        The energy is then |x - G|² + |z|² / 2 - |L⁻¹ (J (x - G) - z / 2)|², where L Lᵀ = J Jᵀ + I / 2.
        So the latents still answer every change of the image, at the cost of one small matrix product.
        """
        decode, eye = self.network.inference.decode, torch.eye(LATENTS, device=state.device)
        drawings = decode(state)
        slopes = torch.stack([decode(state + NUDGE * axis) - drawings for axis in eye], 2) / NUDGE
        root = torch.linalg.cholesky(slopes @ slopes.mT + eye / 2).inverse()
        shifts = (root @ (slopes @ drawings[..., None] + state[..., None] / 2))[:, None, :, :, 0]
        filters = torch.cat([drawings[:, :, None], root @ slopes], 2).flatten(1, 2)
        constants = (drawings.square().sum(2) + divergence(state))[:, None]

        def score(candidates: Tensor) -> Tensor:
            images = self.network.perceived(candidates)
            responses = (images @ filters.mT).unflatten(2, (-1, 1 + LATENTS))
            fixed = images.square().sum(2, keepdim=True) - 2 * responses[..., 0] + constants
            return self.network.weighed(fixed - (responses[..., 1:] - shifts).square().sum(3))

        return StandIn(score, drawings)


class BestCandidates:
    """Scores B x P x 784 candidates on a stand-in, and keeps each digit's best."""

    def __init__(self, stand_in: StandIn, labels: Tensor, start: Tensor) -> None:
        self.stand_in, self.labels = stand_in, labels
        self.best = start[:, None]
        scores = stand_in.score(self.best)
        self.margin, self.classes = margins(scores, labels), scores.shape[2]

    def __call__(self, candidates: Tensor) -> Tensor:
        scores = self.stand_in.score(candidates)
        margin, place = margins(scores.detach(), self.labels).max(1, keepdim=True)
        found = candidates.detach().take_along_dim(place[..., None], 1)
        self.best = found.where((margin > self.margin)[..., None], self.best)
        self.margin = self.margin.fmax(margin)
        return scores


class Round(NamedTuple):
    number: int
    of: int
    seed: int


Attack = Callable[[BestCandidates, Region, Round], None]


def gradient_attack(tracker: BestCandidates, region: Region, _: Round) -> None:
    """A descent towards each wrong class."""
    true = tracker.labels[:, None, None].expand(-1, tracker.classes - 1, 1)
    rivals = (true + torch.arange(1, tracker.classes, device=true.device)[:, None]) % tracker.classes

    def leads(candidates: Tensor) -> Tensor:
        scores = tracker(candidates)
        return scores.gather(2, true) - scores.gather(2, rivals)

    last = region.descend(leads, tracker.best.repeat(1, tracker.classes - 1, 1), GRADIENT_STEPS)
    if last.isnan().any():
        raise InputError(
            "A model's gradient is NaN or infinite, so it cannot be attacked. Check its weights."
        )
    tracker(last)


def random_search(tracker: BestCandidates, region: Region, turn: Round) -> None:
    """Reads only scores. All digits share the random numbers, so none depends on its neighbours."""
    rng = torch.Generator().manual_seed(turn.seed * turn.of + turn.number)
    for step in range(SEARCH_STEPS):
        current, before = tracker.best, tracker.margin
        variations = region.vary(current, VARIATIONS, (turn.number + step / SEARCH_STEPS) / turn.of, rng)
        improved = margins(tracker(variations), tracker.labels) > before
        tracker(region.merge(current, variations, improved))


def latent_descent(tracker: BestCandidates, region: Region, turn: Round) -> None:
    """The paper's attack on ABS: a walk towards another class's drawing, which is redrawn on the way."""
    assert tracker.stand_in.drawings is not None
    tracker(region.towards(tracker.best, tracker.stand_in.drawings, 1.5 / turn.of))


class Outcome(NamedTuple):
    images: Tensor
    """N x 784: the strongest found."""
    fooled: Tensor


@dataclass(frozen=True)
class Trial:
    """A model, and N x 784 digits with what `victim.judge` made of them."""

    victim: Victim
    digits: Tensor
    labels: Tensor
    scores: Tensor
    state: Tensor

    @property
    def misclassified(self) -> Tensor:
        return self.scores.argmax(1) != self.labels

    def first(self, count: int) -> Trial:
        return Trial(
            self.victim, *(rows[:count] for rows in (self.digits, self.labels, self.scores, self.state))
        )

    @torch.no_grad()
    def attack(self, attack: Attack, metric: Metric, radii: Tensor, rounds: int, seed: int) -> Outcome:
        """A misclassified digit counts as fooled, and stays as it is."""
        latest, state, best = self.digits.clone(), self.state.clone(), self.digits.clone()
        strongest = _margins(self.scores, self.labels)
        fooled, judged = self.misclassified, torch.ones_like(radii, dtype=torch.bool)
        for number in range(rounds):
            rows = (~fooled & (radii > 0)).nonzero()[:, 0]
            if not len(rows):
                break
            tracker = BestCandidates(self.victim.stand_in(state[rows]), self.labels[rows], latest[rows])
            region = region_around(self.digits[rows], metric, radii[rows], self.victim.binary)
            attack(tracker, region, Round(number, rounds, seed))
            latest[rows] = tracker.best[:, 0]
            scores, state[rows] = self.victim.follow(latest[rows], state[rows])
            promising = _margins(scores, self.labels[rows]) > 0
            if promising.any():
                scores[promising], state[rows[promising]] = self.victim.judge(latest[rows[promising]])
            reached = _margins(scores, self.labels[rows])
            better = reached > strongest[rows]
            rows = rows[better]
            best[rows], strongest[rows], judged[rows] = latest[rows], reached[better], promising[better]
            fooled |= strongest > 0
        # The real search may fail where the followed latents did not.
        return self._outcome(best, fooled, ~judged, metric, radii)

    @torch.no_grad()
    def transfer(self, images: Tensor, metric: Metric, radii: Tensor) -> Outcome:
        """Judges images that were made for another model."""
        fooled = self.misclassified
        return self._outcome(self.digits.where(fooled[:, None], images), fooled, ~fooled, metric, radii)

    def _outcome(
        self, images: Tensor, fooled: Tensor, unjudged: Tensor, metric: Metric, radii: Tensor
    ) -> Outcome:
        within = (distances(images, self.digits, metric) <= radii) & (images == images.clamp(0, 1)).all(1)
        if not within.all():
            raise RuntimeError(f"An attack left its {metric} budget.")
        if unjudged.any():
            fooled[unjudged] = _margins(self.victim.judge(images[unjudged])[0], self.labels[unjudged]) > 0
        return Outcome(images, fooled)


def _margins(scores: Tensor, labels: Tensor) -> Tensor:
    return margins(scores[:, None], labels)[:, 0]
