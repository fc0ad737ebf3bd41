"""`torchvision:NAME[.WEIGHTS]`, with published weights or a checkpoint."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torchvision import models

from apt_bench.models.building import Declared, Loaded, failures_explained, without_random_init
from apt_bench.models.checkpoints import read_checkpoint
from apt_bench.models.class_lists import output_classes
from apt_bench.models.classifier import Origin
from apt_bench.models.preprocessing import Steps, note_assumed
from apt_bench.models.torch_files import load_plain
from apt_bench.runtime.errors import InputError, did_you_mean

_HEAD = re.compile(r"(fc|head|heads\.head|classifier(\.\d)?)\.weight")


def load(target: str, declared: Declared) -> Loaded:
    if declared.checkpoint:
        return _load_checkpoint(target, declared.checkpoint, declared.steps)
    architecture, weights = _resolve(target)
    name = f"torchvision:{architecture}.{weights.name}"
    output_classes(name, len(weights.meta["categories"]), declared.classes, None)
    with failures_explained(f"load {name}"):
        state = load_plain(_published_file(weights.url))
        # Left to itself, the builder would unpickle the file without restriction.
        with patch.object(weights, "get_state_dict", return_value=state), without_random_init():
            network = models.get_model(architecture, weights=weights)
    return Loaded(
        network, name, steps_of(target), origin=Origin("torchvision", f"{architecture}.{weights.name}")
    )


def _published_file(url: str) -> Path:
    """In torchvision's own cache. Its name ends in the start of its digest."""
    file = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if not file.is_file():
        file.parent.mkdir(parents=True, exist_ok=True)
        digest = torch.hub.HASH_REGEX.search(file.name)
        torch.hub.download_url_to_file(url, str(file), digest[1] if digest else None)
    return file


def steps_of(target: str) -> Steps:
    preset = _resolve(target)[1].transforms()
    return Steps(
        size=preset.crop_size[0],
        resize=preset.resize_size[0],
        interpolation=preset.interpolation.value,
        mean=preset.mean,
        std=preset.std,
    )


def _load_checkpoint(target: str, path: Path, declared: Steps) -> Loaded:
    architecture, weights = _resolve(target)
    name, steps = f"torchvision:{architecture}", steps_of(target)
    checkpoint = read_checkpoint(path)
    head = max(filter(_HEAD.fullmatch, checkpoint.state), default=None)
    arguments: dict[str, Any] = {"num_classes": len(checkpoint.state[head]) if head else 1000}
    if architecture.startswith("vit_"):
        arguments["image_size"] = declared.size or steps.size
    if architecture in ("inception_v3", "googlenet"):
        if "." not in target:
            raise InputError(
                f"{name} rescales its input only if it started from pretrained weights, and {path} does not "
                f"say. If it did, use {name}.{weights.name}; if not, build it in a file.py:factory."
            )
        arguments |= {"transform_input": True, "aux_logits": False, "init_weights": False}
        used = {key: value for key, value in checkpoint.state.items() if not key.lower().startswith("aux")}
        checkpoint = replace(checkpoint, state=used)
    with failures_explained(f"build {name}"), without_random_init():
        network = models.get_model(architecture, **arguments)
    checkpoint.load_into(network, name)
    note_assumed(steps, declared, path.name, f"{name}.{weights.name}")
    origin = Origin("torchvision", f"{architecture}.{weights.name}")
    return Loaded(network, f"{name}@{path.name}", steps, local=True, origin=origin)


def _resolve(target: str) -> tuple[str, Any]:
    """The architecture and a member of its weights enum."""
    architecture, _, tag = target.partition(".")
    known = models.list_models(models)
    if architecture not in known:
        raise InputError(
            f"torchvision has no classifier named {architecture}.{did_you_mean(architecture, known)}"
        )
    choices = models.get_model_weights(architecture).__members__
    if (weights := choices.get(tag.upper() or "DEFAULT")) is None:
        raise InputError(
            f"torchvision:{architecture} has no weights named {tag}. It has: {', '.join(choices)}."
        )
    return architecture, weights
