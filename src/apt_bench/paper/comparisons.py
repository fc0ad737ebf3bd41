"""Experiments that compare the sets of several attacks, source models or seeds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.result import SetReport
from apt_bench.benchmark.rows import Row
from apt_bench.benchmark.selection import column_values
from apt_bench.benchmark.set_figures import NO_EDITS
from apt_bench.leaderboard.attacks import compare_attacks, plot_attacks
from apt_bench.metrics.distance import Distance
from apt_bench.metrics.scores import MOST_CLASSES_WITHOUT_FAR
from apt_bench.paper.ablations import SWEEP_NOTE
from apt_bench.paper.pictures import draw_edits, draw_plot
from apt_bench.paper.report import Report, Value
from apt_bench.paper.runner import Edits, Metrics, Runner, holds_samples
from apt_bench.paper.variants import Variant
from apt_bench.photos.pixels import decode_png
from apt_bench.photos.tensors import to_tensor
from apt_bench.reporting.sheet import save_picture
from apt_bench.runtime.console import note
from apt_bench.runtime.device import computing_in, default_device
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.files import slug, text_digest

HEADINGS = {
    "clean_accuracy": "Clean",
    "accuracy": "Accuracy",
    "distance": "Distance",
    "clip_similarity": "CLIP similarity",
}
AXES = {"Distance": "Mean distance reached (LPIPS + MSE)", "CLIP similarity": "Mean CLIP similarity"}


@dataclass(frozen=True)
class ByAttack:
    """A row for each attack. `success_rate` stands for a column for each model."""

    metrics: Sequence[str]
    picture: bool = False
    differences: bool = False
    plot: bool = False

    def __call__(self, runner: Runner, variants: Sequence[Variant], report: Report) -> Report:
        edits = runner.edits(variants)
        metrics = Metrics(runner, edits)
        report.rows.update({one.name: _attack_row(runner, metrics, one, self.metrics) for one in edits})
        options, key = runner.options, text_digest(repr(report.rows), runner.options.show)
        stem = runner.workspace.root / "figures" / f"{slug(report.title.partition(':')[0].lower())}-{key[:8]}"
        if self.picture:
            amplify = options.amplify if self.differences else None
            sheet = draw_edits(report.title, edits, metrics, options.show, amplify)
            report.pictures.append(
                save_picture(sheet, options.out or f"{stem}{f'-{amplify:g}x' if amplify else ''}.png")
            )
        if self.plot:
            by_source = [[one for one in edits if one.source is source] for source in runner.sources]
            curves = [{one.name: report.rows[one.name] for one in group} for group in by_source]
            report.pictures.append(save_picture(draw_plot(curves, AXES), options.plot or f"{stem}-plot.png"))
        return report


def ranked_attacks(runner: Runner, variants: Sequence[Variant], report: Report) -> Report:
    """Each source's attacks, ranked at one distance. Their success on each model follows in that order."""
    options = runner.options
    if len(options.distances) > 1:
        raise InputError("table3 compares the attacks at one --distance.")
    edits = runner.edits(variants)
    metrics = Metrics(runner, edits, severity=None)
    for source in runner.sources:
        own = {one.name: one for one in edits if one.source is source}
        sets = {name: s for name, one in own.items() if (s := one.image_set) and not holds_samples(s)}
        results = [metrics.result(model, one) for model in runner.models for one in sets.values()]
        ranked: list[str] = []
        if len(sets) > 1:
            reports = []
            for name, image_set in sets.items():
                clip = metrics.value("clip_similarity", own[name])
                edited = len(image_set) - image_set.manifest.counts.get("skipped", 0)
                reports.append(
                    SetReport(set=image_set.manifest.info, edited=edited, clip_similarity=clip.value)
                )
            try:
                comparison = compare_attacks(sets, results, reports, *options.distances)
            except InputError as error:  # one attack has no row for a photo on which its loss was not finite
                report.notes.append(f"The attacks on {source.name} are not ranked. {error}")
            else:
                report.comparisons.append(comparison)
                ranked = [row.label for row in comparison.rows]
        for name in dict.fromkeys([*ranked, *own]):
            report.rows[name] = _attack_row(runner, metrics, own[name], ("success_rate", "distance"))
    if options.plot and report.comparisons:
        report.pictures.append(save_picture(plot_attacks(report.comparisons), options.plot))
    elif options.plot:
        note("There is no plot, since it takes two attacks that can be compared.")
    return report


def by_victim(runner: Runner, variants: Sequence[Variant], report: Report) -> Report:
    """A row for each model, with columns for each attack on each source."""
    edits = runner.edits(variants)
    metrics = Metrics(runner, edits)
    columns = {"Accuracy": "accuracy", "Conf.": "confidence", **_success_columns(runner)}
    for model in runner.models:
        report.rows[model.name] = {
            "Clean": metrics.clean("clean_accuracy", model),
            "Clean conf.": metrics.clean("clean_confidence", model),
        } | {
            f"{heading} under {one.name}": metrics.value(metric, one, model)
            for one in edits
            for heading, metric in columns.items()
        }
    return replace(report, row_heading="Model")


def _attack_row(runner: Runner, metrics: Metrics, edits: Edits, wanted: Sequence[str]) -> dict[str, Value]:
    row: dict[str, Value] = {}
    for metric in wanted:
        if metric == "success_rate":
            row |= {
                f"{heading} on {model.name}": metrics.value(rate, edits, model)
                for model in runner.models
                for heading, rate in _success_columns(runner).items()
            }
        else:
            row[HEADINGS[metric]] = metrics.value(metric, edits)
    return row


def _success_columns(runner: Runner) -> dict[str, str]:
    has_far_classes = len(runner.classes) > MOST_CLASSES_WITHOUT_FAR
    return {"Success": "success_rate"} | ({"Clear success": "clear_success_rate"} if has_far_classes else {})


def diversity(runner: Runner, variants: Sequence[Variant], report: Report) -> Report:
    for variant in variants:
        if variant.resolved().kind == "samples":
            raise InputError(
                f"`{variant.name}` draws other samples for each seed, so no photo has edits to compare."
            )
    seeds = range(runner.options.seed, runner.options.seed + runner.options.seeds)
    variants, distance = runner.available(variants), runner.distance.on(default_device())
    for source in runner.sources:
        for variant in variants:
            sets = [one for seed in seeds if (one := runner.make(variant, source, seed=seed))]
            between, from_photo = [], []
            for rows in _edits_by_photo(sets):
                between.append(pairwise_lpips(rows, distance))
                from_photo.append(sum(row.distance for row in rows) / len(rows))
            reason = variant.blank or NO_EDITS
            report.rows[runner.name(variant, source)] = {
                "Pairwise LPIPS": Value.mean("pairwise_lpips", between, reason),
                "Distance": Value.mean("distance", from_photo, reason),
            }
    report.notes.append(f"The seeds are {seeds[0]} to {seeds[-1]}.")
    if runner.options.distances:
        report.notes.append(SWEEP_NOTE)
    return report


@torch.no_grad()
def pairwise_lpips(rows: Sequence[Row], distance: Distance) -> float:
    device = default_device()
    images = to_tensor([decode_png(row.image) for row in rows], device)
    with computing_in(torch.float32, device):
        gaps = [distance(images[i:], distance.describe(images[i - 1 : i])).lpips for i in range(1, len(rows))]
    return torch.cat(gaps).mean().item()


def _edits_by_photo(sets: Sequence[ImageSet]) -> Iterator[tuple[Row, ...]]:
    """Of the photos that every seed edited."""
    edited = [{r["id"] for r in column_values(s, "id", "status") if r["status"] != "skipped"} for s in sets]
    common = set.intersection(*edited) if edited else set()
    return zip(*((row for row in image_set if row.id in common) for image_set in sets), strict=True)
