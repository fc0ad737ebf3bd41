"""A release with a panel set and five severities."""

import numpy as np
import pytest
from leaderboard.stores import put, put_on, read_csv, result, set_info, small_set
from scipy.special import expit, logit

from apt_bench.benchmark.result import Answers, BreakingDistances
from apt_bench.benchmark.sharing import releases
from apt_bench.benchmark.sharing.publishing import publish
from apt_bench.leaderboard.api import Leaderboard, placement
from apt_bench.metrics.scores import Scores

pytestmark = pytest.mark.usefixtures("committed")
PANEL = set_info("v9-panel", source=["resnet50.a", "swin_tiny"])
SINGLE = set_info("v9-single", source="steady")


def rows(*flags, **options):
    found = read_csv(Leaderboard.load(**options).render("csv"))
    return {row["model"]: row for row in found if row["set"] == found[0]["set"]}


def column(name, **options):
    return {label: row[name] for label, row in rows(**options).items()}


@pytest.fixture
def board(committed):
    put(committed, "steady", PANEL, 4, weaker=[40, 38, 34, 24])
    put(committed, "resnet18.b", PANEL, 10, weaker=[14, 12, 10, 10])
    for source in ("resnet50.a", "swin_tiny"):
        put(committed, source, PANEL, 0, weaker=[20, 0, 0, 0])
    put(committed, "steady", SINGLE, 0, weaker=[0] * 4)


def test_the_panel_set_alone_ranks_by_score(board):
    leaderboard = Leaderboard.load(released=True)
    assert [ranking.name for ranking in leaderboard.rankings] == ["v9-panel", "v9-single"]
    assert column("rank", released=True) == {
        "steady": "1",
        "resnet18.b": "2",
        "resnet50.a": "",
        "swin_tiny": "",
    }
    steady = rows(released=True)["steady"]
    assert (float(steady["score"]), steady["severity_2"], steady["tied_with"]) == (
        pytest.approx(0.7),
        "0.95",
        "",
    )
    text = leaderboard.render("md")
    assert "| Rank | Model | Score | Accuracy |" in text
    assert r"resnet18.b\~ |" in text and "of the ResNet family, as is the source resnet50.a" in text
    assert "| Victim | resnet50.a + swin_tiny (v9-panel) | steady (v9-single) |" in text
    for source in ("resnet50.a", "swin_tiny"):
        assert rf"| {source} | 100.0\* (0.0 / 10.0) | – |" in text
    assert repr(leaderboard) == "<Leaderboard of 4 models on v9-panel, v9-single>"


def test_scores_and_accuracies_are_never_mixed(board, committed, store):
    put(store, "hasty", PANEL, 39)
    assert rows()["hasty"]["unranked"] == "it was not scored at all five severities"
    assert column("rank")["steady"] == "1"

    old = set_info("v0")
    put(committed, "published", old, 20)
    put(store, "mine", old, 10, weaker=[40] * 4)
    assert column("rank", sets="v0") == {"published": "1", "mine": "2"}
    assert "| Score |" not in Leaderboard.load(sets="v0").render("md")


def test_a_fuller_result_is_preferred_and_the_board_agrees_with_eval(board, store):
    put(store, "steady", PANEL, 4)
    assert rows()["steady"]["rank"] == "1"
    own = result("mine", PANEL, 7, weaker=[31, 22, 15, 9])
    assert placement(own).standing.figure == Scores.of(own).score


def test_placement(board):
    assert str(placement(result("mine", PANEL, 4, weaker=[40, 38, 33, 24]))).startswith(
        "mine would rank 2 of 3 on v9-panel, with a score of 69.5 ("
    )
    assert str(placement([result("mine", PANEL, 4, weaker=[40, 38, 33, 24])])).endswith("tied with steady.")
    assert "would be unranked on v9-panel: the set was made" in str(placement(result("swin_tiny", PANEL, 0)))
    assert placement(result("mine", set_info("private"), 4)) is None


def test_flagged_rows_are_left_out_of_results_that_predate_the_flags(store):
    put(store, "early", set_info(), 10)
    put(store, "late", set_info(flagged=[f"photo-{index}" for index in range(8)]), np.arange(40) >= 36)
    assert column("accuracy") == {"late": str(4 / 32), "early": str(2 / 32)}
    text = Leaderboard.load().render("md")
    assert "leaves out 8 edits flagged" in text and "| Photos | 40 |\n| Flagged edits | 8 |" in text


def test_the_trend_is_fitted_to_the_committed_models(committed, store):
    info = set_info(n=1000)
    for clean in (600, 700, 800, 900, 950):
        put(committed, f"net-{clean}", info, round(1000 * expit(logit(clean / 1000) - 2)), clean)
    put(store, "robust", info, 551, 800)
    found = {label: float(value) for label, value in column("above_trend").items()}
    assert found == pytest.approx(dict.fromkeys(found, 0) | {"robust": 0.2}, abs=0.002)


def test_clear_success_is_in_the_ranking_and_the_matrix(store):
    for name in "ab":
        info = set_info(name, classes="imagenet")
        record = result("net", info, 0, labels=[0] * 39 + [1], clean_top5=[[0, 900]] * 39 + [[1, 900]])
        edited = Answers(predictions=[500] * 10 + [900] * 10 + [0] * 19 + [1], confidences=[0.3] * 40)
        record.model_copy(update={"edited": edited}).save(store.result_path(info, record.model, "fp32"))
    assert (rows()["net"]["success_rate"], rows()["net"]["clear_success_rate"]) == ("0.5", "0.25")
    text = Leaderboard.load().render("md")
    assert "| Transfer | Clear |" in text and "; clear 25.0)" in text


def test_breaking_distances_join_the_ranking_only_where_they_compare(board, committed, store):
    def search(into, name, distance, n=20, budget=0.1):
        breaking = BreakingDistances(distances=[distance] * n, budget=budget, recipe_name="apt")
        put(into, name, set_info(f"for-{name}", n, name), 0, breaking=breaking)

    search(committed, "steady", 0.02)
    search(committed, "swin_tiny", 0.01)
    search(committed, "resnet18.b", 0.09, n=10)
    put(store, "mine", PANEL.model_copy(update={"flagged": ("photo-3",)}), 4, weaker=[4] * 4)
    search(store, "mine", 0.03)
    expected = {"steady": "0.02", "resnet18.b": "", "mine": "0.03", "resnet50.a": "", "swin_tiny": "0.01"}
    assert column("breaking_distance") == column("breaking_distance", sets="v9-panel") == expected
    assert [ranking.name for ranking in Leaderboard.load().rankings] == ["v9-panel"]
    assert "on 20 photos with the recipe apt" in Leaderboard.load().render("md")


def test_releases_rank_apart_and_go_by_the_names_of_every_command(committed, tmp_path, monkeypatch, cli):
    monkeypatch.setattr(releases, "RELEASES", tmp_path / "releases")
    for release in ("v9", "v10"):
        sets = [small_set(tmp_path / f"{release}-{part}", 5) for part in "ab"]
        for edits in sets:
            publish(edits.folder, dry_run=tmp_path / "releases" / release)
            put_on(committed, "net", edits, 2)

    def ranked(*flags):
        return [row["set"] for row in read_csv(cli("leaderboard", "--format", "csv", *flags).out)]

    assert ranked("--released")[::3] == ["v10-a + v10-b", "v9-a + v9-b"]
    assert (
        ranked("--set", "v9")
        == ranked("--set", tmp_path / "releases" / "v9")
        == ["v9-a + v9-b", "v9-a", "v9-b"]
    )
    assert ranked("--set", tmp_path / "v9-b") == ["v9-b"]
