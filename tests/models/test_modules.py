"""Users' own modules and factories."""

import importlib
import sys

import numpy as np
import pytest
import tiny
import torch
from torch import nn
from torchvision.transforms import Normalize

from apt_bench.models.loading import ModelOptions, load_classifier
from apt_bench.runtime.errors import InputError

PHOTOS = [tiny.photo(seed) for seed in range(8)]


def load(module, **options):
    return load_classifier(
        module, ModelOptions(**{"classes": tiny.CLASSES, "preprocess": tiny.PREPROCESSING} | options)
    )


def scores(classifier, photos=PHOTOS):
    return classifier.score(torch.stack([classifier.prepare(photo) for photo in photos]))


class Then(nn.Module):
    """The tiny network, with a function on its output."""

    def __init__(self, function):
        super().__init__()
        self.body, self.function = tiny.network(), function

    def forward(self, images):
        return self.function(self.body(images))


def test_the_callers_module_is_left_as_it_was():
    module = tiny.network().train().double()
    before = {key: value.clone() for key, value in module.state_dict().items()}
    classifier = load(module)
    assert module.training and all(p.requires_grad and p.dtype == torch.float64 for p in module.parameters())
    assert all(torch.equal(value, before[key]) for key, value in module.state_dict().items())
    assert classifier.identity.weights == tiny.classifier().identity.weights
    assert classifier.name == f"Sequential#{classifier.identity.weights[:8]}"


def test_a_module_in_training_mode_answers_alike_at_any_batch_size():
    classifier = load(tiny.network().train())
    alone = torch.cat([scores(classifier, [photo]) for photo in PHOTOS])
    torch.testing.assert_close(alone, scores(classifier))
    torch.testing.assert_close(alone, scores(tiny.classifier()))


@pytest.mark.parametrize(
    "function",
    [lambda z: z.softmax(1), lambda z: {"logits": z}, lambda z: (z,), lambda z: z[..., None, None]],
)
def test_every_form_of_output_gives_the_same_probabilities(function):
    classifier = load(Then(function))
    torch.testing.assert_close(scores(classifier).softmax(1), scores(tiny.classifier()).softmax(1))
    assert classifier.differentiable


def test_small_positive_logits_are_not_taken_for_probabilities():
    torch.testing.assert_close(
        scores(load(Then(lambda z: z / 50 + 0.5))), scores(tiny.classifier()) / 50 + 0.5
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda z: z + 0.01 * torch.randn_like(z), "randomised"),
        (lambda z: nn.functional.dropout(z), "randomised"),
        (lambda z: z - z.mean(0), "rest of the batch"),
        (torch.sigmoid, "sigmoid"),
        (lambda z: (z, z), "returned a tuple"),
        (lambda z: z.argmax(1), "torch.int64"),
        (lambda z: z[:, :1], "one output"),
        (lambda z: z * torch.nan, "NaN"),
    ],
)
def test_outputs_that_cannot_be_scored_are_refused_by_name(function, message):
    with pytest.raises(InputError, match=message):
        load(Then(function))


@pytest.mark.parametrize(
    "function", [torch.Tensor.detach, lambda z: torch.from_numpy(z.numpy()), torch.round]
)
def test_a_module_without_gradients_is_for_scoring_only(function):
    assert not load(Then(lambda z: function(10 * z))).differentiable


@pytest.mark.parametrize("first", [lambda x: x, torch.Tensor.contiguous])
def test_view_works_in_scoring_attacking_and_the_fast_copy(first):
    class Viewing(Then):
        def forward(self, images):
            return self.body[4](self.body[:3](first(images)).view(len(images), -1))

    classifier, expected = load(Viewing(None)), scores(tiny.classifier())
    torch.testing.assert_close(scores(classifier), expected)
    torch.testing.assert_close(scores(classifier.optimized("bf16")), expected, atol=0.05, rtol=0)
    images = torch.rand(2, 3, 256, 256, requires_grad=True)
    classifier.optimized("fp32")(images).sum().backward()
    assert images.grad.any()


def test_preprocessing_is_never_guessed():
    with pytest.raises(InputError, match=r"does not declare its preprocessing \(size, mean, std\)"):
        load(tiny.network(), preprocess=None)
    with pytest.raises(InputError, match=r"\(mean, std\)"):
        load(tiny.network(), preprocess="size=32")
    with pytest.raises(InputError, match="run Sequential on 64 x 64"):
        load(tiny.network(), preprocess="size=64,mean=0,std=1")


def test_a_module_with_its_own_normalisation_is_normalised_once():
    module = nn.Sequential(Normalize([0.5] * 3, [0.25] * 3), tiny.network())
    with pytest.raises(InputError, match="normalised twice"):
        load(module)
    classifier = load(module, preprocess="size=32,resize=36,interpolation=bicubic,mean=0,std=1")
    torch.testing.assert_close(scores(classifier), scores(tiny.classifier()))


def test_parallel_wrappers_and_inference_mode_change_nothing():
    with torch.inference_mode():
        classifier = load(nn.DataParallel(tiny.network()))
    assert classifier.identity == load(tiny.network()).identity
    assert classifier.differentiable


def test_a_loaded_classifier_can_only_be_renamed():
    classifier = tiny.classifier()
    assert load_classifier(classifier) is classifier
    assert load_classifier(classifier, ModelOptions(name="mine")).name == "mine"
    with pytest.raises(InputError, match="already loaded"):
        load(classifier)


FACTORY = """
import layers

def build():
    print("building")
    model = layers.make()
    model.preprocess = "size=32,resize=36,interpolation=bicubic,mean=0.5,std=0.25"
    model.classes = ["ant", "bee", "cat", "dog", "eel"]
    return model

def broken():
    return 1 / 0

def nothing():
    pass
"""


def write_factory(folder, seed=0):
    folder.mkdir(exist_ok=True)
    (folder / "layers.py").write_text(f"import tiny\ndef make():\n    return tiny.network({seed})\n")
    (folder / "net.py").write_text(FACTORY)
    return f"{folder}/net.py"


def test_factories_declare_themselves_and_import_their_own_neighbours(tmp_path, capsys):
    for seed in (0, 1):
        classifier = load_classifier(write_factory(tmp_path / str(seed), seed) + ":build")
        torch.testing.assert_close(scores(classifier), scores(tiny.classifier(seed)))
        assert classifier.classes == tiny.CLASSES
        assert classifier.name.startswith("net.py:build#")
    assert capsys.readouterr().out == ""


CHECKOUT = """
import pathlib, sys, tiny, torch
sys.path.{how}str(pathlib.Path(__file__).parents[1]))
from mylib.model import make

class Net(torch.nn.Sequential):
    def forward(self, images):
        from mylib.late import SHIFT

        return super().forward(images) + SHIFT

def build():
    return Net(make())
"""


@pytest.mark.parametrize(
    ("how", "imported"), [("insert(0, ", False), ("append(", False), ("insert(0, ", True)]
)
@pytest.mark.parametrize("marker", ["__init__.py", "README"])
def test_two_checkouts_each_run_their_own_code(tmp_path, monkeypatch, how, imported, marker):
    for seed in (0, 1):
        for name, text in {
            "ci/build.py": CHECKOUT.format(how=how),
            f"mylib/{marker}": "",
            "mylib/model.py": f"import tiny\nmake = lambda: tiny.network({seed})",
            "mylib/late.py": f"SHIFT = {seed}",
        }.items():
            (path := tmp_path / str(seed) / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    if imported:  # as where the first checkout is installed
        monkeypatch.syspath_prepend(tmp_path / "0")
        importlib.import_module("mylib.model")
    path, before = list(sys.path), sys.modules.get("mylib.model")
    try:
        models = [load(f"{tmp_path}/{seed}/ci/build.py:build") for seed in (0, 1)]
        for seed, model in enumerate(models):
            torch.testing.assert_close(scores(model.optimized("fp32")), scores(tiny.classifier(seed)) + seed)
        assert (sys.path, sys.modules.get("mylib.model")) == (path, before)
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "mylib"]:
            del sys.modules[name]


def test_a_factory_takes_a_checkpoint(tmp_path):
    torch.save(nn.DataParallel(tiny.network(3)).state_dict(), tmp_path / "best.pt")
    classifier = load_classifier(
        write_factory(tmp_path) + ":build", ModelOptions(checkpoint=tmp_path / "best.pt")
    )
    torch.testing.assert_close(scores(classifier), scores(tiny.classifier(3)))


def test_other_code_or_class_names_make_another_identity(tmp_path):
    name = write_factory(tmp_path) + ":build"
    first = load_classifier(name).identity
    assert load_classifier(name).identity == first
    with (tmp_path / "layers.py").open("a") as file:
        file.write("BLUR = 2\n")
    edited = load_classifier(name).identity
    assert edited.weights == first.weights and edited.variant != first.variant
    assert load(tiny.network()).identity != load(tiny.network(), classes=tiny.CLASSES[::-1]).identity


@pytest.mark.parametrize(
    ("suffix", "message"),
    [
        (":biuld", "Did you mean build"),
        (":broken", "ZeroDivisionError"),
        (":nothing", "NoneType"),
        ("", "net.py:build"),
    ],
)
def test_a_faulty_factory_gets_one_message(tmp_path, suffix, message):
    with pytest.raises(InputError, match=message):
        load_classifier(write_factory(tmp_path) + suffix)


def test_a_bgr_model_gets_blue_first_with_its_own_statistics():
    steps = "size=32,crop=1,mean=103.53/255,116.28/255,123.675/255,std=1/255"
    classifier, photo = load(tiny.network(), preprocess=f"{steps},channels=BGR"), tiny.photo(0)[:32, :32]
    as_caffe_does = (
        torch.tensor(photo[..., ::-1] - np.array([103.53, 116.28, 123.675])).float().permute(2, 0, 1)
    )
    expected = tiny.network()(as_caffe_does[None]).detach()
    torch.testing.assert_close(scores(classifier, [photo]), expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(
        classifier(torch.tensor(photo).permute(2, 0, 1)[None] / 255), expected, atol=1e-3, rtol=0
    )
    assert (
        load(tiny.network(), preprocess="size=32,mean=0,std=1,channels=bgr").identity
        != load(tiny.network(), preprocess="size=32,mean=0,std=1").identity
    )


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos", "nearest"])
def test_a_photo_of_the_models_size_is_not_resampled(interpolation):
    classifier = load(tiny.network(), preprocess=f"size=32,mean=0,std=1,interpolation={interpolation}")
    photo = np.random.default_rng(0).integers(0, 256, (32, 32, 3), dtype=np.uint8)
    own = torch.tensor(photo).permute(2, 0, 1) / 255
    assert torch.equal(classifier.prepare(photo), own)
    assert torch.equal(classifier.resize_and_crop(own[None])[0], own)
