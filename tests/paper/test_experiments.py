import csv
import io
import itertools
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from PIL import Image

from apt_bench import (
    ImageSet,
    InputError,
    ModelOptions,
    PhotoOptions,
    Scores,
    breaking_distance,
    load_classifier,
    make_set,
)
from apt_bench.attacks.attack import Context
from apt_bench.metrics.distance import Distance
from apt_bench.paper.report import Value
from apt_bench.photos.pixels import decode_png
from apt_bench.photos.tensors import to_tensor

PGD = {"recipes": ["pgd"], "params": {"steps": 2, "radius": "24/255", "precision": "fp32"}}
TWO = PhotoOptions(limit=2)


def measured(value):
    return list(ImageSet.open(Path(value.set)))


def mislabel_one(photos):
    """Returns the id of a photo that the source model then gets wrong."""
    (photos / "eel").mkdir(exist_ok=True)
    seed = next(seed for seed in range(10, 99) if tiny.classifier().predict([tiny.photo(seed)]) != [4])
    Image.fromarray(tiny.photo(seed)).save(photos / "eel" / "wrong.png")
    return "eel/wrong"


def test_table3_agrees_with_the_models_own_answers_on_the_stored_pixels(run, photos, workspace):
    wrong, victim = mislabel_one(photos), replace(tiny.classifier(0), identity=tiny.classifier(1).identity)
    victim.network[0].weight[:2] = 0  # near enough to the source to be right on some photos
    report = run("table3", victims=[victim], **PGD)
    row = report.rows["pgd"]
    _, photos_cell, success, *_ = report.table().rows[0]
    assert photos_cell.text == "5" and success.detail.endswith("n=4")
    rows = measured(row["Distance"])
    for model in (tiny.classifier(), victim):
        right = [r for r in rows if model.predict([decode_png(r.original)]) == [r.label]]
        fooled = [model.predict([decode_png(r.image)]) != [r.label] for r in right]
        value = row[f"Success on {model.name}"]
        assert (value.value, value.n, value.white_box) == (np.mean(fooled), len(right), model is not victim)
    distances = [r.distance for r in rows if r.id != wrong]
    assert (row["Distance"].value, row["Distance"].sd) == pytest.approx(
        (np.mean(distances), np.std(distances, ddof=1))
    )
    assert (workspace.sets(), workspace.store.results()) == ([], [])


def test_limits_and_experiments_share_edits_and_count_only_the_requested_photos(
    run, photos, edited, monkeypatch
):
    small = run("table1", photos=TWO, **PGD).rows["pgd"]["Accuracy"]
    whole = run("table3", **PGD).rows["pgd"]["Distance"]
    monkeypatch.chdir(photos.parent)
    again = run("table1", images=photos.name, photos=TWO, **PGD).rows["pgd"]["Accuracy"]
    assert (small.n, whole.n, again) == (2, 4, small)
    assert measured(small) == measured(whole)[:2]
    assert len(edited) == len(set(edited)) == 4


def test_a_set_from_elsewhere_is_reused_only_under_equal_settings(run, photos, tmp_path, edited):
    made = make_set(
        tiny.classifier(),
        shutil.copytree(photos, tmp_path / "copy"),
        recipe="pgd",
        params=PGD["params"],
        photos=PhotoOptions(limit=3),
        out=tmp_path / "elsewhere",
        distance=tiny.distance(),
    )
    edited.clear()
    assert measured(run("table1", reuse=[made.folder], **PGD).rows["pgd"]["Clean"])[:3] == list(made)
    assert len(edited) == 1
    run("table1", reuse=[made.folder], seed=1, **PGD)
    assert len(edited) == 5


def test_table2_has_the_control_beside_apt_for_each_model(run, apt_params):
    report = run("table2", victims=[tiny.classifier(1)], photos=TWO, params=apt_params)
    row = report.rows["tiny-1"]
    for attack in ("apt", "reconstruct"):
        rows, victim = measured(row[f"Conf. under {attack}"]), tiny.classifier(1)
        shares = [
            victim.score(victim.prepare(decode_png(r.image))[None]).softmax(1)[0, r.label] for r in rows
        ]
        assert row[f"Conf. under {attack}"].value == pytest.approx(np.mean(shares), abs=1e-5)
    assert [c for c, v in report.rows["tiny-0"].items() if v.white_box and "apt" not in c] == []


def test_figure1_leaves_rows_without_networks_blank_and_draws_the_rest(run, apt_params):
    params = apt_params | {"pgd.steps": 1, "lin-latent.steps": 1}
    report = run("figure1", photos=PhotoOptions(limit=1), params=params)
    distances = {name: row["Distance"] for name, row in report.rows.items()}
    assert [name for name, value in distances.items() if value.value is None] == ["diffusion", "song"]
    assert "diffusion: Could not download it." in str(report)
    sheet = np.array(Image.open(report.pictures[0])).tobytes()
    for name in ("apt", "lin-pixel", "lin-latent"):
        assert decode_png(measured(distances[name])[0].image)[100].tobytes() in sheet


def test_figure4_without_fooling_leaves_the_photo_alone(run, apt_params):
    rows = run("figure4", photos=PhotoOptions(limit=1), params=apt_params).rows
    assert rows["no-fooling"]["Distance"].value == 0 < rows["full"]["Distance"].value
    assert rows["no-fooling"]["CLIP similarity"].value == pytest.approx(1)
    assert "no discriminator" in rows["no-discriminator"]["Distance"].blank


def test_figure6_draws_a_picture_and_a_plot(run, apt_params, tmp_path):
    params = {key: value for key, value in apt_params.items() if not key.endswith("distance")}
    files = {"out": tmp_path / "sheet.png", "plot": tmp_path / "plot.png"}
    report = run(
        "figure6",
        photos=PhotoOptions(limit=1),
        params=params | {"local_wall": 0},
        distances=[9, 1e-9],
        **files,
    )
    tight, loose = (row["Distance"].value for row in report.rows.values())
    assert tight <= 1e-9 < loose
    assert report.pictures == list(files.values())
    assert all(len(Image.open(path).getcolors(2**24)) > 2 for path in report.pictures)


def test_diversity_compares_seeds_on_the_same_photos_and_leaves_out_skipped_ones(run, photos, workspace):
    shutil.rmtree(photos)
    tiny.photo_folder(photos, 12)
    shutil.rmtree(photos / "eel", ignore_errors=True)
    mislabel_one(photos)
    value = run("diversity", photos=PhotoOptions(per_class=1), seeds=3, **PGD).rows["pgd"]["Pairwise LPIPS"]
    sets = [list(ImageSet.open(folder)) for folder in workspace.root.glob("paper/sets/*")]
    assert len(sets) == 3 and len({tuple(row.id for row in rows) for rows in sets}) == 1
    distance = tiny.distance()
    gaps = [
        distance(first, distance.describe(second)).lpips.item()
        for rows in zip(*sets, strict=True)
        if rows[0].status != "skipped"
        for first, second in itertools.combinations(
            [to_tensor([decode_png(r.image)], "cpu") for r in rows], 2
        )
    ]
    assert (value.n, value.value) == (len(sets[0]) - 1, pytest.approx(np.mean(gaps), rel=1e-4))
    assert value.value > 0


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("table6", {}, "apt-bench study"),
        ("table1", {"victims": ["resnet18"]}, "--victim would have no effect"),
        ("figure5", {"out": "figure.gif"}, "ends in one of"),
        ("table3", {"victims": [tiny.classifier(1, classes=("x", "y"))]}, "classes"),
        ("table1", {"recipes": ["pgd", "apt"], "params": {"apt.generator": Path(__file__).parent}}, "paper"),
        ("table3", {"distances": [0.1, 0.2]}, "at one --distance"),
        ("diversity", {"recipes": ["song"]}, "other samples for each seed"),
        ("table5", {"sets": ["sample"]}, "no effect on sets"),
    ],
)
def test_mistakes_are_refused_before_any_edit(run, edited, name, options, message):
    with pytest.raises(InputError, match=message):
        run(name, **options)
    assert not edited


def test_table4_attacks_each_fine_tuned_model_afresh_on_held_out_photos(run, photos, tmp_path, edited):
    def dim(classifier, images, labels, seeds):
        return images / 2

    train = tiny.photo_folder(tmp_path / "train", 7)
    model = load_classifier(tiny.network(), ModelOptions(classes=tiny.CLASSES, preprocess=tiny.PREPROCESSING))
    options = PGD | {"recipes": ["pgd", dim], "models": [model], "photos": TWO, "train_images": train}
    with pytest.raises(InputError, match="has 2 of the held-out photos"):
        run("table4", **options)
    assert not edited
    for path in train.glob("*/[0-3].png"):
        path.unlink()
    rows = run("table4", training={"epochs": 1, "rate": 1e-3}, **options).rows
    assert list(rows) == ["nothing", "pgd", "python:dim", "all (pgd, python:dim)"]
    values = [row["Accuracy under pgd"] for row in rows.values()]
    sets = [ImageSet.open(Path(value.set)) for value in values]
    assert len({one.manifest.settings.sources[0].weights for one in sets}) == 4
    assert len({tuple(row.id for row in one) for one in sets}) == 1
    assert [value.value for value in values] == [one.manifest.counts["resisted"] / 2 for one in sets]


@pytest.fixture
def mine(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import tiny\n"
        "def build():\n"
        "    model = tiny.network(0)\n"
        "    model.classes, model.preprocess = tiny.CLASSES, tiny.PREPROCESSING\n"
        "    return model\n"
        "def dim(classifier, images, labels, seeds, share=1.0):\n"
        "    return images * share\n"
        "def grey(classifier, images, labels, seeds):\n"
        "    return images * 0 + 0.5\n"
    )
    return tmp_path / "mine.py"


def test_the_command_prints_each_format_and_takes_a_users_attack(cli, photos, tmp_path, mine):
    command = ["paper", "table1", "--model", tmp_path / "mine.py:build", "--images", photos, "--limit", 3]
    command += ["--recipe", tmp_path / "mine.py:dim", "--param", "share=0.01"]
    clean, accuracy = json.loads(cli(*command, "--json").out)["values"]
    assert (clean["row"], clean["value"], accuracy["n"]) == ("mine.py:dim", 1, 3)
    records = list(csv.DictReader(io.StringIO(cli(*command, "--format", "csv").out)))
    assert float(records[1]["high"]) == accuracy["high"]
    for format in ("table", "md", "latex"):
        assert "100.0 (43.9" in cli(*command, "--format", format).out
    assert "& 3 & 100.0 &" in cli(*command, "--format", "booktabs").out


def test_overwriting_with_a_lower_limit_loses_no_edit(run, edited):
    whole = run("table1", **PGD).rows
    run("table1", photos=TWO, overwrite=True, **PGD)
    assert run("table1", **PGD).rows == whole
    assert len(edited) == 4


def test_each_source_is_marked_white_box_on_its_own_row_also_where_the_edits_are_equal(run):
    twin = replace(tiny.classifier(0), identity=tiny.classifier(1).identity)
    rows = run("table3", models=[tiny.classifier(0), twin], photos=TWO, **PGD).rows
    marked = {name: [column for column, one in row.items() if one.white_box] for name, row in rows.items()}
    assert marked == {f"pgd for tiny-{seed}": [f"Success on tiny-{seed}"] for seed in (0, 1)}


def test_a_rows_attack_is_built_once(run, monkeypatch):
    built, build = [], Context.build
    monkeypatch.setattr(Context, "build", lambda *args: built.append(args[1]) or build(*args))
    run("table3", recipes=["pgd", "ssah"], params={"pgd.steps": 1, "ssah.steps": 1}, photos=TWO)
    assert built == ["pgd", "ssah"]


def test_a_model_without_a_head_leaves_only_the_rows_with_ssah_blank(run):
    class ByHand(torch.nn.Linear):
        def __call__(self, features):
            return self.forward(features)  # no hook sees it, as none sees open_clip's product with the texts

    model = tiny.classifier()
    model.network[-1].__class__ = ByHand
    rows = run("table3", models=[model], recipes=["pgd", "ssah", "pgd+ssah"], params={"pgd.steps": 1}).rows
    assert ["no pooled features" in (row["Distance"].blank or "") for row in rows.values()] == [0, 1, 1]


def test_table3_puts_a_grey_image_last_although_it_fools_more(cli, photos, mine, tmp_path, monkeypatch):
    def mean_change(self, images, reference):
        gap = measure(self, images, reference)
        change = (images - reference[0]).abs().mean((1, 2, 3), keepdim=True)
        return gap._replace(cells=5 * change.expand_as(gap.cells))

    # The tiny LPIPS has a scale of its own. On this one a grey image is as far as on the real one.
    measure = Distance.forward
    monkeypatch.setattr(Distance, "forward", mean_change)
    command = ["paper", "table3", "--model", f"{mine}:build", "--images", photos, "--recipe", f"{mine}:grey"]
    command += ["--recipe", "pgd", "--param", "steps=1", "--param", "radius=1/255"]
    printed = json.loads(cli(*command, "--json", "--plot", tmp_path / "plot.svg").out)
    pgd, grey = printed["attacks"]
    assert [(one["attack"], one["rank"]) for one in (pgd, grey)] == [("pgd", 1), ("mine.py:grey", None)]
    assert grey["full_white_box_success"] > pgd["full_white_box_success"]
    assert grey["clip_similarity"] < pgd["clip_similarity"] and pgd["seconds_per_edit"] > 0
    assert [one["row"] for one in printed["values"] if one["column"] == "Distance"] == ["pgd", "mine.py:grey"]
    assert "mine.py:grey" in (tmp_path / "plot.svg").read_text("utf-8")
    records = csv.DictReader(io.StringIO(cli(*command, "--format", "csv", "--distance", 0.01).out))
    assert [one["column"] for one in records][:2] == ["Rank", "White-box at 0.01"]
    assert "grey is unranked" in cli(*command, "--format", "md").out


@pytest.fixture
def train(tmp_path):
    """One photo that `photos` lacks."""
    folder = tiny.photo_folder(tmp_path / "train", 5)
    for path in folder.glob("*/[0-3].png"):
        path.unlink()
    return folder


def test_table4_sees_through_a_masked_gradient(run, train):
    class Rounding(torch.nn.Module):
        def forward(self, images):
            return (images * 32).round() / 32 - 0.01 * (images - images.detach())

    def distance(*first):
        network = torch.nn.Sequential(*first, tiny.network())
        options = ModelOptions(classes=tiny.CLASSES, preprocess=tiny.PREPROCESSING, name=f"net-{len(first)}")
        models = [load_classifier(network, options)]
        rows = run(
            "table4", models=models, photos=TWO, train_images=train, training={"epochs": 1}, **PGD
        ).rows
        assert rows["nothing"]["Accuracy under pgd"].value == 0
        return rows["nothing"]["Breaking distance under pgd"].value

    assert 0 < distance(Rounding()) < 2 * distance()


def test_table4_has_the_breaking_distance_of_eval(run, photos, train, tmp_path, apt_params, monkeypatch):
    minimal = tmp_path / "gentle.toml"
    minimal.write_text('extends = "apt"\nstop_margin = 0.01\n')
    monkeypatch.setattr("apt_bench.white_box.MINIMAL_RECIPE", minimal)
    model = load_classifier(tiny.network(), ModelOptions(classes=tiny.CLASSES, preprocess=tiny.PREPROCESSING))
    options = {"models": [model], "photos": TWO, "train_images": train, "training": {"epochs": 1}}
    params = apt_params | {"pgd.steps": 2, "pgd.radius": "24/255"}
    report = run("table4", recipes=["apt", "pgd"], params=params, **options)
    assert any("along the edits of gentle" in note for note in report.notes)
    assert len(list(tmp_path.glob("workspace/paper/sets/gentle-*"))) == len(report.rows) == 4
    assert all(row["Breaking distance under apt"].value > 0 for row in report.rows.values())
    ours = report.rows["nothing"]["Breaking distance under pgd"]
    alone = breaking_distance(
        model, photos, recipe="pgd", params=PGD["params"], photos=TWO, distance=tiny.distance()
    )
    # The other models' edits can only lower it, and so short a training hardly changes them.
    assert 0.5 < ours.value / Scores.of(alone).breaking_distance.value <= 1
    assert ours.value < min(row.distance for row in measured(ours))


@pytest.mark.parametrize(("suffix", "start"), [(".pdf", b"%PDF"), (".svg", b"<?xml")])
def test_a_figure_for_a_paper_has_no_number(run, tmp_path, suffix, start):
    (path,) = run("figure5", photos=TWO, out=tmp_path / f"figure{suffix}", **PGD).pictures
    assert path.read_bytes().startswith(start)
    if suffix == ".svg":
        assert (
            "APT with the noise attacks" in path.read_text("utf-8") and b"Figure 5" not in path.read_bytes()
        )


def test_every_row_has_one_size_which_follows_the_photos_unless_it_is_given(run, photos):
    def sides(report):
        return {len(decode_png(r.image)) for row in report.rows.values() for r in measured(row["Distance"])}

    for path in photos.glob("*/*.png"):
        Image.open(path).resize((64, 64)).save(path)
    assert sides(run("figure5", **PGD)) == {64}
    assert sides(run("figure5", size=48, **PGD)) == {48}


def test_a_sets_name_gives_its_photos_in_a_named_workspace(run, tmp_path, edited):
    made = tiny.image_set(tmp_path / "other" / "sets" / "mine", 3)
    by_name, by_folder = (
        run("table1", images=images, workspace=tmp_path / "other", **PGD).rows
        for images in ("mine", made.folder)
    )
    assert by_name == by_folder and len(edited) == 3
    assert [row.original for row in measured(by_name["pgd"]["Clean"])] == [row.original for row in made]


def test_only_a_shares_interval_ends_at_1():
    distance, share = (Value.mean(metric, [0.8, 0.9, 1.0], "") for metric in ("distance", "confidence"))
    assert (distance.low, distance.high, share.high) == pytest.approx((0.6516, 1.1484, 1), abs=1e-4)
