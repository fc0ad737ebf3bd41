"""Song et al.: search a class-conditional generator's noise for a sample that the classifier gets wrong."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import torch
from filelock import FileLock
from pydantic import (
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
)
from torch import Tensor

from apt_bench.attacks import losses
from apt_bench.attacks.attack import (
    Attack,
    Config,
    Context,
    Sources,
    mean_loss,
    photo_seed,
)
from apt_bench.attacks.descent import descend, plain_step, seeded_rngs
from apt_bench.attacks.pivots import extrapolated_seconds
from apt_bench.benchmark.manifest import SAMPLE_PREFIX, Kind, Network
from apt_bench.generators.gan import GanGenerator
from apt_bench.models.classifier import Classifier
from apt_bench.models.loading import load_classifier
from apt_bench.models.matching import for_classes
from apt_bench.photos.classes import Classes
from apt_bench.photos.pixels import encode_png
from apt_bench.photos.source import Photo, PhotoOptions, PhotoSource, random_key
from apt_bench.photos.tensors import to_pixels
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.files import text_digest, write_atomically

DEFAULT_SAMPLES = 20
ADVICE = "They are the generator's own samples, so its classes may be in another order than the model's."


class SongConfig(Config):
    generator: str
    auxiliary: str
    steps: NonNegativeInt
    rate: PositiveFloat
    radius: NonNegativeFloat
    stay: NonNegativeFloat
    keep_class: NonNegativeFloat
    kind: ClassVar[Kind] = "samples"

    def build(self, context: Context) -> Song:
        generator = context.generators.gan(self.generator)
        auxiliary = for_classes(load_classifier(self.auxiliary), context.classes)
        networks = {
            "generator": generator.network,
            "auxiliary": Network(name=auxiliary.name, weights=auxiliary.identity.weights),
        }
        config = self.model_copy(update={"auxiliary": auxiliary.name})
        return Song(
            config, generator, auxiliary.optimized(context.precision), context.cache, networks=networks
        )

    def without_photos(self, classes: Classes, options: PhotoOptions) -> PhotoSource:
        """Labels without pixels: round after round of all classes, in an order that the seed draws."""
        order = sorted(range(len(classes)), key=lambda label: random_key(options.seed, classes[label]))
        count = options.per_class * len(classes) if options.per_class else options.limit or DEFAULT_SAMPLES
        photos = [Photo(str(index), order[index % len(order)]) for index in range(count)][: options.limit]
        return PhotoSource("samples", ADVICE, len(photos), photos.__iter__)


@dataclass(frozen=True, eq=False)
class Song(Attack[SongConfig]):
    generator: GanGenerator
    auxiliary: Classifier
    """Stands for the class head of the authors' AC-GAN."""
    cache: Path

    def check(self, sources: Sources) -> None:
        for source in sources:
            if self.auxiliary.identity.weights == source.identity.weights:
                raise InputError(
                    f"{source.name} is also the recipe's auxiliary classifier, whose term would undo the "
                    "attack. Name another with --param auxiliary=MODEL."
                )

    def originals(self, photos: PhotoSource, seed: int) -> PhotoSource:
        """A sample of each photo's class, kept on disk so that every pass and worker sees equal pixels."""

        def sample(photo: Photo) -> Photo:
            name = SAMPLE_PREFIX + photo.id
            own_seed, generator = photo_seed(seed, name), self.generator
            key = text_digest(
                generator.network.weights, generator.size, self.config.precision, photo.label, own_seed
            )
            path = self.cache / "samples" / f"{key}.png"
            with FileLock(self.cache / "locks" / f"sample-{key}"):
                if not path.is_file():
                    label = torch.tensor([photo.label], device=self.auxiliary.device)
                    write_atomically(path, encode_png(*to_pixels(self.unattacked(label, [own_seed]))))
            return Photo(name, photo.label, file=path)

        return PhotoSource(photos.name, ADVICE, len(photos), lambda: map(sample, photos))

    def slow_seconds(self, sources: Sources, image: Tensor) -> float:
        return extrapolated_seconds(self, sources, image)

    @torch.no_grad()
    def unattacked(self, labels: Tensor, seeds: Sequence[int]) -> Tensor:
        return self.generator.sample(self.generator.noise(seeded_rngs(seeds)), labels)

    def __call__(self, sources: Sources, images: Tensor, labels: Tensor, seeds: Sequence[int]) -> Tensor:
        """`images` are the `unattacked` samples, whose noise the seeds give again."""
        config, rngs = self.config, seeded_rngs(seeds)
        start = self.generator.noise(rngs)
        targets = losses.random_wrong_classes(labels, len(self.auxiliary.classes), rngs)

        def loss(z: Tensor) -> Tensor:
            samples = self.generator.sample(z, labels)
            return (
                mean_loss(
                    sources, samples, lambda source, x: losses.cross_entropy(source(x)[:, None], targets)
                )
                + config.stay * ((z - start).square() - config.radius**2).relu().mean(1)
                + config.keep_class * losses.cross_entropy(self.auxiliary(samples)[:, None], labels[:, None])
            )

        return self.generator.sample(descend(loss, start, config.steps, plain_step(config.rate)), labels)
