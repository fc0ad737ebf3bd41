import warnings
from pathlib import Path

import pytest
import tiny
import torch
from torch import nn

from apt_bench.metrics.distance import load_distance
from apt_bench.models.classifier import inference_copy
from apt_bench.models.torch_files import load_plain
from apt_bench.photos.tensors import to_tensor

CPU = torch.device("cpu")


class Block(nn.Module):
    def __init__(self, shortcut):
        super().__init__()
        self.conv, self.norm, self.shortcut = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), shortcut
        self.norm.running_var.fill_(4)

    def forward(self, x):
        features = self.conv(x)
        return self.norm(features) + self.shortcut * features


@pytest.mark.parametrize("shortcut", [0, 1])
def test_batch_norms_fold_only_where_that_changes_nothing(shortcut):
    block, probe = Block(shortcut).eval(), torch.randn(1, 3, 8, 8)
    fast = inference_copy(block, probe, torch.float32)
    assert isinstance(fast.norm, nn.BatchNorm2d) == bool(shortcut)
    torch.testing.assert_close(fast(2 * probe), block(2 * probe))


def test_pure_black_pixels_have_a_gradient():
    black = torch.zeros(1, 3, 36, 36, requires_grad=True)
    assert torch.autograd.grad(tiny.classifier()(black)[0, 0], black)[0].any()


@pytest.mark.real
def test_the_distance_is_the_lpips_packages_own():
    import lpips
    import timm

    with warnings.catch_warnings(action="ignore"):
        theirs = lpips.LPIPS(net="vgg", pretrained=False, pnet_rand=True, verbose=False)
    # The package's own call of `torch.load` refuses its file, which is in the old format.
    heads = load_plain(Path(lpips.__file__).parent / "weights/v0.1/vgg.pth")
    assert not theirs.load_state_dict(heads, strict=False).unexpected_keys
    trunk = timm.create_model("vgg16.tv_in1k", pretrained=True).features.state_dict()
    theirs.net.load_state_dict({key: trunk[key.partition(".")[2]] for key in theirs.net.state_dict()})
    first, second = to_tensor([tiny.photo(0), tiny.photo(1)], CPU).split(1)
    ours = load_distance()
    gap = ours(first, ours.describe(second))
    assert gap.lpips.item() == pytest.approx(theirs(first, second, normalize=True).item(), rel=1e-4)
    assert gap.mse.item() == pytest.approx((first - second).square().mean().item())
    assert all((head >= 0).all() for head in ours.heads)


def test_the_worst_window_finds_local_damage_and_flat_images_have_finite_gradients():
    distance, flat = tiny.distance(), torch.full((1, 3, 256, 256), 0.5)
    damaged = flat.clone()
    damaged[..., 48:80, 112:144] = 1
    gap = distance(damaged, distance.describe(flat))
    assert gap.windows.argmax().item() == 3 * 15 + 7
    assert gap.windows.max().item() == pytest.approx(64 * gap.lpips.item(), rel=1e-4)

    for weight in distance.stages.parameters():
        weight.zero_()
    distance(damaged.requires_grad_(), distance.describe(flat)).distance.backward()
    assert damaged.grad.isfinite().all()
