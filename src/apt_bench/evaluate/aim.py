"""Whether a fixed set is aimed at a baseline, which then loses on it to weaker models."""

from contextlib import suppress
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from apt_bench.benchmark.likeness import Responses
from apt_bench.benchmark.result import Result
from apt_bench.benchmark.store import COMMITTED, ResultStore
from apt_bench.evaluate.evidence import LEAST_PHOTOS
from apt_bench.metrics.scores import Outcomes
from apt_bench.models.identity import ROUNDING_DRIFT, drift, kinship
from apt_bench.runtime.errors import InputError

EXPORT_AGREEMENT = 0.95
"""The share of a set's statuses that an export of its source reproduces."""
SUSPECT_FAILURES = 0.8
"""Of the edits that fooled the sources. Unrelated models fail on at most 72% of those of `v1`."""


class Nearness(IntEnum):
    """Of a model to the nearest of a set's sources."""

    NONE = 0
    BACKBONE = 1
    COPY = 2
    SAME = 3


class Aim:
    """What is known of the sources of the set that `result` is on. Their own results are looked for too."""

    def __init__(self, result: Result) -> None:
        self._result = result
        self._scored: dict[str, Result] = {}
        weights = {source.weights for source in result.set.sources}
        for store in (COMMITTED, *map(ResultStore, result.circumstances.stores)):
            for path in store.result_paths(result.set):
                with suppress(InputError, FileNotFoundError):
                    found = Result.load_unedited(path)
                    if found.model.weights in weights and found.ids == result.ids:
                        self._scored[found.model.weights] = found.model_copy(update={"set": result.set})
        # A set of format 1 has no sketch of its source, but a later result of that model has.
        self._sources = [
            source
            if source.sketch or source.weights not in self._scored
            else self._scored[source.weights].model
            for source in result.set.sources
        ]

    def nearness(self, one: Result) -> Nearness:
        by_weights = max(Nearness[(kinship(one.model, source) or "none").upper()] for source in self._sources)
        if self._weights_compared(one):
            return by_weights
        rows, responses = Outcomes.of(one), Responses.of(one)
        alike = any(responses.copies(Responses.of(source), False) for source in self._scored.values())
        return max(by_weights, Nearness.COPY) if alike or self._repeats_statuses(rows) else by_weights

    def doubt(self, result: Result, baseline: Result) -> str | None:
        """Why the set may be harder on the baseline than on the model."""
        ours, theirs = self.nearness(result), self.nearness(baseline)
        if theirs > ours:
            return MADE_FOR_BASELINE
        if theirs == ours == Nearness.COPY:  # an fp16 copy, or an export, loses to one that has moved further
            moved, rounded = (min(drift(one.model, s) for s in self._sources) for one in (result, baseline))
            return MADE_FOR_BASELINE if rounded <= ROUNDING_DRIFT and moved > rounded else None
        rows = Outcomes.of(baseline)
        if theirs or self._weights_compared(baseline) or self._failures(rows) < SUSPECT_FAILURES:
            return None
        # Answers show a copy but not a shared backbone, so the full edits must leave something to lose.
        unscored = [source.name for source in self._sources if source.weights not in self._scored]
        if not unscored and rows.count(rows.right & rows.has_edit) >= LEAST_PHOTOS:
            return None
        remedy = f"Score {' and '.join(unscored)} on the set first" if unscored else "Use more photos"
        return (
            f"The baseline fails on {self._failures(rows):.0%} of the edits that fooled the set's source, "
            "and their weights cannot be compared, so the set may have been made for it or its kin. "
            f"{remedy}, or compare PyTorch checkpoints with --attack."
        )

    def _weights_compared(self, one: Result) -> bool:
        return all(model.sketch for model in (one.model, *self._sources))

    def _statuses(self) -> NDArray[np.str_]:
        result = self._result
        return np.array(list(result.statuses or "?" * result.set.n))[~np.isin(result.ids, result.set.flagged)]

    def _failures(self, rows: Outcomes) -> float:
        """On the edits that fooled the sources. 0 where those are too few to tell."""
        fooled = self._statuses() == "f"
        return rows.mean(~rows.right, fooled) if rows.count(fooled) >= LEAST_PHOTOS else 0.0

    def _repeats_statuses(self, rows: Outcomes) -> bool:
        # The other statuses of a panel say nothing of any one source.
        return self._failures(rows) >= EXPORT_AGREEMENT and (
            len(self._sources) > 1
            or rows.mean(rows.statuses.astype("U1") == self._statuses()) >= EXPORT_AGREEMENT
        )


MADE_FOR_BASELINE = (
    "The set was made for the baseline, a near copy of it or a model with its backbone, so the baseline "
    "loses on it to weaker models. Compare the two with --attack, or on a set made for an unrelated model."
)
