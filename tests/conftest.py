import os
import shutil
from types import SimpleNamespace

import pytest
from hypothesis import settings

from apt_bench.runtime import hub_timeouts

os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def model_index(tmp_path_factory):
    """Keeps the models that tests fine-tune out of the user's cache."""
    os.environ["APT_BENCH_MODEL_INDEX"] = str(tmp_path_factory.mktemp("model-index"))


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """The default workspace of every test."""
    from apt_bench.benchmark.workspace import Workspace

    monkeypatch.setenv("APT_BENCH_WORKSPACE", str(tmp_path / "workspace"))
    return Workspace.at()


@pytest.fixture(autouse=True)
def usual_hub_timeouts(request, monkeypatch):
    """The machine's timeouts are for its way to the Hub, which only the `real` tests take."""
    if not request.node.get_closest_marker("real"):
        from huggingface_hub import constants

        for name in hub_timeouts.VARIABLES:
            monkeypatch.delenv(name, raising=False)
            monkeypatch.setattr(constants, name, getattr(constants, name.replace("HF_HUB", "DEFAULT")))


@pytest.fixture
def cli(capsys):
    """Runs `apt-bench ARGS` in this process and returns its `status`, `out` and `err`."""
    from apt_bench.cli import main

    def run(*args):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
