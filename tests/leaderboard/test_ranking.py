import json

import pytest
from leaderboard.stores import model, put, put_on, read_csv, rewritten, set_info, small_set

from apt_bench.leaderboard.api import Leaderboard
from apt_bench.runtime.errors import InputError

pytestmark = pytest.mark.usefixtures("committed")
A, B = set_info("a", source="source-a"), set_info("b", source="source-b")


def standings(index=0, **options):
    return {s.label: s for s in Leaderboard.load(**options).rankings[index].standings}


def ranks(index=0, **options):
    return {label: standing.rank for label, standing in standings(index, **options).items()}


def covered(**options):
    return [[scored.label for scored in ranking.sets] for ranking in Leaderboard.load(**options).rankings]


def test_ties_are_not_transitive(store):
    for name, right in {"top": 30, "middle": 26, "low": 22, "twin": 22, "last": 2}.items():
        put(store, name, A, right)
    found = {label: (s.rank, s.tied_with) for label, s in standings().items()}
    assert found == {
        "top": (1, [2]),
        "middle": (2, [1, 3, 3]),
        "low": (3, [2, 3]),
        "twin": (3, [2, 3]),
        "last": (5, []),
    }


def test_the_hidden_files_that_macos_adds_to_a_copied_folder_are_passed_over(store):
    path = put(store, "net", A, 10)
    path.with_name(f"._{path.name}").write_bytes(b"\0\5\26\7")
    assert ranks() == {"net": 1}


def test_the_same_photos_twice_are_no_more_evidence(store):
    for info in (A, B):
        put(store, "one", info, 30)
        put(store, "two", info, 26)
    assert standings()["one"].tied_with == [2]
    for name, right in (("one", 30), ("two", 26)):
        put(store, name, B, right, ids=[f"other-{index}" for index in range(40)])
    assert standings()["one"].tied_with == []


def test_overall_is_the_mean_over_sets_whatever_their_sizes(store):
    small = set_info("small", n=10)
    for name, on_a, on_small in (("even", 20, 5), ("uneven", 28, 1)):
        put(store, name, A, on_a)
        put(store, name, small, on_small)
    found = {label: (s.rank, s.scores.accuracy.value) for label, s in standings().items()}
    assert found == {"even": (1, 0.5), "uneven": (2, 0.4)}


def test_a_source_model_is_unranked_on_its_set_and_overall(store):
    renamed = model("renamed", weights="source-a")
    put(store, renamed, A, 0)
    put(store, renamed, B, 30)
    for info in (A, B):
        put(store, "other", info, 10)
    assert [ranks(index)["renamed"] for index in range(3)] == [None, None, 1]
    assert standings()["renamed"].scores.success_rate.value == 0.25
    assert "renamed*" in str(Leaderboard.load())


def test_a_model_that_lacks_a_set_has_no_overall_figures(store):
    put(store, "partial", A, 40)
    for info in (A, B):
        put(store, "whole", info, 10)
    assert ranks() == {"whole": 1, "partial": None}
    assert standings()["partial"].scores is None
    assert "for want of a result on b: 1 model" in str(Leaderboard.load())


def test_other_classes_and_the_sample_leave_the_overall_ranking_alone(store):
    for info in (A, B):
        put(store, "general", info, 10)
    put(store, "general", set_info("pets", classes="two"), 10)
    put(store, "pet-model", set_info("pets", classes="two"), 30)
    put(store, "tried", set_info("sample", n=20), 10)
    assert covered() == [["a", "b"], ["a"], ["b"], ["pets"], ["sample"]]
    assert ranks() == {"general": 1}
    assert covered(sets=["a", "sample", "pets"]) == [["a", "sample"], ["a"], ["sample"], ["pets"]]
    assert covered(sets=B.digest[:8]) == [["b"]]
    with pytest.raises(InputError, match="Sets with results: a, b, pets, sample"):
        covered(sets="c")


def test_bf16_is_marked_and_never_replaces_fp32(store, committed):
    put(store, "both", A, 10)
    put(store, "both", A, 39, precision="bf16")
    put(committed, "published", A, 20)
    put(store, "published", A, 38, precision="bf16")
    put(store, "fast", A, 30, precision="bf16")
    found = {label: (s.scores.accuracy.value, s.bf16) for label, s in standings().items()}
    assert found == {"fast": (0.75, True), "published": (0.5, False), "both": (0.25, False)}
    assert "fast‡" in str(Leaderboard.load())


def test_committed_results_join_only_on_the_same_sets(store, committed, cli):
    own = set_info("own")
    for info in (A, B):
        put(committed, "published", info, 20)
        put(store, "mine", info, 30)
    put(committed, "published", set_info("elsewhere"), 20)
    put(store, "mine", own, 30)
    assert covered() == [["a", "b"], ["a"], ["b"], ["own"]]
    assert {label: (s.rank, s.local) for label, s in standings().items()} == {
        "mine": (1, True),
        "published": (2, False),
    }

    def models(*flags):
        return {row["model"] for row in read_csv(cli("leaderboard", "--format", "csv", *flags).out)}

    assert models("--released") == {"published"}
    assert models("--results", store.folder) == {"mine"}


def test_namesakes_stay_apart(store):
    twin_set = set_info("a", digest="another")
    variant = model("net", "w1").model_copy(update={"variant": "0" * 64})
    namesakes = [model("net", "w1"), model("net", "w2"), model("net", "w1", size=24), variant]
    for right, who in enumerate(namesakes):
        put(store, who, A, right)
        put(store, who, twin_set, right)
    assert len(ranks()) == 4
    assert f"net ({model('net', 'w2').weights[:8]})" in ranks()
    assert "net (24 of 36 px, bicubic)" in ranks()
    assert set(covered()[0]) == {f"a ({A.digest[:8]})", f"a ({twin_set.digest[:8]})"}


def test_two_names_with_other_answers_are_two_models(store):
    plain, defended, alias, again = (
        model(name, weights).model_copy(update={"variant": "0" * 64})
        for name, weights in (("plain", "w1"), ("defended", "w1"), ("alias", "w2"), ("again", "w2"))
    )
    own = set_info("own").model_copy(update={"sources": (plain,)})
    for info in (A, own):
        for who, right in ((plain, 10), (defended, 30), (alias, 20), (again, 20)):
            put(store, who, info, right)
    found = {label: s.scores.accuracy.value for label, s in standings().items()}
    assert found == {"defended": 0.75, "again": 0.5, "plain": 0.25}
    assert "edited for plain by" in Leaderboard.load().render("md")


def test_a_set_is_never_averaged_with_the_few_photos_that_it_began_with(store):
    trial = set_info("a", n=4, source="source-a", digest="before --limit grew")
    put(store, "early", trial, 4)
    for name, right in (("early", 10), ("late", 20)):
        for info in (A, B):
            put(store, name, info, right)
    assert covered()[-1] == [f"a ({trial.digest[:8]})"]
    assert ranks() == {"late": 1, "early": 2}
    assert standings()["early"].scores.accuracy.value == 0.25


def test_a_set_that_was_made_again_leaves_the_leading_ranking(store, workspace):
    first = small_set(workspace.set_folder("a"))
    put_on(store, "early", first, 40)
    second = rewritten(first, lambda index, row: {"image": row.original} if index == 0 else {})
    for name, right in (("early", 10), ("late", 20)):
        put_on(store, name, second, right)
    assert ranks() == {"late": 1, "early": 2}
    assert standings()["early"].scores.accuracy.value == 0.25 and ranks(-1) == {"early": 1}


def test_a_result_that_was_edited_is_not_ranked(store):
    put(store, "better", A, 20)
    path = put(store, "worse", A, 10)
    record = json.loads(path.read_text())
    path.write_text(json.dumps(record, indent=2))
    assert ranks() == {"better": 1, "worse": 2}
    path.write_text(json.dumps(record | {"edited": record["clean"]}))
    with pytest.raises(InputError, match="was changed after"):
        Leaderboard.load()


def test_models_with_a_part_in_the_sets_are_marked(store):
    involved = [
        "resnet18.a1_in1k",
        "resnet50.tv_in1k",
        "efficientnet_b0.ra_in1k",
        "inception_v3.tv_in1k",
        "transformers:microsoft/swin-tiny-patch4-window7-224",
        "transformers:google/vit-base-patch16-224",
        "open-clip:ViT-B-32-quickgelu/openai",
        "open-clip:hf-hub:timm/vit_base_patch32_clip_224.openai",
    ]
    for name in (*involved, "resnet18.a2_in1k", "open-clip:ViT-B-32/laion2b_s34b_b79k"):
        put(store, name, A, 10)
    put(store, model("alias", "resnet18.a1_in1k", size=24), A, 10)
    assert {label for label, s in standings().items() if s.not_independent} == {*involved, "alias"}
    assert "tuned to transfer" in Leaderboard.load().render("md")


@pytest.mark.real
def test_a_renamed_model_is_still_marked(store):
    from apt_bench.models.loading import ModelOptions, load_classifier

    put(store, load_classifier("resnet18", ModelOptions(name="mine")).identity, A, 10)
    assert "tuned" in standings()["mine"].not_independent


def test_results_that_disagree_about_a_set_are_refused(store):
    put(store, "one", A, 10)
    put(store, "two", A, 10, labels=[1] * 40)
    with pytest.raises(InputError, match="other photos or labels"):
        Leaderboard.load()
