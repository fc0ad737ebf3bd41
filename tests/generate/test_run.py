import errno
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tiny
import torch
from PIL import Image
from torch import nn

from apt_bench.attacks.apt import Apt
from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.patches import apply_patch
from apt_bench.evaluate.scoring import score
from apt_bench.generate.editing import after_blur, after_jpeg
from apt_bench.generate.journal import Journal
from apt_bench.photos.pixels import decode_png
from apt_bench.photos.source import PhotoOptions
from apt_bench.photos.tensors import to_tensor
from apt_bench.runtime.errors import EnvironmentFailure, InputError
from apt_bench.runtime.files import public_name

CPU = torch.device("cpu")


@pytest.fixture
def calls(monkeypatch):
    """The size of each batch that reaches the attack."""
    sizes, attack = [], Apt.__call__

    def counted(self, sources, images, labels, seeds):
        sizes.append(len(images))
        return attack(self, sources, images, labels, seeds)

    monkeypatch.setattr(Apt, "__call__", counted)
    return sizes


def mislabel(path):
    wrong = path.parents[1] / next(name for name in tiny.CLASSES if name != path.parent.name)
    wrong.mkdir(exist_ok=True)
    path.rename(wrong / path.name)


def test_rows_say_what_the_stored_pixels_do(make, photos, params):
    mislabel(next(photos.glob("*/0.png")))
    image_set = make(params=params | {"steps": 4})
    model, distance = tiny.classifier(), tiny.distance()
    assert image_set.manifest.counts["skipped"] == 1
    assert image_set.manifest.counts["fooled"] >= 2
    (result,) = score(model, [image_set])
    for row, clean, edited in zip(
        image_set, result.clean.predictions, result.edited.predictions, strict=True
    ):
        assert row.status == (
            "skipped" if clean != row.label else "fooled" if edited != row.label else "resisted"
        )
        original, edit = decode_png(row.original), decode_png(row.image)
        gap = distance(to_tensor([edit], CPU), distance.describe(to_tensor([original], CPU)))
        assert row.distance == pytest.approx(gap.distance.item(), abs=1e-6)
        if row.status == "skipped":
            assert row.image == row.original
        else:
            degraded = model.predict([after_jpeg(edit), after_blur(edit)])
            assert [row.fooled_after_jpeg, row.fooled_after_blur] == [
                guess != row.label for guess in degraded
            ]


@pytest.mark.parametrize("budget", [{"distance": 0.05}, {"local_distance": 0.3}])
def test_a_small_budget_holds_and_is_still_used(make, params, budget):
    rows = list(make(params=params | budget | {"steps": 10}))
    ((column, bound),) = budget.items()
    assert all(getattr(row, column) <= bound for row in rows)
    assert sum(row.image != row.original for row in rows) >= 3


@pytest.mark.parametrize("budget", [{"distance": 0.05}, {"local_distance": 0.1}])
def test_an_edit_past_the_bound_is_stored_unedited(make, params, budget, monkeypatch):
    params |= budget
    monkeypatch.setattr(Apt, "__call__", lambda self, sources, images, labels, seeds: 1 - images)
    assert [(row.status, row.image == row.original, row.distance) for row in make()] == [
        ("resisted", True, 0)
    ] * 4


def test_a_change_that_rounding_removes_is_no_success(make, monkeypatch):
    class Fraction(nn.Module):
        def forward(self, x):
            levels = (x * 0.25 + 0.5) * 255
            off_grid = (levels - levels.round()).abs().mean((1, 2, 3))
            return torch.stack([0.1 + 0 * off_grid, off_grid + 1e-4 * x.mean((1, 2, 3))], 1)

    def nudge(self, sources, images, labels, seeds):
        assert sources[0](images + 0.3 / 255).argmax(1).tolist() == [1]
        return images + 0.3 / 255

    monkeypatch.setattr(Apt, "__call__", nudge)
    base = tiny.classifier(classes=("ant", "bee"))
    whole = tiny.PREPROCESSING.model_copy(update={"resize": 256, "size": 256})
    model = replace(
        base, network=Fraction(), identity=base.identity.model_copy(update={"preprocessing": whole})
    )
    images = tiny.photo_folder(make.keywords["out"].with_name("two"), 1, model)
    assert [row.status for row in make(model=model, images=images)] == ["resisted"]


def test_each_photo_starts_from_untouched_weights(make, photos, tmp_path):
    *_, last = make()
    for path in photos.glob("*/*.png"):
        if not last.id.endswith(path.stem):
            path.unlink()
    assert list(make(out=tmp_path / "alone")) == [last]


@pytest.mark.parametrize("recipe", ["apt", "apt-weights"])
def test_batches_match_single_photos(make, params, tmp_path, calls, recipe):
    # A low margin makes photos leave the batch at different steps.
    early = params | {"steps": 4, "stop_margin": 0.05, "locality": 1.0, "min_steps": 2 * (recipe == "apt")}
    make = partial(make, recipe=recipe)
    single, batched = make(params=early), make(params=early, out=tmp_path / "batched", batch_size=4)
    assert calls == [1, 1, 1, 1, 4]
    for one, other in zip(single, batched, strict=True):
        original, edit, twin = (
            decode_png(png).astype(float) for png in (one.original, one.image, other.image)
        )
        assert one.status == other.status
        assert np.abs(edit - twin).mean() < 0.05 * np.abs(edit - original).mean()


def test_a_batch_that_runs_out_of_memory_is_halved(make, monkeypatch, calls):
    attack = Apt.__call__

    def small_card(self, sources, images, labels, seeds):
        if len(images) > 2:
            raise torch.OutOfMemoryError
        return attack(self, sources, images, labels, seeds)

    monkeypatch.setattr(Apt, "__call__", small_card)
    assert len(make(batch_size=4)) == 4
    assert calls == [2, 2]


def test_repeating_a_finished_run_does_nothing(make, calls):
    first = make()
    assert make().manifest == first.manifest
    assert make(photos=PhotoOptions(limit=2)).manifest == first.manifest
    assert len(calls) == 4
    assert {path.name for path in first.folder.iterdir()} - {".lock"} == {
        "README.md",
        "data",
        "manifest.json",
    }


def test_a_larger_limit_extends_the_set(make, calls, tmp_path):
    make(photos=PhotoOptions(limit=2))
    extended = make()
    assert len(calls) == 4
    assert extended.manifest.digest == make(out=tmp_path / "whole").manifest.digest
    assert len(list(extended.folder.glob("data/*"))) == 1


def test_other_settings_are_refused_with_the_difference(make, params):
    first = make()
    with pytest.raises(InputError, match=r"(?s)recipe.steps: was 2, now 1.*seed: was 0, now 5.*--overwrite"):
        make(params=params | {"steps": 1}, seed=5)
    with pytest.raises(InputError, match=r"sources\.0\.weights"):
        make(model=tiny.classifier(1))
    assert ImageSet.open(first.folder).manifest == first.manifest
    replaced = make(seed=5, overwrite=True)
    replaced.verify()
    assert replaced.manifest.digest != first.manifest.digest


def test_a_changed_photo_never_keeps_its_old_row(make, photos, calls):
    make()
    path = next(photos.glob("*/0.png"))
    changed = tiny.photo(0) // 2 * 2
    Image.fromarray(changed).save(path)
    with pytest.raises(InputError, match="other photos"):
        make()
    (row,) = (row for row in make(overwrite=True) if row.id.endswith("/0"))
    assert np.array_equal(decode_png(row.original), changed)
    assert len(calls) == 5


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left on device")])
def test_an_interruption_costs_only_the_photo_in_flight(make, monkeypatch, calls, tmp_path, fault):
    add = Journal.add

    def failing(self, key, row, seconds):
        if len(calls) == 3:
            raise fault
        add(self, key, row, seconds)

    monkeypatch.setattr(Journal, "add", failing)
    with pytest.raises(type(fault)):
        make()
    with pytest.raises(InputError, match="unfinished set made with other settings"):
        make(seed=1)
    resumed = make()
    assert len(calls) == 5
    assert resumed.manifest.digest == make(out=tmp_path / "whole").manifest.digest


def test_a_non_finite_loss_costs_only_its_photo(make, monkeypatch, calls):
    loss = Apt.loss
    monkeypatch.setattr(Apt, "loss", lambda *args: loss(*args) * (torch.nan if len(calls) == 2 else 1))
    first = make().manifest
    assert (first.n, list(first.unreadable.values())) == (3, ["its loss was not finite"])
    second = make().manifest
    assert (second.n, second.unreadable, len(calls)) == (4, {}, 5)


def test_a_loss_that_is_never_finite_makes_no_set(make, monkeypatch):
    loss = Apt.loss
    monkeypatch.setattr(Apt, "loss", lambda *args: loss(*args) * torch.nan)
    with pytest.raises(EnvironmentFailure, match="not finite on any photo"):
        make()


def test_a_deleted_photo_or_a_new_credit_is_noticed(make, photos, tmp_path):
    make()
    next(photos.glob("*/0.png")).unlink()
    with pytest.raises(InputError, match="other photos"):
        make()
    assert len(make(overwrite=True)) == 3
    table = tmp_path / "labels.csv"
    lines = [f"{path.relative_to(photos)},{path.parent.name},Author" for path in photos.glob("*/*.png")]
    table.write_text("\n".join(["file,label,author", *lines]))
    assert [row.author for row in make(photos=PhotoOptions(labels=table), overwrite=True)] == ["Author"] * 3


def test_rows_never_pass_to_a_run_with_other_settings(make, params, monkeypatch):
    make(photos=PhotoOptions(limit=2))
    unedited, add = {"params": params | {"steps": 0}, "overwrite": True}, Journal.add

    def dying(self, key, row, seconds):
        if row.image != row.original:
            add(self, key, row, seconds)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Journal, "add", dying)
        for options in (unedited, {}):
            with pytest.raises(KeyboardInterrupt):
                make(**options)
    assert all(row.image == row.original for row in make(**unedited))


def test_a_urls_secrets_are_not_recorded():
    assert public_name("https://me:word@example.org/g.pkl?token=1") == "https://example.org/g.pkl"


def test_an_unreadable_photo_is_named_counted_and_passed_over(make, photos, capsys):
    broken = next(photos.iterdir()) / "broken.jpg"
    broken.write_bytes(b"not a photo")
    manifest = make().manifest
    assert (manifest.n, list(manifest.unreadable)) == (4, [f"{broken.parent.name}/broken"])
    assert "broken" in capsys.readouterr().err


def test_accuracy_near_chance_stops_the_run(make, tmp_path, calls):
    images = tiny.photo_folder(tmp_path / "many", 20)
    for path in list(images.glob("*/*.png")):
        mislabel(path)
    with pytest.raises(InputError, match=r"0 of 20 .* near chance"):
        make(images=images)
    assert make(images=images, seed=1, allow_low_accuracy=True).manifest.counts["skipped"] == 20
    assert not calls


@pytest.mark.parametrize("hide", [torch.Tensor.detach, torch.Tensor.round])
def test_a_model_that_hides_its_gradient_is_refused(make, hide):
    model = tiny.classifier()
    model.network.register_forward_pre_hook(lambda _, inputs: hide(inputs[0]))
    with pytest.raises(InputError, match="differentia"):
        make(model=model)


def test_a_folder_of_other_files_is_left_alone(make, tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "README.md").write_text("mine")
    with pytest.raises(InputError, match="not a set"):
        make()
    assert [path.read_text() for path in (tmp_path / "set").iterdir()] == ["mine"]


def test_the_manifest_holds_no_local_path(make, photos, tmp_path_factory):
    (next(photos.iterdir()) / "broken.jpg").write_bytes(b"not a photo")
    assert str(tmp_path_factory.getbasetemp()) not in (make().folder / "manifest.json").read_text()


def test_bad_input_gets_one_message_and_status_2(cli, tmp_path, photos):
    shutil.rmtree(photos)
    photos.mkdir()
    for args, expected in [
        (["--images", tmp_path / "absent"], "absent"),
        (["--images", photos], "photos"),
        (["--model", "resnet5O"], "resnet50"),
        (["--param", "step=3"], "steps"),
        (["--param", "distance=-1"], "distance"),
        (["--recipe", "nonesuch"], "paper"),
    ]:
        run = cli("generate", *args)
        assert (run.status, run.out, run.err.count("Error")) == (2, "", 1), run.err
        assert expected in run.err


@pytest.mark.parametrize("selection", [PhotoOptions(per_class=9), PhotoOptions(limit=9)])
def test_a_deleted_photo_does_not_stay_in_a_selection(make, photos, selection):
    make(photos=selection)
    next(photos.glob("*/0.png")).unlink()
    with pytest.raises(InputError, match="other photos"):
        make(photos=selection)
    assert len(make(photos=selection, overwrite=True)) == 3


@pytest.mark.parametrize("file", ["manifest.json", ".unfinished/settings.json"])
def test_overwrite_repairs_a_broken_record(make, file):
    first = make()
    (first.folder / ".unfinished" / "rows").mkdir(parents=True)
    (first.folder / ".unfinished" / "rows" / "other.parquet").touch()
    (first.folder / file).write_text("{")
    with pytest.raises(InputError, match="not a valid"):
        make()
    assert make(overwrite=True).manifest.digest == first.manifest.digest


def test_a_run_that_would_edit_nothing_is_refused(make, photos):
    for path in list(photos.glob("*/*.png")):
        mislabel(path)
    with pytest.raises(InputError, match="0 of 4 clean photos"):
        make()


def test_a_set_resumes_on_hardware_with_another_precision(make, monkeypatch):
    run = partial(make, recipe="pgd", params={"steps": 1})
    monkeypatch.setattr("apt_bench.attacks.attack.fast_precision", lambda _: "fp32")
    run(photos=PhotoOptions(limit=2))
    monkeypatch.setattr("apt_bench.attacks.attack.fast_precision", lambda _: "bf16")
    extended = run()
    assert (len(extended), extended.manifest.settings.recipe["precision"]) == (4, "fp32")


@pytest.mark.parametrize(
    ("side", "takes", "size"), [(36, 32, 36), (300, 32, 256), (600, 320, 340), (300, 320, 300)]
)
def test_the_size_suits_the_photos_and_the_model(make, tmp_path, side, takes, size):
    base = tiny.classifier()
    steps = tiny.PREPROCESSING.model_copy(update={"size": takes, "resize": max(36, takes * 17 // 16)})
    model = replace(
        base,
        network=nn.Sequential(nn.AdaptiveAvgPool2d(32), base.network),
        identity=base.identity.model_copy(update={"preprocessing": steps}),
    )
    photo = np.array(Image.fromarray(tiny.photo(0)).resize((side, side)))
    folder = tmp_path / "own" / tiny.CLASSES[model.predict([photo])[0]]
    folder.mkdir(parents=True)
    Image.fromarray(photo).save(folder / "photo.png")
    image_set = make(model=model, images=folder.parent)
    (row,) = image_set
    assert (image_set.manifest.settings.size, decode_png(row.image).shape) == (size, (size, size, 3))
    assert row.image != row.original
    assert side != size or np.array_equal(decode_png(row.original), photo)


def test_a_lossy_edit_is_its_patch_and_is_judged_as_such(make):
    image_set = make(lossy=True)
    (result,) = score(tiny.classifier(), image_set)
    for row, answer in zip(image_set, result.edited.predictions, strict=True):
        assert np.array_equal(
            apply_patch(decode_png(row.original), row.patch, lossy=True), decode_png(row.image)
        )
        assert row.patch and (row.status == "fooled") == (answer != row.label)
    assert image_set.manifest.seconds_per_edit > 0
    with pytest.raises(InputError, match="lossy: was True"):
        make()


def test_an_edit_that_its_patch_takes_over_budget_is_shortened(make, params, monkeypatch, tmp_path):
    # Discarded, it would count as a photo that the model resisted.
    monkeypatch.setattr(Apt, "__call__", lambda _, sources, images, *__: images.lerp(images.flip(1), 0.2))
    loose = params | {"distance": 100.0, "local_distance": 0}
    largest = max(row.distance for row in make(params=loose, lossy=True, out=tmp_path / "loose"))
    rows = list(make(params=loose | {"distance": 0.99 * largest}, lossy=True))
    assert all(row.patch and row.distance > 0 for row in rows)
    assert 0.6 * largest < max(row.distance for row in rows) <= 0.99 * largest


def test_a_set_forgets_an_unreadable_photo_that_was_removed(make, photos, calls):
    broken = next(photos.iterdir()) / "broken.jpg"
    broken.write_bytes(b"not a photo")
    assert len(make().manifest.unreadable) == 1
    broken.unlink()
    assert (make().manifest.unreadable, len(calls)) == ({}, 4)


@pytest.mark.parametrize(("user_code", "edits"), [(True, 8), (False, 4)])
def test_overwrite_makes_the_edits_of_a_users_code_again(make, calls, user_code, edits):
    model = replace(tiny.classifier(), user_code=user_code)
    make(model=model)
    make(model=model, overwrite=True).verify()
    assert len(calls) == edits


def test_a_saturated_softmax_never_passes_for_robustness(make, monkeypatch):
    class Saturated(nn.Module):
        def forward(self, logits):
            return (1e5 * logits).softmax(1).clamp(min=1e-30).log()

    # Such a model may well have a gradient on the noise that is tried before the run.
    monkeypatch.setattr("apt_bench.generate.run.check_gradient", lambda *_: None)
    model = tiny.classifier()
    model = replace(model, network=nn.Sequential(model.network, Saturated()))
    with pytest.raises(InputError, match="has no gradient on"):
        make(model=model, recipe="pgd", params={"steps": 1, "radius": "1/255", "precision": "fp32"})


@pytest.mark.parametrize("recipe", ["apt", "apt-minimal"])
def test_a_set_says_whether_its_edits_are_minimal(make, recipe):
    assert make(recipe=recipe).manifest.info.minimal == (recipe == "apt-minimal")
