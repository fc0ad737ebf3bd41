"""Which models can be ranked fairly on a set, and which had a part in making it."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from pydantic import Field, ValidationError

from apt_bench.benchmark.likeness import COPY_AGREEMENT
from apt_bench.leaderboard.rows import BoardResult, SetAtHand
from apt_bench.metrics.scores import ENOUGH_PHOTOS
from apt_bench.models.identity import ModelIdentity, kinship
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.records import Digest, Record, explain

INDEPENDENCE_FILE = "independence.toml"

STATUS_AGREEMENT = 0.98
FEWEST_OF_A_STATUS = 3


class Unranked(NamedTuple):
    tag: str
    """A word or two."""
    reason: str


@dataclass(frozen=True)
class Verdict:
    """On one model and one set. Each text is a reason, which follows the model's name and a colon."""

    white_box: bool = False
    unranked: Unranked | None = None
    kin: str | None = None
    not_independent: str | None = None


class Rule(Record):
    reason: str
    names: tuple[str, ...] = ()
    """Lower-case shell patterns."""
    weights: tuple[Digest, ...] = ()


class Rules(Record):
    """The content of `independence.toml`."""

    unranked: tuple[Rule, ...] = ()
    not_independent: tuple[Rule, ...] = ()
    families: dict[str, tuple[str, ...]] = Field(default_factory=dict)
    """Patterns for the architecture's part of a name."""

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            return cls.model_validate(tomllib.loads(path.read_text("utf-8")))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{path} is not valid TOML: {error}.") from None
        except ValidationError as error:
            raise InputError(f"{path} is not valid ({explain(error)}).") from None


class Relatives:
    """What all the results on a board show of how its models are related, by their weights' digests."""

    def __init__(self, sets: Iterable[Mapping[str, BoardResult]], rules: Rules) -> None:
        self._rules = rules
        self._sets = [list(results.values()) for results in sets]
        self._names: dict[str, set[str]] = {}
        self._sketched: dict[str, ModelIdentity] = {}
        sources = {source for results in self._sets for source in results[0].set.sources}
        scored = [(one.model, one.loaded_as) for results in self._sets for one in results]
        for model, alias in (*scored, *((source, source.name) for source in sources)):
            self._names.setdefault(model.weights, set()).update((model.name.lower(), alias.lower()))
            if model.sketch:
                self._sketched[model.weights] = model
        every_rule = (*rules.unranked, *rules.not_independent)
        self._involved = {model for model, _ in scored if self._rule(every_rule, {model.weights})}
        watched = {model.weights for model in (*sources, *self._involved)}
        self._same_answers = {
            (one.model.weights, original.model.weights)
            for results in self._sets
            for original in results
            if original.model.weights in watched
            for one in results
            if one.responses.copies(original.responses, self._both_sketched(one, original))
            and not self._told_apart(one, original)
        }

    def verdict(self, result: BoardResult, at_hand: SetAtHand | None) -> Verdict:
        model, sources = result.model, result.set.sources
        originals = {model.weights, *(one.weights for one in self._involved if self._copies(model, one))}
        barred = self._rule(self._rules.unranked, originals)
        involved = self._rule(self._rules.not_independent, originals)
        white_box = self._white_box(result, at_hand)
        unranked = white_box or (barred and Unranked("LPIPS family", barred)) or near_chance(result)
        kin = None if white_box else next(filter(None, (self._kin(model, one) for one in sources)), None)
        return Verdict(bool(white_box), unranked or None, kin, involved)

    def _white_box(self, result: BoardResult, at_hand: SetAtHand | None) -> Unranked | None:
        model, sources = result.model, result.set.sources
        if any(model.weights == source.weights for source in sources):
            return Unranked("source", "the set was made for it")
        for source in sources:
            if self._copies(model, source):
                return Unranked("copy of a source", f"it is a near copy of the source {source.name}")
        if at_hand and self._may_be_export(result, at_hand):
            reason = "it fails on the same photos as a source, so it is taken for a copy. Score the sources"
            return Unranked("copy of a source", reason)
        if at_hand and self._nothing_to_compare(result) and _reproduces_statuses(result, at_hand):
            reason = (
                f"it fails on the same photos as the source {sources[0].name}, so it is taken for a copy. "
                "Score the source to settle that"
            )
            return Unranked("copy of a source", reason)
        return None

    def _may_be_export(self, result: BoardResult, at_hand: SetAtHand) -> bool:
        """Whether it has no sketch, a source has no result, and nearly every successful edit fools it."""
        scored = {one.model.weights for results in self._sets if result in results for one in results}
        if result.model.weights in self._sketched or all(s.weights in scored for s in result.set.sources):
            return False
        with suppress(InputError):
            fooled = np.array(at_hand.column("status"))[result.positions] == "fooled"
            return result.rows.count(fooled) >= 6 and result.rows.mean(~result.rows.right, fooled) >= 0.95
        return False

    def _nothing_to_compare(self, result: BoardResult) -> bool:
        """Whether neither weights nor answers could have shown a copy of the only source."""
        source, *others = result.set.sources
        return not (
            others
            or {source.weights, result.model.weights} <= self._sketched.keys()
            or any(result in rs and source.weights in (r.model.weights for r in rs) for rs in self._sets)
        )

    def _kinship(self, a: ModelIdentity, b: ModelIdentity) -> str | None:
        """A set of format 1 has no sketch of its source, but a later result of that model has."""
        return kinship(self._sketched.get(a.weights, a), self._sketched.get(b.weights, b))

    def _both_sketched(self, a: BoardResult, b: BoardResult) -> bool:
        return {a.model.weights, b.model.weights} <= self._sketched.keys()

    def _told_apart(self, a: BoardResult, b: BoardResult) -> bool:
        """On an easy task unrelated models are sure of the same photos, but fail on other edits."""
        unrelated = self._both_sketched(a, b) and not self._kinship(a.model, b.model)
        return unrelated and a.rows.mean(a.rows.right == b.rows.right) < COPY_AGREEMENT

    def _copies(self, model: ModelIdentity, original: ModelIdentity) -> bool:
        by_answers = (model.weights, original.weights) in self._same_answers
        return by_answers or self._kinship(model, original) in ("same", "copy")

    def _kin(self, model: ModelIdentity, source: ModelIdentity) -> str | None:
        if self._kinship(model, source) == "backbone":
            return f"it shares its backbone with the source {source.name}"
        if shared := sorted(self._families(model) & self._families(source)):
            return f"it is of the {shared[0]} family, as is the source {source.name}"
        return None

    def _families(self, model: ModelIdentity) -> set[str]:
        parts = [part for name in self._names[model.weights] for part in re.split("[:/]", name)]
        return {family for family, patterns in self._rules.families.items() if _matches(parts, patterns)}

    def _rule(self, rules: Iterable[Rule], weights: set[str]) -> str | None:
        names = [name for digest in weights for name in self._names[digest]]
        covering = (rule for rule in rules if weights & {*rule.weights} or _matches(names, rule.names))
        return next((rule.reason for rule in covering), None)


def near_chance(result: BoardResult) -> Unranked | None:
    if not result.rows.near_chance:
        return None
    accuracy = result.scores.clean_accuracy.value
    return Unranked("near chance", f"it is right on {accuracy:.1%} of the originals, which is near chance")


def _reproduces_statuses(result: BoardResult, at_hand: SetAtHand) -> bool:
    with suppress(InputError):
        statuses = np.array(at_hand.column("status"))[result.positions]
        rows, fooled = result.rows, statuses == "fooled"
        rarer = min(rows.count(fooled), rows.count(~fooled))
        telling = rows.count() >= ENOUGH_PHOTOS and rarer >= FEWEST_OF_A_STATUS
        return telling and rows.mean(rows.statuses == statuses) >= STATUS_AGREEMENT
    return False


def _matches(names: Iterable[str], patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in patterns)
