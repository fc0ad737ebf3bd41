"""timm, torchvision and transformers, with checkpoints and local folders."""

import argparse
import errno
import os
import subprocess
import sys

import numpy as np
import pytest
import timm
import tiny
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file
from sharing.loopback import FixedSite, Reply, refusal
from timm.models._hub import save_for_hf

from apt_bench.models.building import failures_explained, without_random_init
from apt_bench.models.from_transformers import Logits
from apt_bench.models.loading import ModelOptions, load_classifier
from apt_bench.photos.classes import imagenet_classes
from apt_bench.runtime.errors import EnvironmentFailure, InputError

PHOTO = tiny.photo(0)


def assert_same(classifier, network):
    images = classifier.prepare(PHOTO)[None]
    torch.testing.assert_close(
        classifier.score(images), network.eval()(images).detach(), atol=1e-4, rtol=1e-4
    )


def load(name, checkpoint, content=None, **options):
    if content is not None:
        torch.save(content, checkpoint)
    return load_classifier(
        name, ModelOptions(**{"checkpoint": checkpoint, "classes": tiny.CLASSES} | options)
    )


def prefixed(prefix, state):
    return {prefix + key: value for key, value in state.items()}


@pytest.fixture(scope="module")
def trained():
    torch.manual_seed(0)
    return timm.create_model("test_resnet", num_classes=5)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """An empty cache, and a loopback Hub that answers every request with `reply`."""
    server = FixedSite(Reply(403))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    yield server
    server.close()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("convnxt_large", "Did you mean convnext_large"),
        ("ResNet50", "Did you mean resnet50"),
        ("resnet50.a1_1k", "Did you mean resnet50.a1_in1k"),
        ("convnext_large.fb_in22k", "imagenet-22k.*use convnext_large.fb_in1k"),
        ("vit_huge_patch14_224", "no classification head"),
        ("torchvision:resnet5", "Did you mean resnet50"),
        ("torchvision:resnet50.V9", "IMAGENET1K_V1"),
        ("transformer:a/b", "Did you mean transformers:"),
        ("google/vit-base-patch16-224", "transformers:google/vit-base-patch16-224"),
        ("best.pth", "--checkpoint best.pth"),
        ("local-dir:/no/such/folder", "config.json"),
        ("transformers:/no/such/folder", "neither a folder"),
    ],
)
def test_a_wrong_name_gets_one_message_before_any_request(hub, name, message):
    with pytest.raises(InputError, match=message):
        load_classifier(name)
    assert not hub.requests


@pytest.mark.parametrize("name", ["test_resnet", "hf-hub:some/model", "transformers:some/model"])
def test_a_failed_download_differs_from_a_missing_model(hub, name):
    with pytest.raises(EnvironmentFailure, match="download failed"):
        load_classifier(name)
    hub.reply = refusal(404, "RepoNotFound")
    with pytest.raises(InputError, match="no such model"):
        load_classifier(name)
    assert hub.requests


def test_a_full_disk_is_not_blamed_on_the_input():
    with pytest.raises(OSError, match="No space"), failures_explained("load"):
        raise OSError(errno.ENOSPC, "No space left on device")


def test_convnext_large_resolves_and_runs_from_the_cache(hub, monkeypatch):
    """The download is replaced by zeros of the right shapes, and a bias that picks one class."""
    with torch.device("meta"):
        shapes = timm.create_model("convnext_large").state_dict()
    state = {key: torch.zeros(()).expand(value.shape) for key, value in shapes.items()}
    state["head.fc.bias"] = torch.eye(1000)[7]
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", lambda *args, **kwargs: state)
    classifier = load_classifier("convnext_large", ModelOptions(preprocess="size=64"))
    assert classifier.name == "convnext_large.fb_in22k_ft_in1k"
    assert classifier.classes == imagenet_classes()
    assert classifier.predict([PHOTO]) == [7]


def test_a_cached_model_costs_no_request(hub, tmp_path):
    network = timm.create_model("test_resnet")
    repository = tmp_path / "hub" / "models--timm--test_resnet.r160_in1k"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text("a" * 40)
    save_for_hf(network, repository / "snapshots" / ("a" * 40), safe_serialization=True)
    classifier = load_classifier("test_resnet")
    assert classifier.name == "test_resnet.r160_in1k" and not hub.requests
    assert_same(classifier, network)


def test_skipping_random_init_leaves_buffers_and_the_generator_alone():
    state = torch.get_rng_state()
    with without_random_init():
        layer, buffer = torch.nn.Linear(4, 4), torch.empty(4).normal_()
    assert not layer.weight.any() and buffer.any()
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"model": prefixed("module.", state), "best": np.float64(0.9)},
        lambda state: {"model_state_dict": prefixed("_orig_mod.module.", state), "epoch": 3},
        lambda state: {"state_dict": prefixed("model.", state) | {"criterion.weight": torch.ones(5)}},
        lambda state: {
            "state_dict": {key: 0 * value for key, value in state.items()},
            "state_dict_ema": state,
        },
    ],
)
def test_checkpoint_wrappers_and_prefixes(tmp_path, trained, wrap):
    classifier = load("test_resnet", tmp_path / "best.pt", wrap(trained.state_dict()))
    assert_same(classifier, trained)
    assert classifier.name == f"test_resnet@best.pt#{classifier.identity.weights[:8]}"


def test_safetensors_and_the_note_on_preprocessing(tmp_path, trained, capsys):
    save_file(trained.state_dict(), tmp_path / "best.safetensors")
    assert_same(load("test_resnet", tmp_path / "best.safetensors"), trained)
    assert "preprocessing of test_resnet.r160_in1k: size=160" in capsys.readouterr().err


def test_timm_trainer_arguments_set_the_size_and_statistics(tmp_path):
    network = timm.create_model("test_vit", num_classes=5, img_size=64, global_pool="avg")
    args = argparse.Namespace(model="test_vit", img_size=64, mean=[0.1], std=None, gp="avg", output=tmp_path)
    content = {"arch": "test_vit", "version": 2, "args": args, "state_dict": network.state_dict()}
    classifier = load("test_vit", tmp_path / "last.pth.tar", content)
    assert_same(classifier, network)
    assert (classifier.identity.preprocessing.size, classifier.identity.preprocessing.mean) == (
        64,
        (0.1,) * 3,
    )
    for name in ("1", "2", "3", "4", "10"):
        (tmp_path / name).mkdir()
    with pytest.raises(InputError, match="1, 2, 3, 4, 10"):
        load("test_vit", tmp_path / "last.pth.tar", classes=tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: {k: v for k, v in state.items() if not k.startswith("fc")}, "lacks fc.weight"),
        (lambda state: state | {"layer9.weight": torch.ones(1)}, "no place for layer9.weight"),
        (lambda state: state | {"bn1.weight": torch.ones(1)}, "another shape for bn1.weight"),
        (lambda state: {"epoch": 3}, "no state dict"),
        (lambda state: tiny.network(), "Python object"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, trained, change, message):
    with pytest.raises(InputError, match=message):
        load("test_resnet", tmp_path / "best.pt", change(dict(trained.state_dict())))


def test_a_checkpoint_runs_no_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(InputError, match="not loaded"):
        load("test_resnet", tmp_path / "best.pt", {"state_dict": MakesAFolder()})
    assert not (tmp_path / "made").exists()


def test_a_truncated_or_missing_checkpoint_is_bad_input(tmp_path, trained):
    path = tmp_path / "best.pt"
    with pytest.raises(InputError, match="not a file"):
        load("test_resnet", path)
    torch.save(trained.state_dict(), path)
    whole = path.read_bytes()
    for length in (0, 100, 10_000, len(whole) // 2):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=r"best\.pt"):
            load("test_resnet", path)


def test_local_dir_names_its_classes_and_not_its_path(tmp_path, trained):
    save_for_hf(
        trained, tmp_path / "mine", model_config={"label_names": list(tiny.CLASSES)}, safe_serialization=True
    )
    classifier = load_classifier(f"local-dir:{tmp_path}/mine/")
    assert classifier.classes == tiny.CLASSES and classifier.name.startswith("local-dir:mine#")
    assert_same(classifier, trained)


@pytest.mark.parametrize("name", ["squeezenet1_1", "mnasnet0_5"])
def test_torchvision_checkpoints(tmp_path, name):
    network = torchvision.models.get_model(name, num_classes=5)
    assert_same(load(f"torchvision:{name}", tmp_path / "best.pt", dict(network.state_dict())), network)


@pytest.mark.parametrize("zipped", [True, False])
def test_torchvision_weights_from_its_cache(tmp_path, monkeypatch, zipped):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    network = torchvision.models.squeezenet1_1()
    file = (
        tmp_path / "hub" / "checkpoints" / torchvision.models.SqueezeNet1_1_Weights.DEFAULT.url.split("/")[-1]
    )
    file.parent.mkdir(parents=True)
    torch.save(network.state_dict(), file, _use_new_zipfile_serialization=zipped)
    classifier = load_classifier("torchvision:squeezenet1_1")
    assert classifier.name == "torchvision:squeezenet1_1.IMAGENET1K_V1"
    assert_same(classifier, network)


def save_transformers_model(folder, head=True):
    from transformers import ResNetConfig, ResNetForImageClassification, ResNetModel

    config = ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], id2label=dict(enumerate(tiny.CLASSES))
    )
    model = (ResNetForImageClassification if head else ResNetModel)(config).eval()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("kind", "settings", "resize"),
    [
        ("ViT", {"size": 64}, 64),
        ("ConvNext", {"size": {"shortest_edge": 224}, "crop_pct": 0.875}, 256),
        ("DeiT", {"size": 438, "crop_size": 384}, 438),
        ("MobileViT", {"size": {"shortest_edge": 288}, "crop_size": 256}, 288),  # BGR, not normalised
    ],
)
def test_transformers_models_get_their_own_processor_and_a_matching_twin(tmp_path, kind, settings, resize):
    import transformers

    model, processor = (
        save_transformers_model(tmp_path),
        getattr(transformers, f"{kind}ImageProcessor")(**settings),
    )
    processor.save_pretrained(tmp_path)
    classifier = load_classifier(f"transformers:{tmp_path}")
    prepared = classifier.prepare(PHOTO)
    expected = model(**processor(Image.fromarray(PHOTO), return_tensors="pt")).logits.detach()
    torch.testing.assert_close(classifier.score(prepared[None]), expected)
    assert classifier.classes == tiny.CLASSES and classifier.identity.preprocessing.resize == resize
    twin = classifier.normalize(classifier.resize_and_crop(torch.tensor(PHOTO).permute(2, 0, 1)[None] / 255))
    assert (twin[0] - prepared).abs().mean() < 0.01
    overridden = load_classifier(f"transformers:{tmp_path}", ModelOptions(preprocess=tiny.PREPROCESSING))
    assert torch.equal(overridden.prepare(PHOTO), tiny.classifier().prepare(PHOTO))


def test_transformers_never_adds_a_random_head_or_guesses_a_processor(tmp_path):
    model = save_transformers_model(tmp_path, head=False)
    with pytest.raises(InputError, match="no image classification head"):
        load_classifier(f"transformers:{tmp_path}")
    model.config.architectures = None
    model.config.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="no weights for classifier"):
        load_classifier(f"transformers:{tmp_path}")
    save_transformers_model(tmp_path)
    with pytest.raises(InputError, match="does not declare its preprocessing"):
        load_classifier(f"transformers:{tmp_path}")


def test_transformers_shows_no_bar_for_our_load_and_still_does_for_the_callers(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("transformers.utils.logging._tqdm_active", True)
    model = save_transformers_model(tmp_path)
    load_classifier(f"transformers:{tmp_path}", ModelOptions(preprocess=tiny.PREPROCESSING))
    assert "Loading weights" not in capsys.readouterr().err
    type(model).from_pretrained(tmp_path)
    assert "Loading weights" in capsys.readouterr().err


def test_a_timm_name_imports_no_other_model_library():
    code = (
        "import sys, apt_bench.models.from_timm;"
        "assert not {'transformers', 'open_clip', 'onnx', 'onnxruntime'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_broken_xet_download_is_the_environments_fault():
    from huggingface_hub.errors import XetDownloadError

    with pytest.raises(EnvironmentFailure, match="download failed"), failures_explained("load"):
        raise XetDownloadError("cut")


@pytest.mark.parametrize(
    "name", [b"pathlib._local\nPosixPath", b"pathlib._local\nWindowsPath", b"pathlib\nWindowsPath"]
)
def test_a_checkpoint_may_hold_a_path_from_any_python_and_system(tmp_path, trained, name):
    path = tmp_path / "best.pt"
    torch.save({"model": trained.state_dict(), "out": tmp_path}, path, _use_new_zipfile_serialization=False)
    ours = f"{type(tmp_path).__module__}\n{type(tmp_path).__name__}".encode()
    assert ours in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(ours, name))
    assert_same(load("test_resnet", path), trained)


def save_vit(folder, **processing):
    from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = ViTForImageClassification(
        ViTConfig(image_size=32, id2label=dict(enumerate(tiny.CLASSES)), **sizes)
    )
    model.save_pretrained(folder)
    ViTImageProcessor(size=32, **processing).save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize("resizes", [True, False])
def test_a_small_transformers_model_gets_a_small_photos_own_pixels(tmp_path, resizes):
    save_vit(tmp_path, do_resize=resizes)
    classifier, photo = load_classifier(f"transformers:{tmp_path}"), PHOTO[:32, :32]
    assert classifier.identity.preprocessing.resize == 32 and classifier.prepare(PHOTO).shape == (3, 32, 32)
    torch.testing.assert_close(classifier.prepare(photo), torch.tensor(photo).permute(2, 0, 1) / 127.5 - 1)


def test_an_adapter_is_never_passed_over(tmp_path, monkeypatch):
    save_vit(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    monkeypatch.setattr("apt_bench.models.from_transformers.is_peft_available", lambda: False)
    with pytest.raises(InputError, match="pip install peft"):
        load_classifier(f"transformers:{tmp_path}")


def test_an_adapter_beside_full_weights_is_merged_in(tmp_path):
    peft = pytest.importorskip("peft")
    model = save_vit(tmp_path)
    base = load_classifier(f"transformers:{tmp_path}")
    settings = {"target_modules": "all-linear", "modules_to_save": ["classifier"]}
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=6, **settings))
    for weight in adapted.parameters():
        weight.data += weight.requires_grad * 0.3 * torch.randn_like(weight)
    adapted.save_pretrained(tmp_path)
    classifier = load_classifier(f"transformers:{tmp_path}")
    assert_same(classifier, Logits(adapted, bgr=False))
    assert classifier.identity.weights != base.identity.weights
    assert classifier.network.state_dict().keys() == base.network.state_dict().keys()
    file = tmp_path / "adapter_model.safetensors"
    save_file(load_file(file) | {"base_model.model.gone.lora_A.weight": torch.ones(2, 8)}, file)
    with pytest.raises(InputError, match="cannot load all of the adapter"):
        load_classifier(f"transformers:{tmp_path}")
