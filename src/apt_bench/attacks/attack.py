"""What every attack is: a config that builds it, and a call from photos to their edits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import BeforeValidator, JsonValue
from torch import Tensor

from apt_bench.benchmark.manifest import Budget, Kind, Network
from apt_bench.generators.loading import GeneratorLoader
from apt_bench.metrics.distance import Distance, Gap
from apt_bench.models.classifier import DTYPES, Classifier
from apt_bench.photos.classes import Classes
from apt_bench.photos.pixels import SIZE
from apt_bench.photos.source import PhotoOptions, PhotoSource
from apt_bench.runtime.device import fast_precision
from apt_bench.runtime.files import public_name, seed_for
from apt_bench.runtime.records import Precision, Record

Sources = Sequence[Classifier]
"""The classifiers to fool. They have the same classes, and each has its own preprocessing."""
FILE_KEYS = ("generator", "discriminator", "tail")


def _fraction(value: object) -> object:
    try:
        return float(Fraction(value.replace(" ", ""))) if isinstance(value, str) else value
    except ValueError, ArithmeticError:
        raise ValueError(f"{value!r} is not a number or a fraction such as 4/255") from None


Number = Annotated[float, BeforeValidator(_fraction)]


class Config(Record):
    """The keys of a recipe. Those of `my-attack` are `MyAttackConfig`, in `attacks/my_attack.py`."""

    method: str
    precision: Literal["auto", "fp32", "bf16"]
    kind: ClassVar[Kind] = "edits"

    @abstractmethod
    def build(self, context: Context) -> Attack[Any]:
        """Loads whatever networks the attack needs."""

    def precision_on(self, device: torch.device) -> Precision:
        return fast_precision(device) if self.precision == "auto" else self.precision

    def without_photos(self, classes: Classes, options: PhotoOptions) -> PhotoSource | None:
        """What to work on when the user names no photos. None is the bundled ones."""
        return None


@dataclass(frozen=True, eq=False)
class Attack[ConfigT: Config](ABC):
    """It never judges its own success: the run does, on the stored pixels."""

    config: ConfigT
    name: str = field(default="", kw_only=True)
    networks: dict[str, Network] = field(default_factory=dict, kw_only=True)
    """The pretrained networks that it uses, by role."""
    cpu_batch: ClassVar[int] = 1
    """How many photos fill a CPU: one where a generator runs, several where only the classifier does."""

    @abstractmethod
    def __call__(self, sources: Sources, images: Tensor, labels: Tensor, seeds: Sequence[int]) -> Tensor:
        """B x 3 x side x side in [0, 1] to the same. An image is NaN where the computation broke down."""

    @property
    def settings(self) -> dict[str, JsonValue]:
        """A set may be published, so it records a local file by its name rather than by its path."""
        values = self.config.model_dump(mode="json")
        return values | {key: public_name(values[key]) for key in FILE_KEYS if key in values}

    @property
    def budget(self) -> Budget:
        return Budget()

    @property
    def minimal(self) -> bool:
        """Whether its edits stop just past the boundary, and so test no other model."""
        return False

    def check(self, sources: Sources) -> None:  # noqa: B027 (most attacks work on any)
        """Raises `InputError` for classifiers that this attack cannot work on."""

    def originals(self, photos: PhotoSource, seed: int) -> PhotoSource:
        """What is stored beside the edits."""
        return photos

    def slow_seconds(self, sources: Sources, image: Tensor) -> float:
        """An upper estimate for one photo. It is 0 where the progress bar will soon have a better one."""
        return 0


@dataclass(frozen=True)
class Context:
    """What an attack is built for."""

    classes: Classes
    size: int
    device: torch.device
    precision: Precision
    distance: Distance
    generators: GeneratorLoader
    cache: Path

    def build(self, name: str, config: Config) -> Attack[Config]:
        attack = config.model_copy(update={"precision": self.precision}).build(self)
        return replace(attack, name=name, networks=attack.networks | {"lpips": self.distance.network})


def build_attack(
    name: str,
    config: Config,
    classes: Classes,
    distance: Distance,
    device: torch.device,
    cache: Path,
    size: int = SIZE,
) -> Attack[Config]:
    precision = config.precision_on(device)
    distance = distance.on(device, DTYPES[precision])
    generators = GeneratorLoader(classes, size, device, DTYPES[precision], distance)
    return Context(classes, size, device, precision, distance, generators, cache).build(name, config)


def photo_seed(seed: int, photo_id: str) -> int:
    """Order, resuming and the number of workers change no draw."""
    return seed_for(seed, photo_id)


def budget_used(budget: Budget, gap: Gap) -> Tensor:
    """For each image; above 1 is over budget."""
    whole, local = budget.distance or torch.inf, budget.local_distance or torch.inf
    return torch.maximum(gap.distance / whole, gap.windows.amax(1) / local)


def mean_loss(sources: Sources, images: Tensor, loss: Callable[[Classifier, Tensor], Tensor]) -> Tensor:
    """The mean of `loss(source, images)`, in which each source pulls on an image equally hard."""
    copies = shared(images, len(sources))
    return torch.stack([loss(source, copy) for source, copy in zip(sources, copies, strict=True)]).mean(0)


def shared(images: Tensor, count: int) -> tuple[Tensor, ...]:
    """A copy for each source. Going back, their gradients get one length, or the steepest would decide."""
    copies: tuple[Tensor, ...] = (images,) if count == 1 else _EqualPull.apply(images, count).unbind()
    return copies


class _EqualPull(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, count: int) -> Tensor:
        return images.expand(count, *images.shape).clone()

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor, None]:
        lengths = torch.linalg.vector_norm(gradients, dim=(2, 3, 4), keepdim=True)
        units = gradients / lengths.clamp(min=torch.finfo(lengths.dtype).tiny)
        return units.sum(0) * lengths.mean(0), None
