"""A user's own attack: a function of a classifier, images, labels, seeds and any keys of its own."""

import inspect
import math
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from pydantic import (
    BaseModel,
    Field,
    JsonValue,
    StrictBool,
    create_model,
)
from torch import Tensor, nn

from apt_bench.attacks.attack import Attack, Config, Context, Number, Sources, mean_loss
from apt_bench.models.building import failures_explained
from apt_bench.models.classifier import Classifier
from apt_bench.models.from_python import use_function
from apt_bench.models.identity import ModelIdentity, Preprocessing
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.files import file_digest, public_name, text_digest

ARGUMENTS = ("classifier", "images", "labels", "seeds")
Scalar = int | float | bool | str | None
FIRST_THAT_FITS = Field(union_mode="left_to_right")
REAL = Annotated[float | Number, FIRST_THAT_FITS]
"""Such as 0.5, 8/255 or inf."""


class PluginConfig(Config):
    code: str
    """A digest, so that a changed attack never resumes or passes for a finished set."""
    arguments: dict[str, JsonValue]
    """As a manifest records them."""
    function: Callable[..., object] = Field(exclude=True, repr=False)
    """With its arguments bound."""

    def build(self, context: Context) -> PluginAttack:
        return PluginAttack(self)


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
        # Under aliases, since pydantic reserves names such as `copy`, `model_config` and `_private`.
        keys = filter(_is_key, parameters[len(ARGUMENTS) :])
        fields: dict[str, Any] = {f"key_{key.name}": _field(key) for key in keys}
        return cls(function, code, create_model("Parameters", **fields))

    @property
    def keys(self) -> Collection[str]:
        return {"precision", *(str(field.alias) for field in self.parameters.model_fields.values())}

    def config(self, values: dict[str, object]) -> PluginConfig:
        arguments = {key.removeprefix("key_"): value for key, value in self.parameters.model_validate(values)}
        return PluginConfig.model_validate(
            {
                "method": "plugin",
                # Code that was written for fp32 may quietly do worse in bf16.
                "precision": values.get("precision", "fp32"),
                "code": self.code,
                "arguments": {key: _recorded(value) for key, value in arguments.items()},
                "function": partial(self.function, **arguments),
            }
        )


class PluginAttack(Attack[PluginConfig]):
    def __call__(self, sources: Sources, images: Tensor, labels: Tensor, seeds: Sequence[int]) -> Tensor:
        classifier = sources[0] if len(sources) == 1 else _ensemble(sources, images.shape[-1])
        # Seeded, so that a plain `torch.rand` repeats too; on copies, since the caller still needs its own.
        devices = [images.device] if images.is_cuda else []
        with failures_explained(f"run {self.name}"), torch.random.fork_rng(devices), torch.enable_grad():
            torch.manual_seed(seeds[0])
            edits = self.config.function(classifier, images.contiguous().clone(), labels.clone(), list(seeds))
        if not (isinstance(edits, Tensor) and edits.is_floating_point() and edits.shape == images.shape):
            got = f"{edits.dtype} {list(edits.shape)}" if isinstance(edits, Tensor) else type(edits).__name__
            raise InputError(f"{self.name} returned {got}. Return floats of the shape {list(images.shape)}.")
        if (edits.nan_to_num(0.5) - 0.5).abs().max() > 1:
            raise InputError(f"{self.name} returned values far outside [0, 1], the scale of its images.")
        return edits.detach().to(images)


class _Ensemble(nn.Module):
    def __init__(self, sources: Sources) -> None:
        super().__init__()
        self.sources = sources

    def forward(self, images: Tensor) -> Tensor:
        return mean_loss(self.sources, images, lambda source, seen: source(seen).log_softmax(1))


def _ensemble(sources: Sources, size: int) -> Classifier:
    """A panel as one classifier, whose logits are the mean of the sources' log-probabilities."""
    unchanged = Preprocessing(resize=size, size=size, interpolation="nearest", mean=(0, 0, 0), std=(1, 1, 1))
    identity = ModelIdentity(
        name=" + ".join(source.name for source in sources),
        weights=text_digest(*(source.identity.weights for source in sources)),
        preprocessing=unchanged,
    )
    return Classifier(_Ensemble(sources), identity, sources[0].classes, device=sources[0].device)


def _is_key(parameter: inspect.Parameter) -> bool:
    named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    return named and (parameter.default is parameter.empty or isinstance(parameter.default, Scalar))


def _field(parameter: inspect.Parameter) -> tuple[object, object]:
    """`--param` gives text, which becomes a number where it can, unless the default is text or a flag."""
    default = parameter.default
    kind: object = Annotated[StrictBool | int | REAL | bool | str | None, FIRST_THAT_FITS]
    if isinstance(default, bool | str):
        kind = bool if isinstance(default, bool) else str
    elif isinstance(default, int | float):
        kind = Annotated[int | REAL, FIRST_THAT_FITS] if isinstance(default, int) else REAL
    return kind, Field(... if default is parameter.empty else default, alias=parameter.name)


def _recorded(value: Scalar) -> Scalar:
    """A set may be published, so it names no folder. The digest keeps apart what that would make equal."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if not isinstance(value, str):
        return value
    name, path = public_name(value), os.path.expanduser(value)  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113
        return f"{name}#{file_digest(Path(path))[:12]}"
    return value if name == value else f"{name}#{text_digest(value)[:12]}"


def _code_digest(function: Callable[..., object], name: str) -> str:
    from datasets.fingerprint import Hasher

    # The hasher follows closures and globals, but knows a function that can be imported only by its name.
    module = inspect.getmodule(getattr(function, "func", function))
    file = getattr(module, "__file__", None) if module and module.__name__ != "__main__" else None
    with failures_explained(f"take a digest of {name}"):
        return text_digest(Hasher.hash(function), file and file_digest(Path(file)))
