"""Which device and number format to compute in."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from apt_bench.runtime.console import note
from apt_bench.runtime.records import Precision


def default_device() -> torch.device:
    """A CUDA card that PyTorch can use, else the CPU. Under `torchrun`, this worker's own card."""
    _forbid_tf32()
    cards = _usable_cards() if torch.cuda.is_available() else []
    if not cards:
        return torch.device("cpu")
    device = torch.device("cuda", cards[int(os.environ.get("LOCAL_RANK", 0)) % len(cards)])
    if "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(device)  # or every worker would also take memory on card 0
    return device


@cache
def _usable_cards() -> list[int]:
    """`is_available` is also true for a card that is too old or too new for this build of PyTorch."""
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))  # none under ROCm
    cards = []
    for index in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_capability(index)
        # Machine code (sm) runs on later cards of its own generation, and PTX (compute) on all later ones.
        if not builds or any(
            (int(major), int(minor)) <= card and (kind == "compute" or int(major) == card[0])
            for kind, major, minor in builds
        ):
            cards.append(index)
        else:
            note(
                f"Not using GPU {index} ({torch.cuda.get_device_name(index)}): PyTorch {torch.__version__} "
                f"has no kernels for compute capability {card[0]}.{card[1]}. Install a build that has."
            )
    return cards


def fast_dtype(device: torch.device) -> torch.dtype:
    """bf16 only where the hardware has it: emulated, it is several times slower than fp32."""
    if device.type == "cuda":
        native = bool(torch.version.hip) or torch.cuda.get_device_capability(device)[0] >= 8
    else:
        native = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
        native = native and torch.ops.mkldnn._is_mkldnn_bf16_supported()  # ONEDNN_MAX_CPU_ISA can forbid it
    return torch.bfloat16 if native else torch.float32


def fast_precision(device: torch.device) -> Precision:
    return "bf16" if fast_dtype(device) == torch.bfloat16 else "fp32"


@contextmanager
def computing_in(dtype: torch.dtype, device: torch.device) -> Iterator[None]:
    """Mixed precision for bf16, and the real thing for fp32."""
    _forbid_tf32()  # again, since a user's code may have allowed it
    with torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16):
        yield


def _forbid_tf32() -> None:
    """CUDA convolutions default to TF32. It stays off afterwards, since backward passes run later."""
    # NVIDIA's own switch also holds inside a model's `cudnn.flags(...)`, which allows TF32 by default.
    os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
    torch.backends.fp32_precision = torch.backends.cudnn.fp32_precision = "none"  # type: ignore[attr-defined]
    # The older switches set the newer ones too. `cudnn.flags` raises an error where the two disagree.
    torch.backends.cudnn.allow_tf32 = False
    torch.set_float32_matmul_precision("highest")


def keep_freed_memory() -> None:
    """glibc hands each freed large tensor back to the kernel, and the next one faults it in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        for option in (trim_threshold, mmap_threshold):
            ctypes.CDLL(None).mallopt(option, 2**30)
