"""The release gate: thresholds, and paired tests against a baseline.

A gate passes only on evidence. Each rule is also applied to the worst that the model could have done on the
same rows, and where even that would pass, the gate refuses to answer.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mode

import numpy as np
from numpy.typing import NDArray

from apt_bench.benchmark.manifest import SetInfo
from apt_bench.benchmark.result import Result
from apt_bench.benchmark.store import ResultStore
from apt_bench.metrics.scores import SIGNIFICANCE, Outcomes, distance_ratios, mcnemar, signed_rank
from apt_bench.models.identity import ROUNDING_DRIFT, drift
from apt_bench.runtime.errors import InputError

LEAST_PHOTOS = 6
"""The fewest with which a paired test can reach p < 0.05. Thresholds ask for as many."""
MOST_UNREADABLE = 0.1
"""The share of a set's photos that may have no row."""
COPY_AGREEMENT = 0.95
"""The share of a set's statuses that an export of its source reproduces."""


@dataclass(frozen=True)
class Check:
    """One rule on one result."""

    result: Result
    rule: str
    """A field of `Gate`, or `baseline` with the suffix `_score`, `_breaking_distance`, `_clean` or none."""
    passed: bool
    finding: str
    doubt: str | None = None
    """Why a pass would prove nothing."""

    def __repr__(self) -> str:
        word = "PASS" if self.passed else "FAIL"
        return f"{word} {self.result.model.name} on {self.result.set.name}: {self.finding}"


@dataclass(frozen=True)
class Verdict:
    """True if every check passed, so `assert gate.check(results)` is a test."""

    checks: tuple[Check, ...]

    @property
    def passed(self) -> bool:
        return bool(self.checks) and all(check.passed for check in self.checks)

    def __bool__(self) -> bool:
        return self.passed


@dataclass(frozen=True)
class Gate:
    """Thresholds hold for every result alone. Meeting one exactly passes."""

    min_accuracy: float | None = None
    max_success_rate: float | None = None
    min_score: float | None = None
    min_breaking_distance: float | None = None
    """In the units of a recipe's `distance`. The others are fractions of 1."""

    def __post_init__(self) -> None:
        for rule, limit in vars(self).items():
            if limit is None:
                continue
            if rule == "min_breaking_distance":
                if not 0 <= limit < math.inf:
                    raise InputError(f"{_flag(rule)} takes a distance, such as 0.005, not {limit:g}.")
            elif not 0 <= limit <= 1:
                fix = f" For {limit:g}%, write {_flag(rule)} {limit / 100:g}." if 1 < limit <= 100 else ""
                raise InputError(f"{_flag(rule)} takes a fraction from 0 to 1, not {limit:g}.{fix}")

    def check(self, results: Iterable[Result], baseline: Sequence[Result] | None = None) -> Verdict:
        """`baseline` must hold one result for each set of `results`, or its own set of the same photos.

        Raises InputError where nothing fails but a rule could not have failed.
        """
        return self.verdict((one, None if baseline is None else _match(one, baseline)) for one in results)

    def verdict(self, pairs: Iterable[tuple[Result, Result | None]]) -> Verdict:
        """Of results, each with the baseline's result that it is to be compared with."""
        pairs = list(pairs)
        checks = [
            check
            for result, baseline in pairs
            for check in (*self._thresholds(result), *(compare(result, baseline) if baseline else ()))
        ]
        if all(check.passed for check in checks):
            measured = {result.model for result, _ in pairs if result.breaking}
            if self.min_breaking_distance is not None and (
                unmeasured := [r for r, _ in pairs if r.model not in measured]
            ):
                raise InputError(
                    f"{unmeasured[0].model.name} has no breaking distance to check. It comes from --attack, "
                    "or `breaking_distance` in Python, with a recipe that edits photos."
                )
            if not checks:
                raise InputError(
                    "The gate has nothing to check. Give it results, and a threshold or a baseline."
                )
            for check in checks:
                # A model that has just been attacked does not owe its pass to old edits.
                stale = None if check.result.model in measured else outdated(check.result)
                if doubt := _missing_rows(check.result) or check.doubt or stale:
                    raise InputError(
                        f"The gate cannot pass {check.result.model.name} on {check.result.set.name}, "
                        f"although {check.finding}. {doubt}"
                    )
        # Beside a failure, a rule that could not have failed is still no pass.
        return Verdict(tuple(check for check in checks if not (check.passed and check.doubt)))

    def _thresholds(self, result: Result) -> Iterator[Check]:
        rows = Outcomes.of(result)
        for rule, limit in vars(self).items():
            if limit is None or (rule == "min_breaking_distance" and not result.breaking):
                continue
            title, figure = _FIGURES[rule]
            if (value := figure(rows)) is None:
                if rule == "min_score":
                    raise InputError(
                        f"A score needs all five severities. Score {result.model.name} again with them."
                    )
                yield Check(
                    result, rule, False, f"the {title} is undefined, as no original is classified right"
                )
                continue
            sign, words = (1, ("below", "at least")) if rule.startswith("min") else (-1, ("above", "at most"))
            passed = _meets(value, limit, sign)
            worst = figure(_worst_case(rows))
            doubt = _too_few(rows, rule) or _guessing(result, rows) or _too_weak(result, rule)
            if not doubt and worst is not None and _meets(worst, limit, sign):
                doubt = (
                    f"With every edit wrong, the {title} would be {worst:.4g} and pass too. Tighten "
                    f"{_flag(rule)}, or use a set with fewer unedited rows."
                )
            yield Check(result, rule, passed, f"{title} {value:.4g} is {words[passed]} {limit:g}", doubt)


_FIGURES: dict[str, tuple[str, Callable[[Outcomes], float | None]]] = {
    "min_accuracy": ("accuracy", lambda rows: rows.mean(rows.right)),
    "max_success_rate": (
        "success rate",
        lambda rows: rows.mean(~rows.right, rows.clean_right) if rows.clean_right.any() else None,
    ),
    "min_score": ("score", lambda rows: None if rows.scores is None else rows.mean(rows.scores)),
    "min_breaking_distance": (
        "breaking distance",
        lambda rows: (
            None
            if rows.breaking_distances is None
            else float(np.median(rows.by_photo(rows.breaking_distances)))
        ),
    ),
}


def _meets(value: float, limit: float, sign: int) -> bool:
    """Rounded, or a sum of fifths could miss a threshold that it meets exactly."""
    return sign * round(value - limit, 12) >= 0


def _flag(rule: str) -> str:
    return f"--{rule.replace('_', '-')}"


def _worst_case(rows: Outcomes) -> Outcomes:
    """With the same answers on the originals, and every edit wrong from its very start."""
    unedited = ~rows.has_edit
    distances = rows.breaking_distances
    return replace(
        rows,
        right=rows.right & unedited,
        right_at=tuple(None if right is None else right & unedited for right in rows.right_at),
        breaking_distances=None if distances is None else distances * unedited,
    )


def _too_weak(result: Result, rule: str) -> str | None:
    if not result.set.minimal or (result.white_box and rule != "min_score"):
        return None
    if rule == "min_breaking_distance":
        return None
    return (
        "These edits stop just past their source's boundary, so they hardly test another model or "
        "a weaker severity. Name another SET, or use --attack."
    )


def _too_few(rows: Outcomes, rule: str) -> str | None:
    """Why these rows are too few to hold a model to a threshold."""
    if (edits := rows.count(rows.has_edit)) < LEAST_PHOTOS:
        return (
            f"Only {edits} distinct photos have an edit, and a gate needs {LEAST_PHOTOS}. Use more photos, "
            "and check their labels: a photo that the source model gets wrong is not edited."
        )
    if rule in ("min_accuracy", "min_score"):
        return None
    if (right := rows.count(rows.has_edit & rows.clean_right)) < LEAST_PHOTOS:
        return f"It gets only {right} edited photos right when clean, and a gate needs {LEAST_PHOTOS}."
    return None


def _guessing(result: Result, rows: Outcomes) -> str | None:
    """A model that always names one class is never fooled, and as a baseline it loses to any other."""
    if len(set(rows.labels)) == 1 < len(result.classes or ()):
        return "All of the photos are of one class, so a model that always names it would pass. Add others."
    if not rows.near_chance:
        return None
    return (
        f"{result.model.name} is near chance on the originals, so its figures say nothing about robustness. "
        "Check its classes, preprocessing and checkpoint."
    )


def outdated(result: Result) -> str | None:
    """Why a set that was made for these very weights was not made for what the model now does."""
    if result.white_box or all(source.weights != result.model.weights for source in result.set.sources):
        return None
    fooled, still = result.fooled_counts
    return (
        f"{result.set.name} was made for the weights of {result.model.name} and fooled them {fooled} times, "
        f"but now does so {still} times. Its code has changed since, or its preprocessing or precision, so "
        "these edits no longer test it. Use --attack."
    )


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


def _missing_rows(result: Result) -> str | None:
    given = len(set(result.photo_hashes or result.ids)) + result.unreadable
    if result.unreadable <= MOST_UNREADABLE * given:
        return None
    return (
        f"{result.unreadable} of the set's {given} photos could not be read or edited; its manifest says "
        "why. Mend or remove them, and run `generate` again."
    )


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
    guessing = _guessing(result, ours) or _guessing(baseline, theirs)
    caveat = f"; the set was made for {made_for[0]} alone" if len(made_for) == 1 else ""
    budget = min(one.breaking.budget if one.breaking else math.inf for one in (result, baseline))

    def test(rule: str, title: str, values: Callable[[Outcomes], NDArray[np.generic] | None]) -> list[Check]:
        columns = values(ours), values(_worst_case(ours)), values(theirs)
        if any(column is None for column in columns):
            return []
        mine, worst, rival = (ours.by_photo(np.asarray(column)) for column in columns)
        on_distances = rule == "baseline_breaking_distance"
        found, at_worst = (
            distance_ratios(side, rival, budget) if on_distances else side - rival for side in (mine, worst)
        )
        worse, p = _is_worse(found)
        average = np.median if on_distances else np.mean
        finding = (
            f"{title} {average(mine):.4g} is {'worse than' if worse else 'not found worse than'} the "
            f"{average(rival):.4g} of {baseline.model.name} (photos lost: {(found < 0).sum()}, "
            f"gained: {(found > 0).sum()}, p = {p:.2g}{'' if rule == 'baseline_clean' else caveat})"
        )
        doubt = None
        if made_for == ["the baseline"]:
            doubt = _MADE_FOR_BASELINE
        elif rule != "baseline_clean" and not _is_worse(at_worst)[0]:
            doubt = _MADE_FOR_BASELINE if "the baseline" in made_for else _NOTHING_TO_LOSE
        return [Check(result, rule, not worse, finding, guessing or doubt)]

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


def _match(result: Result, baseline: Sequence[Result]) -> Result:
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
