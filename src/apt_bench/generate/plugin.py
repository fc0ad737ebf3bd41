"""A user's own attack: a function of a classifier, images, labels, seeds and any keys of its own."""

import inspect
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import BaseModel, ConfigDict, Field, create_model
from torch import Tensor

from apt_bench.benchmark.classifier import Classifier
from apt_bench.benchmark.errors import InputError
from apt_bench.benchmark.files import file_digest, text_digest
from apt_bench.benchmark.models.building import failures_explained
from apt_bench.benchmark.models.from_python import use_function
from apt_bench.generate.attack import Attack
from apt_bench.generate.keys import Number, PluginRecipe

ARGUMENTS = ("classifier", "images", "labels", "seeds")
Scalar = int | float | bool | str | None
FIRST_THAT_FITS = Field(union_mode="left_to_right")


def names_function(source: str) -> bool:
    return bool(re.search(r"\.py:\w+$", source))


@dataclass(frozen=True)
class Plugin:
    function: Callable[..., object]
    code: str
    parameters: type[BaseModel]

    @classmethod
    def load(cls, source: str | Callable[..., object], name: str) -> Self:
        if isinstance(source, str):
            function, files = use_function(source, lambda found: found)
            code = text_digest(*files)
        else:
            function, code = source, _code_digest(source, name)
        parameters = list(inspect.signature(function).parameters.values())
        if sum(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in parameters) < len(ARGUMENTS):
            raise InputError(f"{name} must take ({', '.join(ARGUMENTS)}) and return the edited images.")
        fields: dict[str, Any] = {p.name: _field(p) for p in parameters[len(ARGUMENTS) :] if _is_key(p)}
        config = ConfigDict(protected_namespaces=())
        return cls(function, code, create_model("Parameters", __config__=config, **fields))

    @property
    def keys(self) -> Collection[str]:
        return {"precision", *self.parameters.model_fields}

    def recipe(self, values: dict[str, object]) -> PluginRecipe:
        arguments = self.parameters.model_validate(values).model_dump(mode="json")
        # Code that was written for fp32 may quietly do worse in bf16.
        keys = {"method": "plugin", "precision": values.get("precision", "fp32"), "arguments": arguments}
        return PluginRecipe.model_validate(keys | {"code": self.code, "function": self.function})


class PluginAttack(Attack[PluginRecipe]):
    def __call__(
        self, classifier: Classifier, images: Tensor, labels: Tensor, seeds: Sequence[int]
    ) -> Tensor:
        # Seeded, so that a plain `torch.rand` repeats too; on copies, since the caller still needs its own.
        devices = [images.device] if images.is_cuda else []
        with failures_explained(f"run {self.name}"), torch.random.fork_rng(devices), torch.enable_grad():
            torch.manual_seed(seeds[0])
            edits = self.recipe.function(
                classifier, images.contiguous().clone(), labels.clone(), list(seeds), **self.recipe.arguments
            )
        if not (isinstance(edits, Tensor) and edits.is_floating_point() and edits.shape == images.shape):
            got = f"{edits.dtype} {list(edits.shape)}" if isinstance(edits, Tensor) else type(edits).__name__
            raise InputError(f"{self.name} returned {got}. Return floats of the shape {list(images.shape)}.")
        if (edits.nan_to_num(0.5) - 0.5).abs().max() > 1:
            raise InputError(f"{self.name} returned values far outside [0, 1], the scale of its images.")
        return edits.detach().to(images)


def _is_key(parameter: inspect.Parameter) -> bool:
    named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    return named and (parameter.default is parameter.empty or isinstance(parameter.default, Scalar))


def _field(parameter: inspect.Parameter) -> tuple[object, object]:
    """`--param` gives text, which becomes a number where it can, unless the default is text or a flag."""
    default = parameter.default
    kind: object = type(default) if isinstance(default, bool | str) else Annotated[Scalar, FIRST_THAT_FITS]
    if type(default) in (int, float):
        kind = Annotated[int | Number, FIRST_THAT_FITS] if type(default) is int else Number
    return kind, ... if default is parameter.empty else default


def _code_digest(function: Callable[..., object], name: str) -> str:
    from datasets.fingerprint import Hasher

    # The hasher follows closures and globals, but knows a function that can be imported only by its name.
    module = inspect.getmodule(getattr(function, "func", function))
    file = getattr(module, "__file__", None) if module and module.__name__ != "__main__" else None
    with failures_explained(f"take a digest of {name}"):
        return text_digest(Hasher.hash(function), file and file_digest(Path(file)))
