"""`file.py:factory` and `nn.Module`."""

import re
import runpy
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from apt_bench.models.building import Declared, Loaded, failures_explained
from apt_bench.models.checkpoints import read_checkpoint
from apt_bench.models.class_lists import read_classes
from apt_bench.models.classifier import Origin, copy_network, state_tensors, weights_digest
from apt_bench.models.code_digest import CodeDigest, source_digests
from apt_bench.models.identity import Preprocessing
from apt_bench.models.own_imports import OwnImports
from apt_bench.models.preprocessing import Steps, note_assumed, parse_steps
from apt_bench.runtime.errors import InputError, did_you_mean
from apt_bench.runtime.files import text_digest


def names_function(source: str) -> bool:
    return bool(re.search(r"\.py:\w+$", source))


def use_function[Output](
    target: str, use: Callable[[Callable[..., object]], Output]
) -> tuple[Output, list[str]]:
    """What `use` makes of `file.py:function`, and the digests of the user's files that it runs."""
    output, digests, _ = _run(target, use)
    return output, digests


def _run[Output](
    target: str, use: Callable[[Callable[..., object]], Output]
) -> tuple[Output, list[str], OwnImports]:
    file, _, function = target.rpartition(":")
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"{file} is not a file.")
    imports = OwnImports(path.resolve().parent)

    @imports
    def attempt() -> Output:
        namespace = runpy.run_path(str(path), run_name=path.stem + "_factory")
        if not callable(namespace.get(function)):
            raise InputError(f"{file} has no function {function}.{did_you_mean(function, namespace)}")
        return use(imports(namespace[function]))

    with failures_explained(f"run {target}"):
        # Only running the file shows which folders it imports from, so it may have to run again.
        while True:
            try:
                output = attempt()
            except Exception:
                if not imports.hide_rivals():
                    raise
            else:
                if not imports.hide_rivals():
                    break
        with imports:
            return output, sorted(set(source_digests([path, *imports.files]))), imports


def load_factory(target: str, declared: Declared, copy_from: Callable[[str], Steps]) -> Loaded:
    file, _, function = target.rpartition(":")
    module, digests, imports = _run(target, lambda factory: factory())
    if not isinstance(module, nn.Module):
        raise InputError(f"{target} returned a {type(module).__name__}. Return a torch.nn.Module.")
    loaded = load_module(module, declared, copy_from, f"{Path(file).name}:{function}")
    imports.attach(loaded.network)
    origin = Origin("factory", f"{Path(file).expanduser().resolve()}:{function}")
    return replace(loaded, code=text_digest(loaded.code, function, *digests), origin=origin)


def load_module(
    module: nn.Module, declared: Declared, copy_from: Callable[[str], Steps], name: str | None = None
) -> Loaded:
    """Works on a copy, so the caller's module keeps its mode, device and gradients."""
    layers = [module]
    while (inner := _wrapped(layers[-1])) is not None:
        layers.append(inner)
    name = name or type(layers[-1]).__name__
    with failures_explained(f"copy {name}"), torch.inference_mode(False):
        network = copy_network(layers[-1]).float()
    if declared.checkpoint:
        read_checkpoint(declared.checkpoint).load_into(network, name)
        name = f"{name}@{declared.checkpoint.name}"

    def attribute(key: str, kinds: type | tuple[type, ...]) -> Any:
        values = (getattr(layer, key, None) for layer in layers)
        return next((value for value in values if isinstance(value, kinds)), None)

    steps, labels = Steps(), None
    if config := attribute("pretrained_cfg", dict):
        from apt_bench.models.from_timm import steps_in

        steps, labels = steps_in(name, config), config.get("label_names")
    if id2label := getattr(getattr(network, "config", None), "id2label", None):
        labels = [label for _, label in sorted(id2label.items())]
    if spec := attribute("preprocess", (str, Mapping, Preprocessing)):
        steps = parse_steps(spec, name, copy_from).over(steps)
    elif config:
        note_assumed(steps, declared.steps, name, "its pretrained_cfg")
    if (spec := attribute("classes", (str, Path, list, tuple))) and not declared.classes:
        labels = read_classes(spec)
    elif isinstance(spec, list | tuple):
        labels = [str(label) for label in spec]
    with failures_explained(f"take a digest of {name}"):
        code = CodeDigest(network)
    # Weights outside the state dict must count too, or all such networks would pass for one.
    weights = None
    if code.graphs:
        weights = text_digest(weights_digest(state_tensors(network)), *sorted(code.graphs))
    elif not state_tensors(network):
        weights = code.digest
    return Loaded(network, name, steps, labels, weights=weights, local=True, code=code.digest)


def _wrapped(module: nn.Module) -> nn.Module | None:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        inner: nn.Module = module.module
        return inner
    return getattr(module, "_orig_mod", None)  # from torch.compile
