"""Adversarial Pivotal Tuning: section 3 of the paper, for any generator."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Literal

import torch
import torch.nn.functional as F
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
)
from torch import Tensor

from apt_bench.attacks import losses
from apt_bench.attacks.attack import Context, Sources, budget_used
from apt_bench.attacks.descent import seeded_rngs, unit
from apt_bench.attacks.mixup import Mixup
from apt_bench.attacks.photo_weights import PhotoWeights
from apt_bench.attacks.pivots import PivotAttack, PivotConfig
from apt_bench.attacks.rivals import far_rivals, near_classes
from apt_bench.attacks.views import view_logits
from apt_bench.benchmark.manifest import Budget, Network
from apt_bench.generators.protocol import Pivots, Weights
from apt_bench.generators.stylegan import Discriminator
from apt_bench.generators.vae import VaeGenerator
from apt_bench.metrics.distance import Distance, Gap
from apt_bench.photos.tensors import levels
from apt_bench.runtime.errors import InputError

SAFETY = 0.99
"""The loop may measure in bf16 and the judge measures in fp32, so it stays this far inside the budget."""
MARGIN_DECAY = 0.75
"""Each step lowers the margin that counts as enough: once it levels off, more steps only add damage."""
MINIMAL_AIM = 0.25
CHOOSING_STEPS = 4
"""For this many steps, the far rivals are chosen again: those that rise first are the easiest to reach."""
RETREATS = 8
"""After the last step, how often an edit is shortened while no iterate has been within the budget."""
LUMA = (0.299, 0.587, 0.114)
FULL_TEXTURE = 1 / 30
"""Texture hides a change. On a clear sky, the same change would show as blotches."""

Beta = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]


class AptConfig(PivotConfig):
    """docs/recipes.md explains every key."""

    tail: str
    discriminator: str
    tune: Literal["bias-map", "weights", "latent"]
    detail: Share
    chroma: Share
    flat_share: Share
    max_change: NonNegativeFloat

    distance: PositiveFloat
    local_distance: NonNegativeFloat
    aim: Share
    pull: NonNegativeFloat
    steps: NonNegativeInt
    min_steps: NonNegativeInt
    stop_at_distance: bool
    stop_margin: NonNegativeFloat

    rate: PositiveFloat
    latent_rate: PositiveFloat
    bias_rate: PositiveFloat
    rate_decay: float = Field(gt=0, le=1)
    betas: tuple[Beta, Beta]
    damping: NonNegativeFloat
    average: Beta

    fooling: NonNegativeFloat
    fooling_loss: Literal["far-rivals", "rivals", "random-class"]
    near_share: Share
    fool_first: bool
    views: int = Field(ge=1, le=256)
    mixup: Share
    skip: Share
    lpips: NonNegativeFloat
    mse: NonNegativeFloat
    wall: NonNegativeFloat
    colour: NonNegativeFloat
    local_wall: NonNegativeFloat
    locality: NonNegativeFloat
    locality_mse: NonNegativeFloat
    locality_radius: NonNegativeFloat
    realism: NonNegativeFloat

    def build(self, context: Context) -> Apt:
        if self.tune == "bias-map" and self.family != "vae":
            raise InputError(
                f"Only the family vae has a bias map. For {self.family}, start from --recipe apt-weights."
            )
        if self.discriminator == "own" and self.family != "stylegan-xl":
            raise InputError(
                "Only StyleGAN-XL has its own discriminator. Pass --param discriminator=PATH, or =none."
            )
        parts, discriminator = self.parts(context, self.tail), None
        if isinstance(generator := parts["generator"], VaeGenerator) and generator.tail:
            parts["networks"]["tail"] = Network(name="distilled", weights=generator.tail.digest)
        if self.discriminator != "none":
            source = self.generator if self.discriminator == "own" else self.discriminator
            checkpoint, parts["networks"]["discriminator"] = context.generators.stylegan(source)
            discriminator = checkpoint.discriminator.to(context.device)
        return Apt(self, distance=context.distance, discriminator=discriminator, **parts)


@dataclass
class Tuning:
    """The photos of a batch that are still being tuned, one row each."""

    rows: Tensor
    labels: Tensor
    rngs: list[torch.Generator]
    reference: list[Tensor]
    pivots: Pivots
    weights: PhotoWeights
    kept: dict[str, Tensor] = field(default_factory=dict)
    """What lasts between steps: the untouched `render`, the `targets`, the `pull` and the like."""

    @property
    def photos(self) -> Tensor:
        return self.reference[0]

    def favour(self, logits: Tensor) -> None:
        """Chooses the far rivals, half by these B x views x classes logits and half by the earlier ones."""
        latest = logits.clamp(min=losses.LOWEST_LOGIT).mean(1)
        likelihood = self.kept["likelihood"] = latest.lerp(self.kept.get("likelihood", latest), 0.5)
        self.kept["targets"] = far_rivals(likelihood, self.kept["near"])

    def keep(self, rows: Tensor) -> None:
        self.rows, self.labels = self.rows[rows], self.labels[rows]
        self.rngs = [rng for rng, stays in zip(self.rngs, rows.tolist(), strict=True) if stays]
        self.reference = [layer[rows] for layer in self.reference]
        self.pivots = {name: tensor[rows] for name, tensor in self.pivots.items()}
        self.kept = {name: tensor[rows] for name, tensor in self.kept.items()}
        self.weights.keep(rows)


class Strongest:
    """Each photo's strongest iterate within the budget so far, which is at first the photo itself."""

    def __init__(self, images: Tensor) -> None:
        self.images, self.margins = images.clone(), images.new_full((len(images),), -torch.inf)

    def offer(self, rows: Tensor, edits: Tensor, margins: Tensor, inside: Tensor, broken: Tensor) -> None:
        better = inside & (margins > self.margins[rows])
        self.images[rows[better]], self.margins[rows[better]] = edits[better], margins[better]
        self.images[rows[broken & (self.margins[rows] <= 0)]] = torch.nan


@dataclass(frozen=True, eq=False)
class Apt(PivotAttack[AptConfig]):
    distance: Distance
    discriminator: Discriminator | None = None

    @property
    def budget(self) -> Budget:
        return Budget(distance=self.config.distance, local_distance=self.config.local_distance or None)

    @property
    def minimal(self) -> bool:
        return 0 < self.config.aim < MINIMAL_AIM

    @torch.enable_grad()
    def __call__(self, sources: Sources, images: Tensor, labels: Tensor, seeds: Sequence[int]) -> Tensor:
        """Each photo's strongest iterate within d, or the photo itself if there is none."""
        config, tuning, best = self.config, self.start(sources, images, labels, seeds), Strongest(images)
        first_check = min(config.min_steps, config.steps)
        if first_check:
            self.spread(sources, tuning, first_check)

        for step in range(first_check, config.steps + 1 + RETREATS):
            moving = step < config.steps
            with torch.set_grad_enabled(moving):
                edits = self.edit(tuning)
                gap = self.distance(edits, tuning.reference)
                logits = view_logits(sources, edits, tuning.rngs, config.views if moving else 1)
            done, crossed, unfooled = self.review(tuning, best, step, edits, gap, logits)
            if done.all():
                break
            if moving:
                self.descend(tuning, step, self.loss(tuning, edits, gap, logits, unfooled))
            if step >= config.steps / 2 and crossed.any():
                # Early overshoots help, but the barrier alone may never bring a small budget's edit back.
                used = budget_used(self.budget, gap).detach()
                tuning.weights.pull_back((losses.BARRIER_START / used).where(crossed, 1))
            if done.any():
                tuning.keep(~done)
        return best.images

    def spread(self, sources: Sources, tuning: Tuning, steps: int) -> None:
        """The first steps, for transfer. No iterate of theirs can be chosen, so none needs a plain view."""
        config = self.config
        mixed = sources if config.mixup or config.skip else ()
        mixups = [Mixup(source, tuning.photos, config.mixup, config.skip) for source in mixed]
        with tuning.weights.averaged(config.average) as note_iterate:
            for step in range(steps):
                edits = self.edit(tuning)
                gap = self.distance(edits, tuning.reference) if step % 2 or not config.aim else None
                logits = view_logits(sources, edits, tuning.rngs, config.views, own_view=False, mixups=mixups)
                self.descend(tuning, step, self.loss(tuning, edits, gap, logits))
                note_iterate()
                if config.fooling_loss == "far-rivals" and step < CHOOSING_STEPS:
                    tuning.favour(logits.detach().flatten(1, 2))

    @torch.no_grad()
    def start(self, sources: Sources, images: Tensor, labels: Tensor, seeds: Sequence[int]) -> Tuning:
        config, pivots = self.config, self.pivots(images, labels)
        if config.tune == "bias-map":
            assert isinstance(self.generator, VaeGenerator)
            pivots = self.generator.with_bias_map(pivots)
        offsets = {
            name: torch.zeros_like(one[0]) for name, one in pivots.items() if name in ("latent", "bias")
        }
        tunable = self.generator.weights() if config.tune == "weights" else offsets
        tuning = Tuning(
            rows=torch.arange(len(images), device=images.device),
            labels=labels,
            rngs=seeded_rngs(seeds),
            reference=self.distance.describe(images),
            pivots=pivots,
            weights=PhotoWeights(tunable, len(images), config.betas, config.damping),
        )
        if config.flat_share < 1:
            tuning.kept["shares"] = (config.flat_share + texture(images) / FULL_TEXTURE).clamp(max=1)
        if config.fooling_loss == "far-rivals":
            clean = torch.stack([source(images).log_softmax(1) for source in sources], 1)
            tuning.kept["near"] = near_classes(sources, clean, labels)
            tuning.favour(clean)
        return tuning

    def render(self, pivots: Pivots, tuned: Weights) -> Tensor:
        """`tuned` is the generator's weights, or else offsets to the latent and any bias map."""
        if self.config.tune == "weights":
            return self.generator.render(pivots, tuned)
        return self.generator.render(pivots | {name: pivots[name] + tuned[name] for name in tuned})

    def edit(self, tuning: Tuning) -> Tensor:
        """The tuned generator's image as it would be stored, with gradients passed through the rounding."""
        config, image = self.config, self.render(tuning.pivots, tuning.weights.tuned)
        untouched = tuning.kept.setdefault("render", image.detach())
        change = image - untouched
        if config.chroma < 1:
            change = change.lerp(
                (change * change.new_tensor(LUMA)[:, None, None]).sum(1, keepdim=True), 1 - config.chroma
            )
        if config.flat_share < 1:
            change = change * tuning.kept["shares"]
        if config.max_change:
            change = config.max_change * (change / config.max_change).tanh()
        image = untouched.lerp(tuning.photos, config.detail) + change
        return image + (levels(image) / 255 - image).detach()

    @torch.no_grad()
    def review(
        self, tuning: Tuning, best: Strongest, step: int, edits: Tensor, gap: Gap, logits: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Offers this iterate to `best`. Returns which photos are done, have left d, and need a free hand."""
        config = self.config
        margins = losses.margins(logits.flatten(1, 2), tuning.labels).view(logits.shape[:3])
        # A panel is fooled as far as its most stubborn source is.
        plain, mean = margins[..., 0].amin(1), margins.mean(2).amin(1)
        inside, broken = budget_used(self.budget, gap) <= SAFETY, ~(gap.distance + mean).isfinite()
        # In a chain the input already fools the classifier, and would otherwise beat every edit.
        best.offer(tuning.rows, edits, plain if step else plain.clamp(max=0), inside, broken)
        found = best.margins[tuning.rows].isfinite()
        # An inversion can start beyond d, but the whole of the photo's detail puts the start inside.
        crossed = ~inside & (found | (config.detail == 1))
        enough = config.stop_margin * MARGIN_DECAY**step if config.stop_margin else torch.inf
        strong = inside & (plain > enough / 2) & (mean > enough)
        out_of_steps = (found | ~crossed) & (step >= config.steps)
        done = broken | strong | out_of_steps | (crossed & found & config.stop_at_distance)
        # Else a model with small logits, or a photo with a weak gradient, would stall short of failing.
        unfooled = (mean.minimum(plain) if config.aim else mean) <= 0
        return done, crossed, unfooled & config.fool_first

    def descend(self, tuning: Tuning, step: int, loss: Tensor) -> None:
        config, decay = self.config, self.config.rate_decay**step
        offsets = {"latent": config.latent_rate * decay, "bias": config.bias_rate * decay}
        tuning.weights.descend(loss.sum(), config.rate * decay if config.tune == "weights" else offsets)

    def loss(
        self, tuning: Tuning, edits: Tensor, gap: Gap | None, logits: Tensor, unfooled: Tensor | None = None
    ) -> Tensor:
        """Eq. 7 and 8. The `unfooled` photos are held back by the budget alone."""
        config = self.config
        if config.aim and unfooled is not None:
            # Random views mislead a model that minds a shift or a flip, so the plain one comes first.
            plain_fooled = losses.margins(logits[:, :, 0], tuning.labels) > 0
            logits = logits.where(plain_fooled[..., None, None], logits[:, :, :1])
        unfooled = torch.zeros_like(tuning.labels, dtype=torch.bool) if unfooled is None else unfooled
        fooling = config.fooling * self.fooling(tuning, logits.flatten(1, 2))
        if config.aim:
            loss = self.balanced(tuning, edits, gap, fooling, unfooled)
        else:
            assert gap is not None
            loss = (
                fooling
                + losses.reconstruction(gap, config.lpips, config.mse) * ~unfooled
                + self.guards(tuning, edits, gap)
            )
        if config.locality and config.tune == "weights":
            loss = loss + config.locality * self.locality(tuning)
        if config.realism and self.discriminator:
            loss = loss + config.realism * losses.realism(self.discriminator, edits, tuning.labels)
        return loss

    def balanced(
        self, tuning: Tuning, edits: Tensor, gap: Gap | None, fooling: Tensor, unfooled: Tensor
    ) -> Tensor:
        """A loss whose gradient on the image is a unit push to fool, and a pull back that grows with LPIPS.

        So edits settle near the same distance, whatever the scale of a model's logits.
        """
        config = self.config
        if gap is not None:
            closeness = losses.reconstruction(gap, config.lpips, config.mse) + self.guards(tuning, edits, gap)
            (direction,) = torch.autograd.grad(closeness.sum(), edits)
            aim = config.distance * torch.where(unfooled, losses.BARRIER_START, config.aim)
            strength = config.pull * (gap.lpips.detach() / aim).clamp(max=1.7) ** 3
            tuning.kept["pull"] = strength[:, None, None, None] * unit(direction)
        (push,) = torch.autograd.grad(fooling.sum(), edits)
        return (edits * (unit(push) + tuning.kept.get("pull", 0))).sum((1, 2, 3))

    def guards(self, tuning: Tuning, edits: Tensor, gap: Gap) -> Tensor:
        config = self.config
        return (
            config.wall * losses.barrier(gap.distance[:, None], config.distance)
            + config.local_wall * losses.barrier(gap.windows, config.local_distance or torch.inf)
            + config.colour * losses.colour_shift(edits, tuning.photos)
        )

    def fooling(self, tuning: Tuning, logits: Tensor) -> Tensor:
        """The wrong classes are chosen once per photo."""
        config, classes, labels, kept = self.config, logits.shape[-1], tuning.labels, tuning.kept
        if config.fooling_loss == "far-rivals":
            return losses.far_lead(logits, labels, kept["near"], kept["targets"], config.near_share)
        if config.fooling_loss == "random-class":
            if "targets" not in kept:
                kept["targets"] = losses.random_wrong_classes(labels, classes, tuning.rngs)
            return losses.cross_entropy(logits, kept["targets"])
        likeliest = losses.wrong_logits(logits, labels).mean(1).topk(min(losses.RIVALS, classes - 1)).indices
        return losses.rival_lead(logits, labels, kept.setdefault("targets", likeliest))

    def locality(self, tuning: Tuning) -> Tensor:
        """L_R of Eq. 4: at a random nearby latent, tuning should change nothing."""
        with torch.no_grad():
            nearby = self.generator.nearby(
                tuning.pivots, tuning.labels, tuning.rngs, self.config.locality_radius
            )
            reference = self.distance.describe(self.generator.render(nearby, tuning.weights.untouched))
        gap = self.distance(self.generator.render(nearby, tuning.weights.tuned), reference)
        return losses.reconstruction(gap, 1.0, self.config.locality_mse)


def texture(images: Tensor) -> Tensor:
    """B x 1 x side x side: how far brightness typically is from its local mean."""
    reach = max(1, images.shape[-1] // 64)

    def blur(maps: Tensor) -> Tensor:
        return F.avg_pool2d(maps, 2 * reach + 1, 1, reach, count_include_pad=False)

    grey = images.mean(1, keepdim=True)
    return blur(blur((grey - blur(grey)).abs()))
