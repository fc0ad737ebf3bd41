"""Measuring a set itself. Each figure is computed once and stored; a blank one is tried again later."""

import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from filelock import FileLock

from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.manifest import SetInfo
from apt_bench.benchmark.result import SetReport
from apt_bench.benchmark.rows import Row
from apt_bench.benchmark.set_figures import NO_EDITS
from apt_bench.benchmark.sets import SetSource, choose_sets
from apt_bench.benchmark.sharing.releases import released
from apt_bench.benchmark.store import COMMITTED, REPORT_FILE, ResultStore
from apt_bench.benchmark.workspace import Workspace
from apt_bench.evaluate.scoring import open_store
from apt_bench.metrics.clip import CLIP_FIGURES, clip_figures
from apt_bench.models.clip import Clip, load_clip
from apt_bench.photos.pixels import decode_png
from apt_bench.runtime.errors import EnvironmentFailure, InputError
from apt_bench.runtime.read_ahead import read_ahead

if TYPE_CHECKING:
    from apt_bench.metrics.fid import Inception

MIN_FID_PAIRS = 100
RETRY_SECONDS = 24 * 3600
"""After which `eval` asks again for the standard Inception file. Where it is blocked, each try is a wait."""
TIMM_FIGURES = ("fid_timm", "fid_timm_floor", "kid_timm", "kid_timm_floor")
_MEANS = ("success_rate", "success_after_jpeg", "success_after_blur", "lpips", "local_distance")
_MAXIMA = ("max_distance", "max_local_distance")
_ON_THE_SOURCE = set(_MEANS[:3])


def measure_set(
    image_set: SetSource,
    *,
    fid_weights: str | Path | None = None,
    workspace: Workspace | str | Path | None = None,
    results: str | Path | None = None,
) -> SetReport:
    """The stored report of one set, completed as far as the networks can be had."""
    workspace = Workspace.at(workspace)
    sets = choose_sets(image_set, workspace)
    if len(sets) != 1:
        names = ", ".join(one.name for one in sets)
        raise InputError(f"{image_set} stands for {len(sets)} sets ({names}). Measure each by its name.")
    return SetMeasurer(open_store(workspace, results), workspace.cache, fid_weights, retry=True).measure(
        sets[0]
    )


class SetMeasurer:
    """Loads CLIP and Inception only when a figure is missing, and at most once.

    With `retry` it goes after every blank figure, even of a released set or after a recent failure.
    """

    def __init__(
        self, store: ResultStore, cache: Path, fid_weights: str | Path | None = None, retry: bool = False
    ) -> None:
        self._store, self._cache, self._retry = store, cache, retry
        # Reading it now refuses a wrong file before the long work.
        self._given = _inception_class().from_file(Path(fid_weights).expanduser()) if fid_weights else None

    def measure(self, image_set: ImageSet) -> SetReport:
        info = image_set.manifest.info
        path = self._store.report_path(info)
        with FileLock(self._cache / "locks" / f"report-{info.digest[:32]}"):
            saved = _load(path, info)
            release = _released_report(info)
            found = [one for one in (saved, release) if one]
            report = max(found, key=lambda one: len(one.networks)) if found else self._from_rows(image_set)
            if not report.describes(info):
                report = report.model_copy(update=edit_figures(image_set).model_dump(include=_ON_THE_SOURCE))
            report = report.model_copy(update={"set": info})
            steps = [self._with_clip, self._with_timm] if self._retry or not release else []
            if self._retry or self._given or (not release and self._is_worth_asking(saved, path)):
                steps.append(self._with_fid)
            for complete in steps:
                report = complete(report, image_set)
                # Saving a blank FID again records when it was last tried.
                if report != saved or (complete == self._with_fid and "fid" in report.blank):
                    report.save(path)
                    saved = report
            if report != saved:
                report.save(path)
        return report

    def _from_rows(self, image_set: ImageSet) -> SetReport:
        """Or the report of the same rows for another source, which has the costly figures."""
        info = image_set.manifest.info
        twins = (
            _load(path, info)
            for path in sorted(self._store.folder.glob(f"{info.digest[:16]}*/{REPORT_FILE}"))
        )
        return next(filter(None, twins), None) or edit_figures(image_set)

    def _is_worth_asking(self, saved: SetReport | None, path: Path) -> bool:
        if saved is None or "fid" not in saved.blank or time.time() - path.stat().st_mtime > RETRY_SECONDS:
            return True
        return any(Path(torch.hub.get_dir()).glob("checkpoints/weights-inception-*"))

    @cached_property
    def _clip(self) -> Clip:
        return load_clip()

    @cached_property
    def _standard_inception(self) -> Inception:
        return self._given or _inception_class().published()

    @cached_property
    def _timm_inception(self) -> Inception:
        return _inception_class().from_timm()

    def _with_clip(self, report: SetReport, image_set: ImageSet) -> SetReport:
        def compute() -> SetReport:
            return _updated(report, *clip_figures(self._clip, image_set), {"clip": self._clip.name})

        return report if report.clip_top1_by_severity else _or_blank(compute, report, CLIP_FIGURES)

    def _with_timm(self, report: SetReport, image_set: ImageSet) -> SetReport:
        def compute() -> SetReport:
            values = self._timm_inception.against_other_photos(image_set)
            named = {figure: values[figure.replace("_timm", "")] for figure in TIMM_FIGURES}
            return _updated(report, named, {}, {"fid_timm": self._timm_inception.description})

        if report.fid_timm is not None:
            return report
        return _too_small(report, TIMM_FIGURES) or _or_blank(compute, report, TIMM_FIGURES)

    def _with_fid(self, report: SetReport, image_set: ImageSet) -> SetReport:
        def compute() -> SetReport:
            inception = self._standard_inception
            return _updated(report, {"fid": inception.fid(image_set)}, {}, {"fid": inception.description})

        if report.fid is not None and (
            not self._given or self._given.description == report.networks.get("fid")
        ):
            return report
        return _too_small(report, ["fid"]) or _or_blank(compute, report, ["fid"])


def edit_figures(image_set: ImageSet) -> SetReport:
    """The figures that need no network."""
    edits = (row for row in image_set if row.status != "skipped")
    rows = np.array(
        [
            (
                row.status == "fooled",
                row.fooled_after_jpeg,
                row.fooled_after_blur,
                lpips,
                row.local_distance,
                row.distance,
            )
            for row, lpips in read_ahead(_lpips, edits, 16, torch.device("cpu"))
        ]
    )
    report = SetReport(set=image_set.manifest.info, edited=len(rows))
    if not len(rows):
        return report.model_copy(update={"blank": dict.fromkeys(_MEANS + _MAXIMA, NO_EDITS)})
    values = [*rows[:, :5].mean(0).tolist(), *rows[:, [5, 4]].max(0).tolist()]
    return report.model_copy(update=dict(zip(_MEANS + _MAXIMA, values, strict=True)))


def _lpips(row: Row) -> float:
    """A row's distance is LPIPS plus the mean squared error, so VGG need not run again."""
    change = (decode_png(row.image).astype(np.int32) - decode_png(row.original)) / 255
    return max(0.0, row.distance - float(np.square(change).mean()))


def _load(path: Path, info: SetInfo) -> SetReport | None:
    with suppress(FileNotFoundError, InputError):
        if (report := SetReport.load(path)).set.digest == info.digest:
            return report
    return None


def _released_report(info: SetInfo) -> SetReport | None:
    reports = [each.listing.report for each in released() if each.manifest.digest == info.digest]
    if reports:
        reports.insert(0, _load(COMMITTED.report_path(info), info))
    return next((report for report in reports if report and report.describes(info)), None)


def _inception_class() -> type[Inception]:
    """Most runs need no FID, and importing torch-fidelity takes time."""
    from apt_bench.metrics.fid import Inception

    return Inception


def _too_small(report: SetReport, figures: Iterable[str]) -> SetReport | None:
    reason = f"FID needs at least {MIN_FID_PAIRS} pairs, and the set has {report.set.n}."
    return _updated(report, {}, dict.fromkeys(figures, reason), {}) if report.set.n < MIN_FID_PAIRS else None


def _or_blank(compute: Callable[[], SetReport], report: SetReport, figures: Iterable[str]) -> SetReport:
    try:
        return compute()
    except (InputError, EnvironmentFailure) as error:
        reason = str(error)
    except Exception as error:  # scores must not be lost to a side metric, whatever its library raises
        reason = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    # Reports are committed and published, so a file is named without its folders.
    reason = re.sub(r"(?<![\w:/.])/(?:[^\s/]+/)+", "", reason)
    # A figure that is already there stays, with the network that gave it.
    return _updated(report, {}, {name: reason for name in figures if getattr(report, name) is None}, {})


def _updated(
    report: SetReport, values: Mapping[str, object], blank: Mapping[str, str], networks: Mapping[str, str]
) -> SetReport:
    """Validated, so that a figure that is not finite is refused."""
    reasons = {name: reason for name, reason in {**report.blank, **blank}.items() if name not in values}
    fields = {**values, "blank": reasons, "networks": {**report.networks, **networks}}
    return SetReport.model_validate(dict(report) | fields)
