"""Krippendorff's alpha: 1 for full agreement, 0 for that of chance."""

from typing import Literal

import numpy as np

from apt_bench.study.intervals import Ratings

Level = Literal["nominal", "ordinal"]


def krippendorff_alpha(ratings: Ratings, level: Level) -> float | None:
    """`ratings` is photos x participants, NaN for no answer. None where comparable answers never vary."""
    ratings = ratings[(~np.isnan(ratings)).sum(axis=1) > 1]
    values = np.unique(ratings[~np.isnan(ratings)])
    if len(values) < 2:
        return None
    counts = np.stack([(ratings == value).sum(axis=1) for value in values], axis=1)
    totals = counts.sum(axis=0)
    ranks = totals.cumsum() - totals / 2
    distances = np.subtract.outer(ranks, ranks) ** 2 if level == "ordinal" else 1 - np.eye(len(values))
    observed = (((counts @ distances) * counts).sum(axis=1) / (counts.sum(axis=1) - 1)).sum()
    expected = totals @ distances @ totals / (totals.sum() - 1)
    return float(1 - observed / expected)
