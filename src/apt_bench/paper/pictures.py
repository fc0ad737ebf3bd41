"""The paper's figures: a sheet with a column for each photo and a row for each attack, and a plot."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.result import Result
from apt_bench.benchmark.rows import Row
from apt_bench.benchmark.selection import column_values, rows_at
from apt_bench.paper.report import Value, unnumbered
from apt_bench.paper.runner import Edits, Metrics, holds_samples, photo_id
from apt_bench.photos.pixels import decode_png
from apt_bench.reporting.credit import Credit
from apt_bench.reporting.labels import class_labels
from apt_bench.reporting.sheet import (
    MUTED,
    RIGHT,
    WRONG,
    Sheet,
    Strip,
    Tile,
    difference,
    new_plot,
    plot_text,
)
from apt_bench.reporting.tables import percent
from apt_bench.runtime.errors import InputError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

ReportRows = Mapping[str, Mapping[str, Value]]


def draw_edits(
    title: str, edits: Sequence[Edits], metrics: Metrics, most: int, amplify: float | None
) -> Sheet:
    """With `amplify`, each row of edits has a row of its differences from the originals."""
    sets = [one.image_set for one in edits if one.image_set]
    if not sets:
        raise InputError(f"There is no row to draw. {edits[0].variant.blank}")
    of_photos = [image_set for image_set in sets if not holds_samples(image_set)] or sets
    ids, names = _first_edited(sets, of_photos, most), class_labels(sets[0].classes)
    inputs = rows_at(of_photos[0], _positions(of_photos[0], ids))
    numbered = list(enumerate(inputs, 1))
    strips = [
        Strip("input", [Tile(decode_png(r.original), f"{n}. {names[r.label]}", r.id) for n, r in numbered])
    ]
    for one in edits:
        if one.image_set is None:
            strips.append(Strip(one.name, blank=f"Not run. {one.variant.blank}"))
            continue
        positions = _positions(one.image_set, ids)
        rows, result = rows_at(one.image_set, positions), metrics.result(one.source, one.image_set)
        label = one.name + " (samples of the same classes)" * holds_samples(one.image_set)
        strips.append(
            Strip(label, [_tile(r, result, p, names) for r, p in zip(rows, positions, strict=True)])
        )
        if amplify:
            changes = [Tile(difference(decode_png(r.original), decode_png(r.image), amplify)) for r in rows]
            strips.append(Strip(f"{one.name}: difference, {amplify:g}x", changes))
    sources = dict.fromkeys(one.source.name for one in edits)
    judge = next(iter(sources)) if len(sources) == 1 else "the model that it was made for"
    subtitle = f"The first photos that were attacked. Under each edit is the answer of {judge}."
    credits = [f"{n}. {text}" for n, row in numbered if (text := Credit.of(row).text)]
    return Sheet(strips, unnumbered(title), subtitle, credits)


def _first_edited(sets: Sequence[ImageSet], of_photos: Sequence[ImageSet], most: int) -> list[str]:
    """In the source's order, so that no photo is chosen for how its edit turned out."""
    ids = list(_statuses(sets[0]))
    for image_set in sets:
        statuses = _statuses(image_set)
        ids = [i for i in ids if i in statuses and (statuses[i] != "skipped" or image_set not in of_photos)]
    if not ids:
        raise InputError("No photo is classified rightly by every --model, so none has edits. Raise --limit.")
    return ids[:most]


def _statuses(image_set: ImageSet) -> dict[str, str]:
    return {photo_id(row["id"], image_set): row["status"] for row in column_values(image_set, "id", "status")}


def _positions(image_set: ImageSet, ids: Sequence[str]) -> list[int]:
    return list(map(list(_statuses(image_set)).index, ids))


def _tile(row: Row, result: Result, position: int, names: Sequence[str]) -> Tile:
    answer, confidence = result.edited.predictions[position], result.edited.confidences[position]
    change = "not attacked" if row.status == "skipped" else f"distance {row.distance:.3f}"
    return Tile(
        decode_png(row.image),
        names[answer],
        f"true class at {percent(confidence)}%, {change}",
        RIGHT if answer == row.label else WRONG,
    )


def draw_plot(groups: Sequence[ReportRows], across: Mapping[str, str]) -> Figure:
    """A line of panes for each group: success against each column that `across` gives an axis label."""
    figure = new_plot(5 * len(across), 4.4 * len(groups))
    grid = figure.subplots(len(groups), len(across), sharey=True, squeeze=False)
    for rows, panes in zip(groups, grid, strict=True):
        for axes, (column, label) in zip(panes, across.items(), strict=True):
            _curves(axes, rows, column)
            axes.set(xlabel=label, ylim=(-4, 104))
            axes.grid(alpha=0.25)
        panes[0].set_ylabel("Success rate (%), with 95% interval")
    if grid[0, 0].has_data():
        figure.legend(
            *grid[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=2, fontsize=9
        )
    return figure


def _curves(axes: Axes, rows: ReportRows, across: str) -> None:
    placed = {name: x for name, row in rows.items() if (x := row[across].value) is not None}
    models = [column for column, one in next(iter(rows.values())).items() if one.metric == "success_rate"]
    for index, model in enumerate(models):
        points = [
            (x, 100 * y.value, 100 * (y.value - y.low), 100 * (y.high - y.value))
            for name, x in placed.items()
            if (y := rows[name][model]).value is not None and y.low is not None and y.high is not None
        ]
        if points:
            xs, ys, *errors = zip(*points, strict=True)
            axes.errorbar(
                xs, ys, errors, fmt=f"o-C{index}", capsize=3, elinewidth=0.8, label=plot_text(model)
            )
    for name, x in placed.items():
        axes.text(x, 106, plot_text(name), ha="center", va="bottom", rotation=90, fontsize=8, color=MUTED)
    if not placed:
        axes.text(0.5, 0.5, "Not measured: see the table", ha="center", transform=axes.transAxes)
