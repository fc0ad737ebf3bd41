"""The ranking, the transfer matrix and the table of sets: as people read them, and as unrounded records."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby

import numpy as np

from apt_bench.benchmark.set_figures import CURVES, FIGURES, Figure
from apt_bench.benchmark.severity import SEVERITIES
from apt_bench.leaderboard.board import Board, ScoredSet
from apt_bench.leaderboard.ranking import Ranking, Standing
from apt_bench.metrics.scores import Estimate
from apt_bench.reporting.tables import BLANK, Cell, Column, Table, counted, estimate_cell, percent
from apt_bench.runtime.errors import some_of

Record = dict[str, object]

DEMONSTRATION_SIZE = 20
MOST_TIE_RANGES = 2

MEANINGS = {
    "Score": "the mean accuracy over five severities, from a fifth of each edit to all of it",
    "Accuracy": "the share of the full edits that a model gets right",
    "Clean": "its accuracy on the originals",
    "Vs. trend": "the points by which it beats what its clean accuracy predicts, from the ranked models",
    "Success": "the share of the photos that it gets right when clean and wrong when edited",
    "Transfer": "the mean success rate on the sets that were made for other models",
    "Clear": "the success rate that counts only answers far from the true class",
    "Conf. drop": "the fall in the mean probability of the true class",
}
UNITS_NOTE = "Figures are percentages, with 95% intervals in brackets."
NO_CLEAR_NOTE = (
    "Every wrong answer counts here, even a near miss such as one breed of dog for another. Plain mistakes "
    "are counted apart only on sets of more than 20 classes, scored with apt-bench 0.3 or later."
)
NETWORK_MISSING = "not measured yet, because the network that computes it could not be downloaded"
TIES_NOTE = (
    "= Tied: a paired test on the same photos cannot separate the model from those at the ranks listed "
    "(p of 0.05 or more)."
)
WHITE_BOX_NOTE = "* The set was made for this model (white-box), so it is unranked there and overall."
BF16_NOTE = "‡ Scored in bf16, whose rounding can change a few predictions. There is no fp32 result."
LOCAL_NOTE = "§ From your workspace. Results without this mark on the same set are the committed ones."
UNKNOWN_PHOTOS_NOTE = (
    "These results do not identify their photos by content, and the sets are not at hand. A photo that is "
    "twice in one set counts twice. Over several sets, intervals and ties allow for any overlap."
)
SETS_NOTE = (
    "JPEG is at quality 30 and the blur has a sigma of 1 px. The worst local change is the highest LPIPS of "
    "any window an eighth as wide as the image. FID compares only at equal n. CLIP's accuracy is a lower "
    "bound on class retention, since edits can fool CLIP too."
)


def ranking_table(board: Board, ranking: Ranking) -> Table:
    standings, figures = ranking.standings, ranking_columns(ranking)
    columns = [Column("Rank"), Column("Model", numeric=False), *figures]
    columns.append(Column("Tied with", numeric=False, essential=False))
    rows = [
        [
            _rank_cell(one),
            Cell(_marked(one, one.verdict.white_box)),
            *cells,
            ties_cell(one.tied_with, one.rank),
        ]
        for one, *cells in zip(standings, *figures.values(), strict=True)
    ]
    meanings = " ".join(f"{title} is {meaning}." for title, meaning in column_meanings(ranking).items())
    notes = [f"{UNITS_NOTE} {meanings}", *[TIES_NOTE] * any(one.ties for one in standings)]
    notes += [*_mark_notes(standings), *_unranked_notes(ranking), *ranking_cautions(ranking)]
    title = "Overall" if ranking.overall else f"Set {ranking.name}"
    return Table(title, ranking_caption(board, ranking), columns, rows, notes, 1)


def ranking_columns(ranking: Ranking) -> dict[Column, list[Cell]]:
    """The ranking's own figure comes first. A column that no model has a value for is left out."""

    def cells(field: str) -> list[Cell]:
        return [estimate_cell(getattr(one.scores, field, None)) for one in ranking.standings]

    def minor(title: str, essential: bool = True) -> Column:
        return Column(title, needs_detail=False, essential=essential)

    trend = [one.above_trend for one in ranking.standings]
    graded = ranking.by_score
    columns = {Column("Score"): cells("score")} if graded else {}
    columns |= {
        Column("Accuracy", needs_detail=not graded, essential=not graded): cells("accuracy"),
        minor("Clean"): cells("clean_accuracy"),
        minor("Vs. trend", False): [
            Cell(BLANK) if value is None else Cell(f"{100 * value:+z.1f}", value=value) for value in trend
        ],
        minor("Transfer" if ranking.overall else "Success"): cells("success_rate"),
        minor("Clear"): cells("clear_success_rate"),
        minor("Conf. drop", False): cells("confidence_drop"),
        minor("Breaking"): [distance_cell(one.breaking_distance) for one in ranking.standings],
    }
    optional = ("Vs. trend", "Clear", "Breaking")
    return {
        column: own
        for column, own in columns.items()
        if column.title not in optional or any(cell.value is not None for cell in own)
    }


def column_meanings(ranking: Ranking) -> dict[str, str]:
    meanings = dict(MEANINGS)
    if ranking.breaking and ranking.breaking.breaking_search:
        recipe, budget = ranking.breaking.breaking_search
        meanings["Breaking"] = (
            "the median distance (LPIPS + MSE, not a percentage) at which an edit made for the model itself "
            f"fools it, on {counted(len(set(ranking.breaking.rows.photos)), 'photo')} with the recipe "
            f"{recipe}, up to {budget:g}"
        )
    return {column.title: meanings[column.title] for column in ranking_columns(ranking)}


def ranking_caption(board: Board, ranking: Ranking) -> str:
    if ranking.overall:
        names = ", ".join(scored.label for scored in ranking.sets)
        count = f"; {counted(ranking.photos, 'distinct photo')}" if ranking.photos else ""
        return f"The mean over {names}{count}."
    (scored,) = ranking.sets
    rows = scored.any_result.scores.n
    size = counted(ranking.photos, "photo") if ranking.photos else counted(rows, "row")
    size += f" in {rows:,} rows" if ranking.photos not in (None, rows) else ""
    return f"{size}, edited for {board.source_label(scored)} by the recipe {scored.info.recipe_name}."


def ranking_cautions(ranking: Ranking) -> list[str]:
    """What limits the ranking as a whole."""
    notes = [
        f"{scored.label} leaves out {counted(count, 'edit')} flagged as not keeping the photo's class."
        for scored in ranking.sets
        if (count := scored.info.n - scored.any_result.scores.n)
    ]
    if not any(one.scores and one.scores.clear_success_rate for one in ranking.standings):
        notes.append(NO_CLEAR_NOTE)
    lacking = [one.label for one in ranking.standings if not all(r.scores.score for r in one.results)]
    if not ranking.by_score and len(lacking) < len(ranking.standings):
        notes.append(f"Ranked by accuracy, since only the full edit was scored for {some_of(lacking)}.")
    if ranking.photos is None:
        notes.append(UNKNOWN_PHOTOS_NOTE)
    return notes + _demonstration_notes(ranking.sets)


def transfer_table(board: Board, ranking: Ranking) -> Table:
    """Victims in the order of `ranking`, against its sets."""
    columns = [Column(board.source_label(scored), scored.label) for scored in ranking.sets]
    rows = [
        [Cell(_marked(one, white_box=False)), *(_transfer_cell(scored, one.key) for scored in ranking.sets)]
        for one in ranking.standings
    ]
    caption = (
        "Success rate on each victim (rows) of the edits made for each source model (columns). In brackets: "
        "the victim's accuracy / mean probability of the true class, on the edits. All are percentages."
    )
    notes = _mark_notes(ranking.standings) + _demonstration_notes(ranking.sets)
    if any("clear" in cell.detail for row in rows for cell in row[1:]):
        notes.append(f"Clear is {MEANINGS['Clear']}.")
    if any(cell.text.startswith(BLANK) for row in rows for cell in row[1:]):
        notes.append(f"{BLANK} Not scored on that set, or right on none of its originals.")
    return Table("Transfer", caption, [Column("Victim", numeric=False), *columns], rows, notes)


def sets_table(board: Board, public: bool = False) -> Table:
    """A `public` table is for other people, who have no use for the errors that left a figure blank."""
    sets = board.sets
    flagged = [len(scored.info.flagged) for scored in sets]
    rows = [
        [Cell("Made for"), *(Cell(board.source_label(scored)) for scored in sets)],
        [Cell("Recipe"), *(Cell(scored.info.recipe_name) for scored in sets)],
        [Cell("Digest"), *(Cell(scored.info.digest[:8]) for scored in sets)],
        [Cell("Photos"), *(Cell(f"{len(scored.every_photo):,}") for scored in sets)],
        *[[Cell("Flagged edits"), *(Cell(f"{count:,}") for count in flagged)]] * any(flagged),
        *(
            [Cell(figure.board_title), *(_set_cell(scored, figure) for scored in sets)]
            for figure in _figures(sets)
        ),
        *_curve_rows(sets),
    ]
    columns = [Column("Set", numeric=False), *(Column(scored.label) for scored in sets)]
    caption = "How strong each set's edits are, and how well they keep the photo."
    return Table(
        "Sets", caption, columns, rows, [SETS_NOTE, *_blank_notes(sets, public), *_network_notes(sets)]
    )


def ranking_records(board: Board, rankings: Sequence[Ranking]) -> list[Record]:
    """One for each model in each ranking."""
    return [dict(_fields(board, ranking, one)) for ranking in rankings for one in ranking.standings]


def transfer_records(board: Board) -> list[Record]:
    """Success rates, with a record for each victim and a field for each set."""
    keys = sorted({key for scored in board.sets for key in scored.results}, key=board.labels.__getitem__)

    def success(scored: ScoredSet, key: str) -> float:
        rate = scored.results[key].scores.success_rate if key in scored.results else None
        return rate.value if rate else np.nan

    return [
        {"victim": board.labels[key]}
        | {f"{board.source_label(scored)} ({scored.label})": success(scored, key) for scored in board.sets}
        for key in keys
    ]


def sets_records(board: Board, public: bool = False) -> list[Record]:
    return [
        {
            "set": scored.label,
            "source_model": board.source_label(scored),
            "recipe": scored.info.recipe_name,
            "digest": scored.info.digest,
            "n": scored.info.n,
            **{figure.field: getattr(scored.report, figure.field, None) for figure in FIGURES},
            "blank": "; ".join(
                f"{', '.join(figure.field for figure in figures)}: {reason}"
                for reason, figures in _blank_reasons(scored, FIGURES, public).items()
            ),
        }
        for scored in board.sets
    ]


def estimate_fields(name: str, estimate: Estimate | None) -> Record:
    values = asdict(estimate) if estimate else {}
    return {name + suffix: values.get(suffix[1:] or "value") for suffix in ("", "_low", "_high")}


def distance_cell(estimate: Estimate | None) -> Cell:
    if estimate is None:
        return Cell(BLANK)
    return Cell(f"{estimate.value:.5f}", f"{estimate.low:.5f}–{estimate.high:.5f}", estimate.value)


def ties_cell(ranks: list[int] | None, own_rank: int | None) -> Cell:
    ranks = ranks or []
    ranges = tie_ranges(ranks, own_rank)
    text = ", ".join(ranges) if len(ranges) <= MOST_TIE_RANGES else f"{len(ranks)} of {ranks[0]}–{ranks[-1]}"
    return Cell(text, value=len(ranks))


def tie_ranges(ranks: list[int], own_rank: int | None = None) -> list[str]:
    """Such as `2–4` and `7`. Models that share a rank fill the places after it, which no model is given."""
    spans: list[list[int]] = []
    reach = -1
    for rank, sharing in groupby(ranks):
        if rank <= reach:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
        reach = rank + len(list(sharing)) + (rank == own_rank)
    return [str(first) if first == last else f"{first}–{last}" for first, last in spans]


def _rank_cell(standing: Standing) -> Cell:
    rank = standing.rank
    return Cell(BLANK if rank is None else f"{rank}{'=' * bool(standing.ties)}", value=rank)


def _transfer_cell(scored: ScoredSet, key: str) -> Cell:
    if (result := scored.results.get(key)) is None:
        return Cell(BLANK)
    scores, success = result.scores, estimate_cell(result.scores.success_rate)
    detail = f"{percent(scores.accuracy.value)} / {percent(result.rows.mean(result.confidences))}"
    detail += f"; clear {percent(scores.clear_success_rate.value)}" if scores.clear_success_rate else ""
    return Cell(success.text + "*" * scored.verdicts[key].white_box, detail, success.value)


def _marked(standing: Standing, white_box: bool) -> str:
    marks = {
        "*": white_box,
        "~": standing.verdict.kin,
        "†": standing.not_independent,
        "‡": standing.bf16,
        "§": standing.local,
    }
    return standing.label + "".join(mark for mark, applies in marks.items() if applies)


def _mark_notes(standings: list[Standing]) -> list[str]:
    notes = [WHITE_BOX_NOTE for one in standings if one.verdict.white_box]
    notes += [f"~ {s.label} is kin of a source: {s.verdict.kin}." for s in standings if s.verdict.kin]
    notes += [f"† {s.label} is not independent: {s.not_independent}." for s in standings if s.not_independent]
    notes += [BF16_NOTE for one in standings if one.bf16]
    notes += [LOCAL_NOTE for one in standings if one.local]
    return list(dict.fromkeys(notes))


def _unranked_notes(ranking: Ranking) -> list[str]:
    reasons = [(one.label, one.verdict.unranked) for one in ranking.standings if one.verdict.unranked]
    return [
        f"{BLANK} {label} is unranked: {why.reason}."
        for label, why in reasons
        if why.tag not in ("source", "lacks a set")
    ] + [
        f"{BLANK} Unranked for want of a result on {scored.label}: {counted(missing, 'model')}."
        for scored in ranking.sets
        if (missing := len(ranking.standings) - len(scored.results))
    ]


def _demonstration_notes(sets: list[ScoredSet]) -> list[str]:
    return [
        f"{scored.label} has only {counted(len(scored.photos), 'photo')}: it is a demonstration, and too "
        "small to rank models by."
        for scored in sets
        if len(scored.photos) <= DEMONSTRATION_SIZE
    ]


def _fields(board: Board, ranking: Ranking, standing: Standing) -> Iterator[tuple[str, object]]:
    scores, verdict = standing.scores, standing.verdict
    yield "scope", "overall" if ranking.overall else "set"
    yield "set", ranking.name
    yield "source_model", None if ranking.overall else board.source_label(ranking.sets[0])
    yield "rank", standing.rank
    yield "model", standing.label
    yield "n", ranking.photos
    for name in ("clean_accuracy", "accuracy", "confidence_drop", "success_rate"):
        yield from estimate_fields(name, getattr(scores, name, None)).items()
    yield "tied_with", " ".join(map(str, standing.tied_with or ()))
    yield "white_box", verdict.white_box
    yield "precision", "bf16" if standing.bf16 else "fp32"
    yield "not_independent", standing.not_independent
    yield "beside_committed", standing.local
    yield "weights", standing.results[0].model.weights
    yield "set_digest", " ".join(scored.info.digest for scored in ranking.sets)
    yield "ranked_by", "score" if ranking.by_score else "accuracy"
    for name in ("score", "clear_success_rate"):
        yield from estimate_fields(name, getattr(scores, name, None)).items()
    yield from estimate_fields("breaking_distance", standing.breaking_distance).items()
    curve = getattr(scores, "severities", None) or [None] * len(SEVERITIES)
    yield from ((f"severity_{k}", at and at.value) for k, at in zip(SEVERITIES, curve, strict=True))
    yield "above_trend", standing.above_trend
    yield "kin", verdict.kin
    yield "unranked", verdict.unranked and verdict.unranked.reason


def _figures(sets: list[ScoredSet]) -> list[Figure]:
    """Without those that every report predates."""
    reports = [scored.report for scored in sets if scored.report]
    tried = {field for one in reports for field, value in one if value is not None or field in one.blank}
    return [figure for figure in FIGURES if figure.field in tried or not reports]


def _curve_rows(sets: list[ScoredSet]) -> Iterator[list[Cell]]:
    titles = {figure.field: figure.board_title.replace(", edits", "") for figure in FIGURES}
    for field, style in CURVES.items():
        curves = [getattr(scored.report, field, None) or () for scored in sets]
        texts = [", ".join(format(value, style).removesuffix("%") for value in curve) for curve in curves]
        if any(curves):
            title = f"{titles[field.removesuffix('_by_severity')]}, severities 1 to 5"
            yield [Cell(title), *(Cell(text or BLANK) for text in texts)]


def _set_cell(scored: ScoredSet, figure: Figure) -> Cell:
    if (value := getattr(scored.report, figure.field, None)) is None:
        return Cell(BLANK)
    text = format(value, figure.style).removesuffix("%")  # the title has the sign
    return Cell(text, f"n = {scored.info.n:,}" if figure.field == "fid" else "")


def _blank_reasons(scored: ScoredSet, figures: Sequence[Figure], public: bool) -> dict[str, list[Figure]]:
    """The figures that a set lacks, by reason."""
    if scored.report is None:
        return {"the set has not been measured; apt-bench eval does that": list(figures)}
    reasons: dict[str, list[Figure]] = {}
    for figure in (figure for figure in figures if getattr(scored.report, figure.field) is None):
        reason = scored.report.blank.get(figure.field, "not measured").rstrip(".")
        if public and not re.search("needs at least|holds no edit", reason):
            unreachable = re.search("download|connect", reason, re.IGNORECASE)
            reason = NETWORK_MISSING if unreachable else "not measured"
        reasons.setdefault(reason, []).append(figure)
    return reasons


def _blank_notes(sets: list[ScoredSet], public: bool) -> list[str]:
    def stem(figure: Figure) -> str:
        return figure.board_title.split(",")[0]

    shown, labels = _figures(sets), dict[tuple[str, str], list[str]]()
    for scored in sets:
        for reason, blank in _blank_reasons(scored, shown, public).items():
            others = {stem(figure) for figure in shown if figure not in blank}
            titles = dict.fromkeys(one.board_title if stem(one) in others else stem(one) for one in blank)
            labels.setdefault(("; ".join(titles) if others else "Every figure", reason), []).append(
                scored.label
            )
    return [f"{BLANK} {what} of {', '.join(names)}: {reason}." for (what, reason), names in labels.items()]


def _network_notes(sets: list[ScoredSet]) -> list[str]:
    labels: dict[tuple[str, str], list[str]] = {}
    for scored in sets:
        for use in scored.report.networks.items() if scored.report else ():
            labels.setdefault(use, []).append(scored.label)
    return [
        f"{metric.upper().replace('_TIMM', ' (timm)')} of {', '.join(names)} was measured with {network}."
        for (metric, network), names in labels.items()
    ]
