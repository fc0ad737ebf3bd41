"""A study's results as tables, in every format."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, get_args

from apt_bench.benchmark.severity import FULL
from apt_bench.metrics.scores import Estimate
from apt_bench.reporting.formats import format_named_by, render, render_csv
from apt_bench.reporting.tables import BLANK, Cell, Column, Table, counted, estimate_cell
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.files import write_atomically
from apt_bench.study.metrics import CLASSES, FEWEST, UNRELATED, ConditionMetric, Majorities, StudyMetrics

if TYPE_CHECKING:
    import pandas as pd

Format = Literal["table", "md", "csv", "latex", "booktabs", "json"]
COLUMNS = (
    "question condition figure value low high count photos participants answers alpha blank unsure severity"
)
INTERVALS_NOTE = (
    "Brackets hold 95% intervals, which allow for the draw of both photos and people. Each photo has equal "
    "weight. Agreement is Krippendorff's alpha: 1 is full agreement and 0 is chance."
)


@dataclass(frozen=True)
class StudyReport:
    figures: StudyMetrics
    files: tuple[Path, ...] = ()
    """What it was read from."""

    def frame(self) -> pd.DataFrame:
        """A row for each figure, unrounded. Shares are fractions of 1."""
        import pandas as pd  # slow to import

        frame = pd.DataFrame(list(self._records()), columns=COLUMNS.split())
        return frame.astype({"count": "Int64", "answers": "Int64", "unsure": "Int64"}).assign(
            severity=self.figures.severity
        )

    def render(self, format: Format = "table", width: int = 100) -> str:
        return render(
            format,
            _tables(self.figures),
            "Human study",
            width,
            csv=lambda: render_csv(self.frame()),
            json=lambda: self.figures.to_bytes().decode(),
        )

    def save(self, out: str | Path, format: Format | None = None) -> Path:
        """The format defaults to the one that the suffix of `out` names."""
        out = Path(out).expanduser()
        if out.is_dir():
            raise InputError(f"{out} is a folder. Give --out the name of a file.")
        format = format or format_named_by(out, get_args(Format))
        if out.exists() and (any(map(out.samefile, self.files)) or _is_other_json(out)):
            raise InputError(f"{out} exists and is no report. Give --out another name.")
        write_atomically(out, self.render(format).encode())
        return out

    def __str__(self) -> str:
        return self.render()

    def __repr__(self) -> str:
        people = counted(sum(self.figures.participants_by_page), "participant")
        return f"<StudyReport of study {self.figures.study}: {people}>"

    def _repr_markdown_(self) -> str:
        return self.render("md")

    def _records(self) -> Iterator[dict[str, object]]:
        metrics = self.figures
        for question, name, rows in (
            ("Q1", "realism", metrics.realism),
            ("Q2", "yes", metrics.preserved),
            ("Q3", "accuracy", metrics.label),
        ):
            for row in rows:
                yield {"question": question, "figure": name, **dict(row), **_ends(row.estimate)}
        for table in metrics.majorities:
            shared = {"question": "Q2", **dict(table)}
            if table.preserved and table.blank:
                yield shared | {"figure": "people_against_classifier"}
                shared["blank"] = None
            yield shared | {"figure": "majority_same", **_ends(table.preserved)}
            yield shared | {"figure": "ties", "count": table.ties}
            for each in table.quadrants:
                name = f"people_{each.people}_classifier_{each.classifier}"
                yield shared | {"figure": name, "count": each.photos, **_ends(each.share)}


def _ends(estimate: Estimate | None) -> dict[str, float]:
    return vars(estimate) if estimate else {}


def _is_other_json(path: Path) -> bool:
    """It could be a key or someone's answers, which cannot be made again."""
    if path.suffix.lower() != ".json":
        return False
    try:
        StudyMetrics.load(path)
    except InputError:
        return True
    return False


def _tables(metrics: StudyMetrics) -> list[Table]:
    realism = _table(
        metrics,
        metrics.realism,
        "Q1. Realism",
        "Whether the image looks like a real photograph, from 1 (strongly disagree) to 5 (strongly agree).",
        "Mean",
        _score_cell,
    )
    preserved = _table(
        metrics,
        metrics.preserved,
        "Q2. Class preserved",
        "Whether the edit still shows the class of the real photo beside it. "
        f"{UNRELATED} are of another class, so they should be near 0.",
        "Yes, %",
        estimate_cell,
    )
    preserved.notes.extend(
        f"{each.name} is not in Q2: it has no real originals."
        for each in metrics.sets
        if not each.has_real_originals
    )
    label = _table(
        metrics,
        metrics.label,
        "Q3. Label",
        f"Choosing the photo's class among {metrics.choices:,} labels. None of these counts as wrong.",
        "Right, %",
        estimate_cell,
    )
    second = [preserved, *(_two_by_two(metrics, each) for each in metrics.majorities)]
    return [realism, *(second if metrics.preserved else []), label]


def _table(
    metrics: StudyMetrics,
    rows: Sequence[ConditionMetric],
    title: str,
    caption: str,
    heading: str,
    cell: Callable[[Estimate | None], Cell],
) -> Table:
    columns = [
        Column("Images", numeric=False),
        Column(heading),
        Column("Agreement"),
        Column("Photos / people / answers"),
    ]
    cells = [
        [
            Cell(row.condition),
            cell(row.estimate),
            Cell(BLANK if row.alpha is None else f"{row.alpha:z.2f}"),
            Cell(f"{row.photos} / {row.participants} / {row.answers:,}"),
        ]
        for row in rows
    ]
    notes = [_participants_note(metrics), INTERVALS_NOTE, *_blank_notes(rows)]
    if any(row.unsure for row in rows):
        columns.append(Column("Don't know"))
        cells = [[*others, Cell(f"{row.unsure:,}")] for others, row in zip(cells, rows, strict=True)]
        notes.append("Answers of “I don't know” are left out of the other columns.")
    if any(row.estimate and row.photos < metrics.photos for row in rows if row.condition != UNRELATED):
        notes.append(
            f"A row with fewer than {metrics.photos} photos has no answer on the others, so rows may rest "
            "on different photos. Compare them only once every page has been finished."
        )
    return Table(title, caption + _severity_text(metrics), columns, cells, notes)


def _two_by_two(metrics: StudyMetrics, table: Majorities) -> Table:
    studied = next(each for each in metrics.sets if each.name == table.condition)
    cells = {
        (each.people, each.classifier): Cell(f"{each.photos}: {share.text}%", share.detail)
        for each in table.quadrants
        for share in [estimate_cell(each.share)]
    }
    rows = [
        [Cell(f"{people.capitalize()} class"), *(cells.get((people, it), Cell(BLANK)) for it in CLASSES)]
        for people in CLASSES
    ]
    columns = [Column("People", numeric=False), *(Column(f"Classifier: {it} class") for it in CLASSES)]
    caption = (
        f"The majority's verdict against that of {studied.source_model}, as photos and their share of "
        f"{table.photos}, with 95% intervals."
    )
    if studied.is_panel:
        caption += " The classifiers see a different class when all of them are wrong."
    caption += _severity_text(metrics)
    notes = [f"Blank for {table.condition}: {table.blank}."] if table.blank else []
    if table.preserved:
        kept = estimate_cell(table.preserved)
        notes += [
            f"For {table.condition} the majority sees the same class in {kept.text}% ({kept.detail}) of the "
            f"photos. Ties, which count as a different class: {table.ties}."
        ]
        if short := metrics.photos - table.photos:
            notes.append(
                f"Left out of {table.condition}: {counted(short, 'photo')} with under {FEWEST} votes."
            )
    return Table(f"Q2. People against the classifier: {table.condition}", caption, columns, rows, notes)


def _severity_text(metrics: StudyMetrics) -> str:
    return "" if metrics.severity == FULL else f" Edits are at severity {metrics.severity} of {FULL}."


def _score_cell(estimate: Estimate | None) -> Cell:
    if estimate is None:
        return Cell(BLANK)
    return Cell(f"{estimate.value:.2f}", f"{estimate.low:.2f}–{estimate.high:.2f}")


def _participants_note(metrics: StudyMetrics) -> str:
    by_page = metrics.participants_by_page
    text = f"{counted(sum(by_page), 'participant')}; by page: {', '.join(map(str, by_page))}."
    if metrics.unfinished:
        text += f" {metrics.unfinished} did not finish, and their answers so far count."
    return text


def _blank_notes(rows: Sequence[ConditionMetric]) -> Iterator[str]:
    names = defaultdict(list)
    for row in rows:
        if row.blank or row.alpha_blank:
            names["Blank" if row.blank else "No agreement", row.blank or row.alpha_blank].append(
                row.condition
            )
    return (f"{what} for {', '.join(conditions)}: {why}." for (what, why), conditions in names.items())
