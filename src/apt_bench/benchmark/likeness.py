"""Telling a near copy of a model by its answers on a set, for the gate and for the leaderboard."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy.stats import rankdata

from apt_bench.benchmark.result import Result

COPY_CORRELATION = 0.95
"""Of two models' confidences, by rank. No two models of `v1` exceed 0.73; an int8 copy gave 0.98."""
COPY_AGREEMENT = 0.85
"""On the originals. Among the wrong classes of an edit, rounding often picks another."""
FEWEST_ROWS_FOR_A_COPY = 12
EXPORT_CORRELATION, EXPORT_MISTAKES, FEWEST_MISTAKES = 0.8, 0.6, 20
"""For a copy with another crop or interpolation. docs/leaderboard.md has the figures behind them."""


@dataclass(frozen=True, eq=False)
class Responses:
    """A model's on one set. The first two are 2 x rows: on the originals, and on the full edits."""

    predictions: NDArray[np.int32]
    confidences: NDArray[np.float64]
    wrong: NDArray[np.bool_]
    """On the full edits."""
    counted: NDArray[np.intp]
    """One row for each distinct photo that is not flagged."""

    @classmethod
    def of(cls, result: Result) -> Self:
        kept = np.flatnonzero(~np.isin(result.ids, result.set.flagged))
        photos = np.array(result.photo_hashes or result.ids)[kept]
        return cls(
            np.array([result.clean.predictions, result.edited.predictions], np.int32),
            np.array([result.clean.confidences, result.edited.confidences]),
            np.not_equal(result.edited.predictions, result.labels),
            kept[np.unique(photos, return_index=True)[1]],
        )

    def copies(self, original: Self, weights_compared: bool) -> bool:
        """Whether the two are so alike that the models must be near copies.

        Equal predictions alone would not show it: with few classes, any two models that fail agree. Where the
        weights could not be compared, repeating the original's very mistakes makes up for less correlation.
        """
        rows = original.counted
        on_originals, on_edits = (self.predictions == original.predictions)[:, rows]
        if on_originals.mean() < COPY_AGREEMENT:
            return False
        correlation = min(
            map(_rank_correlation, self.confidences[:, rows], original.confidences[:, rows], strict=True)
        )
        repeated = on_edits[original.wrong[rows]]
        return correlation >= COPY_CORRELATION or (
            not weights_compared
            and correlation >= EXPORT_CORRELATION
            and len(repeated) >= FEWEST_MISTAKES
            and bool(repeated.mean() >= EXPORT_MISTAKES)
        )


def _rank_correlation(a: NDArray[np.float64], b: NDArray[np.float64]) -> float:
    if min(len(set(a)), len(set(b))) < FEWEST_ROWS_FOR_A_COPY:
        return 0.0
    return float(np.corrcoef(rankdata(a), rankdata(b))[0, 1])
