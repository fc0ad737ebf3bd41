"""Load the three networks of an official StyleGAN-XL snapshot.

Every size is checked against its neighbours, so that a network which loads also runs, in bounded memory. The
discriminator is laid out on the meta device and then filled, so a declared size allocates nothing.
"""

import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor, nn

from apt_bench.generators.stylegan.activation import LEAKY_SLOPE, FilteredActivation, Sampling
from apt_bench.generators.stylegan.discriminator import (
    TAP_STRIDES,
    Branch,
    DeitTaps,
    Discriminator,
    EfficientNetTaps,
    MiniDiscriminator,
    Projection,
)
from apt_bench.generators.stylegan.generator import (
    ClassEmbedding,
    Dense,
    FourierInput,
    Mapping,
    Synthesis,
    SynthesisLayer,
)
from apt_bench.generators.stylegan.records import Record
from apt_bench.generators.stylegan.sources import locate, read_pickle_bytes
from apt_bench.generators.stylegan.unpickler import FormatError
from apt_bench.runtime.errors import EnvironmentFailure, InputError

# One 16-channel map at 1024 px. A larger feature map needs a file with at least a byte for each element.
_ALWAYS_ALLOWED_FEATURES = 2**24
_MAX_WIDTH = 8192
_MAX_LAYERS = 64
_MIN_SIZE = 8
_MAX_RESOLUTION = 2048
_MAX_MARGIN = 64  # Feature maps extend beyond the image, by 20 samples in the published networks.
_MAX_TAPS_PER_PHASE = 8  # The published filters have 6.
_LAYER_NAME = re.compile(r"L\d{1,3}_\d{1,4}_\d{1,4}")

EFFICIENTNET = "tf_efficientnet_lite0"
DEIT = "deit_base_distilled_patch16_224"

_KEY_SUFFIX = re.compile(r"_\d$")
_PRETRAINING_SIZE = 224
_MAX_CHANNELS = 1024
_HEAD_KERNEL = 4


@dataclass(frozen=True)
class Checkpoint:
    """Frozen fp32 networks in evaluation mode on the CPU, and the SHA-256 of the file they came from."""

    mapping: Mapping
    synthesis: Synthesis
    discriminator: Discriminator
    digest: str


def load_checkpoint(source: str | Path) -> Checkpoint:
    """Read a `.pkl` or `.pkl.gz` snapshot from a path, a URL or a short name such as `imagenet256`.

    Nothing in the file is executed. Raises `InputError` for a missing, damaged or foreign file, and
    `EnvironmentFailure` when the network, the disk or the memory fails.
    """
    path = locate(source)
    try:
        return _read(path)
    except FormatError as error:
        raise InputError(
            f"Cannot load {path} as a StyleGAN-XL checkpoint: {error}. If it is a broken download, delete "
            "it and try again; otherwise give a class-conditional StyleGAN-XL snapshot, such as imagenet256."
        ) from None
    except PermissionError as error:
        raise InputError(f"Cannot open {path}: permission denied. Make the file readable.") from error
    except OSError as error:
        raise EnvironmentFailure(f"Could not read {path} ({error}). Check the disk.") from error
    except MemoryError as error:
        raise EnvironmentFailure(
            f"Ran out of memory while loading {path}. Free about twice the size of the file."
        ) from error


def _read(path: Path) -> Checkpoint:
    content, digest = read_pickle_bytes(path)
    snapshot = Record.parse(content)
    generator = snapshot.child("G_ema")
    mapping = read_mapping(generator)
    synthesis = read_synthesis(generator, max_features=max(_ALWAYS_ALLOWED_FEATURES, len(content)))
    discriminator = read_discriminator(snapshot.child("D"), synthesis.resolution, mapping.num_classes)
    for network in (mapping, synthesis, discriminator):
        network.requires_grad_(False).eval()
    return Checkpoint(mapping, synthesis, discriminator, digest)


def read_dense(record: Record, in_features: int, out_features: int | None) -> Dense:
    """A dense layer of the given sizes; None accepts any width."""
    activation = record.text("activation")
    if activation not in ("linear", "lrelu"):
        raise record.invalid("activation", "is neither linear nor lrelu")
    weight = record.tensor("weight", out_features, in_features)
    bias = record.tensor("bias", len(weight))
    gains = record.positive("weight_gain"), record.positive("bias_gain")
    return Dense(weight, bias, *gains, activate=activation == "lrelu")


def read_class_embedding(record: Record, num_classes: int | None, width: int | None) -> ClassEmbedding:
    """The `embed` and `embed_proj` of a mapping network or a mini-discriminator."""
    if not record.has("embed"):
        raise record.invalid("embed", "is missing, as in an unconditional model")
    table = record.tensor("embed.weight", num_classes, None)
    return ClassEmbedding(table, read_dense(record.child("embed_proj"), table.shape[1], width))


def read_mapping(generator: Record) -> Mapping:
    """The mapping network."""
    z_dim, w_dim = generator.integer("z_dim", 1, _MAX_WIDTH), generator.integer("w_dim", 1, _MAX_WIDTH)
    record = generator.child("mapping")
    embedding = read_class_embedding(record, None, None)
    width = z_dim + embedding.projection.out_features
    layers = []
    for index in range(record.integer("num_layers", 1, _MAX_LAYERS)):
        layers.append(read_dense(record.child(f"fc{index}"), width, w_dim))
        width = w_dim
    return Mapping(z_dim, embedding, layers, record.tensor("w_avg", len(embedding.table), w_dim))


def read_synthesis(generator: Record, max_features: int) -> Synthesis:
    """The synthesis network, none of whose feature maps may have more than `max_features` elements."""
    w_dim = generator.integer("w_dim", 1, _MAX_WIDTH)
    resolution = generator.integer("img_resolution", _MIN_SIZE, _MAX_RESOLUTION)
    record = generator.child("synthesis")

    def check_features(name: str, channels: int, size: tuple[int, int]) -> None:
        if (
            not _MIN_SIZE <= size[0] == size[1] <= resolution + _MAX_MARGIN
            or channels * size[0] ** 2 > max_features
        ):
            raise record.invalid(
                name, f"has an implausible feature map of {channels} x {size[0]} x {size[1]}"
            )

    fourier_input = _read_input(record.child("input"), w_dim)
    channels, size = len(fourier_input.weight), (fourier_input.size, fourier_input.size)
    check_features("input", channels, size)
    layers = {}
    for name in _layer_names(record):
        layer = layers[name] = _read_layer(record.child(name), w_dim, channels, size[0])
        channels, _, kernel, _ = layer.weight.shape
        size = (size[0] + kernel - 1, size[1] + kernel - 1)
        check_features(name, channels, size)
        _, size = layer.activation.sizes(size)
        check_features(name, channels, size)
    if (channels, size[0]) != (3, resolution) or not layer.activation.linear or resolution.bit_count() != 1:
        raise generator.invalid("img_resolution", "is not a power of two that the layers render in RGB")
    return Synthesis(fourier_input, layers, record.positive("output_scale"), resolution)


def _layer_names(record: Record) -> list[str]:
    names = record.get("layer_names")
    if (
        isinstance(names, list | tuple)
        and 0 < len(names) <= _MAX_LAYERS
        and all(isinstance(name, str) and _LAYER_NAME.fullmatch(name) for name in names)
        and len(set(names)) == len(names)
    ):
        return list(names)
    raise record.invalid("layer_names", f"is not a list of up to {_MAX_LAYERS} distinct layer names")


def _read_input(record: Record, w_dim: int) -> FourierInput:
    channels = record.integer("channels", 1, _MAX_WIDTH)
    size, other_size = record.numbers("size", 2)
    if size != other_size or not size.is_integer():
        raise record.invalid("size", "is not that of a square grid")
    sampling_rate, bandwidth = record.positive("sampling_rate"), record.positive("bandwidth")
    if bandwidth >= sampling_rate / 2:
        raise record.invalid("bandwidth", "is not below half the sampling rate")
    return FourierInput(
        read_dense(record.child("affine"), w_dim, 4),
        record.tensor("weight", channels, channels),
        torch.column_stack([record.tensor("freqs", channels, 2), record.tensor("phases", channels)]),
        record.tensor("transform", 3, 3),
        size=int(size),
        sampling_rate=sampling_rate,
        bandwidth=bandwidth,
    )


def _read_layer(record: Record, w_dim: int, in_channels: int, in_size: int) -> SynthesisLayer:
    kernel = record.integer("conv_kernel", 1, 7)
    weight = record.tensor("weight", None, in_channels, kernel, kernel)
    magnitude = record.tensor("magnitude_ema").item()
    if magnitude <= 0:
        raise record.invalid("magnitude_ema", "is not positive")
    up, down = record.integer("up_factor", 1, 16), record.integer("down_factor", 1, 2)
    padding = record.numbers("padding", 4)
    if not all(amount.is_integer() and abs(amount) <= up * in_size / 2 for amount in padding):
        raise record.invalid("padding", "is not four whole numbers within half the feature map")
    left, right, top, bottom = map(int, padding)
    activation = FilteredActivation(
        Sampling(up, down, (left, right, top, bottom)),
        _read_filter(record, "up_filter", up),
        _read_filter(record, "down_filter", down),
        clamp=record.positive("conv_clamp") if record.has("conv_clamp") else None,
        linear=record.flag("is_torgb"),
    )
    affine = read_dense(record.child("affine"), w_dim, in_channels)
    return SynthesisLayer(affine, weight, record.tensor("bias", len(weight)), magnitude, activation)


def _read_filter(record: Record, name: str, factor: int) -> Tensor:
    if not record.has(name):
        return torch.ones(1, 1)
    shape = record.shape(name)
    if len(shape) not in (1, 2) or shape[0] != shape[-1] or shape[0] > _MAX_TAPS_PER_PHASE * factor:
        raise record.invalid(name, f"has shape {list(shape)}, which is not that of a resampling filter")
    return record.tensor(name, *shape)


def read_discriminator(record: Record, resolution: int, num_classes: int) -> Discriminator:
    """The discriminator that was trained against a generator of this resolution and number of classes."""
    networks = record.child("feature_networks")
    trained_size = _PRETRAINING_SIZE if record.flag("interp224") else max(resolution, _PRETRAINING_SIZE)
    names = {
        key: _KEY_SUFFIX.sub("", networks.child(key).text("backbone")) for key in networks.child_names()[:3]
    }
    if sorted(names.values()) not in ([DEIT], [EFFICIENTNET], [DEIT, EFFICIENTNET]):
        raise record.invalid("feature_networks", f"has backbones other than {EFFICIENTNET} and {DEIT}")
    # Early versions left EfficientNet's input as it was, and exchanged the mean and deviation for DeiT's.
    early = any(
        name == EFFICIENTNET and not networks.child(key).has("normstats") for key, name in names.items()
    )
    branches = {}
    for key, name in names.items():
        network = networks.child(key)
        size = _PRETRAINING_SIZE if name == DEIT and not _KEY_SUFFIX.search(key) else trained_size
        backbone = _read_backbone(network.child("pretrained"), name)
        projection, feature_shapes = _read_projection(network, list(backbone.channels), size)
        mini_discs = record.child("discriminators").child(key).child("mini_discs")
        heads = [
            _read_head(mini_discs.child(str(index)), *shape, num_classes)
            for index, shape in enumerate(feature_shapes[: max(len(mini_discs.child_names()), 1)])
        ]
        branches[name] = Branch(backbone, projection, heads, _read_normalisation(network, early), size)
    return Discriminator(branches)


def _read_normalisation(network: Record, exchanged: bool) -> tuple[Tensor, Tensor]:
    """The scale and shift [3] that take images in [-1, 1] to the backbone's input."""
    if not network.has("normstats"):
        return torch.ones(3), torch.zeros(3)
    mean, std = (torch.tensor(network.numbers(f"normstats.{name}", 3)) for name in ("mean", "std"))
    if exchanged:
        mean, std = std, mean
    if (std <= 0).any():
        raise network.invalid("normstats", "is not positive")
    return 0.5 / std, (0.5 - mean) / std


def _read_backbone(record: Record, name: str) -> EfficientNetTaps | DeitTaps:
    backbone: EfficientNetTaps | DeitTaps
    if name == EFFICIENTNET:
        with torch.device("meta"):
            backbone = EfficientNetTaps()
    else:
        width = _out_channels(record, "model.patch_embed.proj.weight")
        heads = record.integer("model.blocks.0.attn.num_heads", 1, 64)
        if width % heads:
            raise record.invalid("model.blocks.0.attn.num_heads", f"does not divide the width {width}")
        channels = [_out_channels(record, f"layer{index + 1}.3.weight") for index in range(len(TAP_STRIDES))]
        with torch.device("meta"):
            backbone = DeitTaps(width, heads, channels)
    return _fill(backbone, record)


def _read_projection(
    network: Record, tap_channels: list[int], size: int
) -> tuple[Projection, list[tuple[int, int]]]:
    """The projection, and the channels and size of each feature map that it returns."""
    record = network.child("scratch")
    mixers = [
        _read_pointwise(record.child(f"layer{index}_ccm"), channels)
        for index, channels in enumerate(tap_channels)
    ]
    scale_mixers = []
    if record.has("layer0_csm"):
        scale_mixers = [
            _read_pointwise(record.child(f"layer{index}_csm.out_conv"), mixer.out_channels)
            for index, mixer in enumerate(mixers)
        ]
        if any(coarser.out_channels != finer.in_channels for finer, coarser in pairwise(scale_mixers)):
            raise network.invalid("scratch", "mixes scales whose channels differ")
        size *= 2
    shapes = [
        (mixer.out_channels, size // stride)
        for mixer, stride in zip(scale_mixers or mixers, TAP_STRIDES, strict=True)
    ]
    return Projection(mixers, scale_mixers), shapes


def _read_pointwise(record: Record, in_channels: int) -> nn.Conv2d:
    return _fill(nn.Conv2d(in_channels, _out_channels(record, "weight"), 1, device="meta"), record)


def _read_head(record: Record, channels: int, size: int, num_classes: int) -> MiniDiscriminator:
    depth = len(record.child("main").child_names())
    if size >> depth < _HEAD_KERNEL:
        raise record.invalid("main", f"has too many blocks for a feature map of size {size}")
    layers: list[nn.Module] = []
    for index in range(depth):
        block = record.child(f"main.{index}.main")
        if len(block.child_names()) != 3:
            raise record.invalid(f"main.{index}", "is not a convolution, a batch norm and an activation")
        convolution = _read_spectral(block.child("0"), channels, halves=True)
        channels = convolution.out_channels
        norm = _fill(nn.BatchNorm2d(channels, device="meta"), block.child("1"))
        layers += [convolution, norm, nn.LeakyReLU(LEAKY_SLOPE)]
    last = _read_spectral(record.child("cls"), channels, halves=False)
    return MiniDiscriminator([*layers, last], read_class_embedding(record, num_classes, last.out_channels))


def _read_spectral(record: Record, in_channels: int, halves: bool) -> nn.Conv2d:
    """A spectrally normalised convolution. It is frozen, so the norm is divided out once."""
    channels = _out_channels(record, "weight_orig")
    weight = record.tensor("weight_orig", channels, in_channels, _HEAD_KERNEL, _HEAD_KERNEL)
    matrix = weight.flatten(1)
    weight = weight / (
        record.tensor("weight_u", channels) @ matrix @ record.tensor("weight_v", matrix.shape[1])
    )
    if not weight.isfinite().all():
        raise record.invalid("weight_orig", "has a spectral norm of zero")
    stride, padding = (2, 1) if halves else (1, 0)
    convolution = nn.Conv2d(in_channels, channels, _HEAD_KERNEL, stride, padding, bias=False, device="meta")
    convolution.weight = nn.Parameter(weight)
    if record.has("bias"):
        convolution.bias = nn.Parameter(record.tensor("bias", channels))
    return convolution


def _out_channels(record: Record, name: str) -> int:
    shape = record.shape(name)
    if len(shape) != 4 or shape[0] > _MAX_CHANNELS:
        raise record.invalid(name, f"is not a convolution with up to {_MAX_CHANNELS} channels")
    return shape[0]


def _fill[Module: nn.Module](module: Module, record: Record) -> Module:
    state = {
        name: record.tensor(name, *slot.shape).to(slot.dtype) for name, slot in module.state_dict().items()
    }
    module.load_state_dict(state, assign=True)
    return module
