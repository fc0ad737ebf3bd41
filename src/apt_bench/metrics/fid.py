"""FID and KID, by torch-fidelity's formulas, on its Inception or on timm's."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Self

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch_fidelity import (
    KEY_METRIC_FID,
    KEY_METRIC_KID_MEAN,
    KEY_METRIC_KID_STD,
    FeatureExtractorInceptionV3,
    feature_extractor_inceptionv3,
)
from torch_fidelity.interpolate_compat_tensorflow import interpolate_bilinear_2d_like_tensorflow1x
from torch_fidelity.metric_fid import fid_statistics_to_metric
from torch_fidelity.metric_kid import kernel_poly, kid_features_to_metric, mmd2
from torchvision.transforms.functional import normalize

from apt_bench.benchmark.imageset import ImageSet
from apt_bench.metrics.features import batch_size, row_features
from apt_bench.models.classifier import weights_digest
from apt_bench.models.torch_files import load_plain
from apt_bench.photos.pixels import Pixels, pixel_digest
from apt_bench.runtime.device import computing_in, default_device
from apt_bench.runtime.downloads import DownloadError, download, model_file
from apt_bench.runtime.errors import EnvironmentFailure, InputError
from apt_bench.runtime.files import write_atomically

WEIGHTS_URL: str = feature_extractor_inceptionv3.URL_INCEPTION_V3
WEIGHTS_FILE = WEIGHTS_URL.rpartition("/")[2]
EXTRACTOR = "inception-v3-compat"
TIMM_INCEPTION = "timm/inception_v3.tv_in1k"
INPUT_SIDE: int = FeatureExtractorInceptionV3.INPUT_IMAGE_SIZE
RESIZE = f"TensorFlow 1 bilinear resize to {INPUT_SIDE} px"
KID_SUBSETS, LARGEST_KID_SUBSET, KID_SEED = 100, 1000, 2020
"""torch-fidelity's defaults."""
MIN_KID_IMAGES = 4

Group = tuple[str, ...]
"""Images by the digests of their pixels."""


class Moments:
    """Mean and covariance of a stream of features, in memory that does not grow with it."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, features: Tensor) -> None:
        """B x D."""
        features = features.double()
        if not self.count:
            # Sums taken around a point near the mean do not cancel.
            self._origin = features.mean(0)
            self._sum = torch.zeros_like(self._origin)
            self._products = torch.outer(self._sum, self._sum)
        centred = features - self._origin
        self.count += len(features)
        self._sum += centred.sum(0)
        self._products.addmm_(centred.T, centred)

    def statistics(self) -> dict[str, np.ndarray]:
        """As `torch_fidelity.metric_fid.fid_features_to_statistics` gives them."""
        offset = self._sum / self.count
        covariance = (self._products - self.count * torch.outer(offset, offset)) / (self.count - 1)
        return {"mu": (self._origin + offset).cpu().numpy(), "sigma": covariance.cpu().numpy()}


@dataclass(frozen=True)
class Inception:
    network: nn.Module
    description: str
    """Names the extractor, its resize and its weights, each of which moves FID."""

    @classmethod
    def from_file(cls, path: Path) -> Self:
        if not path.is_file():
            raise InputError(f"There is no file {path}. --fid-weights takes a copy of {WEIGHTS_URL}.")
        with path.open("rb") as stream:
            inception = cls._read(stream)
        if inception is None:
            raise InputError(
                f"{path} does not hold the weights of torch-fidelity's Inception as plain tensors. "
                f"Replace it with {WEIGHTS_URL}."
            )
        return inception

    @classmethod
    def published(cls) -> Self:
        """From torch-fidelity's own place in the torch cache, downloaded if need be."""
        if (path := published_file()).is_file():
            return cls.from_file(path)
        failure = EnvironmentFailure(
            f"Could not download {WEIGHTS_FILE}. Run again when connected, or pass a copy as --fid-weights."
        )
        content = io.BytesIO()
        try:
            download(WEIGHTS_URL, content, attempts=1)
        except DownloadError as error:
            raise failure from error
        content.seek(0)
        inception = cls._read(content)
        if inception is None:  # such as a proxy's login page, which must not be kept
            raise failure
        write_atomically(path, content.getvalue())
        return inception

    @classmethod
    def from_timm(cls) -> Self:
        """torchvision's weights, which the Hub has. Its figures are not comparable with standard FID."""
        network = _TimmInception(load_file(model_file(TIMM_INCEPTION, "model.safetensors")))
        digest = weights_digest(network.state_dict().values())
        return cls(network, f"{TIMM_INCEPTION}, 2048 features, {RESIZE}, weights {digest[:16]}")

    @classmethod
    def _read(cls, stream: BinaryIO) -> Self | None:
        layer = FeatureExtractorInceptionV3.get_default_feature_layer_for_metric("fid")
        try:
            # The constructor unpickles without restriction, so it is given only what was safely read.
            tensors = io.BytesIO()
            torch.save(load_plain(stream), tensors)
            tensors.seek(0)
            network = FeatureExtractorInceptionV3(EXTRACTOR, [layer], tensors)
        except MemoryError:
            raise
        except Exception:  # a foreign or cut file fails in many ways, from KeyError to OSError
            return None
        digest = weights_digest(network.state_dict().values())
        return cls(network, f"torch-fidelity {EXTRACTOR}, {layer} features, {RESIZE}, weights {digest[:16]}")

    @torch.no_grad()
    def embed(self, images: Tensor) -> Tensor:
        """Stored images, B x H x W x 3 in uint8, to B x D features."""
        device = default_device()
        with computing_in(torch.float32, device):
            features: Tensor = self.network.to(device)(images.to(device).permute(0, 3, 1, 2))[0]
        return features

    def fid(self, image_set: ImageSet) -> float:
        """Over all rows, of which there must be two. Both sides are the stored 8-bit squares."""
        originals, edits = Moments(), Moments()
        pairs = (features for _, features in row_features(image_set, self.embed, INPUT_SIDE, "FID"))
        while batch := list(islice(pairs, 256)):
            for moments, side in zip((originals, edits), torch.stack(batch).unbind(1), strict=True):
                moments.add(side)
        return frechet_distance(originals, edits)

    def against_other_photos(self, image_set: ImageSet) -> dict[str, float]:
        """FID and KID of the edits, each with the floor of real photos: `fid`, `fid_floor` and so on.

        An edit resembles its own original far more than any two photos do, which leaves no floor to compare
        with. So the photos are halved, and each half's edits, then its originals, face the other's originals.
        """
        by_photo = {
            row.photo_hash: pair.cpu() for row, pair in row_features(image_set, self.embed, INPUT_SIDE, "FID")
        }
        pairs = torch.stack([by_photo[photo] for photo in sorted(by_photo)])  # hashes sort at random
        half = len(pairs) // 2
        (originals_a, edits_a), (originals_b, edits_b) = (pairs[i : i + half].unbind(1) for i in (0, half))
        values = {}
        for name, metric in (
            ("fid", _frechet_of),
            ("kid", lambda a, b: kernel_distance(a, b, paired=False).mean),
        ):
            values[name] = (metric(edits_a, originals_b) + metric(edits_b, originals_a)) / 2
            values[f"{name}_floor"] = metric(originals_a, originals_b)
        return values


class _TimmInception(nn.Module):
    """Takes and gives what torch-fidelity's extractors do, and resizes as they do."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        import timm

        super().__init__()
        self.model: Any = timm.create_model(TIMM_INCEPTION.partition("/")[2], num_classes=0)
        self.model.load_state_dict({key: weights[key] for key in self.model.state_dict()})
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> tuple[Tensor]:
        resized = interpolate_bilinear_2d_like_tensorflow1x(
            images.float(), (INPUT_SIDE, INPUT_SIDE), align_corners=False
        )
        config = self.model.pretrained_cfg
        return (self.model(normalize(resized / 255, config["mean"], config["std"])),)


def published_file() -> Path:
    return Path(torch.hub.get_dir()) / "checkpoints" / WEIGHTS_FILE


def frechet_distance(first: Moments, second: Moments) -> float:
    metric = fid_statistics_to_metric(first.statistics(), second.statistics(), verbose=False)
    # Rounding takes the distance between equal sets just below zero.
    return max(float(metric[KEY_METRIC_FID]), 0.0)


def _frechet_of(first: Tensor, second: Tensor) -> float:
    """Of two N x D features."""
    both = torch.cat([first, second]).double()
    if len(both) < both.shape[1]:
        # The same distance in the space that the features span, without the eigenvalues of 2,048 dimensions.
        both = torch.linalg.qr(both.T, mode="r").R.T
    sides = Moments(), Moments()
    for moments, features in zip(sides, both.split([len(first), len(second)]), strict=True):
        moments.add(features)
    return frechet_distance(*sides)


class Kid(NamedTuple):
    """Over random subsets of half the images, or of 1,000 if that is fewer."""

    mean: float
    sd: float


def kernel_distance(first: Tensor, second: Tensor, paired: bool) -> Kid:
    """Of two N x D features. Where they are `paired`, each row of `second` derives from that of `first`."""
    first, second = first.double(), second.double()
    size = min(LARGEST_KID_SUBSET, len(first) // 2)
    if not paired:
        metric = kid_features_to_metric(
            first, second, kid_subsets=KID_SUBSETS, kid_subset_size=size, rng_seed=KID_SEED, verbose=False
        )
        return Kid(metric[KEY_METRIC_KID_MEAN], metric[KEY_METRIC_KID_STD])
    # The usual estimator compares each photo with its own edit too, which takes it far below zero.
    draws, values = np.random.default_rng(KID_SEED), []
    for _ in range(KID_SUBSETS):
        rows = draws.choice(len(first), size, replace=False)
        x, y = first.numpy()[rows], second.numpy()[rows]
        values.append(mmd2(kernel_poly(x, x), kernel_poly(x, y), kernel_poly(y, y), mmd_est="u-statistic"))
    return Kid(float(np.mean(values)), float(np.std(values)))


class Distributions:
    """Runs Inception once on each distinct image, and compares two groups once."""

    def __init__(self, inception: Inception) -> None:
        self.inception = inception
        self._features: dict[str, Tensor] = {}
        self.fid, self.kid = cache(self._fid), cache(self._kid)

    def group(self, images: Iterable[Pixels]) -> Group:
        digests: list[str] = []
        remaining, size = iter(images), batch_size(default_device(), INPUT_SIDE)
        while batch := [(pixel_digest(image), image) for image in islice(remaining, size)]:
            digests += [digest for digest, _ in batch]
            if new := {digest: image for digest, image in batch if digest not in self._features}:
                features = self.inception.embed(torch.from_numpy(np.stack(list(new.values()))))
                self._features.update(zip(new, features.cpu(), strict=True))
        return tuple(digests)

    def _fid(self, first: Group, second: Group) -> float:
        return _frechet_of(self._stacked(first), self._stacked(second))

    def _kid(self, first: Group, second: Group, paired: bool) -> Kid:
        return kernel_distance(self._stacked(first), self._stacked(second), paired)

    def _stacked(self, group: Group) -> Tensor:
        return torch.stack([self._features[digest] for digest in group])
