"""`transformers:REPO[@REVISION]` and `transformers:FOLDER`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModel,
    AutoModelForImageClassification,
    AutoTokenizer,
)
from transformers.utils import find_adapter_config_file, is_peft_available

from apt_bench.models.building import (
    Declared,
    Loaded,
    cached_file,
    failures_explained,
    short_name,
    without_transformers_bars,
)
from apt_bench.models.checkpoints import read_checkpoint
from apt_bench.models.class_lists import output_classes
from apt_bench.models.classifier import Origin, state_tensors, weights_digest
from apt_bench.models.clip import PROMPTS_PER_BATCH, ZeroShot, prompted_classes
from apt_bench.models.preprocessing import Steps, square_side
from apt_bench.photos.pixels import SIZE
from apt_bench.runtime.device import computing_in, default_device
from apt_bench.runtime.errors import InputError, some_of

_ZERO_SHOT = ("clip", "siglip", "metaclip_2", "chinese_clip")
"""The model types with an image encoder, an optional projection and a `logit_scale`."""


class Logits(nn.Module):
    def __init__(self, model: nn.Module, bgr: bool) -> None:
        super().__init__()
        self.model, self.bgr = model, bgr

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(
            pixel_values=images.flip(1) if self.bgr else images, return_dict=True
        ).logits
        return logits


@dataclass(frozen=True)
class Transform:
    """The model's image processor, with RGB output even where the model takes BGR."""

    processor: Any

    @property
    def bgr(self) -> bool:
        return bool(getattr(self.processor, "do_flip_channel_order", False))

    def __call__(self, image: Image.Image) -> Tensor:
        prepared: Tensor = self.processor(image, return_tensors="pt")["pixel_values"][0].float()
        return prepared.flip(0) if self.bgr else prepared


class ImageTower(nn.Module):
    """The image half of a CLIP-style model, so that copies of a classifier leave out the text half."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder = model.vision_model
        self.projection = getattr(model, "visual_projection", nn.Identity())

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self.projection(self.encoder(pixel_values=images, return_dict=True).pooler_output)
        return features


@dataclass(frozen=True, eq=False)
class TextTower:
    """Prompts and padding are those of transformers' zero-shot pipeline."""

    model: Any
    tokenizer: Any
    name: str
    weights: str
    templates: Sequence[str] = ("This is a photo of {}.",)

    @torch.no_grad()
    def embed_prompts(self, prompts: list[str]) -> Tensor:
        config, device, batches = self.model.config, self.model.device, []
        padding = "longest"
        if config.model_type == "siglip":  # it pools the last position, and learned from lower-case text
            padding, prompts = "max_length", [prompt.lower() for prompt in prompts]
        for start in range(0, len(prompts), PROMPTS_PER_BATCH):
            tokens = self.tokenizer(
                prompts[start : start + PROMPTS_PER_BATCH],
                padding=padding,
                truncation=True,
                max_length=config.text_config.max_position_embeddings,
                return_tensors="pt",
            )
            with computing_in(torch.float32, device):
                output = self.model.get_text_features(**tokens.to(device))
            batches.append(output.pooler_output)
        return F.normalize(torch.cat(batches), dim=-1).cpu()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # frozen


def load(target: str, declared: Declared) -> Loaded:
    name, location, options = _locate(target)
    local = Path(location).is_dir()
    with failures_explained(f"load {name}"), without_transformers_bars():
        config = AutoConfig.from_pretrained(location, **options)
        architectures = config.architectures or []
        has_head = not architectures or any("ImageClassification" in kind for kind in architectures)
        if has_head:
            labels = tuple(str(config.id2label[index]) for index in range(config.num_labels))
            output_classes(name, len(labels), declared.classes, labels)
        elif config.model_type in _ZERO_SHOT:
            labels = prompted_classes(name, declared)
        else:
            raise InputError(f"{name} is a {architectures[0]}, which has no image classification head.")
        # Training code often saves the model alone; then the preprocessing has to be declared.
        has_processor = (
            not local or config.model_type == "timm_wrapper" or any(Path(location).glob("*processor*"))
        )
        transform = (
            Transform(AutoImageProcessor.from_pretrained(location, **options)) if has_processor else None
        )
        steps = _measure(name, transform) if transform else Steps()
        kind = AutoModelForImageClassification if has_head else AutoModel
        model, missing = _pretrained(kind, name, location, options)
    if declared.checkpoint:
        read_checkpoint(declared.checkpoint).load_into(model, name)
        name, local = f"{name}@{declared.checkpoint.name}", True
    elif missing:
        raise InputError(f"{name} has no weights for {some_of(missing, 3)}. Use a fine-tuned classifier.")
    bgr = bool(transform and transform.bgr)
    if bgr and declared.steps.channels:
        raise InputError(f"The image processor of {name} already turns RGB into BGR. Drop channels=.")
    if transform and getattr(transform.processor, "do_resize", None) is False:
        # It would pass on whatever size a set has, so the model's own size has to be enforced here.
        side = getattr(config, "image_size", None)
        if isinstance(side, int) and not getattr(transform.processor, "do_center_crop", False):
            steps = Steps(size=side, resize=side).over(steps)
        transform = None
    if has_head:
        return Loaded(
            Logits(model, bgr), name, steps, labels, transform, local=local, origin=Origin("transformers")
        )
    with failures_explained(f"load the tokenizer of {name}"):
        tokenizer = AutoTokenizer.from_pretrained(location, **options)
    model.eval().requires_grad_(False).to(default_device())
    text = TextTower(model, tokenizer, name, weights_digest(state_tensors(model)))
    network = ZeroShot(text, ImageTower(model), labels)
    return Loaded(
        network, name, steps, labels, transform, text.weights, model, local, origin=Origin("zero-shot")
    )


def _pretrained(kind: Any, name: str, location: str, options: dict[str, Any]) -> tuple[Any, list[str]]:
    """The model with any adapter merged in, and the weights that its files lack."""
    where = {key: value for key, value in options.items() if key != "trust_remote_code"}
    adapter = find_adapter_config_file(location, **where)
    # Without peft, transformers passes over an adapter in silence.
    if adapter and not is_peft_available():
        raise InputError(
            f"{name} has an adapter (adapter_config.json), such as LoRA, which needs peft. "
            "Run: pip install peft"
        )
    model, report = kind.from_pretrained(
        location, dtype=torch.float32, weights_only=True, output_loading_info=True, **options
    )
    if adapter:
        # Adapter weights without a place mean that a part of the training would be left out.
        if spare := sorted(report["unexpected_keys"]):
            raise InputError(
                f"transformers cannot load all of the adapter of {name} ({some_of(spare, 3)}). "
                "Save the model after peft's merge_and_unload, in a folder of its own."
            )
        _merge_adapter(model)
    return model, sorted(key for key in report["missing_keys"] if "num_batches_tracked" not in key)


def _merge_adapter(model: Any) -> None:
    """Leaves a plain model, whose digest covers the adapter's settings and which `finetune` can save."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    for path, layer in reversed(list(model.named_modules())):
        if isinstance(layer, BaseTunerLayer):
            layer.merge()
            model.set_submodule(path, layer.get_base_layer())
        elif isinstance(layer, ModulesToSaveWrapper):
            model.set_submodule(path, layer.modules_to_save["default"])
    model._hf_peft_config_loaded = False


def steps_of(target: str) -> Steps:
    name, location, options = _locate(target)
    with failures_explained(f"load the image processor of {name}"):
        return _measure(name, Transform(AutoImageProcessor.from_pretrained(location, **options)))


def _locate(target: str) -> tuple[str, str, dict[str, Any]]:
    """The name, and the first and the keyword arguments of `from_pretrained`."""
    if target and (folder := Path(target).expanduser()).is_dir():
        if not (folder / "config.json").is_file():
            merge = ", after peft's merge_and_unload" if (folder / "adapter_config.json").exists() else ""
            raise InputError(f"{target} has no config.json. Name a folder written by save_pretrained{merge}.")
        return f"transformers:{short_name(folder)}", str(folder), {"trust_remote_code": False}
    if not target or target.startswith(("/", ".", "~")) or target.count("/") > 1:
        raise InputError(f"transformers:{target} names neither a folder nor a repository (OWNER/NAME).")
    repository, _, revision = target.partition("@")
    options = {"trust_remote_code": False, "revision": revision or "main"}
    files = ("config.json", "preprocessor_config.json", "model.safetensors")
    with failures_explained(f"load transformers:{target}"):
        cached = all(cached_file(repository, file, revision or None) for file in files)
    return f"transformers:{target}", repository, options | {"local_files_only": cached}


def _measure(name: str, transform: Transform) -> Steps:
    """Reads the steps off the processor's output, since each kind gives its settings another meaning."""
    black, white = (transform(Image.new("RGB", (SIZE, SIZE), colour)) for colour in ("black", "white"))
    size = square_side(name, *black.shape[1:])
    low, high = (prepared[:, size // 2, size // 2].double() for prepared in (black, white))
    std = 1 / (high - low)
    # A ramp of one grey level a pixel gets flatter in proportion to the resizing.
    ramp = transform(Image.linear_gradient("L").convert("RGB"))[0, :, size // 2]
    levels = (255 * (ramp - low[0]) * std[0]).numpy()
    inner = np.arange(size // 8, size - size // 8)
    slope = np.polyfit(inner, levels[inner], 1)[0]
    values = {
        "size": size,
        "resize": round(SIZE / slope),
        "interpolation": _interpolation(transform.processor),
        "mean": [abs(round(value, 5)) for value in (-low * std).tolist()],
        "std": [round(value, 5) for value in std.tolist()],
    }
    return Steps.checked(name, values)


def _interpolation(processor: Any) -> str:
    if hasattr(processor, "data_config"):  # a wrapped timm model
        return str(processor.data_config["interpolation"])
    resample = processor.resample
    name = (Image.Resampling(resample) if isinstance(resample, int) else resample).name
    return str(name).lower().removesuffix("_exact")
