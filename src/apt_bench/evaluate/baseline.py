"""Comparing a model with a baseline: paired tests, and finding the result to compare with."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import mode

import numpy as np
from numpy.typing import NDArray

from apt_bench.benchmark.manifest import SetInfo
from apt_bench.benchmark.result import Result
from apt_bench.benchmark.store import ResultStore, model_key
from apt_bench.evaluate.aim import MADE_FOR_BASELINE, Aim, Nearness
from apt_bench.evaluate.evidence import (
    LEAST_PHOTOS,
    Check,
    guessing,
    too_weak,
    worst_case,
)
from apt_bench.metrics.scores import SIGNIFICANCE, Outcomes, distance_ratios, mcnemar, signed_rank
from apt_bench.runtime.errors import InputError


def compare(result: Result, baseline: Result) -> list[Check]:
    """Each paired test fails where it finds `result` worse than `baseline` on the same photos."""
    _refuse_other_rows(result, baseline)
    # Rows may have been flagged since the baseline was stored.
    flags = baseline.set.model_copy(update={"flagged": result.set.flagged})
    baseline = baseline.model_copy(update={"set": flags})
    ours, theirs = Outcomes.of(result), Outcomes.of(baseline)
    own_sets = result.set.digest != baseline.set.digest or bool(result.breaking and baseline.breaking)
    unfair, caveat, attacked = None, "", baseline.is_source_or_copy
    if not own_sets:
        aim = Aim(result)
        near_ours, near_theirs = aim.nearness(result), aim.nearness(baseline)
        attacked = near_theirs > Nearness.NONE
        unfair = aim.doubt(result, baseline)
        if not unfair and ours.scores is not None and theirs.scores is None:
            unfair = _NO_SCORE
        if near_ours != near_theirs:
            who = "this model" if near_ours > near_theirs else "the baseline"
            kin = "kin of " if max(near_ours, near_theirs) == Nearness.BACKBONE else ""
            caveat = f"; the set was made for {kin}{who} alone"
    near_chance = guessing(result, ours) or guessing(baseline, theirs)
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
        doubt = unfair
        if not doubt and rule != "baseline_clean" and not _is_worse(at_worst)[0]:
            doubt = MADE_FOR_BASELINE if attacked and not own_sets else _NOTHING_TO_LOSE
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
        # The score can stand in for accuracy only because the set is not aimed at the baseline.
        note = "; accuracy on the full edits is not compared, as it could not have been found worse"
        note = note if checks[0].passed and checks[0].doubt else ""
        checks = [
            replace(check, finding=check.finding + note)
            for check in checks
            if not (check.passed and check.doubt)
        ]
    # A baseline that the edits defeat, such as an export of the source model, lets a broken model match it.
    one_answer = theirs.labels == mode(theirs.labels.tolist())
    if attacked or not _is_worse(theirs.by_photo(one_answer) - theirs.by_photo(theirs.right))[0]:
        checks += test("baseline_clean", "clean accuracy", lambda rows: rows.clean_right)
    return checks


_NO_SCORE = (
    "The baseline was scored with --severity or by apt-bench 0.2, so the scores cannot be compared. Score "
    "it again on all five severities, or give the gate --severity 5 to compare the full edits alone."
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


def _is_worse(differences: NDArray[np.float64]) -> tuple[bool, float]:
    """With the two-sided p. On answers that are right or wrong, Wilcoxon's test is McNemar's."""
    lost, gained = int((differences < 0).sum()), int((differences > 0).sum())
    if np.isin(differences, (-1, 0, 1)).all():
        side, p = gained - lost, float(mcnemar(gained, lost))  # exact at any size
    else:
        side, p = signed_rank(differences)
    return side < 0 and p < SIGNIFICANCE, p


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
