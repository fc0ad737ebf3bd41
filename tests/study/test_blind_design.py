import base64
import io
import json
import random
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import tiny
import tiny_stylegan
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from study.panels import content_of, copy_of, resized, save, sheet

from apt_bench import InputError, Study, make_set
from apt_bench.generators.stylegan.checkpoint import DEIT
from apt_bench.photos.classes import imagenet_classes
from apt_bench.photos.pixels import decode_png, encode_png
from apt_bench.study.design import label_lists
from apt_bench.study.key import REAL


def pixels(address):
    return np.array(Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))))


def test_nobody_meets_a_photo_twice_before_its_class_is_told(study):
    key = study.key
    for page in key.pages:
        alone = [version.photo for version in page.singles]
        paired = {photo for pair in page.pairs for photo in (pair.reference, pair.shown.photo)}
        assert sorted([*alone, *paired]) == list(range(8))
        assert {version.condition for version in page.singles} == {REAL, "first_set", "second_set"}
        (control,) = [pair for pair in page.pairs if pair.shown.condition == REAL]
        assert key.photos[control.reference].label != key.photos[control.shown.photo].label
    singles = Counter(version for page in key.pages for version in page.singles)
    edits = Counter(pair.shown for page in key.pages for pair in page.pairs if pair.shown.condition != REAL)
    assert (list(singles.values()), list(edits.values())) == ([1] * 24, [3] * 16)


def test_the_pages_show_the_very_pixels_that_the_key_names(study, sets):
    rows = {(each.name, row.id): row for each in sets for row in each}

    def stored(photo, condition):
        name = study.key.photos[photo].id
        return decode_png(
            rows["first_set", name].original if condition == REAL else rows[condition, name].image
        )

    for path, page in zip(study.pages, study.key.pages, strict=True):
        content = content_of(path)
        images = [pixels(address) for address in content["images"]]
        for item, version in zip(content["singles"], page.singles, strict=True):
            assert np.array_equal(images[item["image"]], stored(*version))
            label = sets[0].classes[rows["first_set", study.key.photos[version.photo].id].label]
            assert label in content["lists"][item["list"]]
        for item, pair in zip(content["pairs"], page.pairs, strict=True):
            assert np.array_equal(images[item["reference"]], stored(pair.reference, REAL))
            assert np.array_equal(images[item["image"]], stored(*pair.shown))


def test_a_weaker_study_shows_the_blend_and_claims_no_verdict_of_the_classifier(sets, tmp_path, cli):
    def faint(index, row):
        return {"image": encode_png(decode_png(row.original) ^ 1)} if index == 0 else {}

    edits = copy_of(sets[0], tmp_path / "edits", faint)
    assert cli("study", "export", edits.folder, "--severity", 2, "--out", tmp_path / "study").status == 0
    study, rows = Study.open(tmp_path / "study"), {row.id: row for row in edits}
    assert len(study.key.photos) == 7, "a change of one level rounds to nothing"
    for content, page in zip(map(content_of, study.pages), study.key.pages, strict=True):
        versions = [*page.singles, *(pair.shown for pair in page.pairs)]
        for item, (photo, condition) in zip(content["singles"] + content["pairs"], versions, strict=True):
            row, share = rows[study.key.photos[photo].id], 0 if condition == REAL else 0.4
            blend = (1 - share) * decode_png(row.original) + share * decode_png(row.image)
            assert np.array_equal(pixels(content["images"][item["image"]]), blend.round())

    report = study.report(save(tmp_path / "answers", [sheet(study, person) for person in range(8)]))
    (table,) = report.figures.majorities
    assert (table.quadrants, table.preserved.value) == ((), 1)
    text, frame = " ".join(str(report).split()), report.frame().set_index("figure")
    assert "at severity 2 of 5" in text and "verdict only at severity 5" in text
    assert set(frame["severity"]) == {2} and frame["blank"].dropna().index.tolist()[-1].startswith("people")


def test_a_panel_is_fooled_only_when_all_of_it_is(sets, tmp_path):
    def judged(index, row):
        return {"fooled_sources": (True, row.status == "fooled")}

    sources = (tiny.classifier(0).identity, tiny.classifier(1).identity)
    study = Study.export(copy_of(sets[0], tmp_path / "panel", judged, sources=sources), tmp_path / "study")
    report = study.report(save(tmp_path / "answers", [sheet(study, person) for person in range(8)]))
    assert [each.photos for each in report.figures.majorities[0].quadrants] == [3, 5, 0, 0]
    assert all(text in " ".join(str(report).split()) for text in ("tiny-0 + tiny-1", "all of them are wrong"))


def test_every_label_on_offer_is_described_alike(tmp_path):
    study = Study.export("sample", tmp_path, photos=4, choices=1000)
    first, *others = (dict(content_of(page)["labels"]) for page in study.pages)
    assert all(first == other for other in others) and set(first) == set(study.key.offered(0))
    assert all(each["description"] and each["kinds"] for each in first.values())
    assert "artichokes" in first["cardoon"]["description"]
    assert all(word in first["crane"]["description"] for word in ("wading bird", "heavy objects"))


def test_own_descriptions_must_cover_every_label_on_offer(sets, tmp_path, cli):
    texts, file = {name: f"About {name}" for name in sets[0].classes}, tmp_path / "texts.json"

    def export(content):
        file.write_text(content, "utf-8-sig")
        return cli("study", "export", sets[0].folder, "--descriptions", file, "--out", tmp_path / "study")

    misspelt = {name.replace("é", "e"): text for name, text in texts.items()}
    for content, message in {
        json.dumps(misspelt): "mean élan",
        "[]": "a text for each",
        "a,b": "JSON",
    }.items():
        run = export(content)
        assert run.status == 2 and message in run.err and not (tmp_path / "study").exists()
    assert export(json.dumps(texts, ensure_ascii=False)).status == 0
    labels = content_of(Study.open(tmp_path / "study").pages[0])["labels"]
    assert {name: each["description"] for name, each in labels} == texts


def test_the_source_names_no_set_recipe_status_or_photo(study, sets):
    secrets = ["first_set", "second_set", "blend", "fooled", "resisted", "tiny-0", "photo-", REAL]
    for path in study.pages:
        text, content = path.read_text("utf-8"), content_of(path)
        for address in content["images"]:
            text = text.replace(address, "")
        assert [word for word in (*secrets, sets[0].manifest.digest[:8]) if word in text] == []
        assert {tuple(sorted(item)) for item in content["singles"]} == {("image", "list")}


@given(st.integers(2, 40), st.integers(1, 40), st.integers(2, 50))
def test_labels_share_their_list_with_their_rivals(classes, used, size):
    texts = [f"class {index:02}" for index in range(classes)]
    lists = label_lists(texts, texts[:used], size, random.Random(0))
    assert sorted(lists) == texts[:used]
    for text, offered in lists.items():
        assert text in offered
        assert list(offered) == sorted(set(offered))
        assert len(offered) == min(size, classes)
    assert len(set(lists.values())) == -(-len(lists) // size)


def test_only_distinct_edited_and_licensed_photos_are_drawn(sets, tmp_path, cli):
    first = next(iter(sets[0]))
    changes = {
        1: {"image": encode_png(tiny.photo(1))},
        2: {"license": None},
        4: {"original": first.original, "photo_hash": ""},
    }
    edits = copy_of(sets[0], tmp_path / "edits", lambda index, row: changes.get(index, {}))
    run = cli("study", "export", edits.folder, "--out", tmp_path / "study")
    ids = {photo.id for photo in Study.open(tmp_path / "study").key.photos}
    assert ids - {"photo-0", "photo-4"} == {"photo-5", "photo-6", "photo-8", "photo-9"}
    assert len(ids) == 5
    assert "2 skipped" in run.err and "--unlicensed-photos" in run.err and "5, not 40" in run.err
    assert len(Study.export(edits, tmp_path / "all", unlicensed_photos=True).key.photos) == 6


def test_an_unattacked_sample_is_never_a_real_photo(sets, tmp_path):
    def sampled(index, row):
        return {"id": f"sample-{row.id}", "original": encode_png(tiny.photo(index + 50)), "license": None}

    song = copy_of(sets[1], tmp_path / "samples", sampled, kind="samples")
    both = Study.export([song, sets[0]], tmp_path / "both", photos=4)
    assert both.key.conditions == [REAL, "samples", "first_set"]
    assert {pair.shown.condition for page in both.key.pages for pair in page.pairs} == {REAL, "first_set"}
    shown = {pixels(address).tobytes() for page in both.pages for address in content_of(page)["images"]}
    assert not shown & {decode_png(row.original).tobytes() for row in song}
    save(both.answers_folder, [sheet(both, 0)])
    assert "samples is not in Q2" in str(both.report())

    alone = Study.export(song, tmp_path / "alone", photos=4)
    assert [(len(page.singles), page.pairs) for page in alone.key.pages] == [(4, ())]
    save(alone.answers_folder, [sheet(alone, person) for person in range(3)])
    assert REAL not in str(alone.report()) and "Q2" not in str(alone.report())


def test_a_set_of_the_song_recipe_lines_up_with_edits_of_the_same_photos(tmp_path):
    # It gives every image one class, so that it skips no sample of that class.
    model = tiny.classifier(classes=imagenet_classes())
    model.network[-1].bias[1] += 10
    (tmp_path / "auxiliary.py").write_text(
        "import tiny\n\ndef build():\n    network = tiny.network(7, 1000)\n"
        "    network.preprocess = tiny.PREPROCESSING\n    return network\n"
    )
    own = {
        "generator": tiny_stylegan.snapshot(tmp_path / "tiny.pkl", backbones=[DEIT]),
        "auxiliary": f"{tmp_path / 'auxiliary.py'}:build",
    }
    photos, quick = tiny.photo_folder(tmp_path / "photos", 4, model), {"steps": 1, "precision": "fp32"}
    song, pgd = (
        make_set(model, photos, recipe=recipe, params=params, out=tmp_path / recipe, distance=tiny.distance())
        for recipe, params in (("song", quick | own), ("pgd", quick))
    )
    study = Study.export([song, pgd], tmp_path / "study", unlicensed_photos=True)
    assert study.key.conditions == [REAL, "song", "pgd"]
    assert [each.has_real_originals for each in study.key.sets] == [False, True]
    stored = {(row.id, REAL): row.original for row in pgd} | {(row.id, "pgd"): row.image for row in pgd}
    stored |= {(row.id.removeprefix("sample-"), "song"): row.image for row in song}
    shown = {
        (study.key.photos[version.photo].id, version.condition): pixels(content["images"][item["image"]])
        for content, page in zip(map(content_of, study.pages), study.key.pages, strict=True)
        for item, version in zip(content["singles"], page.singles, strict=True)
    }
    assert shown.keys() == stored.keys()
    assert all(np.array_equal(shown[version], decode_png(png)) for version, png in stored.items())
    figures = study.report(save(tmp_path / "answers", [sheet(study, person) for person in range(6)])).figures
    assert [row.estimate.value for row in figures.label] == [1, 1, 1]
    assert [table.condition for table in figures.majorities] == ["pgd"]
    assert Study.export(song, tmp_path / "alone").key.conditions == ["song"]


def test_real_photos_may_be_called_sample_and_sets_may_share_a_name(sets, tmp_path):
    twins = [
        copy_of(each, tmp_path / each.name / "edits", lambda _, row: {"id": f"sample-{row.id}"})
        for each in sets
    ]
    conditions = Study.export(twins, tmp_path / "study", photos=4).key.conditions
    assert conditions == [REAL, *(f"edits@{each.manifest.digest[:8]}" for each in twins)]


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (lambda index, row: {"id": f"other-{index}"}, {}, "share 0 photos"),
        (lambda index, row: {"original": row.image, "photo_hash": ""}, {}, "different photos"),
        (lambda index, row: {"label": (row.label + 1) % 5}, {}, "different labels"),
        (lambda index, row: {}, {"classes": tiny.CLASSES}, "different classes"),
        (resized(64), {"size": 64}, "different sizes"),
    ],
)
def test_sets_of_other_photos_are_refused(sets, tmp_path, change, settings, message):
    other = copy_of(sets[1], tmp_path / "other", change, **settings)
    with pytest.raises(InputError, match=message):
        Study.export([sets[0], other], tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_exporting_again_restores_the_pages_and_never_replaces_the_key(sets, tmp_path, cli):
    usual = {"--photos": 4, "--out": tmp_path / "study"}

    def export(*changes):
        return cli(
            "study", "export", sets[0].folder, *(f"{k}={v}" for k, v in (usual | dict(changes)).items())
        )

    assert len(export().out.splitlines()) == 4
    before = {path: path.read_bytes() for path in (tmp_path / "study").rglob("*.*")}
    for flags, message in {
        ("--seed", 1): "another study",
        ("--photos", 3): "at least 4",
        ("--severity", 4): "another study",
        ("--severity", 0): "no severity 0",
        ("--photos", 10**6): "too large",
        ("--out", tmp_path / "study.html"): "a folder",
    }.items():
        run = export(flags)
        assert run.status == 2 and message in run.err
    (tmp_path / "study/pages/page-1.html").unlink()
    assert export().status == 0
    assert {path: path.read_bytes() for path in before} == before


def test_neither_command_imports_torch(tmp_path):
    code = (
        "import json, sys; from apt_bench import Study, cli; "
        "s = Study.export('sample', sys.argv[1], photos=4); "
        "a = dict(study=s.key.study, page=1, participant='0' * 16, answers={'realism': {0: 3}}); "
        "(s.answers_folder / 'a.json').write_text(json.dumps(a)); "
        "print('Blank' in str(s.report()), 'torch' in sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=True)
    assert run.stdout.split() == ["True", "False"]
