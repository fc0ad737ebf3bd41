import json
import re
import shlex
import shutil

import pytest
import tiny
from leaderboard.stores import put, put_on, read_csv, set_info, small_set

from apt_bench.benchmark.result import BreakingDistances, Result
from apt_bench.benchmark.sharing import releases
from apt_bench.benchmark.sharing.publishing import publish
from apt_bench.benchmark.store import COMMITTED
from apt_bench.evaluate.scoring import score
from apt_bench.leaderboard.check import check, is_published
from apt_bench.models.identity import ModelSpec


def test_the_repositorys_own_results_and_table():
    assert check(COMMITTED) == []


@pytest.fixture
def submitted(tmp_path, monkeypatch, committed, cli):
    """A release, with the files that `eval` writes for its source model and a victim, by model name."""
    image_set = tiny.image_set(tmp_path / "v9-tiny")
    publish(image_set.folder, dry_run=tmp_path / "releases" / "v9")
    monkeypatch.setattr(releases, "RELEASES", tmp_path / "releases")
    monkeypatch.chdir(tmp_path)
    results = [score(tiny.classifier(seed), image_set, results=committed.folder)[0] for seed in (0, 1)]
    cli("leaderboard", "--released", "--out", "leaderboard/README.md")
    return {r.model.name: committed.result_path(r.set, r.model, r.precision) for r in results}


def test_a_stale_table_names_the_command_that_refreshes_it(submitted, cli):
    assert cli("leaderboard", "--check").status == 0
    submitted["tiny-1"].unlink()
    run = cli("leaderboard", "--check")
    assert run.status == 1
    command = run.out.partition("Refresh it with: ")[2]
    assert command == "apt-bench leaderboard --released --out leaderboard/README.md\n"
    cli(*shlex.split(command)[1:])
    assert cli("leaderboard", "--check").status == 0


def answer(record, side, row, right):
    record[side]["predictions"][row] = (record["labels"][row] + (not right)) % 5
    record[side]["confidences"][row] = 0.4


def flip_first_edit(record):
    answer(record, "edited", 0, record["edited"]["predictions"][0] != record["labels"][0])


def set_first(side, prediction, confidence):
    def change(record):
        record[side]["predictions"][0] = prediction(record["labels"][0])
        record[side]["confidences"][0] = confidence

    return change


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tiny-1", lambda r: r["ids"].reverse(), "its ids"),
        ("tiny-1", lambda r: r.update(labels=[(x + 1) % 5 for x in r["labels"]]), "the label is not"),
        ("tiny-1", lambda r: r["labels"].pop(), "8 rows"),
        ("tiny-1", lambda r: r["set"]["sources"][0].update(weights="0" * 64), "in: sources"),
        ("tiny-1", lambda r: r["set"].update(digest="0" * 64), "not a released one"),
        ("tiny-1", lambda r: r["model"].update(name="other"), "it belongs at leaderboard/results/"),
        ("tiny-1", set_first("edited", lambda label: 5, 0.1), "class 5|not one of the 5 classes"),
        ("tiny-1", set_first("edited", lambda label: 10**30, 0.1), "class 1000|not one of the 5 classes"),
        ("tiny-1", set_first("edited", lambda label: label, 0.1), "edited confidence contradicts"),
        ("tiny-1", set_first("clean", lambda label: (label + 1) % 5, 0.6), "clean confidence contradicts"),
        ("tiny-1", lambda r: (answer(r, "clean", 3, False), answer(r, "edited", 3, True)), "not edited"),
        ("tiny-1", lambda r: r["set"].update(flagged=["photo-1"]), "in: flagged"),
        ("tiny-1", lambda r: r["photo_hashes"].reverse(), "the photo is not"),
        ("tiny-1", lambda r: r["weaker"].pop("2"), "lacks some of the five severities"),
        (
            "tiny-1",
            lambda r: r["weaker"]["2"].update(confidences=[1] * 8),
            "severity 2 confidence contradicts",
        ),
        ("tiny-1", lambda r: r["clean_top5"][0].reverse(), "changed after `eval` stored it"),
        ("tiny-0", flip_first_edit, "does not reproduce the status in 1 of 8 rows, first in photo-0"),
    ],
)
def test_an_altered_result_is_named(submitted, cli, name, change, message):
    path = submitted[name]
    record = json.loads(path.read_text())
    change(record)
    path.write_text(json.dumps(record))
    run = cli("leaderboard", "--check")
    assert run.status == 1
    assert re.search(message, run.out)
    assert all(path.name in line for line in run.out.splitlines())


def test_stray_broken_and_repeated_files_are_all_reported(submitted, committed, cli):
    path = submitted["tiny-1"]
    (committed.folder / "loose.json").write_bytes(path.read_bytes())
    path.with_name("zz-copy.json").write_bytes(path.read_bytes())
    submitted["tiny-0"].write_text("{")
    report = {"set": json.loads(path.read_text())["set"], "edited": 1}
    path.with_name("set.json").write_text(json.dumps(report))
    run = cli("leaderboard", "--check")
    assert run.status == 1
    for message in ("loose.json: a result is", "already holds", "not a valid Result", "counts 1 edits"):
        assert message in run.out


def test_another_store_is_checked_without_a_table(submitted, store, tmp_path, cli):
    score(tiny.classifier(2), tmp_path / "v9-tiny")
    assert cli("leaderboard", "--check", "--results", store.folder).status == 0
    assert len(read_csv(cli("leaderboard", "--format", "csv").out)) == 3
    put(store, "net", set_info("private"), 1)
    assert cli("leaderboard", "--check", "--results", store.folder).status == 1


def test_outside_a_full_checkout_the_users_results_are_checked(store, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    run = cli("leaderboard", "--check")
    assert (run.status, "--released" in run.err) == (2, True)
    put(store, "net", set_info("private"), 1)
    assert "private is not a released one" in cli("leaderboard", "--check").out

    own = shutil.copytree(COMMITTED.folder, tmp_path / "leaderboard" / "results")
    count = len(COMMITTED.result_paths())
    assert cli("leaderboard", "--check").out == f"No faults in {count} results in leaderboard/results.\n"
    assert cli("leaderboard", "--check", "--workspace", store.folder.parent).status == 1
    shutil.copy(COMMITTED.folder.parent / "README.md", own.parent)
    next(own.glob("*/resnet18*")).unlink()
    assert "--results leaderboard/results --out" in cli("leaderboard", "--check").out
    next(own.glob("*/vgg*")).write_text("{")
    monkeypatch.chdir(own)
    assert "not a valid Result" in cli("leaderboard", "--check").out


def test_a_panels_sources_and_breaking_distances_are_checked(committed, tmp_path, monkeypatch):
    panel = small_set(tmp_path / "v9-panel", 10, ["a", "b"])
    publish(panel.folder, dry_run=tmp_path / "releases" / "v9")
    monkeypatch.setattr(releases, "RELEASES", tmp_path / "releases")
    (committed.folder.parent / "independence.toml").unlink()

    def faults(who, image_set, right, **fields):
        path = put_on(committed, who, image_set, right, weaker=[right] * 4, **fields)
        found = " ".join(check(committed))
        path.unlink()
        return found

    def search(n):
        breaking = BreakingDistances(distances=[0.01] * n, budget=0.1, recipe_name="apt")
        return faults("c", small_set(tmp_path / f"own-{n}", n, ["c"]), 0, breaking=breaking)

    assert faults("b", panel, 0) == search(5) == ""
    assert "does not reproduce the status in 2 of 10" in faults("b", panel, 2)
    assert "not on the photos of a released set" in search(11)


def test_rescoring_finds_answers_that_the_model_does_not_give(submitted, tmp_path, monkeypatch, cli):
    from apt_bench.models import loading

    monkeypatch.setattr(loading, "load_classifier", lambda name, options: tiny.classifier(int(name[-1])))
    rescore = ("leaderboard", "--check", "--rescore", "tiny-1", "--rows", 8)
    assert "scored the same again" in cli(*rescore).out
    assert "Did you mean tiny-" in cli("leaderboard", "--check", "--rescore", "tiny1").err

    honest = Result.load(submitted["tiny-1"])

    def invent(record):
        answers = record["weaker"]["3"]
        answers["predictions"][0] = min(set(range(5)) - {answers["predictions"][0], record["labels"][0]})
        answers["confidences"][0] = 0.0

    for change, message in (
        (invent, "other answers in 1 of 8 rows"),
        (lambda r: r.update(spec={"model": "tiny-2"}), "cannot be scored again"),
        (lambda r: r.update(spec={"model": "net.py:build"}), "cannot be scored again"),
    ):
        record = json.loads(honest.to_bytes())
        change(record)
        Result.model_validate(record).save(submitted["tiny-1"])
        cli("leaderboard", "--released", "--out", "leaderboard/README.md")
        assert cli("leaderboard", "--check").status == 0
        run = cli(*rescore)
        assert (run.status, message in run.out) == (1, True)


def test_only_a_librarys_weights_count_as_published(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tuned" / "inner").mkdir(parents=True)
    for name in ("resnet18.a1_in1k", "hf-hub:timm/vgg16@main", "open-clip:ViT-B-32/openai"):
        assert is_published(ModelSpec(model=name, preprocess="size=224,mean=0.5,0.4,0.3,std=0.25"))
    files = ("net.py:build", "net.ONNX", "tuned", "tuned/inner", "transformers:tuned", "open-clip:RN50/tuned")
    for name in (*files, "local-dir:x", "/abs", "transformers:../x", "open-clip:hf-hub:a/b"):
        assert not is_published(ModelSpec(model=name)), name
    for fields in ({"local": True}, {"checkpoint": "a.pt"}, {"preprocess": "transformers:tuned,size=8"}):
        assert not is_published(ModelSpec(model="resnet18", **fields))
