"""Every figure of a result, derived from its rows, with the intervals and paired tests behind them."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from apt_bench.benchmark.result import Answers, Result
from apt_bench.benchmark.severity import SEVERITIES
from apt_bench.photos.classes import Classes
from apt_bench.runtime.files import BUNDLED

NEAR_CLASSES_FILE = BUNDLED / "evaluate" / "near-classes.txt"
MOST_CLASSES_WITHOUT_FAR = 20
MOST_FOR_EXACT_TEST = 50
SIGNIFICANCE = 0.05
LOWEST_KAPPA = 0.1
ENOUGH_PHOTOS = 20
"""To hold it against a model that a test cannot tell it from guessing."""
Z = float(stats.norm.ppf(1 - SIGNIFICANCE / 2))


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True, eq=False)
class Outcomes:
    """A result as arrays with one value a row, for figures and paired tests, without the flagged rows.

    None is not recorded.
    """

    photos: NDArray[np.str_]
    """Each row's photo by its content, or in a result of format 1 by its id."""
    labels: NDArray[np.int64]
    has_edit: NDArray[np.bool_]
    clean_predictions: NDArray[np.int64]
    clean_right: NDArray[np.bool_]
    right: NDArray[np.bool_]
    """On the full edit."""
    right_at: tuple[NDArray[np.bool_] | None, ...]
    """For each severity, weakest first."""
    confidence_drops: NDArray[np.float64]
    far: NDArray[np.bool_] | None
    """Whether the full edit is given a far class. Among `clean_right`, that is a clear success."""
    breaking_distances: NDArray[np.float64] | None

    @classmethod
    def of(cls, result: Result) -> Self:
        kept = ~np.isin(result.ids, result.set.flagged)
        far = _far(result)
        return cls(
            photos=np.array(result.photo_hashes or result.ids)[kept],
            labels=np.array(result.labels)[kept],
            has_edit=~np.isin(np.arange(result.set.n), result.unedited)[kept],
            clean_predictions=np.array(result.clean.predictions)[kept],
            clean_right=is_right(result, result.clean)[kept],
            right=is_right(result, result.edited)[kept],
            right_at=tuple(
                None if answers is None else is_right(result, answers)[kept]
                for answers in map(result.at, SEVERITIES)
            ),
            confidence_drops=np.subtract(result.clean.confidences, result.edited.confidences)[kept],
            far=None if far is None else far[kept],
            breaking_distances=np.array(result.breaking.distances)[kept] if result.breaking else None,
        )

    @property
    def scores(self) -> NDArray[np.float64] | None:
        """The share of its five severities at which each row is right."""
        scored = [right for right in self.right_at if right is not None]
        return np.mean(scored, axis=0) if len(scored) == len(SEVERITIES) else None

    @property
    def near_chance(self) -> bool:
        """By Cohen's kappa on the originals, which is 0 for a constant answer however uneven the classes."""
        classes = np.unique(self.labels)
        true, given = (
            np.array([self.mean(column == label) for label in classes])
            for column in (self.labels, self.clean_predictions)
        )
        # On photos of one class, a constant answer cannot be told from a perfect model.
        chance = float(true @ given) if len(classes) > 1 else 0.0
        margin, photos = LOWEST_KAPPA * (1 - chance), self.count()
        if chance and photos >= ENOUGH_PHOTOS:
            variance = chance + chance**2 - float(true * given @ (true + given))  # Fleiss, Cohen and Everitt
            margin = max(margin, Z * (max(variance, 0) / photos) ** 0.5)
        return self.mean(self.clean_right) <= chance + margin

    @property
    def statuses(self) -> NDArray[np.str_]:
        """What a set would record of each row if it had been made for this model alone."""
        return np.where(self.clean_right, np.where(self.right, "resisted", "fooled"), "skipped")

    def by_photo(self, values: ArrayLike) -> NDArray[np.float64]:
        """The mean over each distinct photo's rows, in the order in which the photos first appear."""
        return np.bincount(self._index, np.asarray(values, float)) / np.bincount(self._index)

    def mean(self, values: ArrayLike, among: NDArray[np.bool_] | None = None) -> float:
        """Over photos, or over those of the rows `among`, of which there must be one."""
        if among is None:
            return float(self.by_photo(values).mean())
        return float(self.by_photo(np.where(among, values, 0)).sum() / self.by_photo(among).sum())

    def count(self, among: NDArray[np.bool_] | None = None) -> int:
        """Of distinct photos."""
        return len(np.unique(self._index if among is None else self._index[among]))

    def share(self, hits: NDArray[np.bool_], among: NDArray[np.bool_] | None = None) -> Estimate:
        return wilson(self.mean(hits, among), self.count(among))

    def weights(self, among: NDArray[np.bool_] | None = None) -> NDArray[np.float64]:
        """Each row's part in `mean`. They add up to 1."""
        weights = (1 if among is None else among) / np.bincount(self._index)[self._index]
        return np.asarray(weights / weights.sum())

    @cached_property
    def _index(self) -> NDArray[np.intp]:
        numbers: dict[str, int] = {}
        return np.array([numbers.setdefault(photo, len(numbers)) for photo in self.photos.tolist()], np.intp)


@dataclass(frozen=True)
class Scores:
    """The figures of a result. A photo counts once, with the mean of its rows, however many it has."""

    n: int
    """Rows, without those that the set flags."""
    clean_accuracy: Estimate
    accuracy: Estimate
    """On the full edit, as are the next two."""
    confidence_drop: Estimate
    success_rate: Estimate | None
    """None where the model gets no clean photo right."""
    severities: tuple[Estimate | None, ...] | None = None
    """The accuracy at each, weakest first. None where only the full edit was scored."""
    score: Estimate | None = None
    """The mean of all five."""
    clear_success_rate: Estimate | None = None
    """As `success_rate`, counting only far classes. None with 20 classes or fewer."""
    breaking_distance: Estimate | None = None
    """The median."""

    @classmethod
    def of(cls, result: Result) -> Self:
        rows = Outcomes.of(result)

        def success(fooled: NDArray[np.bool_] | None) -> Estimate | None:
            at_risk = rows.clean_right
            return rows.share(fooled, at_risk) if fooled is not None and at_risk.any() else None

        curve = tuple(None if right is None else rows.share(right) for right in rows.right_at)
        scores, distances = rows.scores, rows.breaking_distances
        return cls(
            n=len(rows.right),
            clean_accuracy=rows.share(rows.clean_right),
            accuracy=rows.share(rows.right),
            confidence_drop=mean_difference(rows.by_photo(rows.confidence_drops)),
            success_rate=success(~rows.right),
            severities=curve if result.weaker else None,
            score=None if scores is None else mean_share(rows.by_photo(scores)),
            clear_success_rate=success(rows.far),
            breaking_distance=(
                median(rows.by_photo(distances), result.breaking.budget)
                if result.breaking and distances is not None
                else None
            ),
        )


def _far(result: Result) -> NDArray[np.bool_] | None:
    if result.clean_top5 is None or len(classes := result.classes or ()) <= MOST_CLASSES_WITHOUT_FAR:
        return None
    near = near_classes(classes)
    rows = zip(result.edited.predictions, result.labels, result.clean_top5, strict=True)
    return np.array([answer not in (label, *top, *near[label]) for answer, label, top in rows])


@cache
def near_classes(classes: Classes) -> tuple[tuple[int, ...], ...]:
    """For each class, the positions of those among its 10 nearest in ImageNet. A user's own have none."""
    lines = (line.split() for line in NEAR_CLASSES_FILE.read_text("utf-8").splitlines() if line[:1] != "#")
    table = {synset: nearest for synset, *nearest in lines}
    position = {name: index for index, name in enumerate(classes)}
    return tuple(
        tuple(position[near] for near in table.get(name, ()) if near in position) for name in classes
    )


def is_right(result: Result, answers: Answers) -> NDArray[np.bool_]:
    right: NDArray[np.bool_] = np.equal(answers.predictions, result.labels)
    return right


def proportion(hits: NDArray[np.bool_]) -> Estimate:
    return wilson(float(hits.mean()), len(hits))


def wilson(share: float, n: float) -> Estimate:
    """Wilson's interval, in closed form because a leaderboard needs thousands."""
    centre = (share + Z**2 / (2 * n)) / (1 + Z**2 / n)
    radius = Z * (share * (1 - share) / n + Z**2 / (4 * n**2)) ** 0.5 / (1 + Z**2 / n)
    return Estimate(share, min(share, max(0.0, centre - radius)), max(share, min(1.0, centre + radius)))


def mean_difference(differences: NDArray[np.float64]) -> Estimate:
    """Student's interval for values in [-1, 1]."""
    n, mean = len(differences), float(differences.mean())
    if n < 2:
        return Estimate(mean, -1.0, 1.0)
    radius = float(stats.t.ppf(1 - SIGNIFICANCE / 2, n - 1) * differences.std() / (n - 1) ** 0.5)
    return Estimate(mean, max(-1.0, mean - radius), min(1.0, mean + radius))


def mean_share(shares: NDArray[np.float64]) -> Estimate:
    """Student's interval for values in [0, 1]. Where all are equal it has no width, so Wilson's stands in."""
    if np.ptp(shares) < 1e-12:
        return wilson(float(shares[0]), len(shares))
    mean = mean_difference(shares)
    return Estimate(mean.value, max(0.0, mean.low), mean.high)


def median(values: NDArray[np.float64], most: float) -> Estimate:
    """Of values from 0 to `most`, with the interval between two of them that holds for any distribution."""
    bounds = np.concatenate([[0.0], np.sort(values), [most]])
    rank = int(stats.binom.ppf(SIGNIFICANCE / 2, len(values), 0.5))
    return Estimate(float(np.median(values)), float(bounds[rank]), float(bounds[-1 - rank]))


def mcnemar(only_first_right: ArrayLike, only_second_right: ArrayLike) -> NDArray[np.float64]:
    """The exact two-sided p-value that two models are equally accurate on the same photos."""
    fewer = np.minimum(only_first_right, only_second_right)
    tail = stats.binom.cdf(fewer, np.add(only_first_right, only_second_right), 0.5)
    return np.asarray(np.minimum(1.0, 2 * tail))


def signed_rank(differences: NDArray[np.float64]) -> tuple[int, float]:
    """Wilcoxon's test on paired differences: the side that they lean to (-1, 0 or 1), and the two-sided p."""
    # Rounded, so that equal fifths tie however they were summed.
    differences = differences.round(9)
    differences = differences[differences != 0]
    ranks = (2 * stats.rankdata(np.abs(differences))).astype(int)  # doubled, as ties share half ranks
    lean = int(ranks @ np.sign(differences))
    if len(ranks) > MOST_FOR_EXACT_TEST:
        return int(np.sign(lean)), float(2 * stats.norm.sf(abs(lean) / np.linalg.norm(ranks)))
    # scipy's exact test does not allow for ties, of which scores have many.
    chances = np.zeros(ranks.sum() + 1)
    chances[0] = 1
    for rank in ranks:
        chances = (chances + np.roll(chances, rank)) / 2
    return int(np.sign(lean)), min(1.0, 2 * float(chances[: (ranks.sum() - abs(lean)) // 2 + 1].sum()))


def distance_ratios(first: ArrayLike, second: ArrayLike, budget: float) -> NDArray[np.float64]:
    """The logarithms of paired breaking distances' ratios, for `signed_rank`.

    Photos differ a hundredfold, so plain differences would let the few hard ones decide.
    """
    ours, theirs = (np.log(np.minimum(side, budget) + budget / 1000) for side in (first, second))
    return np.asarray(ours - theirs)
