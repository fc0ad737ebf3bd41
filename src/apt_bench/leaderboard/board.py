"""Stored results, gathered by set and model."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from apt_bench.benchmark.manifest import SetInfo
from apt_bench.benchmark.result import Result, SetReport
from apt_bench.benchmark.sharing.releases import release_order
from apt_bench.benchmark.store import COMMITTED, ResultStore, model_key, set_key
from apt_bench.benchmark.workspace import SAMPLE
from apt_bench.leaderboard.independence import INDEPENDENCE_FILE, Relatives, Rules, Verdict
from apt_bench.leaderboard.rows import BoardResult, SetAtHand, released_sets
from apt_bench.models.identity import ModelIdentity
from apt_bench.reporting.labels import model_labels, set_labels
from apt_bench.runtime.errors import InputError, did_you_mean
from apt_bench.runtime.files import text_digest

SHORTEST_DIGEST = 6
CONFIDENCE_ROUNDING = 1e-3


@dataclass(frozen=True, eq=False, repr=False)
class ScoredSet:
    key: str
    info: SetInfo
    label: str
    ids: list[str]
    every_photo: frozenset[str]
    """With those of flagged rows. By content where that is known, else by id."""
    report: SetReport | None
    results: dict[str, BoardResult]
    """By `model_key`, as are the verdicts."""
    verdicts: dict[str, Verdict]
    at_hand: SetAtHand | None
    committed: bool
    graded: bool
    """Whether its models are ranked by score. Where it has committed results, they alone decide."""

    @property
    def any_result(self) -> BoardResult:
        """For what all of them share: the rows' photos, labels and positions."""
        return next(iter(self.results.values()))

    @property
    def photos(self) -> frozenset[str]:
        return frozenset(self.any_result.rows.photos.tolist())

    @property
    def is_panel(self) -> bool:
        return len(self.info.sources) > 1

    @property
    def release(self) -> str | None:
        return self.at_hand.release if self.at_hand else None

    @property
    def is_for_one_model(self) -> bool:
        """Every result must say so, since `eval --attack` may arrive at the rows of a set of the user's."""
        by_attack = all(result.set.made_by_attack for result in self.results.values())
        return not self.release and (by_attack or self.info.minimal)


@dataclass(frozen=True, repr=False)
class Board:
    groups: list[list[ScoredSet]]
    """The sets that may be ranked together."""
    labels: dict[str, str]
    """Of the models that were scored and of those that the sets were made for, by `model_key`."""
    breaking: list[BoardResult]
    """The results that have breaking distances. Each is on the model's own set, which may not be shown."""
    combined: bool
    """Whether the user gave several names, and so asks for the mean over their sets."""

    @property
    def sets(self) -> list[ScoredSet]:
        return [scored for group in self.groups for scored in group]

    def source_label(self, scored: ScoredSet) -> str:
        return " + ".join(self.labels[model_key(source)] for source in scored.info.sources)

    def __repr__(self) -> str:
        models = {key for scored in self.sets for key in scored.results}
        return f"<Board of {len(models)} models on {', '.join(s.label for s in self.sets) or 'no set'}>"


def read_board(
    own: ResultStore | Sequence[Result],
    committed: ResultStore | None = None,
    only: Mapping[str, Collection[str]] | None = None,
    on_disk: Mapping[str, SetAtHand] | None = None,
) -> Board:
    """The results in `own`, with those in `committed` for the same sets and for those that are chosen.

    `only` has the keys of the sets that each chosen name stands for. A name also chooses the sets with that
    name or label, or whose digest it starts.
    """
    at_hand = dict(on_disk or {})
    for key, released in released_sets().items():
        at_hand[key] = replace(released, image_set=at_hand[key].image_set if key in at_hand else None)

    survey = _Survey()
    own_keys, committed_keys = (
        {survey.add(*pair) for pair in _loaded(store, Result.load_unedited)} for store in (own, committed)
    )
    shown = own_keys | (committed_keys & {key for keys in (only or {}).values() for key in keys})
    for key in shown & at_hand.keys():
        survey.add_set(at_hand[key])
    found = _told_apart(
        [
            (key, BoardResult.of(survey.completed(result), local=store is own and key in committed_keys))
            for store in (own, committed)
            for result, _ in _loaded(store)
            if (key := set_key(result.set)) in shown or result.breaking
        ]
    )

    by_set: dict[str, dict[str, BoardResult]] = {}
    for key, result in found:
        by_model = by_set.setdefault(key, {})
        held = by_model.setdefault(result.key, result)
        if _worth(result) > _worth(held):
            by_model[result.key] = result

    rules = Rules.load(_rules_file(own))
    relatives = Relatives(by_set.values(), rules)
    stores = [store for store in (committed, own) if isinstance(store, ResultStore)]
    reports = _fullest_reports(report for store in stores for report in store.reports())
    infos = {key: next(iter(by_set[key].values())).set for key in by_set if key in shown}
    labels = set_labels(infos.values())
    sets = [
        ScoredSet(
            key=key,
            info=info,
            label=labels[set_key(info)],
            ids=survey.rows[info.digest][0],
            every_photo=frozenset(survey.hashes.get(info.digest) or survey.rows[info.digest][0]),
            report=reports.get(key),
            results=by_set[key],
            verdicts={m: relatives.verdict(one, at_hand.get(key)) for m, one in by_set[key].items()},
            at_hand=at_hand.get(key),
            committed=key in committed_keys,
            graded=_graded([one for at, one in found if at == key and not one.local], by_set[key].values()),
        )
        for key, info in infos.items()
    ]
    sets = sorted(
        _chosen(sets, only) if only else _without_searches(sets),
        key=lambda scored: (not scored.is_panel, scored.label),
    )
    models = [result.model for scored in sets for result in scored.results.values()]
    return Board(
        groups=_groups(sets, chosen=bool(only)),
        labels=model_labels([*models, *(source for scored in sets for source in scored.info.sources)]),
        breaking=[one for by_model in by_set.values() for one in by_model.values() if one.breaking_search],
        combined=len(only or ()) > 1,
    )


class _Survey:
    """What results say of their sets, by digest. One may know the photos or flags where another does not."""

    def __init__(self) -> None:
        self.rows: dict[str, tuple[list[str], list[int]]] = {}
        self.hashes: dict[str, list[str]] = {}
        self.flagged: defaultdict[str, set[str]] = defaultdict(set)

    def add(self, result: Result, origin: object) -> str:
        """Returns the key of the result's set."""
        digest, rows, hashes = result.set.digest, (result.ids, result.labels), result.photo_hashes
        if self.rows.setdefault(digest, rows) != rows or (
            hashes and self.hashes.setdefault(digest, hashes) != hashes
        ):
            raise InputError(
                f"{origin} lists other photos or labels than another result for the set {result.set.name}, "
                "so one of them was altered. Delete it and run `apt-bench eval` again."
            )
        self.flagged[digest].update(result.set.flagged)
        return set_key(result.set)

    def add_set(self, at_hand: SetAtHand) -> None:
        digest = at_hand.manifest.digest
        self.flagged[digest].update(at_hand.manifest.flagged)
        if digest not in self.hashes and at_hand.photo_hashes:
            self.hashes[digest] = at_hand.photo_hashes

    def completed(self, result: Result) -> Result:
        digest = result.set.digest
        info = result.set.model_copy(update={"flagged": tuple(sorted(self.flagged[digest]))})
        return result.model_copy(update={"set": info, "photo_hashes": self.hashes.get(digest)})


def _loaded(
    store: ResultStore | Sequence[Result] | None, load: Callable[[Path], Result] = Result.load
) -> Iterator[tuple[Result, object]]:
    """One at a time, each with where it is from."""
    if isinstance(store, ResultStore):
        return ((load(path), path) for path in store.result_paths())
    return ((result, result) for result in store or ())


def _told_apart(found: list[tuple[str, BoardResult]]) -> list[tuple[str, BoardResult]]:
    """No digest covers all of a user's code. Where one key gave two sets of answers, the names join it."""
    first: dict[tuple[str, str, str], BoardResult] = {}
    ambiguous = set()
    for key, result in (pair for pair in found if pair[1].model.variant):
        twin = first.setdefault((result.key, key, result.precision), result)
        drift = np.abs(twin.rows.confidence_drops - result.rows.confidence_drops).max()
        if drift > CONFIDENCE_ROUNDING or not np.array_equal(twin.predictions[5], result.predictions[5]):
            ambiguous.add(result.key)

    def named(model: ModelIdentity) -> ModelIdentity:
        if model_key(model) not in ambiguous:
            return model
        return model.model_copy(update={"variant": text_digest(model.variant, model.name)})

    def renamed(result: BoardResult) -> BoardResult:
        info = result.set.model_copy(update={"sources": tuple(map(named, result.set.sources))})
        return replace(result, model=named(result.model), set=info)

    return [(key, renamed(result)) for key, result in found] if ambiguous else found


def _worth(result: BoardResult) -> tuple[bool, bool]:
    """Of two results of one model on one set, the first read is shown unless the other is worth more."""
    return result.precision == "fp32", result.scores.score is not None


def _graded(deciding: Sequence[BoardResult], shown: Iterable[BoardResult]) -> bool:
    scored = {result.key for result in deciding if result.scores.score}
    return all(result.key in scored for result in deciding or shown)


def _rules_file(own: ResultStore | Sequence[Result]) -> Path:
    beside = own.folder.parent / INDEPENDENCE_FILE if isinstance(own, ResultStore) else None
    return beside if beside and beside.is_file() else COMMITTED.folder.parent / INDEPENDENCE_FILE


def _fullest_reports(reports: Iterable[SetReport]) -> dict[str, SetReport]:
    emptiest_first = sorted(reports, key=lambda report: -sum(v is None for v in vars(report).values()))
    return {set_key(report.set): report for report in emptiest_first}


def _chosen(sets: list[ScoredSet], only: Mapping[str, Collection[str]]) -> list[ScoredSet]:
    chosen: set[ScoredSet] = set()
    for name, keys in only.items():
        found = [scored for scored in sets if scored.key in keys] or [
            scored
            for scored in sets
            if name in (scored.info.name, scored.label)
            or (len(name) >= SHORTEST_DIGEST and scored.info.digest.startswith(name))
        ]
        if not found:
            known = sorted(scored.label for scored in sets)
            raise InputError(
                f"There are no results for a set called {name!r}.{did_you_mean(name, known)} "
                f"Sets with results: {', '.join(known) or 'none'}."
            )
        chosen.update(found)
    return [scored for scored in sets if scored in chosen]


def _without_searches(sets: list[ScoredSet]) -> list[ScoredSet]:
    """A set that `eval --attack` made for one model is left out where another's table has its figure."""

    def is_search(scored: ScoredSet) -> bool:
        return not scored.release and all(result.breaking_search for result in scored.results.values())

    def is_shown_in(search: ScoredSet, other: ScoredSet) -> bool:
        return search.results.keys() <= other.results.keys() and search.photos <= other.every_photo

    others = [scored for scored in sets if not is_search(scored)]
    return [s for s in sets if not (is_search(s) and any(is_shown_in(s, other) for other in others))]


def _groups(sets: list[ScoredSet], chosen: bool) -> list[list[ScoredSet]]:
    """Sets with other classes never share a group. Unless they were chosen together, neither do two
    releases, the user's own sets and the sample: a model that lacks any set of a group is unranked.
    A set that has since been extended stands alone, or its few photos would weigh as much as all of them.
    So does one that has been made again, since models can no longer be scored on it.
    The sets of `eval --attack` follow in a group of their own, and so do minimal edits, which hardly test
    another model.
    """
    groups: dict[tuple[int, str, str], list[ScoredSet]] = {}
    for scored in sets:
        origin = 2 if scored.info.name == SAMPLE.name else 0 if scored.committed or scored.release else 1
        key = (0, "", scored.info.classes) if chosen else (origin, scored.release or "", scored.info.classes)
        if any(_extends(other, scored) or (not chosen and _replaces(other, scored)) for other in sets):
            key = 3, "", scored.key
        elif not chosen and scored.is_for_one_model:
            key = 4 + scored.info.minimal, "", scored.info.classes
        groups.setdefault(key, []).append(scored)
    newest_first = sorted(groups, key=lambda key: release_order(key[1]), reverse=True)
    return [groups[key] for key in sorted(newest_first, key=lambda key: key[0])]


def _replaces(later: ScoredSet, earlier: ScoredSet) -> bool:
    """As `generate --overwrite` does: the name now stands for another set."""
    gone = not (earlier.at_hand or earlier.committed)
    return gone and later.at_hand is not None and later.info.name == earlier.info.name


def _extends(later: ScoredSet, earlier: ScoredSet) -> bool:
    """As `generate` does with a larger `--limit`: the same set in all but its photos, which are more."""
    resized = earlier.info.model_copy(update=later.info.model_dump(include={"digest", "n", "flagged"}))
    return resized == later.info and set(earlier.ids) < set(later.ids)
