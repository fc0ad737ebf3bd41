import json
import shutil

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from leaderboard.stores import recropped
from PIL import Image
from scipy.stats import binomtest

from apt_bench.benchmark.manifest import SetInfo
from apt_bench.benchmark.result import Answers, BreakingDistances, Circumstances, Result
from apt_bench.benchmark.store import COMMITTED, ResultStore
from apt_bench.cli.evaluate import GateFlags
from apt_bench.evaluate.gate import Gate
from apt_bench.evaluate.scoring import Evaluation, Request, score
from apt_bench.models.identity import sketch_of
from apt_bench.models.loading import ModelOptions, load_classifier
from apt_bench.photos.pixels import decode_png
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.files import text_digest

SOURCE, FIRST, SECOND = (tiny.classifier(seed).identity for seed in range(3))


def result(edited, clean=None, model=FIRST, digest="0"):
    """From whether each edit, and each original, is classified right."""
    n = len(edited)
    clean, edited = (
        Answers(predictions=[int(right) for right in side], confidences=[0.5] * n)
        for side in (clean or [1] * n, edited)
    )
    return Result(
        model=model,
        set=SetInfo(
            name="set", digest=digest * 64, n=n, classes="c" * 64, recipe_name="apt", sources=[SOURCE]
        ),
        precision="fp32",
        versions={},
        ids=[str(index) for index in range(n)],
        labels=[1] * n,
        clean=clean,
        edited=edited,
    )


def test_thresholds_pass_when_met_exactly_and_hold_for_every_result():
    seven = result([1] * 7 + [0] * 3)
    assert Gate(min_accuracy=0.7, max_success_rate=0.3).check([seven])
    assert not Gate(min_accuracy=0.701).check([seven])
    assert not Gate(max_success_rate=0.299).check([seven])
    assert not Gate(min_accuracy=0.7).check([seven, result([0])])


def test_a_gate_never_passes_on_an_undefined_figure_or_on_nothing():
    [check] = Gate(max_success_rate=1).check([result([0, 0], clean=[0, 0])]).checks
    assert not check.passed and "undefined" in check.finding
    for gate, results in ((Gate(min_accuracy=0), []), (Gate(), [result([1])])):
        with pytest.raises(InputError, match="nothing to check"):
            gate.check(results)


@pytest.mark.parametrize("limit", [-0.1, 1.01, float("nan"), float("inf")])
def test_a_threshold_must_be_a_fraction(limit):
    with pytest.raises(InputError, match="fraction"):
        Gate(max_success_rate=limit)


@given(st.integers(0, 25), st.integers(0, 25), st.integers(6, 10))
def test_the_baseline_rule_is_mcnemars_exact_test(lost, gained, same):
    ours = result([0] * lost + [1] * gained + [1] * same)
    theirs = result([1] * lost + [0] * gained + [1] * same, model=SECOND)
    worse = lost > gained and binomtest(gained, lost + gained).pvalue < 0.05
    assert Gate().check([ours], [theirs]).passed != worse


def test_a_broken_model_does_not_pass_on_the_baselines_own_set():
    baseline = [result([0] * 20, model=SOURCE)]
    for model in (FIRST, SOURCE):
        assert not Gate().check([result([0] * 20, clean=[0] * 20, model=model)], baseline)


@pytest.mark.parametrize(("edits_right", "rules"), [(2, ["baseline_clean"]), (40, ["baseline"])])
def test_a_model_with_one_answer_fails_although_the_edits_defeat_the_baseline(edits_right, rules):
    labels = np.arange(50) % 5

    def answering(model, clean, edited):
        sides = (Answers(predictions=side.tolist(), confidences=[0.5] * 50) for side in (clean, edited))
        changes = dict(zip(("clean", "edited"), sides, strict=True), labels=labels.tolist())
        return result([1] * 50, model=model).model_copy(update=changes)

    export = answering(SECOND, labels, (labels + (np.arange(50) >= edits_right)) % 5)
    verdict = Gate().check([answering(FIRST, 0 * labels, 0 * labels)], [export])
    assert not verdict and [check.rule for check in verdict.checks] == rules


def test_a_baseline_must_be_one_result_on_the_same_set():
    with pytest.raises(InputError, match="needs the same images"):
        Gate().check([result([1])], [result([1], digest="1")])
    with pytest.raises(InputError, match="holds 2 results"):
        Gate().check([result([1])], [result([1]), result([1], model=SECOND)])


def test_exit_statuses(cli, factory, small, other, tmp_path, workspace):
    good, bad = factory(0), factory(1, "model.register_forward_hook(lambda _, __, y: -tiny.network()(__[0]))")
    run = cli("eval", "--model", good, small.folder, "--min-accuracy", "80")
    assert run.status == 2 and "--min-accuracy 0.8" in run.err and not workspace.root.exists()
    run = cli("eval", "--model", good, small.folder, "--min-accuracy", "0.1", "--json")
    [entry] = json.loads(run.out)
    assert run.status == 0 and [check["passed"] for check in entry["gate"]] == [True]
    run = cli("eval", "--model", good, small.folder, "--max-success-rate", "0")
    assert run.status == 1 and "FAIL" in run.out

    (tmp_path / "printed.json").write_text(json.dumps([entry]))
    for baseline, message in ((tmp_path / "printed.json", "names as `result`"), (entry["result"], "digest")):
        run = cli("eval", "--model", bad, other.folder, "--baseline", baseline)
        assert run.status == 2 and message in run.err
    assert len(workspace.store.results()) == 1
    for baseline in (good, entry["result"]):
        assert cli("eval", "--model", bad, small.folder, "--baseline", baseline).status == 1
        assert cli("eval", "--model", good, small.folder, "--baseline", baseline).status == 0


def test_a_stored_baselines_name_stays_text_beside_json(cli, factory, small, tmp_path):
    [stored] = score(tiny.classifier(), small)
    renamed = stored.model.model_copy(update={"name": "old\x1b[2J\nThe gate passed."})
    stored.model_copy(update={"model": renamed}).save(tmp_path / "old.json")
    run = cli("eval", "--model", factory(1), small.folder, "--baseline", tmp_path / "old.json", "--json")
    assert run.status == 1 and r"old\x1b[2J\nThe gate passed." in run.err


def changed(stored, **fields):
    return stored.model_copy(update=fields)


@pytest.mark.parametrize(
    ("gate", "stored", "message"),
    [
        (Gate(min_accuracy=0.5), changed(result([1]), unreadable=29), "29 of the set's 30 photos"),
        (Gate(min_accuracy=0.5), changed(result([1] * 20), unreadable=10), "10 of the set's 30 photos"),
        (Gate(min_accuracy=0.5), result([1] * 5), "Only 5 distinct"),
        (Gate(min_accuracy=0.5), changed(result([1] * 30), photo_hashes=list("abc") * 10), "Only 3 distinct"),
        (Gate(max_success_rate=0.5), changed(result([1] * 19), unedited=list(range(19))), "Only 0 distinct"),
        (Gate(max_success_rate=0.5), changed(result([1] * 19), unedited=list(range(10))), "would be 0.4737"),
        (Gate(min_accuracy=0.5), changed(result([1] * 19), unedited=list(range(10))), "would be 0.5263"),
        (Gate(min_accuracy=0), result([1] * 19), "Tighten --min-accuracy"),
        (Gate(max_success_rate=0.5), result([1] * 19, clean=[1] + [0] * 18), "only 1 edited photos"),
        (Gate(max_success_rate=0.5), changed(result([1] * 40), labels=[0, 1] * 20), "near chance"),
        (Gate(min_accuracy=0.4), changed(result([1] * 40), labels=[0, 1] * 20), "near chance"),
        (Gate(min_accuracy=0.7), changed(result([1] * 40), labels=[0, 1, 1, 1] * 10), "near chance"),
        (Gate(min_score=0.5), result([1] * 19), "all five severities"),
        (Gate(min_accuracy=0.5, min_breaking_distance=0.1), result([1] * 19), "no breaking distance"),
    ],
)
def test_a_threshold_that_could_not_have_failed_is_refused(gate, stored, message):
    with pytest.raises(InputError, match=message):
        gate.check([stored])


@pytest.mark.parametrize(
    ("ours", "theirs", "message"),
    [
        (result([0] * 40), result([0] * 40, model=SECOND), "could not have failed"),
        (result([0] * 5), result([1] * 5, model=SECOND), "could not have failed"),
        (
            changed(result([1] * 9), unedited=[0, 1, 2, 3]),
            result([1] * 9, model=SECOND),
            "could not have failed",
        ),
        (result([0] * 40, model=SOURCE), result([0] * 40, model=SOURCE), "made for the baseline"),
        (result([1] * 40), result([0, 1] * 20, model=SOURCE), "made for the baseline"),
    ],
)
def test_a_comparison_that_could_not_have_failed_is_refused(ours, theirs, message):
    with pytest.raises(InputError, match=message):
        Gate().check([ours], [theirs])


@pytest.mark.parametrize("broken", ["both", "the baseline"])
def test_a_comparison_with_a_model_near_chance_is_refused(broken):
    labels = [0, 1] * 20
    guesses = [0, 0, 1, 1] * 10
    answers = guesses if broken == "both" else labels
    ours = changed(result(answers, answers), labels=labels)
    theirs = changed(result(guesses, guesses, model=SECOND), labels=labels)
    with pytest.raises(InputError, match="is near chance"):
        Gate().check([ours], [theirs])


def test_photos_of_one_class_cannot_show_a_constant_answer():
    stored = result([1] * 20)
    info = changed(stored.set, classes=text_digest("cat", "dog"))
    stored = changed(stored, set=info, class_names=("cat", "dog"))
    for gate, baseline in ((Gate(max_success_rate=0.5), None), (Gate(), [changed(stored, model=SECOND)])):
        with pytest.raises(InputError, match="of one class"):
            gate.check([stored], baseline)


def sketched(model, weights, seed=0):
    layer = np.random.default_rng(seed).normal(size=512)
    return changed(model, weights=weights * 64, sketch=sketch_of([layer]))


def on_set_for(sources, stored, statuses):
    return changed(stored, set=changed(stored.set, sources=tuple(sources)), statuses=statuses)


@pytest.mark.parametrize("sources", [[SOURCE], [SECOND, SOURCE]])
@pytest.mark.parametrize(
    "change",
    [
        {},
        {"name": "renamed"},
        {"variant": "1" * 64},
        {"preprocessing": changed(tiny.PREPROCESSING, resize=32)},
    ],
)
def test_edits_that_no_longer_fool_their_own_weights_pass_no_gate(sources, change):
    def scored(still_fooled):
        stored = result([0] * still_fooled + [1] * (20 - still_fooled), model=changed(SOURCE, **change))
        return on_set_for(sources, stored, "f" * 18 + "rr")

    assert scored(9).white_box and Gate(max_success_rate=0.5).check([scored(9)])
    assert not scored(8).white_box
    with pytest.raises(InputError, match="fooled them 18 times, but now does so 8"):
        Gate(max_success_rate=0.5).check([scored(8)])
    attacked = changed(scored(9), breaking=BreakingDistances(distances=[1] * 20, budget=1, recipe_name="apt"))
    assert Gate(max_success_rate=0.5).check([scored(8), attacked])


def test_a_near_copy_that_the_edits_no_longer_fool_has_a_transfer_figure():
    source, tuned = sketched(SOURCE, "a"), sketched(FIRST, "b")
    fooled, sturdy = (on_set_for([source], result([right] * 20, model=tuned), "f" * 20) for right in (0, 1))
    assert fooled.white_box and not sturdy.white_box and Gate(max_success_rate=0.5).check([sturdy])


@pytest.mark.parametrize("panel", [False, True])
def test_a_baseline_without_a_sketch_is_known_as_the_source_by_its_failures(panel):
    sources = [sketched(SOURCE, "a"), sketched(SOURCE, "b", 1)][: 1 + panel]

    def surviving(severity, model, right=0):
        weaker = {k: result([k <= severity] * 20).edited for k in range(1, 5)}
        stored = result([1] * right + [0] * (20 - right), model=model)
        return [on_set_for(sources, changed(stored, weaker=weaker), "f" * 20)]

    candidate = surviving(3, sketched(FIRST, "c", 2))
    with pytest.raises(InputError, match="made for the baseline"):
        Gate().check(candidate, surviving(2, SECOND))
    with pytest.raises(InputError, match=r"fails on 90% .* on the set first"):
        Gate().check(candidate, surviving(2, SECOND, right=2))
    assert Gate().check(candidate, surviving(2, SECOND, right=5))
    assert Gate().check(candidate, surviving(2, sketched(SECOND, "d", 3)))


def test_a_manifest_may_rename_a_source_but_not_replace_it(cli, factory, small, tmp_path):
    path = shutil.copytree(small.folder, tmp_path / "set") / "manifest.json"
    text, weights = path.read_text(), small.manifest.settings.sources[0].weights
    for old, new, status in (
        ('"tiny-0"', '"anonymous"', 0),
        (weights, "1" * 64, 2),
        ('"unreadable": {}', '"unreadable": {"a.jpg": "cut short"}', 2),
    ):
        assert old in text
        path.write_text(text.replace(old, new))
        run = cli("eval", path.parent, "--model", factory(), "--min-accuracy", 0.1, "--no-set-metrics")
        assert run.status == status and ("changed after the set was made" in run.err) == bool(status)


def test_scores_tell_models_apart_where_both_lose_every_full_edit():
    def surviving(severity, model):
        weaker = {k: result([k <= severity] * 12).edited for k in range(1, 5)}
        return [changed(result([0] * 12, model=model), weaker=weaker)]

    assert Gate(min_score=0.6).check(surviving(3, FIRST), surviving(2, SECOND))
    assert not Gate(min_score=0.61).check(surviving(3, FIRST))
    checks = Gate().check(surviving(2, FIRST), surviving(3, SECOND)).checks
    assert [(check.rule, check.passed) for check in checks] == [
        ("baseline_score", False),
        ("baseline_clean", True),
    ]


def test_a_stored_baseline_that_was_edited_or_does_not_fit_is_refused(cli, factory, small, tmp_path):
    [stored] = score(tiny.classifier(), small)
    record, path = json.loads(stored.to_bytes()), tmp_path / "old.json"
    command = ["eval", "--model", factory(1), small.folder, "--baseline", path, "--no-set-metrics"]
    path.write_text(json.dumps(record, indent=4, sort_keys=True))  # as a formatter would leave it
    assert cli(*command).status == 1
    wrong = {"predictions": [(label + 1) % 5 for label in stored.labels], "confidences": [0.9] * 24}
    first_format = {
        key: record[key]
        for key in ("model", "set", "precision", "versions", "ids", "labels", "clean", "edited")
    } | {"format_version": 1}
    beyond = {"predictions": [99] * 24, "confidences": [0] * 24}
    for edited, message in (
        (record | {"clean": wrong, "edited": wrong}, "was changed after"),
        (first_format | {"clean": wrong}, "was changed after"),
        (first_format | {"clean": beyond}, "other photos, labels or classes"),
        (first_format | {"ids": stored.ids[::-1]}, "other photos, labels or classes"),
    ):
        path.write_text(json.dumps(edited))
        run = cli(*command)
        assert run.status == 2 and message in run.err
    path.write_text(json.dumps(first_format))
    assert cli(*command).status == 1
    same = ["eval", "--model", factory(), *command[3:]]
    run = cli(*same)
    assert run.status == 2 and "apt-bench 0.2" in run.err and "--severity 5" in run.err
    assert cli(*same, "--severity", 5).status == 0


def test_a_gate_scores_afresh_whatever_is_stored(small, workspace):
    [honest] = score(tiny.classifier(1), small)
    answers = honest.edited.predictions
    forged = [
        answers[index] if index in (0, 8, 15, 23) else label for index, label in enumerate(honest.labels)
    ]
    changed(honest, edited=changed(honest.edited, predictions=forged)).save(*workspace.store.result_paths())
    evaluation = Evaluation(Request(workspace, [(tiny.classifier(1), ModelOptions())], small, gate=Gate(0.7)))
    assert evaluation.run()[0].edited.predictions == answers and not evaluation.checks[0].passed


FROM_THE_ENVIRONMENT = "model.register_forward_hook(lambda _, __, y: y * float(os.environ['SIGN']))"


def test_a_candidate_does_not_replace_the_baseline_that_it_failed(cli, factory, small, monkeypatch):
    command = ["eval", "--model", factory(0, FROM_THE_ENVIRONMENT), small.folder, "--no-set-metrics"]
    monkeypatch.setenv("SIGN", "1")
    [entry] = json.loads(cli(*command, "--json").out)
    monkeypatch.setenv("SIGN", "-1")
    assert [cli(*command, "--baseline", entry["result"]).status for _ in range(2)] == [1, 1]


def test_a_gate_takes_only_the_sets_that_are_named(cli, factory, small, workspace, tmp_path):
    command = ["eval", "--model", factory(), "--min-accuracy", "0.1", "--no-set-metrics"]
    shutil.copytree(small.folder, workspace.set_folder("small"))
    (workspace.set_folder("interrupted") / ".unfinished").mkdir(parents=True)
    for flags, message in (
        ([], f"Name each SET to gate on, or add --attack. Sets in {workspace.root}: small."),
        (["--workspace", tmp_path / "mistyped"], "to gate on"),
        (["small", "interrupted"], "not a finished set"),
        (["small", "gone"], "no set or folder called 'gone'"),
        (["--attack"], "needs --images"),
    ):
        run = cli(*command, *flags)
        assert run.status == 2 and message in run.err
    assert cli(*command, "small").status == 0


def test_a_stored_baseline_on_a_set_that_is_not_named_is_refused(cli, factory, small, other, workspace):
    score(tiny.classifier(), [small, other])
    baselines = [word for path in workspace.store.result_paths() for word in ("--baseline", path)]
    run = cli("eval", small.folder, "--model", factory(), *baselines)
    assert run.status == 2 and "no effect: it was scored on other" in run.err


def test_the_verdict_says_when_the_baseline_is_the_same_model(cli, factory, small, tmp_path):
    for name in ("new.pt", "old.pt"):
        torch.save(tiny.network().state_dict(), tmp_path / name)
    command = ["eval", small.folder, "--model", factory(1), "--checkpoint", tmp_path / "new.pt", "--json"]
    warmer = factory(0, "model.register_forward_hook(lambda _, __, y: y / 2)")
    for baseline, same, words in (
        (tmp_path / "old.pt", True, "are the same model"),
        (warmer, False, "have the same weights"),
    ):
        run = cli(*command, "--no-set-metrics", "--baseline", baseline)
        [entry] = json.loads(run.out)
        assert (run.status, entry["same_as_baseline"]) == (0, same)
        assert f"and the baseline {words}" in run.err.partition("The gate passed.")[2]
        assert all(f"both {words}" in check["finding"] for check in entry["gate"])


@pytest.mark.parametrize(
    "args",
    [
        "eval --model m --images a --attack --images b",
        "eval --model m --min-score 0.9 sample --min-score=0.1",
        "generate --seed 1 --seed 2",
        "synth abs test --limit 1 --limit 2",
    ],
)
def test_an_option_with_one_value_is_not_given_twice(cli, args):
    run = cli(*args.split())
    flag = args.replace("=", " ").split()[-2]
    assert run.status == 2 and f"{flag} takes one value, but is given 2 times" in run.err


def test_a_baseline_takes_the_options_that_can_only_be_meant_for_both():
    models = [("net", ModelOptions("new.pt", "x,y", "size=32", "new"))]
    other = {"baseline": ["other"], "baseline_checkpoint": "old.pt"}
    for flags, expected in (
        ({"baseline": ["old.pt"]}, ("net", ModelOptions("old.pt", "x,y", "size=32"))),
        ({"baseline_checkpoint": "old", "baseline_preprocess": "-"}, ("net", ModelOptions("old", "x,y"))),
        (other | {"baseline_preprocess": "size=8"}, ("other", ModelOptions("old.pt", "x,y", "size=8"))),
        ({"baseline": ["net"], "baseline_preprocess": "-"}, ("net", ModelOptions())),
    ):
        assert GateFlags(**flags).baseline_model(models) == expected
    for flags in (other, {"baseline": ["net"]}):
        with pytest.raises(InputError, match="Give --baseline-preprocess"):
            GateFlags(**flags).baseline_model(models)
    plain = [("net", ModelOptions("new.pt", "x,y"))]
    assert GateFlags(**other).baseline_model(plain) == ("other", ModelOptions("old.pt", "x,y"))


@pytest.mark.parametrize(
    "flag", ["--baseline", "--baseline-checkpoint", "--baseline-classes", "--checkpoint"]
)
def test_an_unset_variable_never_drops_a_part_of_the_gate(cli, flag):
    run = cli("eval", "sample", "--model", "resnet18", "--min-accuracy", 0.01, flag, "")
    assert run.status == 2 and f"{flag} is empty" in run.err


def on_the_sources_set(source, model, severity, right=0):
    """It holds up to `severity`, and gets the first `right` full edits right, which the source resisted."""
    weaker = {k: result([k <= severity or index < right for index in range(20)]).edited for k in range(1, 5)}
    stored = result([1] * right + [0] * (20 - right), model=model)
    return [on_set_for([source], changed(stored, weaker=weaker), "r" * right + "f" * (20 - right))]


def test_a_baseline_that_is_a_fine_tune_of_the_source_still_guards_the_score():
    source = sketched(SOURCE, "a")
    released, candidate = (source.model_copy(update={"weights": digit * 64}) for digit in "12")
    baseline = on_the_sources_set(source, released, 3, right=8)
    verdict = Gate().check(on_the_sources_set(source, candidate, 0, right=8), baseline)
    assert [check.rule for check in verdict.checks if not check.passed] == ["baseline_score"]
    assert Gate().check(on_the_sources_set(source, candidate, 3, right=8), baseline)


def test_a_fine_tune_cannot_pass_on_a_set_made_for_its_baseline():
    source = sketched(SOURCE, "a")
    tuned = on_the_sources_set(source, source.model_copy(update={"weights": "1" * 64}), 3, right=8)
    with pytest.raises(InputError, match="made for the baseline"):
        Gate().check(tuned, on_the_sources_set(source, source, 2, right=8))


def test_minimal_edits_give_no_score_to_gate_on(cli, factory, tiny_attack, tmp_path, workspace):
    (tmp_path / "mine.toml").write_text('extends = "apt-minimal"\n')
    attack = ["--attack", "--images", tiny.photo_folder(tmp_path / "photos"), *tiny_attack]
    for recipe in ("apt-minimal", tmp_path / "mine.toml"):
        run = cli("eval", "--model", factory(), *attack, "--recipe", recipe, "--min-score", 0.3)
        assert run.status == 2 and "--min-breaking-distance" in run.err and not workspace.set_names()


def test_a_fine_tune_cannot_pass_on_a_set_made_for_the_original_of_its_baseline():
    layer = np.random.default_rng(0).normal(size=512)
    source, moved = sketched(SOURCE, "a"), layer + 0.3 * np.random.default_rng(1).normal(size=512)
    rounded = changed(source, weights="1" * 64, sketch=sketch_of([layer.astype(np.float16).astype(float)]))
    tuned = changed(source, weights="2" * 64, sketch=sketch_of([moved]))
    with pytest.raises(InputError, match="made for the baseline"):
        Gate().check(on_the_sources_set(source, tuned, 3, 8), on_the_sources_set(source, rounded, 2, 8))


def test_minimal_edits_gate_no_other_model():
    stored = result([1] * 20)
    minimal = changed(stored, set=changed(stored.set, minimal=True))
    assert Gate(min_accuracy=0.5).check([stored])
    with pytest.raises(InputError, match="just past"):
        Gate(min_accuracy=0.5).check([minimal])
    with pytest.raises(InputError, match="just past"):
        Gate().check([minimal], [changed(minimal, model=SECOND)])


def test_copies_of_photos_never_turn_a_failure_into_a_pass():
    hashes = [f"{number:016x}" for number in [*[0, 1, 2] * 4, *range(3, 11)]]
    copied = changed(result([1] * 12 + [0] * 8), photo_hashes=hashes)
    [check] = Gate(min_accuracy=0.5).check([copied]).checks
    assert not check.passed and f"accuracy {3 / 11:.4g} is below" in check.finding


def layered(weights, seeds):
    layers = [np.random.default_rng(seed).normal(size=512) for seed in seeds]
    return changed(SOURCE, weights=weights * 64, sketch=sketch_of(layers))


def test_a_set_made_for_the_baselines_backbone_passes_no_stranger():
    source, kin, sibling = (layered(str(last), [0, 1, 2, last]) for last in (3, 4, 5))
    stranger, another = layered("a", range(10, 14)), layered("b", range(20, 24))

    def check(model, baseline, right=0):
        return Gate().check(*(on_the_sources_set(source, one, 2, right) for one in (model, baseline)))

    for model, baseline, right in ((stranger, kin, 0), (stranger, kin, 8), (sibling, kin, 0)):
        with pytest.raises(InputError, match="with its backbone"):
            check(model, baseline, right)
    assert check(sibling, kin, 8) and check(kin, stranger, 8)
    verdict = check(stranger, another)
    assert verdict and "accuracy on the full edits is not compared" in verdict.checks[0].finding


def test_a_result_of_the_source_clears_a_baseline_without_a_sketch_that_has_edits_to_lose(tmp_path):
    source = sketched(SOURCE, "a")

    def scored(model, right):
        stored = on_set_for([source], result([1] * right + [0] * (50 - right), model=model), "f" * 50)
        return [stored.under(Circumstances(stores=(tmp_path,)))]

    with pytest.raises(InputError, match="Score tiny-0 on the set first"):
        Gate().check(scored(FIRST, 7), scored(SECOND, 7))
    [own] = scored(source, 0)
    own.save(ResultStore(tmp_path).result_path(own.set, source, "fp32"))
    assert Gate().check(scored(FIRST, 7), scored(SECOND, 7))
    with pytest.raises(InputError, match="Use more photos, or compare PyTorch"):
        Gate().check(scored(FIRST, 7), scored(SECOND, 4))


def test_an_export_of_v1s_source_with_another_crop_is_no_baseline():
    on_v1 = {one.model.name: one for one in COMMITTED.results() if one.set.name == "v1-resnet50"}
    candidate = on_v1["transformers:google/vit-base-patch16-224"]
    with pytest.raises(InputError, match="made for the baseline"):
        Gate().check([candidate], [recropped(on_v1["resnet50.a1_in1k"])])
    assert Gate().check([candidate], [on_v1["resnet50.tv_in1k"]])


def test_a_baseline_without_a_score_does_not_drop_that_test():
    ours = changed(result([1] * 12), weaker=dict.fromkeys(range(1, 5), result([0] * 12).edited))
    with pytest.raises(InputError, match="Score it again on all five severities"):
        Gate().check([ours], [result([1] * 12, model=SECOND)])


def test_python_refuses_the_runs_that_the_command_does(small, workspace, tmp_path):
    for row in small:
        (folder := tmp_path / "train" / small.classes[row.label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(decode_png(row.original)).save(folder / f"{row.id.rpartition('/')[2]}.png")
    options = ModelOptions(classes=tmp_path / "train", preprocess=tiny.PREPROCESSING.model_dump())
    shutil.copytree(small.folder, workspace.set_folder("small"))
    fine = score(tiny.classifier(), "small")
    assert Gate(min_accuracy=0.1).check(fine)
    for results, message in (
        (score(tiny.network(), small, options=options), "the training folder"),
        (score(load_classifier(tiny.network(), options), small), "the training folder"),
        (score(tiny.classifier()), "Name each SET"),
        (score(tiny.classifier(), small, severity=3), "never on severity 3"),
    ):
        for sides in ((results, None), (fine, results)):
            with pytest.raises(InputError, match=message):
                Gate(min_accuracy=0.1).check(*sides)
