"""An evaluation as tables for people, and as JSON."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.result import Result, SetReport
from apt_bench.benchmark.set_figures import written_figures
from apt_bench.benchmark.severity import SEVERITIES
from apt_bench.benchmark.store import model_key
from apt_bench.benchmark.workspace import SAMPLE
from apt_bench.evaluate.baseline import is_same_model
from apt_bench.evaluate.scoring import Evaluation
from apt_bench.metrics.scores import Estimate, Outcomes, Scores
from apt_bench.models.identity import ModelIdentity
from apt_bench.reporting.labels import model_labels
from apt_bench.runtime.markup import terminal_text

JSON_FIGURES = (
    "clean_accuracy",
    "accuracy",
    "confidence_drop",
    "success_rate",
    "score",
    "clear_success_rate",
    "breaking_distance",
)
NO_VALUE = "-"
SET_LINES = {
    "Source fooled": (
        "success_rate",
        "{success_rate} of {report.edited} edits; {success_after_jpeg} after JPEG, "
        "{success_after_blur} after blur",
    ),
    "LPIPS": ("lpips", "{lpips}; the largest distance is {max_distance}"),
    "Worst local change": ("local_distance", "{local_distance}; the largest is {max_local_distance}"),
    "CLIP similarity": ("clip_similarity", "{clip_similarity}"),
    "CLIP retention, top-1": ("clip_top1", "{clip_top1} (clean: {clip_top1_clean})"),
    "CLIP retention, top-5": ("clip_top5", "{clip_top5} (clean: {clip_top5_clean})"),
    "FID": ("fid", "{report.fid:.2f} at n = {report.set.n}; compare only at equal n"),
    "FID, timm's Inception": ("fid_timm", "{fid_timm} (real photos: {fid_timm_floor})"),
    "KID, timm's Inception": ("kid_timm", "{kid_timm} (real photos: {kid_timm_floor})"),
}
"""By title: the figure without which the line is blank, and the line."""


def remarks(evaluation: Evaluation) -> Iterator[str]:
    """What must be said in either format."""
    if any(is_sample(image_set) for image_set in evaluation.sets):
        yield (
            f"`{SAMPLE.name}` is a demonstration: 20 photos are too few to compare models or to report. "
            "Use a released set, or generate one."
        )
    if evaluation.left_out:
        yield "Roster models that were not scored:"
        yield from (f"  {model}: {reason}" for model, reason in evaluation.left_out.items())
    if evaluation.checks:
        labels = _labels(evaluation)
        for check in evaluation.checks:
            word, result = "PASS" if check.passed else "FAIL", check.result
            yield f"{word} {labels[result.model]} on {result.set.name}: {check.finding}"
        failed = sum(not check.passed for check in evaluation.checks)
        total = len(evaluation.checks)
        verdict = f"The gate failed {failed} of {total} checks." if failed else "The gate passed."
        pairs = zip(evaluation.results, evaluation.baselines, strict=True)
        twins = dict.fromkeys(_twin(labels[ours.model], ours, theirs) for ours, theirs in pairs if theirs)
        yield " ".join([verdict, *filter(None, twins)])


def _twin(label: str, result: Result, baseline: Result) -> str | None:
    """An unchanged model is no worse, so it passes. But the same file may have been fetched twice."""
    if result.model.weights != baseline.model.weights:
        return None
    if is_same_model(result, baseline):
        found = "are the same model, so nothing new was compared"
    else:
        found = "have the same weights, so only their code or options were compared"
    return f"{label} and the baseline {found}. If you expected new weights, check both files."


def is_sample(image_set: ImageSet) -> bool:
    """By digest too, since a copy of it proves no more."""
    if image_set.folder == SAMPLE:
        return True
    return SAMPLE.is_dir() and image_set.manifest.digest == ImageSet.open(SAMPLE).manifest.digest


def _labels(evaluation: Evaluation) -> dict[ModelIdentity, str]:
    """Unlike on a leaderboard, a model that was given two names keeps both."""
    models = {result.model for result in [*evaluation.results, *filter(None, evaluation.baselines)]}
    return {
        model: model_labels(other for other in models if other.name == model.name)[model_key(model)]
        for model in models
    }


def as_json(evaluation: Evaluation) -> str:
    labels, entries = _labels(evaluation), []
    for result, baseline in zip(evaluation.results, evaluation.baselines, strict=True):
        report = evaluation.reports.get(result.set)
        entries.append(
            _figures(result, labels)
            | {
                "result": str(evaluation.store.result_path(result.set, result.model, result.precision)),
                "set_metrics": report and report.model_dump(exclude={"format_version", "set"}),
                "baseline": baseline and _figures(baseline, labels),
                "same_as_baseline": baseline and is_same_model(result, baseline),
                "gate": [
                    {"rule": check.rule, "passed": check.passed, "finding": check.finding}
                    for check in evaluation.checks
                    if check.result is result
                ],
            }
        )
    return json.dumps(entries, indent=1)


def _figures(result: Result, labels: dict[ModelIdentity, str]) -> dict[str, Any]:
    scores = Scores.of(result)
    estimates = {name: getattr(scores, name) for name in JSON_FIGURES}
    values = {name: one and one.value for name, one in estimates.items()}
    return {
        "model": labels[result.model],
        "set": result.set.name,
        "n": scores.n,
        **values,
        "severities": scores.severities and [one and one.value for one in scores.severities],
        "white_box": result.white_box,
        "transfer": None if result.white_box else values["success_rate"],
        "intervals": {name: one and [one.low, one.high] for name, one in estimates.items()},
        "precision": result.precision,
        "weights": result.model.weights,
        "preprocessing": result.model.preprocessing.model_dump(),
        "set_digest": result.set.digest,
        "source_model": result.set.source_names,
    }


def as_text(evaluation: Evaluation) -> str:
    labels, lines = _labels(evaluation), []
    attacked: list[tuple[str, Result]] = []
    for info in (image_set.manifest.info for image_set in evaluation.sets):
        pairs = [
            pair for pair in zip(evaluation.results, evaluation.baselines, strict=True) if pair[0].set == info
        ]
        # Sorting is stable, so without scores the models stay in the order that they were named.
        ranked = sorted((result for result, _ in pairs), key=_descending_score)
        rows = [(labels[result.model], result) for result in ranked]
        for baseline in {id(one): one for _, one in pairs if one}.values():
            own = "" if baseline.set.digest == info.digest else ", on its own set"
            rows.append((f"{labels[baseline.model]} (baseline{own})", baseline))
        photos, kept = Outcomes.of(ranked[0]).count(), info.n - len(info.flagged)
        copies = f" in {kept} rows" if kept != photos else ""
        flagged = f" and {len(info.flagged)} flagged ones that are left out" if info.flagged else ""
        lines += [
            f"{info.name}: {photos} photos{copies}{flagged}, recipe {info.recipe_name}, made for "
            f"{info.source_names} (digest {info.digest[:12]}), scored in {ranked[0].precision}",
            "",
            *_tables([(label, result, Scores.of(result)) for label, result in rows]),
        ]
        attacked += [(label, result) for label, result in rows if result.breaking]
        if report := evaluation.reports.get(info):
            lines += [*_set_figures(report), ""]
    lines += [
        "Brackets hold 95% intervals. The success rate is the share of the photos that a model gets right",
        "whose edit it gets wrong: white-box on a set made for it, else transfer. A clear success names a",
        "class far from the true one. Severity 5 is the full edit, and the score is the mean of the five.",
    ]
    if attacked:
        lines.append(
            "The breaking distance is the median, over photos, of the least change found to fool a model."
        )
    lines.append(f"Results are in {evaluation.store.folder}.")
    if closing := list(remarks(evaluation)):
        lines += ["", *closing]
    return "\n".join(map(terminal_text, lines))


def _descending_score(result: Result) -> float:
    score = Scores.of(result).score
    return -score.value if score else 0.0


def _tables(rows: Sequence[tuple[str, Result, Scores]]) -> Iterator[str]:
    """The figures of the full edit, then those of the severities. A column that no row has is left out."""
    labels, scores = [label for label, _, _ in rows], [one for _, _, one in rows]
    yield from _table(
        labels,
        {
            "Clean\naccuracy": [_percent(one.clean_accuracy) for one in scores],
            "Accuracy": [_percent(one.accuracy) for one in scores],
            "Confidence\ndrop": [_decimal(one.confidence_drop, ".3f") for one in scores],
            "Success\nrate": [_percent(one.success_rate) or "undefined" for one in scores],
            "Clear\nsuccess": [_percent(one.clear_success_rate) for one in scores],
            "Breaking\ndistance": [_decimal(one.breaking_distance, ".3g") for one in scores],
            "Attack": ["white-box" if result.white_box else "transfer" for _, result, _ in rows],
        },
    )
    if any(one.severities for one in scores):
        curves = [one.severities or (None,) * (len(SEVERITIES) - 1) + (one.accuracy,) for one in scores]
        columns = {
            f"Severity\n{k}": [one and f"{one.value:.1%}" for one in column]
            for k, column in zip(SEVERITIES, zip(*curves, strict=True), strict=True)
        }
        yield from _table(labels, columns | {"Score": [_percent(one.score) for one in scores]})


def _table(labels: Iterable[str], columns: dict[str, list[str | None]]) -> list[str]:
    shown = {heading: cells for heading, cells in columns.items() if any(cells)}
    table = Table("Model", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in shown:
        table.add_column(heading, justify="left" if heading == "Attack" else "right")
    for label, *cells in zip(labels, *shown.values(), strict=True):
        table.add_row(terminal_text(label), *(cell or NO_VALUE for cell in cells))
    # Wider than any table, so that no name or figure is ever cut to fit.
    console = Console(width=10_000, markup=False, emoji=False, highlight=False, color_system=None)
    with console.capture() as captured:
        console.print(table)
    return [*(line.rstrip() for line in captured.get().splitlines()), ""]


def _percent(estimate: Estimate | None) -> str | None:
    if estimate is None:
        return None
    return f"{estimate.value:.1%}\n[{100 * estimate.low:.1f}, {100 * estimate.high:.1f}]"


def _decimal(estimate: Estimate | None, style: str) -> str | None:
    if estimate is None:
        return None
    return f"{estimate.value:{style}}\n[{estimate.low:{style}}, {estimate.high:{style}}]"


def _set_figures(report: SetReport) -> Iterator[str]:
    written = written_figures(report)
    for title, (figure, template) in SET_LINES.items():
        if figure not in written:
            text = f"{NO_VALUE} ({report.blank.get(figure, 'not measured')})"
        else:
            text = template.format(report=report, **written)
            if curve := written.get(f"{figure}_by_severity"):
                text += f"; by severity {curve}; reversed {written[f'{figure}_reversed']}"
        yield f"{title:<23}{text}"
