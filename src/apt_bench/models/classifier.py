"""A classifier with its preprocessing, as the attack and the scorer both see it."""

import copy
import hashlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torchvision.transforms import functional as TF

from apt_bench.models.identity import SKETCHED_WEIGHTS, ModelIdentity, ModelSpec, sketch_of
from apt_bench.models.seen import SeenPhotos
from apt_bench.photos.classes import Classes
from apt_bench.photos.pixels import Pixels
from apt_bench.runtime.device import computing_in, default_device
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.files import text_digest
from apt_bench.runtime.read_ahead import in_threads
from apt_bench.runtime.records import Precision

Library = Literal["timm", "transformers", "torchvision", "factory", "module", "zero-shot", "onnx"]


@dataclass(frozen=True)
class Origin:
    library: Library = "module"
    target: str = ""
    """torchvision's `NAME.WEIGHTS`, or a factory's `/path/file.py:function`."""
    outputs: Classes = ()
    """The network's own, before any is dropped or moved."""
    bgr: bool = False
    """Whether `--preprocess` said that the network takes blue first."""


DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


@dataclass(frozen=True, eq=False)
class Classifier:
    """`network` maps a normalised B x 3 x size x size batch to logits, one per class in order."""

    network: nn.Module
    identity: ModelIdentity
    classes: Classes
    transform: Callable[[Image.Image], Tensor] | None = None
    """The model's own evaluation transform, where it is not torchvision's resize and crop on PIL images."""
    differentiable: bool = True
    precision: Precision = "fp32"
    device: torch.device = field(default_factory=default_device)
    origin: Origin = field(default_factory=Origin)
    trained_on: SeenPhotos = field(default_factory=SeenPhotos)
    """Empty unless `finetune` made the weights."""
    class_folder: Path | None = None
    """The folder whose subfolders were given as its classes."""
    user_code: bool = False
    """Whether it runs a factory or a module, of whose behaviour the identity may miss a part."""
    spec: ModelSpec | None = None
    """How to load it again. None for a module that was passed in Python."""
    gradient_tested: bool = False
    """Whether its gradient has passed the tests for masking, which then need not run again."""

    def __post_init__(self) -> None:
        self.network.eval().requires_grad_(False).to(self.device)

    @property
    def name(self) -> str:
        return self.identity.name

    def prepare(self, pixels: Pixels) -> Tensor:
        """The evaluation transform: a stored image to 3 x size x size. Safe to call from threads."""
        if self.transform:
            return self.transform(Image.fromarray(pixels))
        steps, image = self.identity.preprocessing, Image.fromarray(self.resize(pixels))
        prepared: Tensor = TF.normalize(
            TF.to_tensor(TF.center_crop(image, steps.size)), steps.mean, steps.std
        )
        return prepared

    def resize(self, pixels: Pixels) -> Pixels:
        """The first step of `prepare`. An image that already has the size keeps its pixels."""
        steps = self.identity.preprocessing
        resampling = Image.Resampling[steps.interpolation.upper()]
        return np.asarray(Image.fromarray(pixels).resize((steps.resize, steps.resize), resampling))

    def logits(self, prepared: Tensor) -> Tensor:
        """B x classes in fp32, on the device."""
        with computing_in(DTYPES[self.precision], self.device):
            logits: Tensor = self.network(prepared.to(self.device, memory_format=torch.channels_last))
        return logits.float()

    @torch.no_grad()
    def score(self, prepared: Tensor) -> Tensor:
        """Logits on the CPU, checked: the path behind every status and every result."""
        logits = self.logits(prepared).cpu()
        # A log-probability may be -inf, but the largest of a row is finite.
        if not logits.amax(1).isfinite().all():
            raise InputError(f"{self.name} returned NaN or infinite outputs in {self.precision}.")
        return logits

    def predict(self, images: Iterable[Pixels]) -> list[int]:
        return self.score(torch.stack(in_threads(self.prepare, list(images), self.device))).argmax(1).tolist()

    def normalize(self, images: Tensor) -> Tensor:
        mean, std = self._statistics.unbind()
        return (images - mean) / std

    def __call__(self, images: Tensor) -> Tensor:
        """The differentiable twin of `prepare` and `logits`: B x 3 x H x H in [0, 1] to B x classes."""
        return self.logits(self.normalize(self.resize_and_crop(images)))

    def resize_and_crop(self, images: Tensor) -> Tensor:
        steps = self.identity.preprocessing
        mode = {"nearest": "nearest-exact", "lanczos": "bicubic"}.get(
            steps.interpolation, steps.interpolation
        )
        resized = images
        if images.shape[-2:] != (steps.resize, steps.resize):
            resized = F.interpolate(images, steps.resize, mode=mode, antialias=mode != "nearest-exact")
        # `clamp` passes no gradient at its bounds, so pure black and white could never be changed.
        clamped = resized.detach().clamp(0, 1)
        cropped: Tensor = TF.center_crop(resized.where(resized == clamped, clamped), steps.size)
        return cropped

    def optimized(self, precision: Precision) -> Self:
        """A faster copy, whose logits differ by the rounding of `precision`."""
        size = self.identity.preprocessing.size
        probe = torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(0)).to(self.device)
        return replace(
            self, network=inference_copy(self.network, probe, DTYPES[precision]), precision=precision
        )

    @cached_property
    def _statistics(self) -> Tensor:
        steps = self.identity.preprocessing
        return torch.tensor([steps.mean, steps.std], device=self.device)[..., None, None]


def copy_network(module: nn.Module) -> nn.Module:
    """An attribute that cannot be copied, such as an ONNX Runtime session, is shared with the original."""
    with suppress(TypeError, RuntimeError):
        return copy.deepcopy(module)
    layers = {id(layer): layer for layer in module.modules()}
    shared: dict[int, Any] = {}
    for layer in layers.values():
        for key in vars(layer).keys() - {"_modules", "_parameters", "_buffers"}:
            try:
                copy.deepcopy(value := vars(layer)[key], dict(layers))
            except TypeError, RuntimeError:
                shared[id(value)] = value
    return copy.deepcopy(module, shared)


def state_tensors(network: nn.Module) -> list[Tensor]:
    """Quantised layers keep their weights packed in tuples."""
    values = [
        part
        for value in network.state_dict().values()
        for part in (value if isinstance(value, tuple) else [value])
    ]
    return [
        value.dequantize() if value.is_quantized else value for value in values if isinstance(value, Tensor)
    ]


def weights_digest(tensors: Iterable[Tensor]) -> str:
    """Ignores names and order, so that the same network saved by two libraries is recognised as one."""
    arrays = (t.detach().float().cpu().contiguous().numpy() for t in tensors if t.is_floating_point())
    return text_digest(*sorted(hashlib.sha256(array.data).hexdigest() for array in arrays))


def weights_sketch(tensors: Iterable[Tensor]) -> str | None:
    return sketch_of(layer.numpy() for layer in layer_samples(tensors))


def layer_samples(tensors: Iterable[Tensor]) -> list[Tensor]:
    """The start of each matrix and kernel. Biases and norms look alike in unrelated networks."""
    layers = (
        t.detach() for t in tensors if t.is_floating_point() and t.squeeze().ndim > 1 and t.numel() >= 32
    )
    return [layer.flatten()[:SKETCHED_WEIGHTS].float().cpu().clone() for layer in layers]


@torch.no_grad()
def inference_copy(network: nn.Module, probe: Tensor, dtype: torch.dtype) -> nn.Module:
    """Batch norms folded, channels last, and weights cast once instead of at every call under autocast."""
    with computing_in(torch.float32, probe.device):
        fast = copy_network(network)
        expected = _fold_batch_norms(fast, probe)
        # Folding is wrong where a convolution's output has a second reader, which only running it shows.
        if not torch.allclose(fast(probe), expected, rtol=1e-3, atol=1e-3):
            fast = copy_network(network)
    for layer in fast.modules():
        if type(layer) is nn.Conv2d:
            layer.to(dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        elif type(layer) is nn.Linear:
            layer.to(dtype)
    return fast


def _fold_batch_norms(network: nn.Module, probe: Tensor) -> Tensor:
    """Folds each batch norm that directly follows a convolution. Returns the output from before."""
    outputs: list[tuple[nn.Conv2d, Tensor]] = []
    pairs: dict[nn.Module, nn.Conv2d] = {}

    def watch(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(layer, nn.Conv2d):
            outputs[:] = [(layer, output)]
        elif outputs and inputs and inputs[0] is outputs[0][1]:
            pairs[layer] = outputs[0][0]

    watched = [layer for layer in network.modules() if type(layer) in (nn.Conv2d, nn.BatchNorm2d)]
    hooks = [layer.register_forward_hook(watch) for layer in watched]
    expected: Tensor = network(probe)
    for hook in hooks:
        hook.remove()
    for name, norm in list(network.named_modules()):
        if isinstance(norm, nn.BatchNorm2d) and norm in pairs:
            conv, mean, variance = pairs[norm], norm.running_mean, norm.running_var
            if mean is not None and variance is not None:
                conv.weight, conv.bias = fuse_conv_bn_weights(
                    conv.weight, conv.bias, mean, variance, norm.eps, norm.weight, norm.bias
                )
                network.set_submodule(name, nn.Identity())
    return expected
