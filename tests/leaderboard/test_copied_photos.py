"""A photo counts once, however many rows it has: in every figure, rank and gate."""

from dataclasses import astuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from leaderboard.stores import result, result_on, set_info, small_set

from apt_bench.benchmark.result import Answers
from apt_bench.evaluate.gate import Gate
from apt_bench.leaderboard.api import Leaderboard
from apt_bench.leaderboard.attacks import compare_attacks
from apt_bench.leaderboard.paired import Photos
from apt_bench.leaderboard.rows import BoardResult
from apt_bench.leaderboard.show import SetView
from apt_bench.metrics.scores import Outcomes, Scores
from apt_bench.runtime.errors import InputError

PHOTO_OF_ROW = np.array([*range(20), *[0] * 40])
"""Twenty photos, and forty more copies of the first."""
FIGURES = ("clean_accuracy", "accuracy", "success_rate", "confidence_drop", "score")


def copied(name, right, clean=None, rows=PHOTO_OF_ROW, on="edits", **fields):
    """From the answers on each photo."""
    hits, clean = np.array(right)[rows], None if clean is None else np.array(clean)[rows]
    hashes = [f"content-{photo}" for photo in rows]
    info = set_info(on, len(rows))
    return result(name, info, hits, clean, weaker=[hits] * 4, photo_hashes=hashes, **fields)


def numbers(scores):
    return [n for name in FIGURES if (one := getattr(scores, name)) for n in astuple(one)]


@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.integers(1, 9)), min_size=2, max_size=25))
def test_copies_change_no_figure_and_no_interval(photos):
    right, clean, copies = zip(*photos, strict=True)
    once = np.arange(len(photos))

    def figures(rows):
        both = [BoardResult.of(copied("m", right, clean, rows, "a"))]
        both.append(BoardResult.of(copied("m", clean, clean, once, "b")))
        return numbers(both[0].scores) + numbers(Photos(both).mean_scores(both, both))

    assert figures(np.repeat(once, copies)) == pytest.approx(figures(once), abs=1e-7)


def test_the_edits_of_one_photo_share_its_weight():
    stored = result("m", set_info(n=5), [1, 0, 0, 0, 1], photo_hashes=list("aaaab"))
    assert Scores.of(stored).accuracy.value == (1 / 4 + 1) / 2


@pytest.mark.parametrize("names", ["a", "ab"])
def test_copies_flip_no_rank_and_hide_no_lead(store, names):
    for name in names:
        for model, right in (("lucky", np.arange(20) < 2), ("sturdy", np.arange(20) >= 4)):
            record = copied(model, right, on=name)
            record.save(store.result_path(record.set, record.model, "fp32"))
    standings = Leaderboard.load().rankings[0].standings
    found = [(one.label, round(one.figure.value, 9), one.tied_with) for one in standings]
    assert found == [("sturdy", 0.8, []), ("lucky", 0.1, [])]


@pytest.mark.parametrize("gate", [Gate(min_accuracy=0.6), Gate(min_score=0.6), Gate(max_success_rate=0.4)])
def test_copies_flip_no_gate(gate):
    assert not gate.check([copied("lucky", np.arange(20) < 2)])
    assert gate.check([copied("sturdy", np.arange(20) >= 4)])


def test_copies_do_not_make_up_for_unreadable_photos():
    with pytest.raises(InputError, match="5 of the set's 25 photos"):
        Gate(min_accuracy=0.5).check([copied("net", [True] * 20, unreadable=5)])


def test_copies_of_its_lucky_guesses_do_not_lift_a_model_above_chance():
    rows = np.array([*range(20), *[0, 3] * 20])
    guesses = Answers(predictions=(rows // 2 % 2).tolist(), confidences=[0.5] * 60)
    stored = copied("guesser", [False] * 20, rows=rows, labels=rows % 2)
    assert Outcomes.of(stored.model_copy(update={"clean": guesses})).near_chance


def test_copies_do_not_decide_whether_a_set_still_fools_its_source():
    assert not copied("source", np.arange(20) > 0, statuses="f" * 60).white_box


def with_copies(folder):
    originals = [row.original for row in small_set(folder.with_name("plain"), 20)]
    return small_set(
        folder, 60, change=lambda i: {"original": originals[PHOTO_OF_ROW[i]], "label": PHOTO_OF_ROW[i] % 5}
    )


def test_copies_flip_no_rank_of_attacks(tmp_path):
    sets = {name: with_copies(tmp_path / name) for name in ("lucky", "strong")}
    right = {"lucky": PHOTO_OF_ROW >= 2, "strong": PHOTO_OF_ROW < 4}
    results = [result_on("source", sets[name], right[name], weaker=[right[name]] * 4) for name in sets]
    records = compare_attacks(sets, results).records()
    found = [(one["attack"], round(one["white_box_success"], 9)) for one in records]
    assert found == [("strong", 0.8), ("lucky", 0.1)]


def test_show_agrees_with_eval(tmp_path):
    edits = with_copies(tmp_path / "edits")
    text = SetView.of(edits, result_on("net", edits, PHOTO_OF_ROW < 2)).text()
    assert "20 photos in 60 rows: 100.0% right when clean, 10.0% when edited" in text
