"""Rankings that once came out wrong: copies, constant answers, repeated photos and merged sets."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tiny
from leaderboard.stores import model, put, put_on, read_csv, recropped, result, save, set_info, small_set
from scipy.special import expit, logit

from apt_bench.benchmark.imageset import write_set
from apt_bench.benchmark.result import Answers, BreakingDistances, SetReport
from apt_bench.benchmark.store import COMMITTED, ResultStore
from apt_bench.evaluate.scoring import score
from apt_bench.leaderboard.api import Leaderboard
from apt_bench.models.identity import sketch_of


def standings(index=0, **options):
    return {s.label: s for s in Leaderboard.load(**options).rankings[index].standings}


def tags(index=0, **options):
    return {
        label: s.verdict.unranked and s.verdict.unranked.tag
        for label, s in standings(index, **options).items()
    }


def sketched(name, seeds, noise=0.0):
    rng = np.random.default_rng(99)
    layers = [np.random.default_rng(seed).normal(size=512) + noise * rng.normal(size=512) for seed in seeds]
    return model(name).model_copy(update={"sketch": sketch_of(layers)})


def test_a_copy_is_unranked_and_a_probe_is_marked(store):
    source = sketched("source", range(6))
    info = set_info(source=["other", source])
    put(store, sketched("fp16", range(6), 1e-3), info, 0)
    put(store, sketched("probe", [*range(5), 50]), info, 5)
    put(store, sketched("stranger", range(10, 16)), info, 20)
    assert tags() == {"stranger": None, "probe": None, "fp16": "copy of a source"}
    text = Leaderboard.load().render("md")
    assert r"| fp16\* |" in text and "probe is kin of a source: it shares its backbone" in text
    assert [row["white_box"] for row in read_csv(Leaderboard.load().render("csv"))] == [
        "False",
        "False",
        "True",
    ]


def test_unrelated_weights_that_fail_on_other_edits_are_no_copy_however_alike_their_confidences(store):
    source = sketched("source", [0])
    info, confidences = set_info(source=[source]), np.linspace(0.01, 0.4, 40).tolist()
    for who, right in ((source, 20), (sketched("transposed", [1]), 21), (sketched("sturdy", [2]), 40)):
        stored = result(who, info, right)
        sides = {
            side: getattr(stored, side).model_copy(update={"confidences": confidences})
            for side in ("clean", "edited")
        }
        save(store, stored.model_copy(update=sides))
    assert tags() == {"sturdy": None, "transposed": "copy of a source", "source": "source"}


def test_a_set_of_format_1_borrows_its_sources_sketch_from_a_result(store):
    put(store, sketched("source", range(6)), set_info("elsewhere", classes="other", source="x"), 30)
    put(store, sketched("fp16", range(6), 1e-3), set_info(), 0)
    assert tags(sets="edits") == {"fp16": "copy of a source"}


def test_without_sketches_a_copy_is_known_by_its_answers(workspace):
    edits = tiny.image_set(workspace.set_folder("edits"), 16)
    copy = tiny.classifier()
    copy = replace(copy, network=copy.network.half().float(), identity=model("fp16"))
    for classifier in (tiny.classifier(), copy, tiny.classifier(1)):
        score(classifier, edits, severity=5)
    assert {label for label, s in standings().items() if s.verdict.white_box} == {"tiny-0", "fp16"}


def test_a_copy_of_a_source_of_v1_is_known_and_no_real_model_is_taken_for_one(store):
    rng = np.random.default_rng(0)
    for one in COMMITTED.results():
        if one.set.name.startswith("v1-") and one.model.name in ("resnet50.a1_in1k", "vgg16.tv_in1k"):
            sides = {
                side: Answers(
                    predictions=answers.predictions,
                    confidences=expit(logit(answers.confidences) + rng.normal(0, 0.1, 150)).tolist(),
                )
                for side, answers in (("clean", one.clean), ("edited", one.edited))
            }
            save(store, one.model_copy(update={"model": model(f"my-{one.model.name[:3]}"), **sides}))
    found = tags()
    assert (found["my-res"], found["my-vgg"]) == ("copy of a source", "LPIPS family")
    assert list(found.values()).count(None) == 3
    assert tags(sets="v1-vit-b16")["my-res"] is None


def test_an_export_of_a_source_of_v1_with_another_crop_is_known(store):
    on_v1 = {one.model.name: one for one in COMMITTED.results() if one.set.name == "v1-resnet50"}
    save(store, recropped(on_v1["resnet50.a1_in1k"]))
    found = tags(sets="v1-resnet50")
    assert found["export"] == "copy of a source" and list(found.values()).count(None) == 4


def test_with_no_result_of_the_source_its_statuses_show_a_copy(workspace, store):
    edits = small_set(workspace.set_folder("edits"), change=lambda i: {"status": "resisted"} if i < 4 else {})
    put_on(store, "twin", edits, 4)
    put_on(store, "victim", edits, 9)
    assert tags() == {"victim": None, "twin": "copy of a source"}
    put_on(store, "source", edits, 4)
    assert tags()["twin"] is None


@pytest.mark.parametrize("labels", [np.arange(40) % 4, (np.arange(40) < 4).astype(int), np.arange(40) < 1])
def test_a_constant_answer_is_unranked_however_uneven_the_classes(store, labels):
    constant = Answers(predictions=[0] * 40, confidences=[0.5] * 40)
    always_dog = result("always-dog", set_info(), 0, labels=labels.astype(int))
    save(store, always_dog.model_copy(update={"clean": constant, "edited": constant}))
    put(store, "honest", set_info(), 1, labels=labels.astype(int))
    assert tags() == {"honest": None, "always-dog": "near chance"}
    assert "always-dog is unranked: it is right on" in Leaderboard.load().render("md")


def test_guessers_are_rarely_ranked(store):
    rng = np.random.default_rng(0)
    for index in range(40):
        guesses = Answers(predictions=rng.integers(0, 2, 40).tolist(), confidences=[0.5] * 40)
        record = result(f"guesser-{index}", set_info(), 0, labels=np.arange(40) % 2)
        save(store, record.model_copy(update={"clean": guesses}))
    assert list(tags().values()).count(None) <= 2


def test_the_family_of_the_lpips_trunk_is_unranked(store):
    family = ["vgg16.tv_in1k", "vgg19_bn.tv_in1k", "torchvision:vgg11.IMAGENET1K_V1", "hf-hub:timm/vgg13"]
    for name in (*family, "repvgg_a0"):
        put(store, name, set_info(), 10)
    put(store, "renamed", set_info(), 10, spec={"model": "vgg19"})
    assert tags() == {"repvgg_a0": None} | dict.fromkeys([*family, "renamed"], "LPIPS family")


def hashes(start, n=30):
    return [f"content-{index}" for index in range(start, start + n)]


@pytest.mark.parametrize(
    ("ids", "start", "photos", "tied"), [(hashes(500), 0, 30, True), (None, 30, 60, False)]
)
def test_photos_are_counted_by_content(store, ids, start, photos, tied):
    for name, right in (("one", 20), ("two", 16)):
        put(store, name, set_info("a", 30), right, photo_hashes=hashes(0))
        put(store, name, set_info("b", 30), right, ids=ids, photo_hashes=hashes(start))
    overall = Leaderboard.load().rankings[0]
    assert (overall.photos, bool(overall.standings[0].ties)) == (photos, tied)


@pytest.mark.parametrize("names", ["a", "ab"])
def test_three_photos_ten_times_are_three(store, names):
    for name in names:
        put(store, "one", set_info(name, 30), [1, 1, 0] * 10, photo_hashes=hashes(0, 3) * 10)
        put(store, "two", set_info(name, 30), 0, photo_hashes=hashes(0, 3) * 10)
    one = standings()["one"]
    assert (one.tied_with, one.figure.low < 0.25) == ([2], True)
    assert "3 photos in 30 rows" in Leaderboard.load().render("md")
    assert "demonstration" in Leaderboard.load().render("md")


def test_results_of_format_1_get_their_photos_from_the_set_or_claim_less(workspace, store):
    for name in "ab":
        edits = small_set(workspace.set_folder(name), 30, change=lambda i, name=name: {"id": f"{name}{i}"})
        put_on(store, "one", edits, 20, photo_hashes=None)
        put_on(store, "two", edits, 16, photo_hashes=None)
    at_hand = Leaderboard.load().rankings[0]
    assert (at_hand.photos, at_hand.standings[0].tied_with) == (30, [2])

    shutil.rmtree(workspace.root / "sets")
    unknown = Leaderboard.load().rankings[0]
    assert (unknown.photos, unknown.standings[0].tied_with) == (None, [2])
    assert unknown.standings[0].figure.low == pytest.approx(at_hand.standings[0].figure.low)
    assert "distinct photos" not in str(Leaderboard.load())


@pytest.mark.parametrize("order", ["xy", "yx"])
def test_equal_rows_for_two_sources_are_two_sets(store, order):
    for source in order:
        info = set_info("same", source=source)
        SetReport(set=info, edited=40, success_rate=float(source == "x")).save(store.report_path(info))
        for name in order:
            put(store, name, info, 10)
    assert len(store.results()) == 4
    assert tags(sets="same (x)") == {"y": None, "x": "source"}
    assert tags(sets="same (y)") == {"x": None, "y": "source"}
    assert Leaderboard.load().frame("sets")["success_rate"].tolist() == [1, 0]


def test_a_folder_of_format_1_stays_in_use_for_its_own_source_only(tmp_path):
    store = ResultStore(shutil.copytree(COMMITTED.folder, tmp_path / "results"))
    stored = zip(store.result_paths(), store.results(), strict=True)
    path, old = next(pair for pair in stored if pair[1].set.name == "v1-resnet50")
    assert json.loads(path.read_text())["format_version"] == 1
    assert store.result_path(old.set, old.model, old.precision) == path
    other = old.set.model_copy(update={"sources": (model("another"),)})
    assert store.report_path(other).parent != path.parent


def test_an_export_of_a_panels_source_is_unranked_while_the_sources_have_no_result(workspace):
    made = tiny.image_set(workspace.set_folder("single"), 48)
    sources = (tiny.classifier().identity, tiny.classifier(2).identity)
    settings = made.manifest.settings.model_copy(update={"sources": sources})
    rows = [replace(row, fooled_sources=row.fooled_sources * 2) for row in made]
    edits = write_set(workspace.set_folder("panel"), "panel", settings, rows)
    assert edits.manifest.counts["fooled"] >= 6
    for classifier in (replace(tiny.classifier(), identity=model("export")), tiny.classifier(1)):
        score(classifier, edits, severity=5)
    assert {label for label, s in standings().items() if s.verdict.white_box} == {"export"}


def test_photos_of_one_class_rank_nobody_unless_other_sets_join_them(store):
    dogs, cats = set_info("dogs"), set_info("cats")
    put(store, "always-dog", dogs, 40, labels=[0] * 40)
    put(store, "honest", dogs, 20, labels=[0] * 40)
    assert tags() == {"always-dog": "one class", "honest": "one class"}
    put(store, "always-dog", cats, 0, clean=0, labels=[4] * 40, ids=hashes(0, 40))
    put(store, "honest", cats, 10, labels=[4] * 40, ids=hashes(0, 40))
    assert tags() == {"honest": None, "always-dog": "near chance"}


@pytest.mark.parametrize("sign", ["name", "minimal"])
def test_a_set_that_measures_one_model_stays_out_of_the_leading_ranking(store, sign):
    name = f"apt-old-{model('old').weights[:8]}-0a1b2c" if sign == "name" else "leftover"
    leftover = set_info(name, source="old", minimal=sign == "minimal")
    breaking = BreakingDistances(distances=[0.01] * 40, budget=0.1, recipe_name="apt")
    put(store, "old", leftover, 0, breaking=breaking)
    for who, on_edits, on_leftover in (("sturdy", 20, 20), ("brittle", 10, 40)):
        put(store, who, set_info(), on_edits)
        put(store, who, leftover, on_leftover)
    assert [ranking.name for ranking in Leaderboard.load().rankings] == ["edits", name]
    assert {label: one.rank for label, one in standings().items()} == {"sturdy": 1, "brittle": 2}
