"""Means over sets and paired tests, with the photo as the unit.

Two sets made from the same photos are not independent: a hard photo is hard in both. So a photo's rows
are combined first, and variances are taken over photos. Within a set, every photo has the same weight.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import astuple
from fractions import Fraction
from statistics import mean
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import pdist, squareform

from apt_bench.benchmark.severity import SEVERITIES
from apt_bench.leaderboard.rows import BoardResult
from apt_bench.metrics.scores import (
    SIGNIFICANCE,
    Estimate,
    Outcomes,
    Scores,
    mcnemar,
    mean_difference,
    mean_share,
    wilson,
)

Values = NDArray[np.float64]
Flags = NDArray[np.bool_]
Column = Callable[[Outcomes], Any]
"""One value a row, or None where the result lacks them."""


class Photos:
    """Numbers the distinct photos of some sets. Each method takes one model's results on those sets."""

    def __init__(self, results: Sequence[BoardResult]) -> None:
        self.known = all(result.photos_known for result in results)
        distinct = np.unique(np.concatenate([result.rows.photos for result in results]))
        self.count = len(distinct)
        self._index = {one.set.digest: np.searchsorted(distinct, one.rows.photos) for one in results}

    def shares(self, results: Sequence[BoardResult], column: Column) -> Values:
        """Each photo's share of the mean over sets of the mean of `column`."""
        return self._sums(results, [column(one.rows) * one.rows.weights() for one in results])

    def mean_scores(self, results: Sequence[BoardResult], victim_on: Sequence[BoardResult]) -> Scores:
        """The success rates are of transfer: they cover only the results in `victim_on`."""
        victim_on = [one for one in victim_on if one.rows.clean_right.any()]
        graded = all(one.scores.score for one in results)

        def success(fooled: Column) -> Estimate | None:
            if not victim_on or any(fooled(one.rows) is None for one in victim_on):
                return None
            return self._rate(victim_on, fooled, lambda rows: rows.clean_right)

        def accuracy_at(severity: int) -> Estimate:
            return self._rate(results, lambda rows: rows.right_at[severity - 1])

        return Scores(
            n=self.count,
            clean_accuracy=self._rate(results, lambda rows: rows.clean_right),
            accuracy=self._rate(results, lambda rows: rows.right),
            confidence_drop=self._mean(results, lambda rows: rows.confidence_drops, mean_difference),
            success_rate=success(lambda rows: ~rows.right),
            clear_success_rate=success(lambda rows: rows.far),
            severities=tuple(map(accuracy_at, SEVERITIES)) if graded else None,
            score=self._mean(results, lambda rows: rows.scores, mean_share) if graded else None,
        )

    def _sums(self, results: Sequence[BoardResult], columns: Sequence[Values]) -> Values:
        photos = np.concatenate([self._index[result.set.digest] for result in results])
        return np.bincount(photos, np.concatenate(columns), self.count) / len(results)

    def _rate(
        self,
        results: Sequence[BoardResult],
        hit: Column,
        counted: Column = lambda rows: np.ones_like(rows.right),
    ) -> Estimate:
        """Wilson's interval at the number of independent rows that would give the same variance."""
        if not self.known and len(results) > 1:
            return _widest([self._rate([one], hit, counted) for one in results])
        hits, masks = ([column(one.rows) for one in results] for column in (hit, counted))
        row_weights = [one.rows.weights(mask) for one, mask in zip(results, masks, strict=True)]
        weights = self._sums(results, row_weights)
        shares = self._sums(results, [hits * weight for hits, weight in zip(hits, row_weights, strict=True)])
        rates = (one.rows.mean(h, m) for one, h, m in zip(results, hits, masks, strict=True))
        rate = float(mean(Fraction(one).limit_denominator() for one in rates))  # so that 0.1 and 0.7 give 0.4
        if rate in (0, 1):
            return wilson(rate, 1 / float(weights @ weights))
        variance = float(np.square(shares - rate * weights).sum())
        photos = [one.rows.count(mask) for one, mask in zip(results, masks, strict=True)]
        if_independent = rate * (1 - rate) * sum(1 / count for count in photos) / len(results) ** 2
        return wilson(rate, rate * (1 - rate) / max(variance, if_independent))

    def _mean(
        self, results: Sequence[BoardResult], column: Column, interval: Callable[[Values], Estimate]
    ) -> Estimate:
        if not self.known and len(results) > 1:
            return _widest([Photos([one])._mean([one], column, interval) for one in results])
        shares = self.shares(results, column)
        weights, total = self.shares(results, lambda rows: np.ones(len(rows.right))), shares.sum()
        return interval((total + self.count * (shares - total * weights)).round(12))


def _widest(estimates: Sequence[Estimate]) -> Estimate:
    """Their mean, with the interval that it has if the sets share every photo and fail together."""
    return Estimate(*np.mean([astuple(estimate) for estimate in estimates], axis=0).tolist())


def p_values(shares: Values) -> Values:
    """Models x photos of shares to models x models: the p-value that two models have the same sum.

    With d the difference between two models on each photo, the test is McNemar's exact one, on counts
    in units of Σd² / Σ|d|. For accuracy on one set that unit is one photo, so it is the usual test. Otherwise
    it gives Σd the variance Σd², which a random swap of the two models on each photo would give it.
    """
    first, second = np.triu_indices(len(shares), 1)
    lead = shares.sum(1)[first] - shares.sum(1)[second]
    absolute, squared = pdist(shares, "cityblock"), pdist(shares, "sqeuclidean")
    per_unit = np.divide(absolute, squared, out=np.zeros_like(absolute), where=squared > 1e-24)
    wins, losses = (np.rint((absolute + side * lead) / 2 * per_unit).clip(0) for side in (1, -1))
    return np.asarray(squareform(mcnemar(wins, losses)))


def tied(shares: Values) -> Flags:
    """The pairs of models that the paired test cannot separate. None is tied with itself."""
    return p_values(shares) >= SIGNIFICANCE


def ranks_of(values: Sequence[float]) -> list[int]:
    """One more than the number of higher values. Rounded, so that the order of a sum decides nothing."""
    falling = sorted(-round(value, 12) for value in values)
    return [bisect_left(falling, -round(value, 12)) + 1 for value in values]
