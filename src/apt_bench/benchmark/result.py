"""What `eval` stores: one classifier's answers on one set, and the measurements of the set itself."""

import html
import json
from collections.abc import Sized
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PrivateAttr,
    computed_field,
    model_validator,
)

from apt_bench.benchmark.manifest import ChecksummedRecord, SetInfo
from apt_bench.benchmark.severity import FULL, SEVERITIES
from apt_bench.benchmark.upgrade import UpgradedRecord
from apt_bench.models.identity import ModelIdentity, ModelSpec, kinship
from apt_bench.photos.classes import Classes, imagenet_classes
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.files import text_digest
from apt_bench.runtime.records import Precision, Record

Probability = Annotated[float, Field(ge=0, le=1)]
Curve = Annotated[list[float], Field(min_length=FULL, max_length=FULL)]
"""A value for each severity, weakest first."""
TOP = 5


class Answers(Record):
    """One entry per row of the set, in its order."""

    predictions: list[NonNegativeInt]
    confidences: list[Probability]
    """The probability given to the true class."""


class BreakingDistances(Record):
    distances: list[NonNegativeFloat]
    """For each row, the smallest at which the model failed: 0 on the original, `budget` if it never did."""
    budget: PositiveFloat
    recipe_name: str
    """Of the edits that were searched along. Distances compare only under one recipe."""
    other_models: tuple[str, ...] = ()
    """Whose edits were tried as well."""

    @model_validator(mode="after")
    def _within_budget(self) -> Self:
        if any(distance > self.budget for distance in self.distances):
            raise ValueError(f"a breaking distance is above the budget of {self.budget}")
        return self


@dataclass(frozen=True)
class Circumstances:
    """What a gate must know of the run that gave a result. It is neither stored nor compared."""

    refusal: str | None = field(default=None, compare=False)
    """Why no gate may rest on that run."""
    masked: str | None = field(default=None, compare=False)
    """Why a pass needs a fresh attack beside it."""
    stores: tuple[Path, ...] = field(default=(), compare=False)
    """Where results of the set's sources may lie."""


class Result(ChecksummedRecord):
    """Every figure derives from these rows; see `Scores.of`. Format 1 has no field after `edited`."""

    indent = None

    model: ModelIdentity
    set: SetInfo
    precision: Precision
    versions: dict[str, str]
    ids: list[str]
    labels: list[NonNegativeInt]
    clean: Answers
    edited: Answers
    """On the full edits, which are severity 5."""
    weaker: dict[Annotated[int, Field(ge=1, lt=FULL)], Answers] = Field(default_factory=dict)
    """By severity, for those below 5 that were scored."""
    clean_top5: list[Annotated[list[NonNegativeInt], Field(min_length=1, max_length=TOP)]] | None = None
    """The likeliest classes of each original, likeliest first."""
    photo_hashes: list[str] | None = None
    """Each row's `photo_hash`."""
    unedited: list[NonNegativeInt] = Field(default_factory=list)
    """The positions of the rows whose edit is their original."""
    statuses: Annotated[str, Field(pattern="^[frs]+$")] | None = None
    """The first letter of each row's status in the set: fooled, resisted or skipped."""
    unreadable: NonNegativeInt = 0
    """How many photos the set was given and has no row for."""
    class_names: Classes | None = None
    """Left out where they are ImageNet's."""
    breaking: BreakingDistances | None = None
    """From `eval --attack`, on the set made for the model."""
    spec: ModelSpec | None = None
    """How to load the model again. None for a module that was passed in Python."""
    _circumstances: Circumstances = PrivateAttr(default=Circumstances())

    @model_validator(mode="after")
    def _one_entry_per_row(self) -> Self:
        columns: list[Sized | None] = [
            self.ids,
            self.labels,
            self.photo_hashes,
            self.clean_top5,
            self.statuses,
        ]
        columns.append(self.breaking.distances if self.breaking else None)
        for answers in self._answers():
            columns += [answers.predictions, answers.confidences]
        if any(column is not None and len(column) != self.set.n for column in columns):
            raise ValueError(f"every column must have the set's {self.set.n} rows")
        if max(self.unedited, default=0) >= self.set.n:
            raise ValueError(f"`unedited` names a row beyond the set's {self.set.n}")
        if set(self.ids) <= set(self.set.flagged):
            raise ValueError("every row is flagged")
        return self

    @model_validator(mode="after")
    def _classes_in_range(self) -> Self:
        if self.class_names is not None and text_digest(*self.class_names) != self.set.classes:
            raise ValueError("its classes are not those of its set")
        if self.classes and self.highest_class >= len(self.classes):
            raise ValueError(f"{self.highest_class} is not one of the {len(self.classes)} classes")
        return self

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return super().load(Path(path).expanduser())

    @classmethod
    def load_unedited(cls, path: Path) -> Self:
        """Refuses a file whose rows were changed after `eval` stored them."""
        result, stored = cls.load(path), json.loads(path.read_bytes())
        # Format 1 has no checksum, but a changed prediction seldom fits the probability beside it.
        if not (
            result._plausible()
            if stored.get("format_version") == 1
            else stored.get("checksum") == result.checksum
        ):
            raise InputError(f"{path} was changed after `eval` stored it. Score that model again.")
        return result

    @computed_field  # type: ignore[prop-decorator]
    @property
    def checksum(self) -> str:
        """Of the rows, with the weights and the set that they belong to. It shows an edit, not a forgery."""
        columns = [(answers.predictions, answers.confidences) for answers in self._answers()]
        rows = self.ids, self.labels, self.clean_top5, self.photo_hashes, self.unedited, sorted(self.weaker)
        breaking = self.breaking and (self.breaking.distances, self.breaking.budget)
        sources = [source.weights for source in self.set.sources]
        parts = self.model.weights, self.set.digest, self.set.flagged, sources, rows, columns, breaking
        return text_digest(*parts, *filter(None, [self.statuses]))

    @property
    def classes(self) -> Classes | None:
        """None in a result of format 1 on other classes than ImageNet's."""
        return imagenet_classes() if self.set.classes == _imagenet_digest() else self.class_names

    @property
    def highest_class(self) -> int:
        columns = [self.labels, *(answers.predictions for answers in self._answers())]
        return max(map(max, columns + (self.clean_top5 or [])))

    @property
    def is_source_or_copy(self) -> bool:
        """Whether the set was made for these weights, or for a near copy of them."""
        return any(kinship(self.model, source) in ("same", "copy") for source in self.set.sources)

    @property
    def white_box(self) -> bool:
        """As `is_source_or_copy`, unless the model has changed so much that most edits no longer fool it."""
        fooled, still = self.fooled_counts
        return self.is_source_or_copy and still >= fooled / 2

    @property
    def fooled_counts(self) -> tuple[int, int]:
        """On how many photos the set's edits fooled its sources, and on how many of those this model."""
        photos = self.photo_hashes or self.ids
        rows = {photos[i]: i for i, status in enumerate(self.statuses or "") if status == "f"}.values()
        return len(rows), sum(self.edited.predictions[index] != self.labels[index] for index in rows)

    @property
    def circumstances(self) -> Circumstances:
        return self._circumstances

    def under(self, circumstances: Circumstances) -> Self:
        result = self.model_copy()
        result._circumstances = circumstances
        return result

    def at(self, severity: int) -> Answers | None:
        """None where that severity was not scored."""
        return self.edited if severity == FULL else self.weaker.get(severity)

    def _answers(self) -> list[Answers]:
        return [self.clean, self.edited, *(self.weaker[k] for k in sorted(self.weaker))]

    def _plausible(self) -> bool:
        """A true class with over half of the probability must be the prediction."""
        return not any(
            confidence > 0.5 and prediction != label
            for answers in self._answers()
            for prediction, confidence, label in zip(
                answers.predictions, answers.confidences, self.labels, strict=True
            )
        )

    def _summary(self) -> dict[str, str]:
        columns = {"clean": self.clean} | {f"severity {k}": self.at(k) for k in SEVERITIES}
        return {
            title: f"{sum(map(int.__eq__, answers.predictions, self.labels, strict=True))}/{self.set.n}"
            for title, answers in columns.items()
            if answers
        }

    def __repr__(self) -> str:
        right = self._summary()
        return (
            f"<Result of {self.model.name!r} on {self.set.name}: "
            f"right on {right['clean']} originals and {right[f'severity {FULL}']} edits>"
        )

    __str__ = __repr__

    def _repr_html_(self) -> str:
        right = self._summary()
        return (
            f"<table><caption>{html.escape(f'{self.model.name} on {self.set.name}')}: rows right</caption>"
            f"<tr>{''.join(f'<th>{title}</th>' for title in right)}</tr>"
            f"<tr>{''.join(f'<td>{count}</td>' for count in right.values())}</tr></table>"
        )


@cache
def _imagenet_digest() -> str:
    return text_digest(*imagenet_classes())


class SetReport(UpgradedRecord):
    """Figures that need no victim. One that is None has its reason in `blank`.

    FID and class retention cover all rows. The rest leave out skipped rows, which hold no edit.
    """

    set: SetInfo
    edited: int
    """Rows that are not skipped."""
    success_rate: float | None = None
    """On the source model, as are the next two."""
    success_after_jpeg: float | None = None
    success_after_blur: float | None = None
    lpips: float | None = None
    max_distance: float | None = None
    local_distance: float | None = None
    """The mean over edits of the worst window's LPIPS."""
    max_local_distance: float | None = None
    fid: float | None = None
    """The standard one, between the originals and their own edits."""
    fid_timm: float | None = None
    """With timm's Inception, between the edits of half the photos and the originals of the other half."""
    fid_timm_floor: float | None = None
    """Between the originals of those halves."""
    kid_timm: float | None = None
    kid_timm_floor: float | None = None
    clip_similarity: float | None = None
    clip_top1: float | None = None
    clip_top1_clean: float | None = None
    clip_top5: float | None = None
    clip_top5_clean: float | None = None
    clip_similarity_by_severity: Curve | None = None
    clip_top1_by_severity: Curve | None = None
    clip_top5_by_severity: Curve | None = None
    clip_similarity_reversed: float | None = None
    """For `original - (edit - original)`, which does as much damage and is aimed at nothing."""
    clip_top1_reversed: float | None = None
    clip_top5_reversed: float | None = None
    blank: dict[str, str] = Field(default_factory=dict)
    networks: dict[str, str] = Field(default_factory=dict)
    """The network behind each of `fid`, `fid_timm` and `clip`."""

    def describes(self, info: SetInfo) -> bool:
        """A recipe that consults no model gives equal rows for several, which are not fooled alike."""
        return (self.set.digest, self.set.sources) == (info.digest, info.sources)
