import re
import socket

import pytest
from huggingface_hub import constants


def test_the_benchmark_runs_on_random_weights_with_no_download(cli, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"reached {host}"))
    monkeypatch.setattr("apt_bench.generate.speed.TYPICAL_STEPS", 1)
    run = cli("bench", "--random-weights", "--edits", 1, "--images", 2)
    assert run.status == 0, run.err
    assert re.search(r"edit, 1 photos .* x one plain fp32 decode", run.out)
    assert re.findall(r"score, (\w+), 2 images", run.out) == ["resnet50", "vit_base_patch16_224"]


@pytest.mark.real
def test_pgd_is_compared_with_foolbox(cli):
    run = cli("bench-pgd", "--model", "resnet18", "--count", 2, "--param", "steps=3")
    assert run.status == 0, run.err
    assert re.findall(r"(foolbox|pgd), .*: fooled 100.0%", run.out) == ["foolbox", "pgd", "pgd"]
