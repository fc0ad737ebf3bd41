"""Weights saved by training code."""

import argparse
import os
import pickle
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from apt_bench.models.building import failures_explained
from apt_bench.models.torch_files import load_plain
from apt_bench.runtime.console import note
from apt_bench.runtime.errors import InputError, some_of

# Averaged weights come first, as in timm's `load_checkpoint`.
_WRAPPERS = ("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model_state", "model", "net")
_TRAINING_ONLY = re.compile(r"(^|\.)(criterion|loss|loss_fn|n_averaged|num_batches_tracked)(\.|$)")
_numpy_scalar = np.float64(0).__reduce__()[0]
_PLAIN_DATA: list[Any] = [
    argparse.Namespace,
    # As pure paths, which every system can make. Python 3.13 pickles them under `pathlib._local`.
    *(
        (path, f"{module}.{name}")
        for path in (PurePosixPath, PureWindowsPath)
        for name in (path.__name__, path.__name__.removeprefix("Pure"))
        for module in ("pathlib", "pathlib._local")
    ),
    _numpy_scalar,
    (_numpy_scalar, "numpy.core.multiarray.scalar"),  # its name before NumPy 2
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("float32", "float64", "int32", "int64")),
]


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    state: dict[str, Tensor]
    """Without the prefixes that wrappers add, such as `module.` and `model.`."""
    timm_args: dict[str, Any]
    """The command line of timm's trainer; empty for other checkpoints."""

    def load_into(self, network: nn.Module, name: str) -> None:
        """Every weight must be there and be used, so that no layer stays random."""
        state = network.state_dict()
        keys = _bare_keys(state)
        faults = {
            "lacks": [key for key in keys if key not in self.state],
            "has no place for": [key for key in self.state if key not in keys],
            "has another shape for": [
                key for key in keys if key in self.state and self.state[key].shape != state[keys[key]].shape
            ],
        }
        if any(faults.values()):
            found = "; ".join(f"it {fault} {some_of(names, 3)}" for fault, names in faults.items() if names)
            raise InputError(
                f"{self.path} does not fit {name}: {found}. "
                "Name the architecture that it was trained with, or build it in a file.py:factory."
            )
        state.update({keys[key]: tensor for key, tensor in self.state.items()})
        network.load_state_dict(state)


def read_checkpoint(path: Path) -> Checkpoint:
    if not path.is_file():
        raise InputError(f"The checkpoint {path} is not a file.")
    with failures_explained(f"read the checkpoint {path}"):
        content = load_file(path) if path.suffix.lower() == ".safetensors" else _restricted_load(path)
    state, trained_by_timm = (
        content,
        isinstance(content, Mapping) and "arch" in content and "version" in content,
    )
    while isinstance(state, Mapping):
        wrapper = next((key for key in _WRAPPERS if isinstance(state.get(key), Mapping)), None)
        if wrapper is None or state[wrapper] is state:
            break
        if wrapper.endswith("_ema"):
            note(f"Using the averaged weights ({wrapper}) of {path.name}.")
        state = state[wrapper]
    if not (isinstance(state, Mapping) and state and all(isinstance(v, Tensor) for v in state.values())):
        raise InputError(
            f"{path} holds no state dict, bare or under {', '.join(_WRAPPERS)}. "
            "Save it with torch.save(model.state_dict(), FILE)."
        )
    args = getattr(content.get("args"), "__dict__", {}) if trained_by_timm else {}
    return Checkpoint(path, {bare: state[key] for bare, key in _bare_keys(state).items()}, args)


def _restricted_load(path: Path) -> Any:
    try:
        with torch.serialization.safe_globals(_PLAIN_DATA):
            return load_plain(path)
    except pickle.UnpicklingError as error:
        blocked = re.search(r"GLOBAL (\S+)", str(error))
        cause = (
            f"holds a Python object ({blocked[1]}) that could run code" if blocked else "is not plain weights"
        )
        raise InputError(
            f"{path} {cause}, so it was not loaded. Save it with torch.save(model.state_dict(), FILE)."
        ) from None


def _bare_keys(keys: Collection[str]) -> dict[str, str]:
    """Each weight's key by its form without `torch.compile`'s marks and the prefix that all share."""
    parts = {key: key.replace("_orig_mod.", "").split(".") for key in keys if not _TRAINING_ONLY.search(key)}
    shared = len(os.path.commonprefix([names[:-1] for names in parts.values()]))  # noqa: RUF071 (lists)
    return {".".join(names[shared:]): key for key, names in parts.items()}
