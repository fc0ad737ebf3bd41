import json
import math
import shutil
import textwrap
from functools import partial

import pytest
import tiny
import torch

from apt_bench.attacks.recipe import RECIPES, load_recipe, parse_params, recipe_name
from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.manifest import Manifest
from apt_bench.benchmark.workspace import SAMPLE
from apt_bench.models.representation import Representation
from apt_bench.photos.pixels import decode_png
from apt_bench.runtime.errors import InputError

PLUGIN = """
    import torch

    def attack(classifier, images, labels, seeds, radius=8 / 255, repeats=1, name="a", loud=False):
        images.requires_grad_()
        torch.nn.functional.cross_entropy(classifier(images), labels).backward()
        return images + radius * images.grad.sign()
"""


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "mine.py").write_text(textwrap.dedent(PLUGIN))
    return f"{tmp_path / 'mine.py'}:attack"


@pytest.mark.parametrize("typed", ["8/255", " 8 / 255", 8 / 255, "0.0314"])
def test_a_radius_is_read_as_people_type_it(typed):
    assert load_recipe("PGD", {"radius": typed}).radius == 8 / 255


@pytest.mark.parametrize(
    ("recipe", "params", "message"),
    [
        ("pgd", {"radius": "8"}, "4 levels as 4/255"),
        ("pgd", {"radius": "0.03"}, "7.65 levels.*8/255"),
        ("pgd", {"radius": "1/0"}, "not a number"),
        ("pgd", {"radius": "1e999"}, "not a number"),
        ("pgd", {"distance": 0.1}, "no key 'distance'"),
        ("pgd", {"method": "ssah"}, "no key 'method'"),
        ("pgd+apt", {"steps": 1}, "pgd.steps or apt.steps"),
        ("pgd+apt", {"pdg.steps": 1}, "Did you mean pgd.steps"),
        ("pgd+apt", {"apt.steps": -1}, "recipe apt is not valid"),
        ("pgd+", {}, "not a file or a recipe"),
        ([], {}, "not a file or a recipe"),
        ("pgd+pgd", {}, "each recipe once"),
        ("pgd+song", {}, "cannot be part of a chain"),
        ("mine.py", {}, "mine.py:attack"),
        (lambda model, images: images, {}, "must take"),
    ],
)
def test_a_wrong_recipe_names_its_cause(recipe, params, message):
    with pytest.raises(InputError, match=message):
        load_recipe(recipe, params)


def test_keys_reach_their_stage(tmp_path):
    path = tmp_path / "a+b.toml"
    path.write_text('extends = "ssah + lin-pixel"\nmargin = 0.3\npgd.steps = 7\n[ssah]\nsteps = 9\n')
    chain = load_recipe(str(path), {"radius": "2/255", "precision": "fp32"})
    ssah, _, pgd = chain.stages.values()
    assert list(chain.stages) == ["ssah", "reconstruct", "pgd"]
    assert (ssah.margin, ssah.steps, pgd.steps, pgd.radius) == (0.3, 9, 7, 2 / 255)
    assert {stage.precision for stage in chain.stages.values()} == {chain.precision} == {"fp32"}
    assert load_recipe("pgd+apt").model_dump_json() != load_recipe("pgd+apt", {"views": 2}).model_dump_json()
    assert recipe_name(f"SSAH + {tmp_path}/Mine.toml+{tmp_path}/x.py:f") == "ssah+mine+x.py:f"


def test_a_users_file_attacks_with_its_own_keys(make, plugin):
    image_set = make(
        recipe=f"{plugin}+pgd", params={"mine.py:attack.radius": "6/255", "steps": 0, "loud": "yes"}
    )
    settings = image_set.manifest.settings
    assert settings.recipe_name == "mine.py:attack+pgd"
    assert json.dumps(settings.recipe["mine.py:attack.arguments"]) == json.dumps(
        {"radius": 6 / 255, "repeats": 1, "name": "a", "loud": True}
    )
    assert settings.recipe["pgd.precision"] == "fp32"
    assert {abs(decode_png(r.image).astype(int) - decode_png(r.original)).max() for r in image_set} == {10}


def test_a_changed_attack_never_passes_for_the_finished_set(make, plugin, tmp_path):
    make(recipe=plugin, params={})
    (tmp_path / "mine.py").write_text(textwrap.dedent(PLUGIN).replace("+ radius", "- radius"))
    with pytest.raises(InputError, match=r"recipe\.code"):
        make(recipe=plugin, params={})

    def brighter(by):
        return lambda classifier, images, labels, seeds: images + by

    make(recipe=brighter(0.1), params={}, out=tmp_path / "closure")
    make(recipe=brighter(0.1), params={}, out=tmp_path / "closure")
    with pytest.raises(InputError, match=r"recipe\.code"):
        make(recipe=brighter(0.2), params={}, out=tmp_path / "closure")


def test_plain_random_draws_of_a_users_attack_follow_the_seed(make, tmp_path):
    run = partial(make, recipe=lambda model, x, y, seeds: x + 0.1 * torch.rand_like(x), params={})
    first, again, other = (
        run(seed=s, out=tmp_path / n).manifest.digest for s, n in zip([0, 0, 1], "abc", strict=True)
    )
    assert first == again != other


@pytest.mark.parametrize(
    ("attack", "message"),
    [
        (lambda model, x, y, seeds: x[0], r"float32 \[3, 256, 256\]"),
        (lambda model, x, y, seeds: (x, x), "returned tuple"),
        (lambda model, x, y, seeds: 255 * x, r"outside \[0, 1\]"),
        (lambda model, x, y, seeds: 1 / 0, "ZeroDivisionError"),
        (lambda model, x, y, seeds, radius: x, "radius: Field required"),
    ],
)
def test_a_faulty_attack_is_named(make, attack, message):
    with pytest.raises(InputError, match=message):
        make(recipe=attack, params={})


@pytest.mark.parametrize("name", ["test_resnet", "test_vit", "test_convnext", "test_efficientnet"])
def test_the_representation_is_timms_own(name):
    import timm

    from apt_bench.models.loading import load_classifier

    network = timm.create_model(name).eval()
    model, images = load_classifier(network), torch.rand(2, 3, 64, 64)
    prepared = model.normalize(model.resize_and_crop(images))
    expected = network.forward_head(network.forward_features(prepared), pre_logits=True)
    torch.testing.assert_close(Representation.of(model)(images), expected, atol=1e-4, rtol=1e-3)


def test_a_model_without_a_head_has_no_representation():
    from dataclasses import replace

    layers = torch.nn.Conv2d(3, 16, 4, 4), torch.nn.Flatten(), torch.nn.AdaptiveAvgPool1d(5)
    with pytest.raises(InputError, match="no pooled features"):
        Representation.of(replace(tiny.classifier(), network=torch.nn.Sequential(*layers)))


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.toml")), ids=lambda path: path.stem)
def test_a_copy_of_a_bundled_file_is_that_recipe(path, tmp_path):
    assert load_recipe(shutil.copy(path, tmp_path / "mine.toml")) == load_recipe(path.stem)


def test_an_unknown_method_is_named(tmp_path):
    (tmp_path / "mine.toml").write_text('method = "fgsm"')
    with pytest.raises(InputError, match="The methods are apt"):
        load_recipe(tmp_path / "mine.toml")


def test_a_users_keys_arrive_as_python_would_have_them():
    def attack(model, x, y, seeds, eps, flag, norm=math.inf, p=2, copy=1.0, model_config="7", _own=None):
        return eps, flag, norm, p, copy, model_config, _own

    params = {"eps": "8/255", "flag": True, "p": "inf", "copy": "1/4", "model_config": "007", "_own": "3"}
    recipe = load_recipe(attack, params)
    assert repr(recipe.function(*[None] * 4)) == repr((8 / 255, True, math.inf, math.inf, 0.25, "007", 3))
    assert json.loads(recipe.model_dump_json())["arguments"]["norm"] == "inf"


def test_a_users_paths_are_not_recorded_but_tell_sets_apart(make, tmp_path):
    def attack(model, x, y, seeds, file, folder, absent, url, prompt="a/b " * 99):
        with open(file) as stream:  # noqa: PTH123
            return x * float(stream.read())

    private = tmp_path / "private"
    private.mkdir()
    (private / "share.txt").write_text("0.5")
    params = {"file": private / "share.txt", "folder": tmp_path / "photos", "absent": private / "a" / "log"}
    params["url"] = "https://private:private@example.org/w.pt?private"
    manifest = make(recipe=attack, params=params).manifest
    assert all(text not in manifest.model_dump_json() for text in ("private", str(tmp_path)))
    assert manifest.settings.recipe["arguments"]["prompt"] == "a/b " * 99
    with pytest.raises(InputError, match=r"arguments\.absent"):
        make(recipe=attack, params=params | {"absent": private / "b" / "log"})
    (private / "share.txt").write_text("0.9")
    with pytest.raises(InputError, match=r"arguments\.file: was share\.txt#"):
        make(recipe=attack, params=params)


def test_a_damaged_set_on_offer_is_passed_over(make, tmp_path):
    run = partial(make, recipe="pgd", params={"steps": 1})
    damaged = run()
    (damaged.folder / damaged.manifest.shards[0].path).write_text("cut")
    assert run(out=tmp_path / "again", reuse=[damaged]).manifest.digest == damaged.manifest.digest


def test_the_sample_was_made_by_the_default_recipe():
    stored = ImageSet.open(SAMPLE).manifest.settings.recipe
    assert stored == load_recipe("apt", {"precision": stored["precision"]}).model_dump(mode="json")


def test_apt_weights_has_the_settings_that_made_v1():
    stored = Manifest.load(SAMPLE.parent / "v1" / "sets" / "v1-resnet50" / "patches.json").settings.recipe
    assert stored.items() <= load_recipe("apt-weights", {"precision": "bf16"}).model_dump(mode="json").items()


def test_a_param_that_is_given_twice_is_refused(cli):
    assert parse_params(["pgd.steps=1", "apt.steps=2"]) == {"pgd.steps": "1", "apt.steps": "2"}
    run = cli("generate", "--param", "steps=1", "--param", "steps =2")
    assert run.status == 2 and "--param steps is given twice" in run.err
