"""Picks the loader for a model, and joins what it finds with what the user declared."""

import importlib
import re
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

import torch
from torch import nn

from apt_bench.models import from_folder, from_onnx, from_python
from apt_bench.models.building import Declared, Loaded, short_name
from apt_bench.models.class_lists import (
    ClassesSpec,
    answered_classes,
    is_folder,
    output_classes,
    read_classes,
)
from apt_bench.models.classifier import Classifier, Origin, state_tensors, weights_digest, weights_sketch
from apt_bench.models.identity import ModelIdentity, ModelSpec
from apt_bench.models.matching import SelectedOutputs
from apt_bench.models.preprocessing import EXAMPLE, PreprocessSpec, Steps, parse_steps
from apt_bench.models.probing import probe
from apt_bench.photos.classes import imagenet_classes
from apt_bench.runtime.console import note
from apt_bench.runtime.errors import InputError, did_you_mean
from apt_bench.runtime.files import text_digest

_LIBRARIES = {
    "timm": "from_timm",
    "transformers": "from_transformers",
    "torchvision": "from_torchvision",
    "open-clip": "clip",
    "madry": "from_madry",
}
"""The module for each prefix. It has `load(target, declared)`, and may have `steps_of(target)`."""
_TIMM_SOURCES = ("hf-hub", "local-dir")
_WEIGHT_SUFFIXES = (".pt", ".pth", ".tar", ".ckpt", ".bin", ".safetensors")


@dataclass(frozen=True)
class ModelOptions:
    checkpoint: str | Path | None = None
    """Weights for the named architecture."""
    classes: ClassesSpec | None = None
    """The names of the outputs in order: a list, `a,b,c`, a file or the training folder."""
    preprocess: PreprocessSpec | None = None
    """`[MODEL,]KEY=VALUE,...` or a mapping. It overrides the model's own, key by key."""
    name: str | None = None
    """What sets and results call the model."""


def load_classifier(
    model: str | Path | nn.Module | Classifier,
    options: ModelOptions = ModelOptions(),
) -> Classifier:
    """A frozen classifier in eval mode. A module is copied and left as it was."""
    if options.name is not None and not (options.name.strip() and options.name.isprintable()):
        raise InputError("--name must be one line of text.")
    if isinstance(model, Classifier):
        if options.checkpoint or options.classes or options.preprocess:
            raise InputError(f"{model.name} is already loaded, so only its name can be changed.")
        renamed = model.identity.model_copy(update={"name": options.name})
        spec = model.spec and model.spec.model_copy(update={"name": options.name})
        return replace(model, identity=renamed, spec=spec) if options.name else model
    declared = Declared(
        checkpoint=None if options.checkpoint is None else Path(options.checkpoint).expanduser(),
        classes=None if options.classes is None else read_classes(options.classes),
        classes_from_folder=is_folder(options.classes),
        steps=parse_steps(options.preprocess, "--preprocess", _steps_of) if options.preprocess else Steps(),
    )
    # Tensors made in a caller's inference mode could not pass gradients to an attack.
    with torch.inference_mode(False):
        loaded = _load_with_folders(model, declared)
        classifier = _assemble(loaded, declared, options.name)
        seen = from_folder.trained_on(model, loaded.file or declared.checkpoint, classifier)
        folder = Path(str(options.classes)).expanduser().absolute() if declared.classes_from_folder else None
        spec = _spec(model, declared, options.name, loaded.local)
        return replace(classifier, trained_on=seen, class_folder=folder, spec=spec)


def _spec(
    model: str | Path | nn.Module, declared: Declared, name: str | None, local: bool
) -> ModelSpec | None:
    if isinstance(model, nn.Module):
        return None
    text = str(model)
    if from_python.names_function(text):
        file, _, function = text.rpartition(":")
        text = f"{short_name(file)}:{function}"
    elif from_folder.is_tuned_folder(text) or text.lower().endswith(".onnx"):
        text = short_name(text)
    elif found := re.fullmatch(r"((?:[\w-]+:)?local-dir:|transformers:)(.+)", text):
        folder = Path(found[2]).expanduser()
        text = found[1] + short_name(folder) if folder.is_dir() else text
    return ModelSpec(
        model=text,
        checkpoint=short_name(declared.checkpoint) if declared.checkpoint else None,
        classes=declared.classes,
        preprocess=str(declared.steps) or None,
        name=name,
        local=local,
    )


def _load_with_folders(model: object, declared: Declared) -> Loaded:
    if from_folder.is_tuned_folder(model):
        if isinstance(model, str) and _is_timm_name(model):
            raise InputError(f"{model} is both a folder and a timm model. Write ./{model} or timm:{model}.")
        declared.refuse_checkpoint(str(model))
        return from_folder.load(Path(str(model)).expanduser(), None, declared, _load)
    if declared.checkpoint and from_folder.is_tuned_folder(declared.checkpoint):
        return from_folder.load(declared.checkpoint, model, declared, _load)
    return _load(model, declared)


def _load(model: object, declared: Declared) -> Loaded:
    if isinstance(model, nn.Module):
        return from_python.load_module(model, declared, _steps_of)
    if not isinstance(model, str | Path):
        raise InputError(f"A model is a name or a torch.nn.Module, not a {type(model).__name__}.")
    name = str(model)
    if from_python.names_function(name):
        return from_python.load_factory(name, declared, _steps_of)
    if name.lower().endswith(".onnx"):
        return replace(from_onnx.load(name, declared, _steps_of), origin=Origin("onnx"))
    library, target = _library(name)
    loaded: Loaded = library.load(target, declared)
    return loaded


def _steps_of(name: str) -> Steps:
    """The preprocessing of a named model, without its weights."""
    try:
        library, target = _library(name)
        if not hasattr(library, "steps_of"):
            raise InputError("Only timm, torchvision and transformers models can lend theirs.")
        steps: Steps = library.steps_of(target)
    except InputError as error:
        raise InputError(f"--preprocess takes a model's name or keys such as {EXAMPLE}. {error}") from None
    return steps


def _library(name: str) -> tuple[ModuleType, str]:
    """The loader, imported now so that the other libraries stay unloaded, and its part of `name`."""
    prefix, colon, target = name.partition(":")
    if prefix in _TIMM_SOURCES:
        prefix, target = "timm", name
    elif not colon:
        _refuse_bare_path(name)
        prefix, target = "timm", name
    elif prefix not in _LIBRARIES:
        prefixes = [f"{known}:" for known in (*_LIBRARIES, *_TIMM_SOURCES)]
        raise InputError(
            f"{name} has an unknown prefix.{did_you_mean(f'{prefix}:', prefixes)} "
            f"A model is a timm name, file.py:factory or model.onnx, or starts with {', '.join(prefixes)}"
        )
    return importlib.import_module(f"{__package__}.{_LIBRARIES[prefix]}"), target


def _is_timm_name(name: str) -> bool:
    import timm

    return "/" not in name and bool(timm.is_model(name))


def _refuse_bare_path(name: str) -> None:
    if name.endswith(".py"):
        raise InputError(f"Name the function that builds the model, as in {name}:build.")
    if name.endswith(_WEIGHT_SUFFIXES):
        raise InputError(f"{name} holds only weights. Use --model ARCHITECTURE --checkpoint {name}.")
    if is_folder(Path(name) / from_folder.UNFINISHED) and not _is_timm_name(name):
        raise InputError(f"{name} is not a finished model. Run the same `finetune` command again.")
    if "/" in name:
        source = "local-dir" if is_folder(name) else "hf-hub"
        raise InputError(f"Say which library loads {name}: transformers:{name}, or {source}:{name} for timm.")


def _assemble(loaded: Loaded, declared: Declared, name: str | None) -> Classifier:
    steps = declared.steps.over(loaded.steps)
    preprocessing = steps.completed(loaded.name)
    tensors = state_tensors(loaded.state or loaded.network)
    weights = loaded.weights or weights_digest(tensors)
    bgr = steps.channels == "bgr"
    probed = probe(loaded.network, loaded.name, preprocessing, custom=bool(loaded.code), bgr=bgr)
    outputs = output_classes(loaded.name, probed.width, declared.classes, loaded.labels)
    classes = answered_classes(outputs)
    if loaded.local and not (declared.classes or loaded.labels):
        note(f"{loaded.name} does not name its 1,000 classes. Taking ImageNet's; --classes sets others.")
    network = probed.network if classes == outputs else SelectedOutputs(probed.network, outputs, classes)
    code = f"{loaded.code} bgr" if bgr else loaded.code
    standard = not code and outputs == imagenet_classes()
    identity = ModelIdentity(
        name=name or (f"{loaded.name}#{weights[:8]}" if loaded.local else loaded.name),
        weights=weights,
        preprocessing=preprocessing,
        variant=None if standard else text_digest(code, outputs),
        sketch=weights_sketch(tensors),
    )
    # Declared steps mean the same for every kind of model, so they replace a library's own transform.
    transform = loaded.transform if declared.steps == Steps() else None
    origin = replace(loaded.origin, outputs=outputs, bgr=bgr)
    user_code = bool(loaded.code) and origin.library != "onnx"
    return Classifier(
        network, identity, classes, transform, probed.differentiable, origin=origin, user_code=user_code
    )
