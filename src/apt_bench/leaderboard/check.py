"""Validating submitted results against the released sets, and the table against the results.

`check` finds damaged, misplaced and inconsistent files. Only `rescore` shows that a model gave the answers.
"""

import math
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.result import Answers, Result, SetReport
from apt_bench.benchmark.selection import rows_at
from apt_bench.benchmark.severity import FULL, SEVERITIES, at_severity
from apt_bench.benchmark.store import COMMITTED, REPORT_FILE, ResultStore, model_key, set_key
from apt_bench.benchmark.workspace import Workspace
from apt_bench.leaderboard.api import TITLE, Leaderboard, chosen_store
from apt_bench.leaderboard.board import read_board
from apt_bench.leaderboard.independence import INDEPENDENCE_FILE
from apt_bench.leaderboard.rows import SetAtHand, released_sets
from apt_bench.metrics.scores import is_right
from apt_bench.models.identity import ModelSpec
from apt_bench.photos.pixels import Pixels, decode_png
from apt_bench.runtime.errors import InputError

TABLE_FILE = "README.md"
CHECKOUT_RESULTS = Path("leaderboard", "results")
ROUNDING = 1e-6
OTHER_HARDWARE = {"fp32": 0.01, "bf16": 0.1}
"""How far a probability may move when a result is scored again, in fp32."""

_PUBLISHED_NAME = re.compile(
    r"(?!.*\.\.)(?!.*\.onnx$)((timm|hf-hub|transformers|torchvision|open-clip|madry):)?\w[\w./@-]*", re.I
)
_PLAIN_STEPS = re.compile(r"(\w+=[\w.,+-]+)*")


def store_to_check(results: str | Path | None, released: bool, workspace: Workspace) -> ResultStore:
    """The user's own results, unless `released` asks for the installed package's."""
    if results is not None or released:
        return chosen_store(results, released)
    checkouts = [] if workspace.named else [Path.cwd(), *Path.cwd().parents]
    for store in (*(ResultStore(folder / CHECKOUT_RESULTS) for folder in checkouts), workspace.store):
        if store.folder.is_dir():
            return chosen_store(store.folder)
    raise InputError(
        f"There is nothing to check: no {CHECKOUT_RESULTS} here, and no results in {workspace.root}. Name a "
        "folder with --results, or check the installed package's own with --released."
    )


def check(store: ResultStore) -> list[str]:
    """A message for each fault. The table beside the store is checked if it lies in a leaderboard folder."""
    return list(_file_faults(store, released_sets())) or list(_table_faults(store))


def is_published(spec: ModelSpec) -> bool:
    """Whether loading it reads nothing but a library's weights. Results and manifests may come from anyone,
    so `spec.local` is not taken on trust, and a name that could stand for a file, and so for code, fails.
    """
    if spec.local or spec.checkpoint or not _PUBLISHED_NAME.fullmatch(spec.model):
        return False
    target = spec.model.rpartition(":")[2]
    # What follows the slash is an open_clip tag, which may be a path too.
    paths = filter(None, (spec.model, target, target.partition("/")[2]))
    steps = all(_PLAIN_STEPS.fullmatch(part) for part in re.split(r",(?=\w+=)", spec.preprocess or ""))
    return steps and not any(map(os.path.exists, paths))


def rescore(
    result: Result,
    image_set: ImageSet,
    probabilities: Callable[[Sequence[Pixels]], NDArray[np.float64]],
    rows: int,
) -> list[str]:
    """Faults in `rows` rows, drawn anew each time. Half are edits that the result claims to get right."""
    random, n = np.random.default_rng(), result.set.n
    claimed = random.permutation(np.flatnonzero(is_right(result, result.edited)))[: -(-rows // 2)]
    positions = list(dict.fromkeys([*claimed.tolist(), *random.permutation(n).tolist()]))[:rows]
    sides, tolerance, wrong = _sides(result), OTHER_HARDWARE[result.precision], []
    for position, row in zip(positions, rows_at(image_set, positions), strict=True):
        original, edit = decode_png(row.original), decode_png(row.image)
        found = probabilities([at_severity(original, edit, severity) for severity in sides])
        if any(
            shares.max() - shares[answers.predictions[position]] > tolerance
            or abs(shares[row.label] - answers.confidences[position]) > tolerance
            for shares, answers in zip(found, sides.values(), strict=True)
        ):
            wrong.append(row.id)
    return (
        [f"the model gives other answers in {len(wrong)} of {len(positions)} rows, such as {wrong[0]}"]
        if wrong
        else []
    )


def shown_path(path: Path) -> str:
    """In a checkout, the package reaches `leaderboard/` through a link, which this undoes."""
    real = path.resolve()
    return os.path.relpath(real) if real.is_relative_to(Path.cwd()) else str(real)


def _file_faults(store: ResultStore, released: Mapping[str, SetAtHand]) -> Iterator[str]:
    expected = {*store.result_paths(), *store.folder.glob(f"*/{REPORT_FILE}")}
    first_files: dict[object, Path] = {}
    for path in sorted(store.folder.rglob("*")):
        if path.is_dir() or path.name.startswith("."):
            continue
        if path not in expected:
            yield f"{shown_path(path)}: a result is a .json file in its set's folder, where `eval` puts it."
            continue
        try:
            record = SetReport.load(path) if path.name == REPORT_FILE else Result.load(path)
        except InputError as error:
            yield str(error)
            continue
        faults = list(_record_faults(record, path, store, released))
        if isinstance(record, Result) and not faults:
            try:
                Result.load_unedited(path)
            except InputError:
                faults.append("it was changed after `eval` stored it")
        if isinstance(record, Result):
            key = set_key(record.set), model_key(record.model), record.precision
            if first_files.setdefault(key, path) != path:
                faults.append(f"{first_files[key].name} already holds this model's result")
        yield from (f"{shown_path(path)}: {fault}." for fault in faults)


def _record_faults(
    record: Result | SetReport, path: Path, store: ResultStore, released: Mapping[str, SetAtHand]
) -> Iterator[str]:
    same_rows = (each for each in released.values() if each.manifest.digest == record.set.digest)
    reference = released.get(set_key(record.set)) or next(same_rows, None)
    if reference:
        info = reference.manifest.info
        # A release may gain flags after a result was stored. The board applies them to every result.
        own = record.set.model_copy(update={"flagged": tuple(sorted({*record.set.flagged, *info.flagged}))})
        if changed := [field for field, value in info if getattr(own, field) != value]:
            yield f"its set differs from the released {info.name} in: {', '.join(changed)}"
            return
        yield from (
            _result_faults(record, reference, _is_ranked_by_score(reference, released))
            if isinstance(record, Result)
            else _report_faults(record, reference)
        )
    elif isinstance(record, Result) and record.breaking:
        yield from _search_faults(record, released)
    elif isinstance(record, Result) or not store.result_paths(record.set):
        known = ", ".join(each.manifest.name for each in released.values()) or "none"
        yield f"its set {record.set.name} is not a released one. Released sets: {known}"
        return
    place = (
        store.result_path(record.set, record.model, record.precision)
        if isinstance(record, Result)
        else store.report_path(record.set)
    )
    if path != place:
        yield f"it belongs at {shown_path(place)}"


def _search_faults(result: Result, released: Mapping[str, SetAtHand]) -> Iterator[str]:
    """Breaking distances come from a set made for the model, which no release can hold."""
    own = set(zip(result.photo_hashes or result.ids, result.labels, strict=True))
    if [model_key(result.model)] != [*map(model_key, result.set.sources)]:
        yield "its breaking distances are not from a set made for this model"
    if not any(
        own <= set(zip(each.photo_hashes or (), each.column("label"), strict=False))
        for each in released.values()
    ):
        yield "its breaking distances are not on the photos of a released set"


def _is_ranked_by_score(reference: SetAtHand, released: Mapping[str, SetAtHand]) -> bool:
    """A release of format 2 is. Beside a panel, its other sets only fill the transfer matrix."""
    manifest = reference.manifest
    panels = [
        each
        for each in released.values()
        if each.release == reference.release and len(each.manifest.settings.sources) > 1
    ]
    return bool(manifest.photos) and manifest.settings.kind == "edits" and (reference in panels or not panels)


def _result_faults(result: Result, reference: SetAtHand, by_score: bool) -> Iterator[str]:
    manifest, clean = reference.manifest, result.clean
    if result.ids != reference.column("id"):
        yield "its ids are not those of the released set, in their order"
        return
    if by_score and not all(map(result.at, SEVERITIES)):
        yield "it lacks some of the five severities. Score it again without --severity"
    statuses, class_count = np.array(reference.column("status")), len(manifest.settings.classes)
    wrong_rows = {"the label is not the released one": np.not_equal(result.labels, reference.column("label"))}
    if result.photo_hashes:
        wrong_rows["the photo is not the released one"] = np.array(result.photo_hashes) != np.array(
            reference.photo_hashes
        )
    for severity, answers in _sides(result).items():
        side = {0: "clean", FULL: "edited"}.get(severity, f"severity {severity}")
        # The same image twice may still round differently, in another batch.
        same = np.equal(clean.predictions, answers.predictions)
        same &= np.isclose(clean.confidences, answers.confidences, rtol=0, atol=0.05)
        wrong_rows |= {
            f"the {side} answer differs on a photo that was not edited": (statuses == "skipped") & ~same,
            f"the {side} prediction is not one of the {class_count} classes": np.array(
                [prediction >= class_count for prediction in answers.predictions]
            ),
            f"the {side} confidence contradicts the prediction": _impossible(result, answers, class_count),
        }
    sources = [*map(model_key, result.set.sources)]
    if model_key(result.model) in sources and result.precision == "fp32":
        fooled = ~is_right(result, result.edited)
        if len(sources) == 1:
            differs = (
                np.where(is_right(result, clean), np.where(fooled, "fooled", "resisted"), "skipped")
                != statuses
            )
        else:
            recorded = np.array(reference.column("fooled_sources"))[:, sources.index(model_key(result.model))]
            differs = (fooled != recorded) & (statuses != "skipped")
        wrong_rows["the source model does not reproduce the status"] = differs
    for fault, wrong in wrong_rows.items():
        if wrong.any():
            yield f"{fault} in {wrong.sum()} of {len(wrong)} rows, first in {result.ids[wrong.argmax()]}"


def _sides(result: Result) -> dict[int, Answers]:
    """By severity, where 0 is the original."""
    return {0: result.clean, **result.weaker, FULL: result.edited}


def _impossible(result: Result, answers: Answers, class_count: int) -> NDArray[np.bool_]:
    """The likeliest class has at least an even share of the probability, and any other at most half."""
    confidences = np.array(answers.confidences)
    too_low, too_high = confidences < 1 / class_count - ROUNDING, confidences > 0.5 + ROUNDING
    return np.where(is_right(result, answers), too_low, too_high)


def _report_faults(report: SetReport, reference: SetAtHand) -> Iterator[str]:
    statuses = reference.column("status")
    edited = len(statuses) - statuses.count("skipped")
    if report.edited != edited:
        yield f"it counts {report.edited} edits where the released set has {edited}"
    elif edited and not math.isclose(report.success_rate or 0, statuses.count("fooled") / edited):
        yield "its success rate is not that of the released rows"


def _table_faults(store: ResultStore) -> Iterator[str]:
    table = store.folder.parent / TABLE_FILE
    current = table.read_text("utf-8", "replace") if table.is_file() else ""
    if not (current.startswith(f"# {TITLE}") or (store.folder.parent / INDEPENDENCE_FILE).is_file()):
        return
    if current != Leaderboard(read_board(store), public=True).render("md"):
        installed = store.folder.resolve() == COMMITTED.folder.resolve()
        source = ["--released"] if installed else ["--results", shown_path(store.folder)]
        command = shlex.join(["apt-bench", "leaderboard", *source, "--out", shown_path(table)])
        yield f"{shown_path(table)} does not show the current results. Refresh it with: {command}"
