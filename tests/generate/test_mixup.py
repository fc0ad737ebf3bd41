"""Mixing in a photo's clean features and skipping blocks, on each kind of network."""

from dataclasses import replace

import pytest
import timm
import tiny
import torch
from torch import nn

from apt_bench.attacks import mixup
from apt_bench.attacks.descent import seeded_rngs
from apt_bench.attacks.mixup import Mixup, repeated_blocks
from apt_bench.attacks.views import view_logits
from apt_bench.photos.tensors import to_tensor

PHOTOS = to_tensor([tiny.photo(seed) for seed in range(3)], torch.device("cpu"))
EDITS = PHOTOS.flip(1)


class Block(nn.Module):
    def __init__(self, residual):
        super().__init__()
        self.layer, self.residual = nn.Linear(64, 64), residual

    def forward(self, x):
        return x + 0.3 * self.layer(x) if self.residual else self.layer(x)


def source(network):
    return replace(tiny.classifier(), network=network, device=torch.device("cpu"))


def stack(residual=True):
    torch.manual_seed(0)
    stem = [nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 64)]
    return source(nn.Sequential(*stem, *(Block(residual) for _ in range(6)), nn.Linear(64, 5)))


def perturbed(model, images, chances, photos=PHOTOS):
    with Mixup(model, photos, *chances).applied(seeded_rngs(range(len(photos))), 1):
        return model(images)


@pytest.mark.parametrize(
    ("architecture", "kind", "count"),
    [
        ("resnet50", "Bottleneck", 16),
        ("vit_small_patch16_224", "Block", 12),
        ("convnext_tiny", "ConvNeXtBlock", 18),
        ("efficientnet_b0", "InvertedResidual", 15),
    ],
)
def test_the_repeated_block_is_found(architecture, kind, count):
    with torch.device("meta"):
        network = timm.create_model(architecture)
    model = replace(tiny.classifier(), network=network, device=torch.device("meta"))
    assert [type(block).__name__ for block in repeated_blocks(model)] == [kind] * count


def test_mixing_moves_an_edit_towards_its_own_photo_and_leaves_no_hook():
    model = stack()
    clean, plain = model(PHOTOS), model(EDITS)
    assert torch.allclose(perturbed(model, PHOTOS, (1, 0)), clean, atol=1e-5)
    assert ((perturbed(model, EDITS, (1, 0)) - clean).norm(dim=1) < 0.7 * (plain - clean).norm(dim=1)).all()
    assert torch.equal(model(EDITS), plain)


def test_only_residual_blocks_are_skipped():
    model, plain = stack(), stack(residual=False)
    without = source(nn.Sequential(*model.network[:3], model.network[-1]))
    assert torch.equal(perturbed(model, EDITS, (0, 1)), without(EDITS))
    assert torch.equal(perturbed(plain, EDITS, (0, 1)), plain(EDITS))


@pytest.mark.parametrize("architecture", ["test_resnet", "test_vit", "test_convnext"])
def test_a_photo_meets_the_same_networks_alone_and_in_a_batch(architecture, monkeypatch):
    monkeypatch.setattr(mixup, "MIXED_FROM", 0)
    torch.manual_seed(0)
    size = {"img_size": tiny.classifier().identity.preprocessing.size} if "vit" in architecture else {}
    model = source(timm.create_model(architecture, num_classes=5, **size))

    def logits(rows, chance):
        mixups = [Mixup(model, PHOTOS[rows], chance, chance / 2)]
        return view_logits([model], EDITS[rows], seeded_rngs(rows), 3, own_view=False, mixups=mixups)

    batch = logits([0, 1, 2], 0.8)
    assert torch.allclose(batch[2:], logits([2], 0.8), atol=1e-5)
    assert not torch.allclose(batch, logits([0, 1, 2], 0.0), atol=1e-5)


def test_a_network_without_blocks_is_left_as_it_is():
    model = tiny.classifier()
    assert torch.equal(perturbed(model, EDITS, (1, 1)), model(EDITS))
