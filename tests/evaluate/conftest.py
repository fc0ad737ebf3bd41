import pytest
import tiny
import torch
from sharing.loopback import FixedSite, Reply

from apt_bench.models.classifier import Classifier
from apt_bench.runtime.errors import EnvironmentFailure


@pytest.fixture(autouse=True)
def inception_server(monkeypatch, tmp_path):
    """Stands in for the home of the Inception file. It answers 404 until given another `reply`."""
    site = FixedSite(Reply(404))
    monkeypatch.setattr("apt_bench.metrics.fid.WEIGHTS_URL", f"{site.url}/inception.pth")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    yield site
    site.close()


@pytest.fixture(autouse=True)
def _clip_out_of_reach(monkeypatch):
    def load_clip():
        raise EnvironmentFailure("Could not download CLIP.")

    monkeypatch.setattr("apt_bench.evaluate.report.load_clip", load_clip)


@pytest.fixture(autouse=True)
def _timm_inception_out_of_reach(monkeypatch):
    def model_file(*_):
        raise EnvironmentFailure("Could not download timm's Inception.")

    monkeypatch.setattr("apt_bench.metrics.fid.model_file", model_file)


@pytest.fixture(scope="session")
def generator(tmp_path_factory):
    return tiny.generator_folder(tmp_path_factory.mktemp("generators") / "tiny-vae")


@pytest.fixture
def tiny_attack(generator, monkeypatch):
    """Flags that make the real recipe run on tiny networks."""
    monkeypatch.setattr("apt_bench.white_box.load_distance", tiny.distance)
    params = tiny.RECIPE | {"generator": generator, "steps": 1, "views": 1}
    return [flag for key, value in params.items() for flag in ("--param", f"{key}={value}")]


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """24 rows, made for `tiny.classifier(0)`. Shared, so tests must not change it."""
    return tiny.image_set(tmp_path_factory.mktemp("sets") / "small", 24)


@pytest.fixture(scope="session")
def other(tmp_path_factory):
    """Other edits of the first 12 originals of `small`."""
    return tiny.image_set(tmp_path_factory.mktemp("sets") / "other", 12, seed=1)


@pytest.fixture(scope="session")
def large(tmp_path_factory):
    """120 rows in three shards."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("apt_bench.benchmark.imageset.ROWS_PER_SHARD", 50)
        return tiny.image_set(tmp_path_factory.mktemp("sets") / "large", 120)


@pytest.fixture
def batches(monkeypatch):
    """The size of every batch that any classifier scores."""
    sizes, score = [], Classifier.score

    def counting(self, prepared):
        sizes.append(len(prepared))
        return score(self, prepared)

    monkeypatch.setattr(Classifier, "score", counting)
    return sizes


@pytest.fixture
def factory(tmp_path):
    """Writes `tiny.network(seed)` as a user's file and returns its `--model`. `extra` may change `model`."""

    def write(seed=0, extra="pass"):
        path = tmp_path / f"net{seed}.py"
        path.write_text(
            "import os, pathlib, time, tiny, torch\n"
            "def build():\n"
            f"    model = tiny.network({seed})\n"
            "    model.classes, model.preprocess = tiny.CLASSES, tiny.PREPROCESSING\n"
            f"    {extra}\n"
            "    return model\n"
        )
        return f"{path}:build"

    return write


@pytest.fixture(scope="session")
def inception_file(tmp_path_factory):
    """Random weights that keep the signal alive through the layers, in torch's old format."""
    from unittest import mock

    from torch_fidelity import FeatureExtractorInceptionV3 as Inception

    with torch.random.fork_rng(), mock.patch("torch.load"), mock.patch.object(Inception, "load_state_dict"):
        torch.manual_seed(0)
        state = Inception("random", ["2048"], "unread").state_dict()
    path = tmp_path_factory.mktemp("fid") / "inception.pth"
    state = {key: value * 6**0.5 if "conv." in key else value for key, value in state.items()}
    torch.save(state, path, _use_new_zipfile_serialization=False)
    return path
