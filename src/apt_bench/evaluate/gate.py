"""The release gate: thresholds, and the verdict on them and on the comparison with a baseline.

A gate passes only on evidence. Where nothing fails but a rule could not have failed, it refuses to answer.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from apt_bench.benchmark.result import Result
from apt_bench.evaluate.baseline import compare, match_for
from apt_bench.evaluate.evidence import (
    Check,
    guessing,
    missing_rows,
    outdated,
    too_few,
    too_weak,
    worst_case,
)
from apt_bench.metrics.scores import Outcomes
from apt_bench.runtime.errors import InputError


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

        Raises InputError where `eval` would refuse, as when a rule could not have failed.
        """
        return self.verdict((one, None if baseline is None else match_for(one, baseline)) for one in results)

    def verdict(self, pairs: Iterable[tuple[Result, Result | None]]) -> Verdict:
        """Of results, each with the baseline's result that it is to be compared with."""
        pairs = list(pairs)
        for one in filter(None, chain.from_iterable(pairs)):
            if one.circumstances.refusal:
                raise InputError(one.circumstances.refusal)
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
                stale = outdated(check.result) or check.result.circumstances.masked
                stale = None if check.result.model in measured else stale
                if doubt := missing_rows(check.result) or check.doubt or stale:
                    raise InputError(
                        f"The gate cannot pass {check.result.model.name} on {check.result.set.name}, "
                        f"although {check.finding}. {doubt}"
                    )
        # Beside a failure, a rule that could not have failed is still no pass.
        return Verdict(tuple(check for check in checks if not (check.passed and check.doubt)))

    @property
    def refusal_of_minimal_edits(self) -> str | None:
        """Why minimal edits that are yet to be made for the model could not pass it."""
        rules = (rule for rule, limit in vars(self).items() if limit is not None)
        return next((f"{_flag(r)} cannot pass. {why}" for r in rules if (why := too_weak(r, True))), None)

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
            worst = figure(worst_case(rows))
            weak = too_weak(rule, result.white_box) if result.set.minimal else None
            doubt = too_few(rows, rule) or guessing(result, rows) or weak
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
