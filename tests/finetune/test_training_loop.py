"""The tensor-level loop, on 8 x 8 images."""

import os
import sys
from dataclasses import replace
from importlib import import_module
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import Subset, TensorDataset

from apt_bench import InputError
from apt_bench.attacks.descent import Ball
from apt_bench.attacks.losses import log_odds
from apt_bench.finetune import training
from apt_bench.finetune.training import Pgd, TrainingOptions, scheduled, shares, train
from apt_bench.finetune.workers import Workers

OPTIONS = TrainingOptions(epochs=2, batch_size=16, rate=1e-2, pgd=Pgd("l2", 0.3, 2, 0.5), clean_share=0.25)


def examples(n, seed=0):
    """The first pixel tells the class by a wide margin, mostly; all others always do, by a narrow one."""
    draw = torch.Generator().manual_seed(seed)
    labels = torch.arange(n) % 2
    signs = (2.0 * labels - 1).view(-1, 1, 1, 1)
    images = 0.5 + 0.04 * signs + 0.02 * torch.randn(n, 1, 8, 8, generator=draw)
    images[:, 0, 0, 0] = 0.5 + 0.5 * signs.flatten() * (torch.rand(n, generator=draw) - 0.05).sign()
    return TensorDataset(images, labels)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 2))


def trained(options=OPTIONS, data=None, **arguments):
    net = network()
    train(net, data or examples(50), options, **arguments)
    return net


def flat(net):
    return torch.cat([tensor.flatten() for tensor in net.state_dict().values()])


def test_pgd_training_gives_up_the_fragile_features():
    images, labels = examples(200, seed=1).tensors

    def robust_accuracy(pgd):
        net = trained(TrainingOptions(epochs=10, batch_size=32, rate=2e-2, pgd=pgd), examples(256))
        attacked = Ball(images, "linf", 0.1).minimise(lambda x: log_odds(net(x), labels), 10, 0.03)
        return (net(attacked).argmax(1) == labels).float().mean()

    assert robust_accuracy(None) < 0.3
    assert robust_accuracy(Pgd("linf", 0.1, 3, warmup=0.2)) > 0.8


def test_the_seed_alone_decides_the_weights():
    first, second = trained(), network()
    torch.manual_seed(99)
    state = torch.get_rng_state()
    train(second, Subset(examples(50), range(50)), OPTIONS)
    assert torch.equal(flat(first), flat(second))
    assert torch.equal(state, torch.get_rng_state())
    assert not second.training
    assert not torch.equal(flat(first), flat(trained(replace(OPTIONS, seed=1))))


@pytest.mark.parametrize("passes", [5, 13, 22])
def test_an_interrupted_run_ends_with_the_same_weights(passes, tmp_path, monkeypatch):
    monkeypatch.setattr(training, "SAVE_SECONDS", 0)
    monkeypatch.setattr(training, "WORK_PER_SAVE", 0)
    net, calls, path = network(), iter(range(10**6)), tmp_path / "state.pt"

    def interrupt(*_):
        if next(calls) == passes:
            raise KeyboardInterrupt

    net.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        train(net, examples(50), OPTIONS, checkpoint=path)
    assert torch.load(path, weights_only=True)["steps"] == passes // 3
    assert torch.equal(flat(trained(checkpoint=path)), flat(trained()))
    with pytest.raises(InputError, match="other settings"):
        trained(replace(OPTIONS, rate=0.5), checkpoint=path)


def test_eval_mode_keeps_the_statistics_and_small_passes_change_nothing():
    options = replace(OPTIONS, train_mode=False)
    whole, in_parts = trained(options), trained(options, at_once=3)
    assert torch.equal(whole[2].running_mean, torch.zeros(8))
    assert not torch.allclose(flat(whole), flat(network()), atol=1e-2)
    assert torch.allclose(flat(whole), flat(in_parts), atol=1e-3)


def test_a_diverged_run_stops():
    data = examples(8)
    data.tensors[0][3] = torch.nan
    with pytest.raises(InputError, match="not finite at step 1"):
        trained(data=data)


@given(st.integers(1, 40), st.integers(1, 50), st.integers(1, 5))
def test_workers_share_every_example_once_an_epoch(count, batch_size, workers):
    options = TrainingOptions(epochs=2, batch_size=batch_size)
    taken = [s for rank in range(workers) for s in shares(count, options, Workers(rank, workers), 0)]
    for epoch in range(2):
        assert sorted(i for s in taken if s.epoch == epoch for i in s.indices.tolist()) == list(range(count))
    steps = len(taken) // workers
    assert all(s.total <= batch_size and 0 < scheduled(s.step, steps) <= 1 for s in taken)


def trained_unevenly():
    net = network()
    net[0].unused = nn.Linear(2, 2)
    # Of a batch of 5, one worker takes 3 in two passes and the other 2 in one.
    train(net, examples(10), replace(OPTIONS, batch_size=5, train_mode=False, weight_decay=1), at_once=2)
    return flat(net)


def worker(rank, folder):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
    torch.save(trained_unevenly(), folder / f"{rank}.pt")
    torch.distributed.destroy_process_group()


def test_workers_agree_despite_uneven_passes_and_an_unused_layer(tmp_path, monkeypatch):
    # Forking a process with threads can deadlock, and a spawned one has to import its function.
    monkeypatch.syspath_prepend(Path(__file__).parent)
    torch.multiprocessing.spawn(import_module(Path(__file__).stem).worker, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in range(2))
    assert torch.equal(first, second) and torch.allclose(first, trained_unevenly(), atol=1e-3)
