"""A release with a panel, from `generate` to a newcomer's row, by the commands that make a real one."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import tiny

from apt_bench import ImageSet, Leaderboard
from apt_bench.benchmark.sharing import releases
from apt_bench.benchmark.store import COMMITTED

RESULTS = ["--results", "leaderboard/results"]


@pytest.fixture
def run(cli):
    def succeeding(*args):
        outcome = cli(*args)
        assert outcome.status == 0, outcome.out + outcome.err
        return outcome.out

    return succeeding


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """The working folder, with no release and no result yet."""
    (tmp_path / "leaderboard").mkdir()
    shutil.copy(COMMITTED.folder.parent / "independence.toml", tmp_path / "leaderboard")
    monkeypatch.setitem(vars(COMMITTED), "folder", tmp_path / "leaderboard" / "results")
    monkeypatch.setattr(releases, "RELEASES", tmp_path / "benchmark")
    monkeypatch.setattr("apt_bench.generate.run.load_distance", tiny.distance)
    monkeypatch.chdir(tmp_path)


def test_a_release_is_made_checked_and_joined(
    run, cli, checkout, factory, tiny_attack, workspace, monkeypatch
):
    def nudged(seed):
        """Mostly agrees with the network that labelled the photos."""
        mixed = f"(tiny.network()(x[0]) + 0.4 * tiny.network({seed + 10})(x[0]))"
        return ["--model", factory(seed, f"model.register_forward_hook(lambda _, x, y: {mixed})")]

    first, second, victim, newcomer = map(nudged, range(1, 5))
    made = [
        "generate",
        "--images",
        tiny.photo_folder(Path("photos"), 12),
        "--lossy",
        "--size",
        64,
        *tiny_attack,
    ]
    run(*made, *first, *second, "--out", workspace.set_folder("v10-panel"))
    run(*made, *first, "--limit", 8, "--out", workspace.set_folder("v10-first"))
    panel = ImageSet.open(workspace.set_folder("v10-panel"))
    panel.flag({next(iter(panel)).id: "smeared"})
    run("eval", *first, "--severity", 5)
    run(
        "publish",
        "v10-panel",
        "v10-first",
        "--patches",
        "--license",
        "cc-by-2.0",
        "--dry-run",
        "benchmark/v10",
    )

    def refreshed():
        run("leaderboard", "--released", "--out", "leaderboard/README.md")
        run("leaderboard", "--check")
        lead = Leaderboard.load(released=True).rankings[0]
        assert (lead.name, lead.by_score, lead.photos) == ("v10-panel", True, 11)
        assert Leaderboard.load(released=True, sets="v10").rankings[0].name == "v10-panel"
        return [one.breaking_distance is not None for one in lead.standings]

    run("eval", *first, *second, *victim, "v10-panel", "--severity", 5, *RESULTS)
    assert "lacks some of the five severities" in cli("leaderboard", "--check").out
    run("eval", *first, *second, *victim, "v10-panel", *RESULTS)
    run("eval", *first, *second, *victim, "v10-first", "--severity", 5, *RESULTS)
    assert refreshed() == [False] * 3
    search = ["--attack", "--recipe", "apt-minimal", "--images", panel.folder, "--limit", 4, *tiny_attack]
    search += ["--severity", 5, "--no-set-metrics", "--workspace", "searches", *RESULTS]
    assert " would " not in run("eval", *victim, *search)
    assert sorted(refreshed()) == [False, False, True]
    assert "Edits made against a panel of 2 models" in run("leaderboard", "--released", "--format", "html")

    # A newcomer, who also finds an older release.
    run("publish", tiny.image_set(Path("v9-old"), 1).folder, "--dry-run", "benchmark/v9")
    monkeypatch.setenv("APT_BENCH_WORKSPACE", "newcomer")
    for module in ("benchmark.workspace", "evaluate.output"):
        monkeypatch.setattr(f"apt_bench.{module}.SAMPLE", workspace.set_folder("v10-first"))
    monkeypatch.setattr(
        "apt_bench.evaluate.report.SetMeasurer._with_clip", lambda *_: pytest.fail("measured")
    )
    command = shlex.split(run("eval", *newcomer, "--name", "my net", "--severity", 5).splitlines()[-1])
    assert command == ["apt-bench", "eval", *newcomer, "--name", "my net", "v10"]
    run("download", "v10", "--photos", "photos")
    assert run(*command[1:]).splitlines()[-1].startswith("my net would ")
    again = cli("eval", *victim, "v10", "--json")
    assert " on v10-panel" in again.err.splitlines()[-1]
    [committed] = [
        one for one in Leaderboard.load(released=True).rankings[0].standings if one.breaking_distance
    ]
    assert json.loads(again.out)[1]["score"] == committed.figure.value
