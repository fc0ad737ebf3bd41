import json
import re
import shlex
import shutil
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from string import Template

import numpy as np
import pytest
import timm
import tiny
import torch
from PIL import Image
from torch import nn

from apt_bench import Gate, InputError, ModelOptions, Scores, breaking_distance, load_classifier, make_set
from apt_bench.benchmark.imageset import write_set
from apt_bench.benchmark.manifest import Budget
from apt_bench.evaluate.scoring import Evaluation, Request, score
from apt_bench.generate.editing import Editor
from apt_bench.photos.pixels import encode_png
from apt_bench.photos.tensors import to_tensor
from apt_bench.white_box import breaking_distances

PAGE = Path(__file__).parents[2] / "docs" / "gate.md"
OPTIONS = ModelOptions(classes=tiny.CLASSES, preprocess=tiny.PREPROCESSING)
PGD = {"radius": 48 / 255, "steps": 4, "step_share": 0.5, "precision": "fp32"}
PGD_FLAGS = ["--attack", "--no-set-metrics", "--recipe", "pgd", *(f"--param={k}={v}" for k, v in PGD.items())]


@pytest.fixture(autouse=True)
def _tiny_distance(monkeypatch):
    monkeypatch.setattr("apt_bench.white_box.load_distance", tiny.distance)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Twelve of 32 px, which `tiny.classifier(0)` gets right."""
    root, model = tmp_path_factory.mktemp("photos"), tiny.classifier()
    for index in range(12):
        pixels = tiny.photo(index)[4::8, 4::8]
        (folder := root / tiny.CLASSES[model.predict([pixels])[0]]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{index}.png")
    return root


@pytest.fixture
def edited(monkeypatch):
    """The name of the recipe, for each photo that any attack is handed."""
    names, rows = [], Editor.rows

    def counting(self, batch):
        names.extend([self._attack.name] * len(batch))
        return rows(self, batch)

    monkeypatch.setattr(Editor, "rows", counting)
    return names


def grey(level):
    return np.full((256, 256, 3), level, np.uint8)


class Brightness(nn.Module):
    """Class 0 up to a mean level of 110, and again from 200."""

    def forward(self, images):
        level = (images.mean((1, 2, 3)) * 0.25 + 0.5) * 255
        wrong = torch.minimum(level - 110.5, 199.5 - level)
        return torch.stack([-wrong, wrong, *[wrong * 0 - 999] * 3], 1)


def test_a_breaking_distance_is_the_least_along_any_edit(small, tmp_path):
    distance, first = tiny.distance(), next(iter(small))

    def gap(start, end):
        original, image = (to_tensor([grey(level)], "cpu") for level in (start, end))
        return distance(image, distance.describe(original)).distance.item()

    def greys(name, edits):
        rows = [
            replace(
                first,
                id=str(start),
                label=0,
                original=encode_png(grey(start)),
                image=encode_png(grey(end)),
                photo_hash="",
            )
            for start, end in zip((100, 120, 101, 102, 103), edits, strict=True)
        ]
        settings = small.manifest.settings.model_copy(update={"budget": Budget(distance=7)})
        return write_set(tmp_path / name, name, settings, rows)

    model = replace(tiny.classifier(), network=Brightness())
    # Broken on the way; wrong when clean; never broken; broken only halfway; the wrong direction.
    own = greys("own", (130, 120, 105, 220, 50))
    expected = [gap(100, 111), 0, 7, gap(102, 111), 7]
    assert breaking_distances(model, own, distance).distances == pytest.approx(expected)
    found = breaking_distances(model, own, distance, others=[greys("other", (50, 120, 101, 102, 150))])
    assert found.distances == pytest.approx([*expected[:4], gap(103, 111)]) and found.other_models == (
        "tiny-0",
    )
    weak = greys("weak", (101, 120, 101, 102, 103))
    assert breaking_distances(model, own, distance, minimal=weak).distances == pytest.approx(expected)


def measured(model, photos, **options):
    options = {"options": OPTIONS, "recipe": "pgd", "params": PGD} | options
    return breaking_distance(model, photos, **options)


def test_over_20_seeds_a_model_fails_against_its_own_copy_at_most_twice(photos):
    # Each side has draws of its own, and neither borrows the other's edits: the hardest case for the test.
    results = [measured(tiny.classifier(), photos, options=None, seed=seed) for seed in range(21)]
    assert len({tuple(result.breaking.distances) for result in results}) == 21
    assert sum(not Gate().check([ours], [theirs]) for ours, theirs in pairwise(results)) <= 2


class Rounded(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.network, self.kind = tiny.network(), kind

    def forward(self, images):
        rounded = (images * 16).round() / 16  # to steps of 4 levels
        carrier = images - images.detach()
        if self.kind == "in numpy":
            return self.network(torch.from_numpy(np.round(images.detach().numpy() * 16) / 16))
        if self.kind == "at the output":
            return torch.from_numpy(self.network(rounded).detach().numpy()) + carrier[:, 0, 0, :5]
        misleading = {"zero": 0, "reversed": -carrier, "shuffled": carrier.flip(1, 2, 3)}
        return self.network(rounded + misleading[self.kind])


@pytest.mark.parametrize("kind", ["zero", "reversed", "shuffled", "in numpy"])
def test_rounding_that_misleads_the_gradient_does_not_double_the_figure(photos, kind):
    plain, masked = (measured(model, photos) for model in (tiny.network(), Rounded(kind)))
    figures = [Scores.of(result).breaking_distance.value for result in (plain, masked)]
    assert 0 < figures[1] <= 2 * figures[0] < plain.breaking.budget
    assert masked.white_box and Scores.of(masked).success_rate.value == 1


def test_logits_that_saturate_the_loss_do_not_raise_the_figure(photos):
    hot = tiny.classifier()
    hot.network.register_forward_hook(lambda _, __, logits: 1e6 * logits)
    plain, scaled = (
        Scores.of(measured(one, photos, options=None, overwrite=True)) for one in (tiny.classifier(), hot)
    )
    assert (
        scaled.success_rate.value == 1 and scaled.breaking_distance.value <= 2 * plain.breaking_distance.value
    )


def test_masking_that_cannot_be_undone_is_refused(photos):
    with pytest.raises(InputError, match="would only look robust"):
        measured(Rounded("at the output"), photos)


class TwoBranches(nn.Module):
    """A frozen network that decides, and a faint side branch whose gradient alone beats a random one."""

    def __init__(self, kind):
        super().__init__()
        self.side, self.frozen, self.kind = tiny.network(1), tiny.network(), kind

    def forward(self, images):
        with {"no_grad": torch.no_grad, "inference_mode": torch.inference_mode}.get(self.kind, nullcontext)():
            logits = self.frozen(images)
        if self.kind == "numpy":
            logits = torch.from_numpy(logits.detach().numpy())
        logits = logits.detach() if self.kind == "detach" else logits.data if self.kind == "data" else logits
        return logits + self.side(images) / 4


@pytest.mark.parametrize("kind", ["no_grad", "inference_mode", "detach", "data"])
def test_a_branch_without_gradients_is_attacked_with_them(photos, kind):
    plain, hidden = (measured(TwoBranches(one), photos) for one in ("plain", kind))
    assert 0 < np.median(plain.breaking.distances) < plain.breaking.budget
    assert hidden.breaking.distances == pytest.approx(plain.breaking.distances)


def test_generate_sees_through_a_hidden_branch_or_refuses(photos, tmp_path):
    def edits(kind):
        model, out = load_classifier(TwoBranches(kind), OPTIONS), tmp_path / kind
        made = make_set(model, photos, recipe="pgd", params=PGD, out=out, distance=tiny.distance())
        assert made.manifest.counts["fooled"] and made.manifest.settings.sources == (model.identity,)
        return [row.image for row in made]

    assert edits("no_grad") == edits("detach") == edits("plain")
    with pytest.raises(InputError, match="would only look robust"):
        edits("numpy")


def test_a_set_that_was_made_with_a_partial_gradient_passes_no_gate(tmp_path, workspace):
    def gate(kind):
        model = load_classifier(TwoBranches(kind), OPTIONS)
        own = tiny.image_set(tmp_path / kind, 24, model)
        evaluation = Evaluation(Request(workspace, [(model, ModelOptions())], own, gate=Gate(0.1)))
        evaluation.run()
        return evaluation.checks[0].passed

    assert gate("plain")
    with pytest.raises(InputError, match="which it masks"):
        gate("no_grad")
    with torch.inference_mode():
        plain, masked = (
            score(TwoBranches(kind), tmp_path / kind, options=OPTIONS) for kind in ("plain", "no_grad")
        )
    assert Gate(0.1).check(plain)
    with pytest.raises(InputError, match="which it masks"):
        Gate(0.1).check(masked)


def test_a_branch_outside_pytorch_is_refused(photos):
    with pytest.raises(InputError, match="would only look robust"):
        measured(TwoBranches("numpy"), photos)


def test_a_gate_refuses_the_photos_of_the_training_folder(cli, factory, photos, tmp_path, workspace):
    for name in ("train", "val"):
        shutil.copytree(photos, tmp_path / name)
        for label in tiny.CLASSES:
            (tmp_path / name / label).mkdir(exist_ok=True)

    def gate(classes, *evidence):
        rule = ["--max-success-rate", 0.01, "--no-set-metrics"]
        return cli("eval", "--model", factory(), "--classes", tmp_path / classes, *rule, *evidence)

    assert gate("val", *PGD_FLAGS, "--images", tmp_path / "val").status == 1
    for evidence in (
        [*PGD_FLAGS, "--images", tmp_path / "train"],
        [*PGD_FLAGS, "--images", tmp_path / "val"],  # copies
        workspace.set_names(),
    ):
        run = gate("train", *evidence)
        assert run.status == 2 and "12 photos of" in run.err and "the training folder" in run.err
    with pytest.raises(InputError, match="the training folder"):
        measured(tiny.network(), photos, options=replace(OPTIONS, classes=tmp_path / "train"))
    for path in (tmp_path / "train").rglob("*.png"):  # other photos under the same names
        Image.fromarray(tiny.photo(99)).save(path)
    assert gate("train", *workspace.set_names()).status == 1


def test_only_a_name_brings_in_the_set_of_an_attack_or_adds_one_to_it(cli, factory, photos, workspace):
    tiny.image_set(workspace.set_folder("mine"), 4)
    [own] = json.loads(cli("eval", "--model", factory(), *PGD_FLAGS, "--images", photos, "--json").out)
    command = ["eval", "--model", factory(1), "--no-set-metrics", "--json"]
    assert [entry["set"] for entry in json.loads(cli(*command).out)] == ["mine"]
    shutil.rmtree(workspace.set_folder("mine"))
    for flags in ([], ["--baseline", factory(2)]):
        run = cli(*command, *flags)
        assert run.status == 2 and own["set"] in run.err


def with_lever(_, inputs, logits):
    """A faint checkerboard weighs little in smooth photos, and gives an attack a lever on two classes."""
    checkerboard = torch.tensor([[1.0, -1], [-1, 1]]).repeat(10, 10)
    grain = (inputs[0][:, 0, 4:28, 4:28].diff(4, dim=2).diff(4, dim=1) * checkerboard).mean((1, 2))
    return logits + grain[:, None] * torch.tensor([1, -1, 0, 0, 0]) / 4


@pytest.fixture
def changeable(factory, monkeypatch):
    """A model that calls `tiny.hook`, so that its behaviour can change under the same identity."""
    monkeypatch.setattr(tiny, "hook", with_lever, raising=False)
    weights = "model.load_state_dict(tiny.network().state_dict())"
    return factory(1, f"{weights}; model.register_forward_hook(lambda *a: vars(tiny)['hook'](*a))")


def test_edits_made_for_other_behaviour_are_never_reused(cli, changeable, photos, monkeypatch, edited):
    command = [
        "eval",
        "--model",
        changeable,
        "--json",
        "--max-success-rate",
        0.5,
        *PGD_FLAGS,
        "--images",
        photos,
    ]
    [before] = json.loads(cli(*command).out)
    monkeypatch.setattr(tiny, "hook", lambda _, __, logits: logits)
    run = cli(*command)
    [after] = json.loads(run.out)
    assert run.status == 1 and after["success_rate"] == 1 and len(edited) == 24
    assert before["set"] == after["set"] and before["set_digest"] != after["set_digest"]


def test_a_set_that_no_longer_fools_its_source_passes_no_gate(
    cli, changeable, photos, monkeypatch, workspace
):
    cli("eval", "--model", changeable, *PGD_FLAGS, "--images", photos)
    clean = torch.stack([tiny.classifier().prepare(tiny.photo(index)[4::8, 4::8]) for index in range(12)])

    def of_the_nearest_photo(_, inputs, logits):
        return tiny.network()(clean[torch.cdist(inputs[0].flatten(1), clean.flatten(1)).argmin(1)])

    monkeypatch.setattr(tiny, "hook", of_the_nearest_photo)
    run = cli(
        "eval", *workspace.set_names(), "--model", changeable, "--max-success-rate", 0.6, "--no-set-metrics"
    )
    assert run.status == 2 and "Its code has changed" in run.err


def test_a_librarys_model_keeps_its_edits_until_overwrite(photos, edited):
    for overwrite, total in ((False, 12), (False, 12), (True, 24)):
        measured(tiny.classifier(), photos, options=None, overwrite=overwrite)
        assert len(edited) == total


def test_the_strong_edits_are_made_unless_only_the_breaking_distance_is_asked_for(
    cli, factory, photos, tiny_attack, edited, workspace
):
    command = [
        "eval",
        "--model",
        factory(),
        "--attack",
        "--images",
        photos,
        "--limit",
        2,
        "--json",
        *tiny_attack,
    ]
    [entry] = json.loads(cli(*command, "--no-set-metrics").out)
    assert edited == ["apt"] * 2 + ["apt-minimal"] * 2
    assert [one.manifest.settings.recipe_name for one in workspace.sets()] == ["apt"]
    assert workspace.store.results()[0].breaking.recipe_name == "apt-minimal"
    edited.clear()
    run = cli(*command, "--no-set-metrics", "--min-breaking-distance", 99)
    assert run.status == 1 and edited == ["apt-minimal"] * 2
    assert json.loads(run.out)[0]["intervals"]["breaking_distance"] == entry["intervals"]["breaking_distance"]


def test_the_gate_fails_the_model_that_breaks_sooner_and_passes_the_reverse(cli, factory, changeable, photos):
    sturdy, brittle = factory(0), changeable
    attack = [*PGD_FLAGS, "--images", photos]
    run = cli("eval", "--model", brittle, "--baseline", sturdy, *attack)
    assert run.status == 1 and re.search(r"FAIL .* breaking distance \S+ is worse than", run.out)
    assert re.search(r"^net0\S* \(baseline, on its own set\)", run.out, re.MULTILINE)
    run = cli("eval", "--model", sturdy, "--baseline", brittle, *attack, "--json")
    [entry] = json.loads(run.out)
    assert run.status == 0 and entry["breaking_distance"] > entry["baseline"]["breaking_distance"]
    for factor, status in ((1, 0), (1.01, 1)):
        least = ["--min-breaking-distance", factor * entry["breaking_distance"], "--baseline", brittle]
        assert cli("eval", "--model", sturdy, *attack, *least).status == status


def test_attack_makes_one_set_per_checkpoint(cli, factory, small, tmp_path, tiny_attack, workspace):
    photos = tiny.photo_folder(tmp_path / "photos", 3)
    flags = ["--model", factory(), "--name", "mine", "--checkpoint", tmp_path / "last.pt", "--json"]
    names = []
    for seed in (0, 0, 1):
        torch.save(tiny.network(seed).state_dict(), tmp_path / "last.pt")
        run = cli("eval", small.folder, *flags, "--attack", "--images", photos, "--limit", 2, *tiny_attack)
        fixed, fresh = json.loads(run.out)
        assert (fixed["set"], fresh["n"], fresh["white_box"]) == ("small", 2, True)
        names.append(fresh["set"])
    assert names[0] == names[1] != names[2] and len(workspace.sets()) == 2


def colour_project(root):
    """Five classes told apart by colour, and three checkpoints whose heads pick the nearest class mean."""
    colours = [(220, 30, 30), (30, 220, 30), (30, 30, 220), (220, 220, 30), (30, 30, 30)]
    for name, colour in zip(tiny.CLASSES, colours, strict=True):
        (root / "data" / "train" / name).mkdir(parents=True)
        (root / "data" / "val" / name).mkdir(parents=True)
        for index in range(2):
            pixels = np.array(colour, np.uint8) + tiny.photo(index + 2 * tiny.CLASSES.index(name)) // 32
            Image.fromarray(pixels[::8, ::8]).save(root / "data" / "val" / name / f"{index}.png")
    for seed, file in enumerate(["older.pt", "released.pt", "candidate.pt"]):
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(seed)
            model = timm.create_model("test_resnet", num_classes=5).eval()
            swatches = (torch.tensor(colours) / 255 - 0.5) / 0.5
            images = swatches[..., None, None].expand(5, 3, 160, 160)
            means = model.forward_head(model.forward_features(images), pre_logits=True)
            model.fc.weight.copy_(2 * means)
            model.fc.bias.copy_(-means.square().sum(1))
        torch.save(model.state_dict(), root / file)


def test_the_commands_of_the_docs_page(cli, tmp_path, monkeypatch, tiny_attack):
    colour_project(tmp_path)
    monkeypatch.setattr("apt_bench.generate.run.load_distance", tiny.distance)
    monkeypatch.chdir(tmp_path)
    blocks = "\n".join(re.findall(r"```(?:sh|yaml)\n(.*?)```", PAGE.read_text(), re.DOTALL))
    commands = re.findall(r"^ *apt-bench (.*)", blocks.replace("\\\n", " "), re.MULTILINE)
    assert len(commands) == 5

    def run(command):
        args = shlex.split(Template(command).substitute(ARCH="test_resnet"))
        # The tiny generator would leave flat colours unedited, and a gate needs edits.
        fixed = ["--recipe", "pgd", "--param", "steps=1"] if "generate" in args else []
        return cli(*args, *(tiny_attack if "--attack" in args else fixed))

    for command in commands:
        outcome = run(command)
        assert outcome.status == 0, outcome.out + outcome.err
        assert ("The gate passed." in outcome.out) == ("--baseline" in command)

    state = torch.load("candidate.pt")
    torch.save(state | {key: state[key][[1, 2, 3, 0, 4]] for key in ("fc.weight", "fc.bias")}, "candidate.pt")
    for command in (commands[0], commands[4]):
        outcome = run(command)
        assert outcome.status == 1 and "is worse than" in outcome.out
