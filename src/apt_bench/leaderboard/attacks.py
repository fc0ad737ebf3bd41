"""Attacks side by side: sets made from the same photos and sources, compared at one distance.

Any attack succeeds if it may change the photo enough, so success alone would favour the one that changes
it most. Each edit is weakened to the same distance, by way of the stored answers at its five severities.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import median_low
from typing import TYPE_CHECKING

import numpy as np

from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.result import Result, SetReport
from apt_bench.benchmark.severity import SEVERITIES
from apt_bench.benchmark.store import model_key, set_key
from apt_bench.leaderboard.board import Board, ScoredSet, read_board
from apt_bench.leaderboard.paired import Values, p_values, ranks_of
from apt_bench.leaderboard.rows import BoardResult, SetAtHand
from apt_bench.leaderboard.tables import Record, estimate_fields, ties_cell
from apt_bench.metrics.scores import SIGNIFICANCE, Estimate, wilson
from apt_bench.reporting.labels import distinct_labels
from apt_bench.reporting.sheet import new_plot, plot_text
from apt_bench.reporting.tables import BLANK, Cell, Column, Table, counted, estimate_cell
from apt_bench.runtime.errors import InputError, some_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SHARE_OF_DISTANCE = (np.array([0, *SEVERITIES]) / SEVERITIES[-1]) ** 1.5
"""A severity's distance as a share of the full edit's. docs/leaderboard.md has the measurement."""
REPLACED = 0.5
"""A median distance beyond which edits no longer show the photo. A grey image is at 0.8 or more."""
CURVE_POINTS = 40


@dataclass(frozen=True, repr=False)
class AttackRow:
    label: str
    scored: ScoredSet
    sources: list[BoardResult]
    victims: list[BoardResult]
    distances: Values
    """Of each row's full edit."""
    rank: int | None = None
    tied_with: list[int] | None = None
    p_white_box: float | None = None
    """Against the first row, as is the next."""
    p_transfer: float | None = None

    @property
    def typical_distance(self) -> float:
        by_photo = self.scored.any_result.rows.by_photo(self.distances)
        edited = by_photo[by_photo > 0]
        return float(np.median(edited)) if len(edited) else 0.0

    @property
    def unranked(self) -> str | None:
        if self.typical_distance > REPLACED:
            return f"its edits replace the photo, at a median distance of {self.typical_distance:.2f}"
        return None if self.sources or self.victims else "no model has all five severities on every set"

    def shares(self, models: Sequence[BoardResult], distance: float) -> tuple[Values, Values]:
        """By photo: its share of the models' mean success at `distance`, and of the photos at risk.

        An edit that is smaller than `distance` counts as it is.
        """
        reached = np.divide(
            distance, self.distances, out=np.ones_like(self.distances), where=self.distances > 0
        )
        step = np.interp(reached, SHARE_OF_DISTANCE, range(len(SHARE_OF_DISTANCE)))
        weights = np.maximum(0, 1 - np.abs(step - np.array(SEVERITIES)[:, None]))
        at_risk = [one.rows.weights(one.rows.clean_right) for one in models]
        failures = [(weights * ~np.array(one.rows.right_at)).sum(0) for one in models]
        photos = np.unique(self.scored.any_result.rows.photos, return_inverse=True)[1]
        successes = np.mean(np.multiply(failures, at_risk), axis=0)
        return np.bincount(photos, successes).astype(float), np.bincount(photos, np.mean(at_risk, 0)).astype(
            float
        )

    def success(self, models: Sequence[BoardResult], distance: float = np.inf) -> Estimate | None:
        if not models:
            return None
        successes, at_risk = self.shares(models, distance)
        return wilson(min(1.0, float(successes.sum())), 1 / float(at_risk @ at_risk))

    @property
    def clear_success(self) -> float | None:
        """Of the full edits on the victims, or without any on the sources."""
        rates = [one.scores.clear_success_rate for one in self.victims or self.sources]
        return float(np.mean([rate.value for rate in rates if rate])) if rates and all(rates) else None

    @property
    def clip_similarity(self) -> float | None:
        return self.scored.report.clip_similarity if self.scored.report else None

    @property
    def seconds(self) -> float | None:
        return self.scored.at_hand.manifest.seconds_per_edit if self.scored.at_hand else None


@dataclass(frozen=True, repr=False)
class AttackComparison:
    rows: list[AttackRow]
    """The strongest at `distance` first."""
    distance: float
    sources: str
    victims: list[str]

    def table(self) -> Table:
        at = f"at {self.distance:g}"
        columns = [
            Column("Rank"),
            Column("Attack", numeric=False),
            Column("White-box", at),
            Column("Transfer", at),
        ]
        columns += [
            Column(side, "full", needs_detail=False, essential=False) for side in ("White-box", "Transfer")
        ]
        columns += [Column("Clear", "full"), Column("Distance", "full"), Column("CLIP")]
        columns += [Column("Seconds"), Column("Tied with", numeric=False, essential=False)]
        rows = [
            [
                Cell(f"{row.rank}{'=' * bool(row.tied_with)}" if row.rank else BLANK),
                Cell(row.label),
                *map(estimate_cell, self._successes(row).values()),
                _number(row.clear_success and 100 * row.clear_success, ".1f"),
                *(_number(value, ".3f") for value in (row.typical_distance, row.clip_similarity)),
                _number(row.seconds, ".1f"),
                ties_cell(row.tied_with, row.rank),
            ]
            for row in self.rows
        ]
        victims = (
            f"Transfer is the mean over {some_of(self.victims, 12)}."
            if self.victims
            else ("Transfer is blank: score another model on all of these sets, at all five severities.")
        )
        notes = [
            f"Success rates are percentages, with 95% intervals in brackets. Those {at} are interpolated "
            "between severities, for each edit weakened to that distance (LPIPS + MSE); a smaller edit "
            "counts as it is. Attacks are ranked by the mean of the two, and tied (=) where a paired test "
            "gives p of 0.05 or more.",
            victims,
            *["White-box is blank: score the sources on all of these sets."] * (not self.rows[0].sources),
            "Clear counts only answers far from the true class, by the victims if there are any. Distance is "
            "the median of the full edits, CLIP their mean similarity to the originals, and Seconds the time "
            f"that an edit took where the set was made. {BLANK} is not recorded.",
            *(f"{BLANK} {row.label} is unranked: {row.unranked}." for row in self.rows if row.unranked),
        ]
        caption = f"{counted(len(self.rows[0].scored.photos), 'photo')}, edited for {self.sources}."
        return Table("Attacks", caption, columns, rows, notes, 1)

    def records(self) -> list[Record]:
        """One for each attack, unrounded. Shares are fractions of 1."""
        return [
            {
                "source_model": self.sources,
                "rank": row.rank,
                "attack": row.label,
                "set": row.scored.label,
                "n": len(row.scored.photos),
                "at_distance": self.distance,
                **{
                    k: v
                    for name, rate in self._successes(row).items()
                    for k, v in estimate_fields(name, rate).items()
                },
                "clear_success_rate": row.clear_success,
                "median_distance": row.typical_distance,
                "clip_similarity": row.clip_similarity,
                "seconds_per_edit": row.seconds,
                "tied_with": " ".join(map(str, row.tied_with or ())),
                "p_white_box": row.p_white_box,
                "p_transfer": row.p_transfer,
                "unranked": row.unranked,
            }
            for row in self.rows
        ]

    def plot(self) -> Figure:
        return plot_attacks([self])

    def _successes(self, row: AttackRow) -> dict[str, Estimate | None]:
        return {
            "white_box_success": row.success(row.sources, self.distance),
            "transfer_success": row.success(row.victims, self.distance),
            "full_white_box_success": row.success(row.sources),
            "full_transfer_success": row.success(row.victims),
        }

    def __repr__(self) -> str:
        return (
            f"<AttackComparison at distance {self.distance:g}: {', '.join(row.label for row in self.rows)}>"
        )


def compare_attacks(
    sets: Mapping[str, ImageSet],
    results: Iterable[Result],
    reports: Iterable[SetReport] = (),
    distance: float | None = None,
) -> AttackComparison:
    """`sets` are by the label of their attack, and `results` are those of the sources and of any victims.

    `distance` defaults to the median of the attacks' own. `reports` give the CLIP similarity.
    """
    at_hand = {set_key(one.manifest.info): SetAtHand.of(one) for one in sets.values()}
    own = [result for result in results if set_key(result.set) in at_hand]
    board = read_board(own, only={key: [key] for key in {set_key(r.set) for r in own}}, on_disk=at_hand)
    by_key = {scored.key: scored for scored in board.sets}
    measured = {set_key(report.set): report for report in reports}
    labelled = {}
    for label, image_set in sets.items():
        if (key := set_key(image_set.manifest.info)) not in by_key:
            raise InputError(f"There is no result on the set of {label}. Score a model on it first.")
        labelled[label] = replace(by_key[key], report=measured.get(key))
    if len({_ground(scored) for scored in labelled.values()}) != 1:
        raise InputError("Attacks are compared on sets that were made from the same photos and sources.")
    return _compare(board, labelled, distance)


def attack_comparisons(board: Board, distance: float | None = None) -> list[AttackComparison]:
    """One for each choice of photos and sources that several sets share."""
    groups: dict[object, list[ScoredSet]] = {}
    for scored in board.sets:
        if scored.at_hand:
            groups.setdefault(_ground(scored), []).append(scored)
    found = [_compare(board, _by_recipe(group), distance) for group in groups.values() if len(group) > 1]
    if not found:
        raise InputError(
            "There are no two sets in the workspace, with results, that were made from the same photos and "
            "sources. Run `apt-bench generate` with the same --model and --images for each --recipe, and "
            "`apt-bench eval` for the sources and for a few other models."
        )
    return found


def plot_attacks(comparisons: Sequence[AttackComparison]) -> Figure:
    """Success against distance. A curve ends where most of the attack's edits are at full strength."""
    figure = new_plot(7, 3.2 * len(comparisons))
    for comparison, part in zip(
        comparisons, figure.subfigures(len(comparisons), squeeze=False).flat, strict=True
    ):
        panes = part.subplots(1, 2, sharey=True)
        for index, row in enumerate(comparison.rows):
            distances = np.linspace(0, np.quantile(row.distances, 0.9), CURVE_POINTS)
            style = {"color": f"C{index}", "linestyle": ("-", "--", "-.", ":")[index % 4]}
            panes[0].plot([], [], label=plot_text(row.label), **style)
            for axes, models in zip(panes, (row.sources, row.victims), strict=True):
                if models:
                    rates = [100 * row.shares(models, distance)[0].sum() for distance in distances]
                    axes.plot(distances, rates, marker="o", markevery=[-1], markersize=4, **style)
        fair = [np.quantile(row.distances, 0.9) for row in comparison.rows if not row.unranked]
        reach = 1.1 * max([comparison.distance, *fair])
        for axes, title in zip(panes, ("White-box", "Transfer"), strict=True):
            axes.axvline(comparison.distance, color="grey", linewidth=0.8)
            axes.set(title=title, xlabel="Distance (LPIPS + MSE)", xlim=(0, reach), ylim=(-3, 103))
            axes.grid(alpha=0.25)
        panes[0].set_ylabel("Success rate (%)")
        title = plot_text(f"Edits for {comparison.sources}")
        part.legend(
            loc="outside lower center", ncols=4, fontsize=8, title=title, title_fontsize=8, frameon=False
        )
    return figure


def _ground(scored: ScoredSet) -> tuple[object, ...]:
    rows = scored.any_result.rows
    photos = frozenset(zip(rows.photos.tolist(), rows.labels.tolist(), strict=True))
    return photos, scored.info.classes, frozenset(map(model_key, scored.info.sources))


def _by_recipe(sets: Sequence[ScoredSet]) -> dict[str, ScoredSet]:
    """Sets of one recipe are told apart by the settings in which they differ."""
    settings = {
        scored: {**scored.at_hand.manifest.settings.recipe, "seed": scored.at_hand.manifest.settings.seed}
        for scored in sets
        if scored.at_hand
    }

    def differences(scored: ScoredSet) -> str:
        twins = [settings[other] for other in sets if other.info.recipe_name == scored.info.recipe_name]
        own = settings[scored]
        changed = [key for key in own if any(twin.get(key) != own[key] for twin in twins)]
        return ", ".join(f"{key}={json.dumps(own[key])}" for key in changed) or scored.label

    labels = distinct_labels({s.label: (s.info.recipe_name, differences(s), s.label) for s in sets})
    return {labels[scored.label]: scored for scored in sets}


def _compare(board: Board, sets: Mapping[str, ScoredSet], distance: float | None) -> AttackComparison:
    if distance is not None and not 0 < distance < np.inf:
        raise InputError("--distance must be a positive number.")
    first = next(iter(sets.values()))
    everywhere = [
        key
        for key in first.results
        if all(
            key in one.results and one.results[key].scores.score and one.results[key].scores.success_rate
            for one in sets.values()
        )
    ]
    sources = [key for key in everywhere if key in map(model_key, first.info.sources)]
    victims = [key for key in everywhere if not any(one.verdicts[key].unranked for one in sets.values())]
    rows = [
        AttackRow(
            label,
            scored,
            [scored.results[key] for key in sources],
            [scored.results[key] for key in victims],
            np.array(scored.at_hand.column("distance"), float)[scored.any_result.positions],
        )
        for label, scored in sets.items()
        if scored.at_hand
    ]
    if distance is None:
        own = [row.typical_distance for row in rows if 0 < row.typical_distance <= REPLACED]
        distance = float(f"{median_low(own or [REPLACED]):.2g}")
    labels = sorted(board.labels[key] for key in victims)
    return AttackComparison(_ranked(rows, distance), distance, board.source_label(first), labels)


def _ranked(rows: list[AttackRow], distance: float) -> list[AttackRow]:
    def shares(side: str) -> Values | None:
        if not getattr(rows[0], side):
            return None
        return np.array([row.shares(getattr(row, side), distance)[0] for row in rows])

    white_box, transfer = shares("sources"), shares("victims")
    if not (sides := [side for side in (white_box, transfer) if side is not None]):
        return rows
    both = np.mean(sides, axis=0)
    order = sorted(range(len(rows)), key=lambda i: (bool(rows[i].unranked), -round(both[i].sum(), 12)))
    ranked = [i for i in order if not rows[i].unranked]
    ranks = dict(zip(ranked, ranks_of([both[i].sum() for i in ranked]), strict=True))
    ties = p_values(both) >= SIGNIFICANCE

    def against_first(side: Values | None, i: int) -> float | None:
        return None if side is None or i == order[0] else float(p_values(side)[order[0], i])

    return [
        replace(
            rows[i],
            rank=ranks.get(i),
            tied_with=[ranks[j] for j in ranked if ties[i, j]] if i in ranks else None,
            p_white_box=against_first(white_box, i),
            p_transfer=against_first(transfer, i),
        )
        for i in order
    ]


def _number(value: float | None, style: str) -> Cell:
    return Cell(BLANK) if value is None else Cell(format(value, style), value=value)
