"""What the loaders share: their input and output, and quick, quiet calls into other libraries."""

import errno
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from PIL import Image
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from apt_bench.models.classifier import Origin
from apt_bench.models.preprocessing import Steps
from apt_bench.photos.classes import Classes
from apt_bench.runtime.errors import EnvironmentFailure, InputError
from apt_bench.runtime.hub_errors import ABSENT, UNREACHABLE


@dataclass(frozen=True)
class Declared:
    """The user's options, parsed."""

    checkpoint: Path | None = None
    classes: Classes | None = None
    classes_from_folder: bool = False
    steps: Steps = field(default_factory=Steps)

    def refuse_checkpoint(self, name: str) -> None:
        if self.checkpoint:
            raise InputError(f"{name} holds its own weights. Drop --checkpoint.")


@dataclass(frozen=True)
class Loaded:
    """A network with whatever it says about itself."""

    network: nn.Module
    name: str
    steps: Steps = field(default_factory=Steps)
    labels: Sequence[str] | None = None
    transform: Callable[[Image.Image], Tensor] | None = None
    weights: str | None = None
    """The digest, where the network's state does not hold the weights."""
    state: nn.Module | None = None
    """What holds the weights, where `network` has only a part of them."""
    local: bool = False
    """The weights are the user's, so the name alone does not identify them."""
    code: str = ""
    """A digest of the code where it is the user's, whose behaviour then has to be checked."""
    origin: Origin = field(default_factory=Origin)
    file: Path | None = None
    """Of the weights, where it is not the declared checkpoint."""


def short_name(path: str | Path) -> str:
    """Names are published with results, so they leave out the user's folders."""
    return Path(path).absolute().name if Path(path).name not in ("", "..") else Path(path).resolve().name


_RANDOM_FILLS = {nn.init.uniform_, nn.init.normal_, nn.init.kaiming_uniform_, Tensor.uniform_, Tensor.normal_}


class _ZerosForRandomParameters(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _RANDOM_FILLS:
            tensor = args[0] if args else kwargs["tensor"]
            if isinstance(tensor, nn.Parameter):
                tensor.detach().zero_()
                return tensor
        return func(*args, **kwargs)


@contextmanager
def without_random_init() -> Iterator[None]:
    """For networks whose parameters are all loaded next. The meta device would lose computed buffers."""
    with torch.random.fork_rng(devices=[]), _ZerosForRandomParameters():
        yield


def cached_file(repository: str, filename: str, revision: str | None = None) -> Path | None:
    found = try_to_load_from_cache(repository, filename, revision=revision)
    return Path(found) if isinstance(found, str) else None


@contextmanager
def failures_explained(doing: str) -> Iterator[None]:
    """Turns any failure into "Could not `doing`", and keeps what others print off standard output."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except InputError, EnvironmentFailure, MemoryError, torch.OutOfMemoryError:
        raise
    except Exception as error:
        causes = list(_causes(error))
        if any(isinstance(cause, ABSENT) for cause in causes):
            raise InputError(
                f"Could not {doing}: the Hub has no such model, or you have no access to it. "
                "Check the name; for a private or gated model, run `hf auth login`."
            ) from error
        if any(isinstance(cause, UNREACHABLE) for cause in causes):
            raise EnvironmentFailure(
                f"Could not {doing}: the download failed. Check the connection and try again."
            ) from error
        # Other numbers blame the file: PyTorch reports a truncated one as an invalid seek.
        machine = (errno.ENOSPC, errno.EDQUOT, errno.ENOMEM, errno.EIO)
        if getattr(error, "errno", None) in machine or "allocate memory" in str(error):
            raise
        for number in machine:
            if f"(os error {number})" in str(error):  # as safetensors words it
                raise OSError(number, os.strerror(number)) from error
        reason = " ".join(str(error).split())[:400]
        raise InputError(f"Could not {doing} ({type(error).__name__}: {reason})") from error


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Libraries wrap the Hub's errors in their own."""
    while error:
        yield error
        error = error.__cause__ or error.__context__


@contextmanager
def without_transformers_bars() -> Iterator[None]:
    """A hook, since `disable_progress_bar` would also hide the Hub's download bars."""
    from transformers.utils.logging import set_tqdm_hook

    before = set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(before)
