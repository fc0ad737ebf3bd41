"""One model on one set: where it fails, which part of the edits breaks it, and what it lost to another."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy.ndimage import gaussian_filter

from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.result import Answers, Result
from apt_bench.benchmark.rows import Row
from apt_bench.benchmark.selection import RowCursor, column_values, rows_at
from apt_bench.benchmark.severity import FULL, SEVERITIES, at_severity, reversed_edit
from apt_bench.benchmark.store import COMMITTED, model_key, set_key
from apt_bench.benchmark.workspace import Workspace
from apt_bench.metrics.scores import Estimate, wilson
from apt_bench.photos.classes import display_names
from apt_bench.photos.pixels import Pixels, decode_png
from apt_bench.reporting.credit import Credit
from apt_bench.reporting.formats import render_html, render_terminal, wrap
from apt_bench.reporting.labels import class_labels, model_labels
from apt_bench.reporting.sheet import RIGHT, WRONG, Sheet, Strip, Tile, difference, save_picture
from apt_bench.reporting.tables import BLANK, Cell, Column, Table, counted, estimate_cell, percent
from apt_bench.runtime.errors import InputError, did_you_mean
from apt_bench.runtime.markup import terminal_text

MOST_PHOTOS = 200
MOST_IN_ONE_COLUMN = 3
LUMA = np.array([0.299, 0.587, 0.114], np.float32)
COARSE_SIGMA = 1 / 64
"""Of the image's side: 4 px of 256."""
PARTS = ("Colour alone", "Coarse light alone", "Fine texture alone", "Reversed edit")


@dataclass(frozen=True)
class PictureOptions:
    limit: int = 8
    order: Literal["worst", "set"] = "worst"
    amplify: float = 4.0

    def __post_init__(self) -> None:
        if not 1 <= self.limit <= MOST_PHOTOS:
            raise InputError(
                f"--limit must be from 1 to {MOST_PHOTOS}. --label and --id choose other photos."
            )
        if not 0 < self.amplify < math.inf:
            raise InputError("--amplify must be a positive number.")


@dataclass(frozen=True, eq=False, repr=False)
class SetView:
    image_set: ImageSet
    result: Result
    positions: list[int]
    """Of the rows in view."""
    other: Result | None = None
    """A second model's, to show the photos that the first lost against it."""
    parts: NDArray[np.int64] | None = None
    """Rows x models x `PARTS` of predictions, from `explained`."""

    @classmethod
    def of(
        cls,
        image_set: ImageSet,
        result: Result,
        positions: Sequence[int] | None = None,
        other: Result | None = None,
    ) -> Self:
        """`positions` keeps only some rows; `choose_rows` gives them."""
        for each in filter(None, (result, other)):
            if each.set.digest != image_set.manifest.digest:
                raise InputError(
                    f"The result is for another set than {image_set.name}: their digests differ."
                )
            if each.highest_class >= len(image_set.classes):
                raise InputError(
                    f"The result names a class that {image_set.name} lacks. Score the model again."
                )
        return cls(
            image_set, result, choose_rows(image_set) if positions is None else sorted(positions), other
        )

    def explained(self, *predictors: Callable[[Iterable[Pixels]], list[int]]) -> Self:
        """With the accuracy under each part of the edits. Give each model's `Classifier.predict`."""
        cursor, answers = RowCursor(self.image_set), []
        for position in self.positions:
            row = cursor[position]
            images = edit_parts(decode_png(row.original), decode_png(row.image))
            answers.append([predict(images) for predict in predictors])
        return replace(self, parts=np.array(answers))

    def tables(self, top: int = 10) -> list[Table]:
        """With at most `top` classes and photos each."""
        if self.other:
            found = [self._losses_table(0, top), self._losses_table(1, top)]
        else:
            found = [self._classes_table(top), self._failures_table(top)]
        return [table for table in (*found, self._parts_table()) if table and table.rows]

    def text(self, top: int = 10, width: int = 100) -> str:
        heading = [line for text in (self._title, self._summary) for line in wrap(terminal_text(text), width)]
        return "\n".join([*heading, "", render_terminal(self.tables(top), width)])

    def sheet(self, options: PictureOptions = PictureOptions()) -> Sheet:
        """Of the worst failures, or with two models of the photos that the first lost."""
        lost = self._lost(0) if self.other else []
        candidates = lost or self._worst_first()
        shown = (candidates if options.order == "worst" else sorted(candidates))[: options.limit]
        which = "worst" if options.order == "worst" else "first"
        part = f" These are the {which} {len(shown)}." if len(shown) < len(candidates) else ""
        rows = zip(shown, rows_at(self.image_set, shown), strict=True)
        strips = [self._strip(position, row, options.amplify, bool(lost)) for position, row in rows]
        across = 1 if len(strips) <= MOST_IN_ONE_COLUMN else 2
        return Sheet(strips, self._title, self._summary + part, across=across)

    def picture(self, options: PictureOptions = PictureOptions()) -> Image.Image:
        return self.sheet(options).image

    def save(self, out: str | Path, options: PictureOptions = PictureOptions()) -> Path:
        return save_picture(self.sheet(options), out)

    def __repr__(self) -> str:
        return f"<SetView of {self._title}>"

    def _repr_html_(self) -> str:
        return render_html(self.tables())

    @cached_property
    def _classes(self) -> list[str]:
        return class_labels(self.image_set.classes)

    @cached_property
    def _results(self) -> list[Result]:
        return [self.result, self.other] if self.other else [self.result]

    @cached_property
    def _models(self) -> list[str]:
        labels = model_labels(result.model for result in self._results)
        return [labels[model_key(r.model)] + " in bf16" * (r.precision == "bf16") for r in self._results]

    @cached_property
    def _shared_severities(self) -> list[int]:
        return [k for k in SEVERITIES if all(result.at(k) for result in self._results)]

    @property
    def _title(self) -> str:
        sources = self.image_set.manifest.settings.sources
        is_own = not self.other and [model_key(self.result.model)] == [*map(model_key, sources)]
        made_for = "it" if is_own else self.image_set.manifest.info.source_names
        return f"{' against '.join(self._models)} on {self.image_set.name}, made for {made_for}"

    @property
    def _summary(self) -> str:
        n, photos = len(self.positions), len({self._photos[i] for i in self.positions})
        size = counted(photos, "photo") + f" in {n:,} rows" * (n != photos)
        if self.other:
            return f"{size}: {self._models[0]} lost {len(self._lost(0)):,} and won {len(self._lost(1)):,}."
        clean, edited = self._accuracies(self.positions)
        at_risk = sum(self._right(self.result.clean, i) for i in self.positions)
        return (
            f"{size}: {clean}% right when clean, {edited}% when edited. "
            f"Fooled on {sum(map(self._fooled, self.positions)):,} of {at_risk:,}."
        )

    @cached_property
    def _photos(self) -> list[str]:
        return self.result.photo_hashes or self.result.ids

    def _share(self, hits: Iterable[bool], positions: Sequence[int]) -> Estimate:
        """As in `Scores`, each photo counts once."""
        by_photo: dict[str, list[bool]] = {}
        for position, hit in zip(positions, hits, strict=True):
            by_photo.setdefault(self._photos[position], []).append(hit)
        return wilson(fmean(map(fmean, by_photo.values())), len(by_photo))

    def _accuracies(self, positions: Sequence[int]) -> list[str]:
        """On the originals and on the edits, in percent."""
        return [
            percent(self._share((self._right(side, i) for i in positions), positions).value)
            for side in (self.result.clean, self.result.edited)
        ]

    def _right(self, answers: Answers, position: int) -> bool:
        return answers.predictions[position] == self.result.labels[position]

    def _fooled(self, position: int) -> bool:
        return self._right(self.result.clean, position) and not self._right(self.result.edited, position)

    def _worst_first(self) -> list[int]:
        """Photos that fooled the model come first, and those it was already wrong on last."""
        clean, edited = self.result.clean, self.result.edited
        return sorted(
            self.positions,
            key=lambda i: (
                not self._fooled(i),
                not self._right(clean, i),
                edited.confidences[i] - clean.confidences[i],
            ),
        )

    def _answers(self, model: int, severity: int) -> Answers:
        return self._results[model].at(severity) or self._results[model].clean

    def _held(self, model: int, position: int) -> list[bool]:
        return [self._right(self._answers(model, k), position) for k in self._shared_severities]

    def _lost(self, model: int) -> list[int]:
        """The photos on which one model is right at fewer severities than the other.

        Those that it gets right when clean come first, by the width of the gap.
        """
        gaps = {i: sum(self._held(1 - model, i)) - sum(self._held(model, i)) for i in self.positions}
        clean = self._results[model].clean
        return sorted(
            (i for i in gaps if gaps[i] > 0),
            key=lambda i: (not self._right(clean, i), -gaps[i], -clean.confidences[i]),
        )

    def _first_loss(self, model: int, position: int) -> int:
        pairs = zip(
            self._shared_severities, self._held(model, position), self._held(1 - model, position), strict=True
        )
        return next(severity for severity, own, others in pairs if others and not own)

    def _classes_table(self, top: int) -> Table:
        result, by_class = self.result, dict[int, list[int]]()
        for position in self.positions:
            by_class.setdefault(result.labels[position], []).append(position)

        def row(label: int) -> list[Cell]:
            own = by_class[label]
            mistakes = Counter(self._classes[result.edited.predictions[i]] for i in own if self._fooled(i))
            commonest = mistakes.most_common(1)[0][0] if mistakes else BLANK
            texts = (
                self._classes[label],
                str(len({self._photos[i] for i in own})),
                *self._accuracies(own),
                str(mistakes.total()),
                commonest,
            )
            return list(map(Cell, texts))

        ordered = sorted(
            by_class, key=lambda c: (-sum(map(self._fooled, by_class[c])), len(by_class[c]), self._classes[c])
        )
        columns = [Column("Class", numeric=False), *map(Column, ("Photos", "Clean", "Accuracy", "Fooled"))]
        columns.append(Column("Most often taken for", numeric=False))
        caption = (
            "Accuracy on the originals and on the edits, in percent. The most fooled classes come first."
        )
        return Table(
            "By class", caption, columns, [*map(row, ordered[:top])], _rest(len(ordered), top, "classes")
        )

    def _failures_table(self, top: int) -> Table:
        result, failures = self.result, list(filter(self._fooled, self._worst_first()))
        rows = [
            [
                *self._mistake(i, result.edited),
                *(Cell(percent(side.confidences[i])) for side in (result.clean, result.edited)),
            ]
            for i in failures[:top]
        ]
        caption = (
            "Right when clean and wrong when edited, by the fall in the true class's probability, in percent."
        )
        columns = [*_mistake_columns(), Column("Clean"), Column("Edited")]
        return Table("Worst failures", caption, columns, rows, _rest(len(failures), top, "failures"))

    def _losses_table(self, model: int, top: int) -> Table:
        lost, rows = self._lost(model), []
        for position in lost[:top]:
            severity = self._first_loss(model, position)
            counts = (severity, *(sum(self._held(each, position)) for each in (model, 1 - model)))
            rows.append(
                [*self._mistake(position, self._answers(model, severity)), *(Cell(str(c)) for c in counts)]
            )
        caption = (
            f"Photos on which it is right at fewer severities than {self._models[1 - model]}, of the "
            f"{len(self._shared_severities)} scored for both. The severity is the weakest at which it "
            "alone is wrong."
        )
        columns = [*_mistake_columns(), *map(Column, ("Severity", "Right at", "The other"))]
        return Table(
            f"Lost by {self._models[model]}", caption, columns, rows, _rest(len(lost), top, "photos")
        )

    def _parts_table(self) -> Table | None:
        if self.parts is None:
            return None
        labels, columns = np.array(self.result.labels)[self.positions], []
        for result, parts in zip(self._results, self.parts.transpose(1, 2, 0), strict=False):
            clean, edited = (
                np.array(side.predictions)[self.positions] for side in (result.clean, result.edited)
            )
            hits = (answers == labels for answers in (clean, *parts, edited))
            columns.append([estimate_cell(self._share(right, self.positions)) for right in hits])
        rows = [
            [Cell(title), *cells]
            for title, *cells in zip(("Original", *PARTS, "Whole edit"), *columns, strict=True)
        ]
        caption = (
            "Accuracy in percent, with 95% intervals, when only one part of each edit is applied. The "
            "reversed edit is as large but points the other way, so what it costs is plain damage."
        )
        headings = [Column("Image", numeric=False), *map(Column, self._models[: len(columns)])]
        return Table("Why it broke", caption, headings, rows, [])

    def _mistake(self, position: int, answers: Answers) -> list[Cell]:
        classes = (self._classes[column[position]] for column in (self.result.labels, answers.predictions))
        return [Cell(self.result.ids[position]), *map(Cell, classes)]

    def _strip(self, position: int, row: Row, amplify: float, lost: bool) -> Strip:
        def tile(pixels: Pixels, title: str, severity: int) -> Tile:
            answers = self._answers(0, severity)
            detail = f"true class at {percent(answers.confidences[position])}%"
            if self.other:
                detail = f"the other: {self._classes[self._answers(1, severity).predictions[position]]}"
            colour = RIGHT if self._right(answers, position) else WRONG
            return Tile(pixels, f"{title}: {self._classes[answers.predictions[position]]}", detail, colour)

        severity, original = self._first_loss(0, position) if lost else FULL, decode_png(row.original)
        edit = at_severity(original, decode_png(row.image), severity)
        size = (
            "skipped: wrong before any edit"
            if row.status == "skipped"
            else f"whole edit's distance {row.distance:.3f}"
        )
        tiles = [
            tile(original, "Original", 0),
            tile(edit, "Edit" if severity == FULL else f"Severity {severity}", severity),
            Tile(difference(original, edit, amplify), f"Difference, {amplify:g}x", size),
        ]
        warning = "flagged" * (row.id in self.image_set.manifest.flagged)
        return Strip(self._classes[row.label], tiles, row.id, warning, Credit.of(row).text)


def edit_parts(original: Pixels, edit: Pixels) -> list[Pixels]:
    """The images that `PARTS` names. The first three changes add up to the edit's."""
    change = edit.astype(np.float32) - original
    light = change @ LUMA
    coarse = gaussian_filter(light, COARSE_SIGMA * len(original))
    parts = change - light[..., None], coarse[..., None], (light - coarse)[..., None]
    return [
        *((original + part).round().clip(0, 255).astype(np.uint8) for part in parts),
        reversed_edit(original, edit),
    ]


def choose_rows(image_set: ImageSet, labels: Sequence[str] = (), ids: Sequence[str] = ()) -> list[int]:
    """The positions of the rows with any of these classes (by name or synset) or ids; of all, given none.

    A flagged row is left out, as in every figure, unless its id is given.
    """
    classes, flagged = image_set.classes, image_set.manifest.flagged
    aliases = list(zip(classes, display_names(classes), class_labels(classes), strict=True))
    rows = [(row["id"], aliases[row["label"]]) for row in column_values(image_set, "id", "label")]
    for what, wanted, present in (
        ("of the class", labels, {name for id_, names in rows for name in names if id_ not in flagged}),
        ("with the id", ids, {id_ for id_, _ in rows}),
    ):
        for missing in (name for name in wanted if name not in present):
            raise InputError(
                f"{image_set.name} has no photo {what} {missing!r}.{did_you_mean(missing, present)}"
            )
    return [
        position
        for position, (id_, names) in enumerate(rows)
        if id_ in ids or (id_ not in flagged and (not (labels or ids) or set(names) & set(labels)))
    ]


def stored_result(image_set: ImageSet, workspace: Workspace, model: str | None = None) -> Result | None:
    """The result of the model with this exact name, or of the first source that has one.

    The workspace is tried first. Answers on equal rows serve whichever sources the set was made for.
    """
    info = image_set.manifest.info
    stored = [(p, Result.load(p)) for store in (workspace.store, COMMITTED) for p in store.result_paths(info)]
    stored.sort(key=lambda pair: (pair[1].precision != "fp32", set_key(pair[1].set) != set_key(info)))
    if model is None:
        wanted = (r for source in info.sources for _, r in stored if model_key(r.model) == model_key(source))
        return next(wanted, None)
    found: dict[str, tuple[Path, Result]] = {}
    for path, result in stored:
        if result.model.name == model:
            found.setdefault(model_key(result.model), (path, result))
    if len(found) > 1:
        files = ", ".join(terminal_text(str(path)) for path, _ in found.values())
        raise InputError(
            f"{len(found)} models are called {model!r}. Give --result one of their files: {files}"
        )
    return next((result for _, result in found.values()), None)


def _mistake_columns() -> list[Column]:
    return [Column(title, numeric=False) for title in ("Photo", "Class", "Taken for")]


def _rest(count: int, top: int, things: str) -> list[str]:
    return [f"{top:,} of {count:,} {things}. --top {count} lists them all."] if count > top else []
