"""CLIP: the judge of edits, zero-shot classifiers, and `open-clip:NAME`."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol, Self

import safetensors.torch
import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from torch import Tensor, nn

from apt_bench.models.building import (
    Declared,
    Loaded,
    cached_file,
    failures_explained,
    short_name,
    without_random_init,
)
from apt_bench.models.checkpoints import read_checkpoint
from apt_bench.models.class_lists import output_classes
from apt_bench.models.classifier import Classifier, Origin, weights_digest
from apt_bench.models.identity import ModelIdentity, Preprocessing
from apt_bench.models.preprocessing import Steps, note_assumed, square_side
from apt_bench.photos.classes import Classes, display_names, imagenet_classes
from apt_bench.photos.pixels import Pixels
from apt_bench.runtime.device import computing_in, default_device
from apt_bench.runtime.downloads import user_cache
from apt_bench.runtime.errors import InputError, did_you_mean, some_of
from apt_bench.runtime.files import text_digest, write_atomically

DEFAULT_CLIP = "ViT-B-32-quickgelu/openai"
TEMPLATES = ("a photo of a {}.",)
"""The CLIP paper's default prompt. Its ensemble of 80 would take minutes for ImageNet on a CPU."""
PROMPTS_PER_BATCH = 64


class TextEncoder(Protocol):
    """The text side of a CLIP-style model from any library. `model` has a `logit_scale`."""

    @property
    def model(self) -> Any: ...
    @property
    def name(self) -> str: ...
    @property
    def weights(self) -> str: ...
    @property
    def templates(self) -> Sequence[str]: ...

    def embed_prompts(self, prompts: list[str]) -> Tensor:
        """N x D unit vectors on the CPU."""
        ...


@dataclass(frozen=True, eq=False)
class Clip:
    """An open_clip model, frozen and in eval mode on the default device."""

    model: Any
    tokenizer: Callable[[list[str]], Tensor]
    name: str
    preprocessing: Preprocessing
    templates: Sequence[str] = TEMPLATES

    def __post_init__(self) -> None:
        self.model.eval().requires_grad_(False).to(default_device())

    @cached_property
    def weights(self) -> str:
        """The digest that `open-clip:NAME` has as a classifier."""
        return weights_digest(self.model.state_dict().values())

    def embed_prompts(self, prompts: list[str]) -> Tensor:
        return _encode(self, prompts)

    def embed_images(self, images: Iterable[Pixels]) -> Tensor:
        """One batch of stored images to N x D unit vectors on the CPU, through CLIP's own transform."""
        tower = self.image_tower
        return F.normalize(tower.score(torch.stack([tower.prepare(image) for image in images])), dim=-1)

    @cached_property
    def image_tower(self) -> Classifier:
        """Its "logits" are image features, not yet of unit length."""
        identity = ModelIdentity(name=self.name, weights=self.weights, preprocessing=self.preprocessing)
        return Classifier(self.model.visual, identity, classes=())

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # frozen, so a classifier's faster copy need not duplicate the text tower


def load_clip(name: str = DEFAULT_CLIP, checkpoint: Path | None = None) -> Clip:
    """`ARCHITECTURE/TAG`, `hf-hub:REPO`, `local-dir:FOLDER`, or `ARCHITECTURE` with a checkpoint."""
    import open_clip

    source, _, location = name.partition(":")
    registered = source not in ("hf-hub", "local-dir")
    architecture, tag = _registry_entry(name, needs_weights=not checkpoint) if registered else (name, {})
    with failures_explained(f"load open-clip:{name}"):
        if source == "hf-hub" and not checkpoint:  # `create_model` would hide why a download failed
            open_clip.pretrained.download_pretrained_from_hf(location)
        file = _weights_file(tag) if tag and not checkpoint else None
        with without_random_init():
            model = open_clip.create_model(
                architecture,
                file,
                load_weights=not checkpoint,
                require_pretrained=not checkpoint,
                pretrained_text=False,
                force_preprocess_cfg=tag,
                weights_only=True,
            )
        tokenizer = open_clip.get_tokenizer(architecture)
    if type(model) not in (open_clip.CLIP, open_clip.CustomTextCLIP):
        raise InputError(f"open-clip:{name} is a {type(model).__name__}. Use a CLIP or SigLIP model.")
    name = f"{source}:{short_name(location)}" if source == "local-dir" else name
    if checkpoint:
        read_checkpoint(checkpoint).load_into(model, f"open-clip:{name}")
        name = f"{name}@{checkpoint.name}"
    config = open_clip.get_model_preprocess_cfg(model)
    size = config["size"] if isinstance(config["size"], int) else square_side(name, *config["size"])
    # open_clip's transform reads anything but bilinear as bicubic.
    preprocessing = Preprocessing(
        resize=size,
        size=size,
        interpolation="bilinear" if config["interpolation"] == "bilinear" else "bicubic",
        mean=config["mean"],
        std=config["std"],
    )
    return Clip(model, tokenizer, name, preprocessing)


def _registry_entry(name: str, needs_weights: bool) -> tuple[str, dict[str, Any]]:
    """The architecture, and open_clip's description of the tag (empty without one)."""
    import open_clip

    architecture, _, tag = name.partition("/")
    config, entry = open_clip.get_model_config(architecture), open_clip.get_pretrained_cfg(architecture, tag)
    if config is None or (not entry and (tag or needs_weights)):
        known = ["/".join(pair) for pair in open_clip.list_pretrained()]
        raise InputError(
            f"open_clip has no weights named {name}. The form is ARCHITECTURE/TAG.{did_you_mean(name, known)}"
        )
    if entry and entry.get("quick_gelu", False) != config.get("quick_gelu", False):
        right = (
            f"{architecture}-quickgelu"
            if entry.get("quick_gelu")
            else architecture.removesuffix("-quickgelu")
        )
        raise InputError(
            f"{name} would run with another activation than it was trained with (QuickGELU mismatch). "
            f"Use {right}/{tag}."
        )
    return architecture, entry


def _weights_file(tag: dict[str, Any]) -> str:
    """open_clip asks the Hub about a file even when it is cached."""
    import open_clip

    repository = tag.get("hf_hub", "")
    cached = repository.endswith("/") and cached_file(repository[:-1], "open_clip_model.safetensors")
    return str(cached or open_clip.download_pretrained(tag))


def prompt_names(classes: Classes) -> list[str]:
    """Each class's name in its prompt. Classes with equal names count as one: ImageNet has two pairs."""
    from open_clip import IMAGENET_CLASSNAMES

    imagenet = dict(zip(imagenet_classes(), IMAGENET_CLASSNAMES, strict=True))
    names = [imagenet.get(id_, name) for id_, name in zip(classes, display_names(classes), strict=True)]
    return [" ".join(name.replace("_", " ").lower().split()) for name in names]  # as the tokenizer sees them


def name_embeddings(clip: TextEncoder, names: Sequence[str]) -> Tensor:
    """names x D unit vectors on the model's device, cached on disk by weights and prompts."""
    distinct = {name: index for index, name in enumerate(dict.fromkeys(names))}
    prompts = [template.format(name) for name in distinct for template in clip.templates]
    # The name stands for the activation and the tokenizer, which the weights do not show.
    key = text_digest(clip.name, clip.weights, *prompts)
    path = user_cache() / "prompts" / f"{key}.safetensors"
    try:
        embeddings = safetensors.torch.load(path.read_bytes())["embeddings"]
    except OSError, SafetensorError:
        encoded = clip.embed_prompts(prompts).unflatten(0, (len(distinct), -1))
        embeddings = F.normalize(encoded.mean(1), dim=-1)
        with contextlib.suppress(OSError):  # a read-only cache only costs time
            write_atomically(path, safetensors.torch.save({"embeddings": embeddings}))
    return embeddings[[distinct[name] for name in names]].to(default_device())


@torch.no_grad()
def _encode(clip: Clip, prompts: list[str]) -> Tensor:
    model, device = clip.model, default_device()
    tokens = clip.tokenizer(prompts).to(device)
    # Under a causal mask, padding cannot reach the end-of-text token, which has the highest id and is pooled.
    causal = getattr(model, "attn_mask", None) is not None and model.text_pool_type == "argmax"
    lengths = tokens.argmax(1) + 1
    order, batches = lengths.argsort(stable=True), []
    with computing_in(torch.float32, device):
        for rows in order.split(PROMPTS_PER_BATCH):
            if causal:
                n = int(lengths[rows].max())
                cut = {
                    "positional_embedding": model.positional_embedding[:n],
                    "attn_mask": model.attn_mask[:n, :n],
                }
                output = torch.func.functional_call(model, cut, kwargs={"text": tokens[rows, :n]})
                batches.append(output["text_features"] if model.output_dict else output[1])
            else:
                batches.append(model.encode_text(tokens[rows], normalize=True))
    return torch.cat(batches)[order.argsort()].float().cpu()


class ZeroShot(nn.Module):
    """Scaled cosine similarities between an image and a prompt for each class."""

    prompts: Tensor

    def __init__(self, clip: TextEncoder, visual: nn.Module, classes: Classes) -> None:
        super().__init__()
        self.clip, self.visual = clip, visual
        embeddings = name_embeddings(clip, _distinct_names(classes))
        self.register_buffer("prompts", embeddings * clip.model.logit_scale.exp())

    def prompted(self, classes: Classes) -> ZeroShot:
        return ZeroShot(self.clip, self.visual, classes)

    def forward(self, images: Tensor) -> Tensor:
        return F.normalize(self.visual(images), dim=-1) @ self.prompts.T


def prompted_classes(name: str, declared: Declared) -> Classes:
    """What a zero-shot classifier chooses among until it meets a set."""
    classes = declared.classes or imagenet_classes()
    return output_classes(name, len(classes), classes, None)


def load(target: str, declared: Declared) -> Loaded:
    classes = prompted_classes(f"open-clip:{target}", declared)
    clip = load_clip(target, declared.checkpoint)
    steps = Steps(**clip.preprocessing.model_dump())
    if declared.checkpoint:
        note_assumed(steps, declared.steps, declared.checkpoint.name, f"open-clip:{target}")
    return Loaded(
        ZeroShot(clip, clip.model.visual, classes),
        f"open-clip:{clip.name}",
        steps,
        classes,
        weights=clip.weights,
        state=clip.model,
        local=bool(declared.checkpoint) or target.startswith("local-dir:"),
        origin=Origin("zero-shot"),
    )


def _distinct_names(classes: Classes) -> list[str]:
    """A classifier names one class, so of two with one prompt (missile, sunglasses) one could never win."""
    names = prompt_names(classes)
    counts = Counter(names)
    names = [
        name if counts[name] == 1 else own for name, own in zip(names, display_names(classes), strict=True)
    ]
    if same := [name for name, count in Counter(name.lower() for name in names).items() if count > 1]:
        raise InputError(f"Several classes have the prompt {some_of(same)}. Give them distinct names.")
    return names
