"""What a gate's check is, and when a pass proves nothing.

Each rule is also applied to the worst that the model could have done on the same rows. Where even that would
pass, or the rows or the model are unfit, the functions here give the reason.
"""

from dataclasses import dataclass, replace

from apt_bench.benchmark.result import Result
from apt_bench.metrics.scores import Outcomes

LEAST_PHOTOS = 6
"""The fewest with which a paired test can reach p < 0.05. Thresholds ask for as many."""
MOST_UNREADABLE = 0.1
"""The share of a set's photos that may have no row."""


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


def worst_case(rows: Outcomes) -> Outcomes:
    """With the same answers on the originals, and every edit wrong from its very start."""
    unedited = ~rows.has_edit
    distances = rows.breaking_distances
    return replace(
        rows,
        right=rows.right & unedited,
        right_at=tuple(None if right is None else right & unedited for right in rows.right_at),
        breaking_distances=None if distances is None else distances * unedited,
    )


def too_weak(rule: str, white_box: bool) -> str | None:
    """Why minimal edits cannot hold a model to a threshold."""
    if rule == "min_breaking_distance" or (white_box and rule != "min_score"):
        return None
    return (
        "These edits stop just past their source's boundary, so they hardly test another model or a weaker "
        "severity. Use the edits of another recipe, or --attack with --min-breaking-distance."
    )


def too_few(rows: Outcomes, rule: str) -> str | None:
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


def guessing(result: Result, rows: Outcomes) -> str | None:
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


def missing_rows(result: Result) -> str | None:
    given = len(set(result.photo_hashes or result.ids)) + result.unreadable
    if result.unreadable <= MOST_UNREADABLE * given:
        return None
    return (
        f"{result.unreadable} of the set's {given} photos could not be read or edited; its manifest says "
        "why. Mend or remove them, and run `generate` again."
    )
