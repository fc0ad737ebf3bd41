"""The choice of card and precision, with CUDA simulated."""

import pytest
import tiny
import torch
from torch import nn

from apt_bench.models.loading import ModelOptions, load_classifier
from apt_bench.runtime import device
from apt_bench.runtime.device import computing_in, default_device, fast_precision

V100, T4, A10, FUTURE = (7, 0), (7, 5), (8, 6), (13, 0)


@pytest.fixture
def machine(monkeypatch):
    """Call it with the cards' compute capabilities. It returns the devices that `set_device` gets."""

    def install(*cards, builds="sm_75 sm_80 sm_90a sm_120"):
        current = []
        for name, double in {
            "is_available": lambda: True,
            "device_count": lambda: len(cards),
            "get_arch_list": builds.split,
            "get_device_capability": lambda card: cards[card if isinstance(card, int) else card.index],
            "get_device_name": lambda index: "Tesla",
            "set_device": current.append,
        }.items():
            monkeypatch.setattr(torch.cuda, name, double)
        device._usable_cards.cache_clear()
        return current

    yield install
    device._usable_cards.cache_clear()


@pytest.mark.parametrize(("rank", "precision"), [(0, "fp32"), (1, "bf16")])
def test_a_worker_takes_its_own_card_and_asks_that_one_about_bf16(machine, monkeypatch, rank, precision):
    current = machine(T4, A10)
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    chosen = default_device()
    assert current == [chosen] == [torch.device("cuda", rank)]
    assert fast_precision(chosen) == precision


def test_a_card_without_kernels_is_not_chosen(machine, capsys):
    machine(V100, FUTURE)
    assert default_device().type == default_device().type == "cpu"
    assert capsys.readouterr().err.count("no kernels for compute capability 7.0") == 1
    machine(V100, A10)
    assert default_device() == torch.device("cuda", 1)
    for builds in ("sm_120 compute_120", "gfx90a"):
        machine(FUTURE, builds=builds)
        assert default_device() == torch.device("cuda", 0)


def tf32_allowed():
    return "tf32" in (torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision)


@pytest.mark.parametrize(
    ("backend", "switch", "value"),
    [
        (torch.backends.cudnn, "allow_tf32", True),
        (torch.backends.cuda.matmul, "allow_tf32", True),
        (torch.backends.cudnn.conv, "fp32_precision", "tf32"),
        (torch.backends, "fp32_precision", "tf32"),
    ],
)
def test_tf32_is_off_for_every_network_and_for_backward_passes(backend, switch, value):
    setattr(backend, switch, value)
    assert tf32_allowed()
    default_device()
    assert not tf32_allowed()

    setattr(backend, switch, value)
    weight, during = torch.ones(1, requires_grad=True), []
    weight.register_hook(lambda _: during.append(tf32_allowed()))
    with computing_in(torch.float32, weight.device), torch.backends.cudnn.flags():
        loss = 2 * weight
    loss.backward()
    assert during == [False]


def test_a_model_may_use_cudnn_flags():
    class Flagged(nn.Sequential):
        def forward(self, images):
            with torch.backends.cudnn.flags(enabled=True, deterministic=True):
                return super().forward(images)

    options = ModelOptions(classes=tiny.CLASSES, preprocess=tiny.PREPROCESSING)
    photos = [tiny.photo(seed) for seed in range(4)]
    assert load_classifier(Flagged(tiny.network()), options).predict(photos) == tiny.classifier().predict(
        photos
    )
    assert not tf32_allowed()


@pytest.mark.parametrize(("allowed", "precision"), [(True, "bf16"), (False, "fp32")])
def test_a_cpu_tunes_in_bf16_only_where_onednn_may_use_it(monkeypatch, allowed, precision):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: allowed)
    assert fast_precision(torch.device("cpu")) == precision
