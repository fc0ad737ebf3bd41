"""Ranks by score, or by accuracy where results lack severities, and the ties between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logit

from apt_bench.leaderboard.board import Board, ScoredSet
from apt_bench.leaderboard.independence import Unranked, Verdict
from apt_bench.leaderboard.paired import Column, Flags, Photos, ranks_of, tied
from apt_bench.leaderboard.rows import BoardResult
from apt_bench.metrics.scores import Estimate, Scores

FEWEST_FOR_A_TREND = 5


@dataclass(frozen=True, repr=False)
class Standing:
    """One model in one ranking."""

    key: str
    label: str
    results: list[BoardResult]
    verdict: Verdict
    scores: Scores | None
    """None where the model lacks a set, since a mean over fewer sets is not comparable."""
    figure: Estimate | None
    """The score or the accuracy: whichever the ranking goes by."""
    breaking_distance: Estimate | None
    rank: int | None = None
    """One more than the number of ranked models with a higher figure."""
    ties: tuple[int, ...] = ()
    """The places in `Ranking.standings` of the models that the paired test cannot separate from this one.

    Ties are not transitive, so they are listed for each model rather than merged into groups.
    """
    tied_with: list[int] | None = None
    """Their ranks. None where the model is unranked."""
    above_trend: float | None = None
    """Its figure, less what its clean accuracy predicts from the ranked models."""

    @property
    def not_independent(self) -> str | None:
        return self.verdict.not_independent

    @property
    def bf16(self) -> bool:
        return any(result.precision == "bf16" for result in self.results)

    @property
    def local(self) -> bool:
        return any(result.local for result in self.results)

    def __repr__(self) -> str:
        return f"<Standing of {self.label!r}: {f'rank {self.rank}' if self.rank else 'unranked'}>"


@dataclass(frozen=True, repr=False)
class Ranking:
    sets: list[ScoredSet]
    photos: int | None
    """How many differ in content. None where the results do not say, and the sets are not at hand."""
    by_score: bool
    standings: list[Standing]
    """Ranked models first."""
    breaking: BoardResult | None
    """One of the results behind the breaking distances, which share its photos, recipe and budget."""

    @property
    def overall(self) -> bool:
        return len(self.sets) > 1

    @property
    def ranked(self) -> list[Standing]:
        return [standing for standing in self.standings if standing.rank]

    @property
    def name(self) -> str:
        return " + ".join(scored.label for scored in self.sets)

    def __repr__(self) -> str:
        return f"<Ranking of {len(self.ranked)} of {len(self.standings)} models on {self.name}>"


def rankings(board: Board) -> list[Ranking]:
    """For each group of sets, its leading ranking and then one for each other set."""
    found = []
    for group in board.groups:
        leading = leading_sets(board, group)
        found += [rank(board, sets) for sets in (leading, *([one] for one in group if [one] != leading))]
    return found


def leading_sets(board: Board, group: list[ScoredSet]) -> list[ScoredSet]:
    """A set made for one model favours those least like it, so a group's panel sets rank it alone."""
    panels = [scored for scored in group if scored.is_panel]
    return panels if panels and not board.combined else group


def rank(board: Board, sets: list[ScoredSet]) -> Ranking:
    photos, by_score = Photos([scored.any_result for scored in sets]), all(scored.graded for scored in sets)
    breaking = _breaking_results(board, sets)
    keys = dict.fromkeys(key for scored in sets for key in scored.results)
    standings = sorted(
        (_standing(board, sets, key, photos, by_score, breaking.get(key)) for key in keys),
        key=lambda one: (
            bool(one.verdict.unranked),
            -round(one.figure.value if one.figure else -1, 12),
            one.label,
        ),
    )
    ranked = [one for one in standings if not one.verdict.unranked]
    ranks = ranks_of([one.figure.value for one in ranked if one.figure])
    pairs = _ties(ranked, photos, lambda rows: rows.scores if by_score else rows.right)
    for place, (number, row) in enumerate(zip(ranks, pairs, strict=True)):
        ties = tuple(np.flatnonzero(row).tolist())
        standings[place] = replace(ranked[place], rank=number, ties=ties, tied_with=[ranks[i] for i in ties])
    count = photos.count if photos.known else None
    return Ranking(sets, count, by_score, _with_trend(standings), next(iter(breaking.values()), None))


def _standing(
    board: Board, sets: list[ScoredSet], key: str, photos: Photos, by_score: bool, search: BoardResult | None
) -> Standing:
    results = [scored.results[key] for scored in sets if key in scored.results]
    verdicts = [scored.verdicts[key] for scored in sets if key in scored.results]
    reasons = [one.unranked for one in sorted(verdicts, key=lambda one: not one.white_box) if one.unranked]
    if len({label for scored in sets for label in scored.any_result.rows.labels.tolist()}) == 1:
        reason = "all of the photos are of one class, so a model that always names it would come first"
        reasons.append(Unranked("one class", reason))
    scores, figure = None, None
    if missing := [scored.label for scored in sets if key not in scored.results]:
        reasons.append(Unranked("lacks a set", f"it has no result on {', '.join(missing)}"))
    else:
        victim_on = [one for one, verdict in zip(results, verdicts, strict=True) if not verdict.white_box]
        scores = photos.mean_scores(results, victim_on) if len(sets) > 1 else results[0].scores
        figure = scores.score if by_score else scores.accuracy
        if figure is None:
            reasons.append(Unranked("no score", "it was not scored at all five severities"))
    verdict = Verdict(
        white_box=any(one.white_box for one in verdicts),
        unranked=next(iter(reasons), None),
        kin=None
        if any(v.white_box for v in verdicts)
        else next(filter(None, (v.kin for v in verdicts)), None),
        not_independent=verdicts[0].not_independent,
    )
    distance = search.scores.breaking_distance if search else None
    return Standing(key, board.labels[key], results, verdict, scores, figure, distance)


def _ties(ranked: Sequence[Standing], photos: Photos, column: Column) -> Flags:
    if len(ranked) < 2:
        return np.zeros((len(ranked),) * 2, bool)
    if photos.known:
        return tied(np.array([photos.shares(one.results, column) for one in ranked]))
    # The sets may share any of their photos, so a model is ahead only if it is on each set alone.
    ahead = np.ones((len(ranked),) * 2, bool)
    for results in zip(*(one.results for one in ranked), strict=True):
        shares = np.array([photos.shares([result], column) for result in results])
        ahead &= ~tied(shares) & np.greater.outer(shares.sum(1), shares.sum(1))
    return ~(ahead | ahead.T | np.eye(len(ranked), dtype=bool))


def _with_trend(standings: list[Standing]) -> list[Standing]:
    """A line through the log-odds of the ranked models, which a user's own do not move if they need not."""

    def points(some: Sequence[Standing]) -> np.ndarray:
        pairs = [
            (one.scores.clean_accuracy.value, one.figure.value) for one in some if one.scores and one.figure
        ]
        return np.asarray(logit(np.clip(pairs, 0.005, 0.995)))

    ranked = [one for one in standings if one.rank]
    committed = [one for one in ranked if not one.local]
    fitted = points(committed if len(committed) >= FEWEST_FOR_A_TREND else ranked)
    if len(fitted) < FEWEST_FOR_A_TREND or np.ptp(fitted[:, 0]) == 0:
        return standings
    line = np.polyfit(fitted[:, 0], fitted[:, 1], 1)
    return [
        replace(one, above_trend=one.figure.value - float(expit(np.polyval(line, points([one])[0, 0]))))
        if one.rank and one.figure
        else one
        for one in standings
    ]


def _breaking_results(board: Board, sets: list[ScoredSet]) -> dict[str, BoardResult]:
    """Distances compare only on the same photos, recipe and budget. The most widely shared wins."""
    photos = frozenset().union(*(scored.every_photo for scored in sets))
    choices: dict[tuple[frozenset[str], object], dict[str, BoardResult]] = {}
    for result in board.breaking:
        own = frozenset(result.rows.photos.tolist())
        is_listed = any(result.key in scored.results for scored in sets)
        if is_listed and own <= photos and result.set.classes == sets[0].info.classes:
            choices.setdefault((own, result.breaking_search), {}).setdefault(result.key, result)
    best = max(choices, key=lambda choice: (len(choices[choice]), len(choice[0])), default=None)
    return choices[best] if best else {}
