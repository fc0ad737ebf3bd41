"""Comparing a model with a baseline: paired tests, and finding the result to compare with."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import mode

import numpy as np
from numpy.typing import NDArray

from apt_bench.benchmark.manifest import SetInfo
from apt_bench.benchmark.result import Result
from apt_bench.benchmark.store import ResultStore, model_key
from apt_bench.evaluate.evidence import (
    LEAST_PHOTOS,
    Check,
    guessing,
    too_weak,
    worst_case,
)
from apt_bench.metrics.scores import SIGNIFICANCE, Outcomes, distance_ratios, mcnemar, signed_rank
from apt_bench.models.identity import ROUNDING_DRIFT, drift
from apt_bench.runtime.errors import InputError

COPY_AGREEMENT = 0.95
"""The share of a set's statuses that an export of its source reproduces."""


def compare(result: Result, baseline: Result) -> list[Check]:
    """Each paired test fails where it finds `result` worse than `baseline` on the same photos."""
    _refuse_other_rows(result, baseline)
    # Rows may have been flagged since the baseline was stored.
    flags = baseline.set.model_copy(update={"flagged": result.set.flagged})
    baseline = baseline.model_copy(update={"set": flags})
    ours, theirs = Outcomes.of(result), Outcomes.of(baseline)
    own_sets = result.set.digest != baseline.set.digest or bool(result.breaking and baseline.breaking)
    made_for = [] if own_sets else _made_for(result, ours, baseline, theirs)
    attacked = baseline.is_source_or_copy or "the baseline" in made_for
    near_chance = guessing(result, ours) or guessing(baseline, theirs)
    caveat = f"; the set was made for {made_for[0]} alone" if len(made_for) == 1 else ""
    if result.model.weights == baseline.model.weights:
        same = is_same_model(result, baseline)
        twin = "; both are the same model" if same else "; both have the same weights"
    else:
        twin = ""
    weak = too_weak("baseline", white_box=False) if result.set.minimal and not own_sets else None
    budget = min(one.breaking.budget if one.breaking else math.inf for one in (result, baseline))

    def test(rule: str, title: str, values: Callable[[Outcomes], NDArray[np.generic] | None]) -> list[Check]:
        columns = values(ours), values(worst_case(ours)), values(theirs)
        if any(column is None for column in columns):
            return []
        mine, worst, rival = (ours.by_photo(np.asarray(column)) for column in columns)
        on_distances = rule == "baseline_breaking_distance"
        found, at_worst = (
            distance_ratios(side, rival, budget) if on_distances else side - rival for side in (mine, worst)
        )
        worse, p = _is_worse(found)
        level, rivals = (np.median(side) if on_distances else side.mean() for side in (mine, rival))
        finding = (
            f"{title} {level:.4g} is {'worse than' if worse else 'not found worse than'} the "
            f"{rivals:.4g} of {baseline.model.name} (photos lost: {(found < 0).sum()}, "
            f"gained: {(found > 0).sum()}, p = {p:.2g}{'' if rule == 'baseline_clean' else caveat}){twin}"
        )
        doubt = None
        if made_for == ["the baseline"]:
            doubt = _MADE_FOR_BASELINE
        elif rule != "baseline_clean" and not _is_worse(at_worst)[0]:
            doubt = _MADE_FOR_BASELINE if "the baseline" in made_for else _NOTHING_TO_LOSE
        return [Check(result, rule, not worse, finding, near_chance or doubt or weak)]

    checks = test("baseline", "edited accuracy", lambda rows: rows.right)
    if own_sets:
        checks += test(
            "baseline_breaking_distance", "breaking distance", lambda rows: rows.breaking_distances
        )
    else:  # a model loses even the weak edits that were made for it, so then only a failure counts
        scored = test("baseline_score", "score", lambda rows: rows.scores)
        checks += [check for check in scored if not (attacked and check.passed)]
    if any(not check.doubt for check in checks):
        checks = [check for check in checks if not (check.passed and check.doubt)]
    # A baseline that the edits defeat, such as an export of the source model, lets a broken model match it.
    one_answer = theirs.labels == mode(theirs.labels.tolist())
    if attacked or not _is_worse(theirs.by_photo(one_answer) - theirs.by_photo(theirs.right))[0]:
        checks += test("baseline_clean", "clean accuracy", lambda rows: rows.clean_right)
    return checks


_MADE_FOR_BASELINE = (
    "The set was made for the baseline, which therefore loses to almost any other model. Compare the two "
    "with --attack, or on a set made for neither."
)
_NOTHING_TO_LOSE = (
    f"The test could not have failed: that takes {LEAST_PHOTOS} or more edited photos on which the baseline "
    "holds up. Use more photos, or compare breaking distances with --attack."
)


def is_same_model(result: Result, baseline: Result) -> bool:
    """By their answers too, since no digest covers all that a user's code does."""
    edits_agree = (
        result.set.digest != baseline.set.digest or result.edited.predictions == baseline.edited.predictions
    )
    return (
        model_key(result.model) == model_key(baseline.model)
        and edits_agree
        and np.allclose(result.clean.confidences, baseline.clean.confidences, atol=1e-3)
    )


def _made_for(result: Result, ours: Outcomes, baseline: Result, theirs: Outcomes) -> list[str]:
    """Which of the two models their common set was made for."""
    sides = ("this model", result, ours), ("the baseline", baseline, theirs)
    made_for = [
        who
        for who, one, rows in sides
        if one.is_source_or_copy or _is_export_of_a_source(one, rows, result.statuses)
    ]
    # Near copies of one source meet on equal terms, but the source itself loses to any of them.
    exact = {source.weights for source in result.set.sources}
    if made_for and baseline.model.weights in exact and result.model.weights not in exact:
        return ["the baseline"]
    # So does its fp16 copy, or its export, to a model that has moved further.
    if len(made_for) == 2:
        moved, rounded = (min(drift(one.model, s) for s in result.set.sources) for one in (result, baseline))
        if rounded <= ROUNDING_DRIFT and moved > rounded:
            return ["the baseline"]
    return made_for


def _is_worse(differences: NDArray[np.float64]) -> tuple[bool, float]:
    """With the two-sided p. On answers that are right or wrong, Wilcoxon's test is McNemar's."""
    lost, gained = int((differences < 0).sum()), int((differences > 0).sum())
    if np.isin(differences, (-1, 0, 1)).all():
        side, p = gained - lost, float(mcnemar(gained, lost))  # exact at any size
    else:
        side, p = signed_rank(differences)
    return side < 0 and p < SIGNIFICANCE, p


def _is_export_of_a_source(result: Result, rows: Outcomes, statuses: str | None) -> bool:
    """Where weights cannot be compared, as for ONNX: whether it fails on the rows that the sources did."""
    sources = result.set.sources
    if not statuses or all(model.sketch for model in (result.model, *sources)):
        return False
    recorded = np.array(list(statuses))[~np.isin(result.ids, result.set.flagged)]
    fooled = recorded == "f"
    if rows.count(fooled) < LEAST_PHOTOS or rows.mean(~rows.right, fooled) < COPY_AGREEMENT:
        return False
    # The other statuses of a panel say nothing of any one source.
    return len(sources) > 1 or rows.mean(rows.statuses.astype("U1") == recorded) >= COPY_AGREEMENT


def _refuse_other_rows(result: Result, baseline: Result) -> None:
    hashes = [one.photo_hashes for one in (result, baseline) if one.photo_hashes]
    other_photos = len(hashes) == 2 and hashes[0] != hashes[1]
    other_classes = result.set.classes != baseline.set.classes or (
        result.classes is not None and baseline.highest_class >= len(result.classes)
    )
    if (result.ids, result.labels) != (baseline.ids, baseline.labels) or other_photos or other_classes:
        raise InputError(
            f"The baseline {baseline.model.name} was scored on other photos, labels or classes than those of "
            f"{result.set.name}. Score it again on that set."
        )
    if result.breaking and baseline.breaking and result.breaking.recipe_name != baseline.breaking.recipe_name:
        raise InputError(
            f"The baseline's breaking distances come from the recipe {baseline.breaking.recipe_name}, and "
            f"the model's from {result.breaking.recipe_name}. Measure both with one."
        )


def match_for(result: Result, baseline: Sequence[Result]) -> Result:
    own = [one for one in baseline if one.breaking and result.breaking and one.ids == result.ids]
    return own[0] if len(own) == 1 else baseline_for(result.set, baseline)


def baseline_for(info: SetInfo, baseline: Sequence[Result]) -> Result:
    matches = [result for result in baseline if result.set.digest == info.digest]
    if len(matches) > 1:
        raise InputError(
            f"The baseline holds {len(matches)} results on {info.name} "
            f"({', '.join(result.model.name for result in matches)}). Name the one file to compare with."
        )
    if not matches:
        others = ", ".join(sorted({f"{r.set.name} (digest {r.set.digest[:12]})" for r in baseline}))
        raise InputError(
            f"The baseline was scored on {others}, not on {info.name} (digest {info.digest[:12]}). A paired "
            "test needs the same images: name only the baseline's sets, or score the baseline on this one."
        )
    return matches[0]


def load_baseline(path: Path) -> dict[Path, Result]:
    """A result file, or every result in a folder that `--results` filled."""
    remedy = "--baseline takes a file that `eval` stored, which `eval --json` names as `result`."
    if not path.exists():
        raise InputError(f"There is no file {path}. {remedy}")
    files = ResultStore(path).result_paths() if path.is_dir() else [path]
    if not files:
        raise InputError(f"The folder {path} holds no results. Fill it with `eval --results {path}`.")
    try:
        # Stored distances may come from other settings, and were not searched along this model's edits.
        return {file: Result.load_unedited(file).model_copy(update={"breaking": None}) for file in files}
    except InputError as error:
        raise InputError(f"{error} {remedy}") from None
