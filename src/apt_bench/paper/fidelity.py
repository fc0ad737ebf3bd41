"""Table 5: how close the edits are to real photos, as distributions."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Self

import numpy as np

from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.photo_sources import open_photos
from apt_bench.benchmark.sets import choose_sets
from apt_bench.benchmark.store import set_key
from apt_bench.benchmark.workspace import Workspace
from apt_bench.evaluate.report import MIN_FID_PAIRS
from apt_bench.metrics.fid import MIN_KID_IMAGES, Distributions, Inception
from apt_bench.models.seen import SeenPhotos, fingerprint
from apt_bench.paper.options import ExperimentOptions
from apt_bench.paper.report import Report, Value
from apt_bench.paper.runner import Runner
from apt_bench.paper.variants import Variant
from apt_bench.photos.classes import Classes
from apt_bench.photos.pixels import Pixels, decode_png
from apt_bench.photos.reading import UnreadablePhoto
from apt_bench.photos.source import PhotoSource, random_key, ranks_in_class
from apt_bench.reporting.labels import set_labels
from apt_bench.runtime.console import note
from apt_bench.runtime.errors import EnvironmentFailure, InputError

PAIRS = (("edits", "originals"), ("edits", "reference"), ("originals", "reference"))
HALVES = (("edits", "the other half"), ("originals", "the other half"))
NO_REFERENCE = "The columns against a reference need --reference."
TIMM_NOTE = "The columns marked (timm) are not comparable with standard FID and KID. They use {}."
REFERENCE_NOTE = "The reference is n photos drawn by the seed, from the set's classes as far as it has them."
HALVES_NOTE = (
    "Without --reference the photos are halved, as in `eval`. Each half's edits, and for the floor its "
    "originals, are compared with the other half's originals."
)


def fidelity(runner: Runner, variants: Sequence[Variant], report: Report) -> Report:
    options = runner.options
    if (source := _open_reference(options, runner.classes)) is not None:
        Reference.draw(source, runner.photos.readable(), options.seed)  # refuses a bad one before any edit
    extractors = _extractors(options, report)
    if not any(one.distributions for one in extractors):
        note(
            f"Making no sets, since none could be measured. {' '.join(str(one.blank) for one in extractors)}"
        )
        for model in runner.sources:
            report.rows.update({runner.name(variant, model): _blank_row(extractors) for variant in variants})
        return report
    for edits in runner.edits(variants):
        if edits.image_set:
            report.rows[edits.name] = _row(extractors, edits.image_set, _reference(edits.image_set, options))
        else:
            report.rows[edits.name] = _blank_row(extractors, edits.variant.blank)
    return report


def fidelity_of_sets(options: ExperimentOptions, report: Report) -> Report:
    sets = choose_sets(options.sets, Workspace.at(options.workspace))
    references = [_reference(image_set, options) for image_set in sets]
    extractors = _extractors(options, report)
    labels = set_labels(image_set.manifest.info for image_set in sets)
    for image_set, reference in zip(sets, references, strict=True):
        report.rows[labels[set_key(image_set.manifest.info)]] = _row(extractors, image_set, reference)
    return report


@dataclass(frozen=True)
class Reference:
    """Real photos to compare a set with: as many as it has, of the same classes, and none of its own."""

    source: PhotoSource
    ids: frozenset[str]

    @classmethod
    def draw(cls, source: PhotoSource, originals: Iterable[tuple[str, int, Pixels]], seed: int) -> Self:
        """For `originals` as id, label and pixels.

        Taking the first photos would compare a few classes with all. Of a source as large as ImageNet only
        the drawn photos can be read, and those that have an original's file name.
        """
        known = [(id_, label, fingerprint(pixels)) for id_, label, pixels in originals]
        own = SeenPhotos().including(mark for _, _, mark in known)
        names = {PurePosixPath(id_).name for id_, _, _ in known}
        quota = Counter(label for _, label, _ in known)
        listed = [(photo.id, photo.label) for photo in source]
        suspects = {id_ for id_, _ in listed if PurePosixPath(id_).name in names}
        readable: set[str] = set()
        while True:
            if len(listed) < len(known):
                raise InputError(
                    f"The reference has {len(listed)} readable photos and the set has {len(known)}. FID "
                    "depends on n, so both must be as large. Give a larger --reference, or a lower --limit."
                )
            drawn = _matching(listed, quota, seed)
            tried = (drawn | suspects) - readable
            for id_, pixels in _read(source, tried):
                if own.has(pixels):
                    raise InputError(
                        f"The reference's photo {id_!r} is one of the set's, or a copy of one, so the two "
                        "would look closer than they are. Give --reference other photos."
                    )
                readable.add(id_)
            if drawn <= readable:
                return cls(source, frozenset(drawn))
            listed = [(id_, label) for id_, label in listed if id_ in readable or id_ not in tried]

    def at_size(self, size: int) -> Iterator[Pixels]:
        """At another size than the set's, the difference in sharpness would count as distance."""
        return (photo.read(size) for photo in self.source if photo.id in self.ids)


def _matching(listed: Sequence[tuple[str, int]], quota: Counter[int], seed: int) -> set[str]:
    """Each class's quota at random. Other photos make up for a class that has too few."""
    labels, random_keys = [label for _, label in listed], [random_key(seed, id_) for id_, _ in listed]
    surplus = ranks_in_class(labels, random_keys) >= [quota[label] for label in labels]
    return {listed[int(row)][0] for row in np.lexsort((np.asarray(random_keys), surplus))[: quota.total()]}


def _read(source: PhotoSource, ids: Collection[str]) -> Iterator[tuple[str, Pixels]]:
    for photo in (photo for photo in source if photo.id in ids):
        try:
            yield photo.id, photo.read()
        except UnreadablePhoto as error:
            note(f"Passing over the reference's {photo.id}: {error}")


@dataclass(frozen=True)
class Extractor:
    """One Inception network and its columns."""

    suffix: str
    """Of its metrics' names. The standard network has none."""
    pairs: Sequence[tuple[str, str]]
    distributions: Distributions | None
    blank: str | None
    """Why the network cannot be had."""

    def columns(self) -> Iterator[tuple[str, str, str, str]]:
        """Each heading, with its metric and the two groups of images that it compares."""
        for metric in ("fid", "kid"):
            name = metric.upper() + (f" ({self.suffix.lstrip('_')})" if self.suffix else "")
            yield from (
                (f"{name}, {first} to {second}", metric, first, second) for first, second in self.pairs
            )

    def blank_values(self, reason: str | None = None) -> dict[str, Value]:
        return {
            heading: Value(metric + self.suffix, blank=reason or self.blank)
            for heading, metric, _, _ in self.columns()
        }

    def values(self, image_set: ImageSet, reference: Reference | None) -> dict[str, Value]:
        if self.distributions is None:
            return self.blank_values()
        if self.pairs == HALVES:
            return self._between_halves(self.distributions.inception, image_set)
        return self._between_groups(self.distributions, image_set, reference)

    def _between_halves(self, inception: Inception, image_set: ImageSet) -> dict[str, Value]:
        photos = len({row.photo_hash for row in image_set})
        least = {"fid": MIN_FID_PAIRS, "kid": 2 * MIN_KID_IMAGES}
        found = inception.against_other_photos(image_set) if photos >= min(least.values()) else {}
        values = {}
        for heading, metric, first, _ in self.columns():
            if photos < least[metric]:
                values[heading] = Value(metric + self.suffix, photos, blank=_too_few(heading, least[metric]))
            else:
                value = found[metric if first == "edits" else f"{metric}_floor"]
                values[heading] = Value(metric + self.suffix, photos // 2, value)
        return values

    def _between_groups(
        self, distributions: Distributions, image_set: ImageSet, reference: Reference | None
    ) -> dict[str, Value]:
        n, least = len(image_set), {"fid": MIN_FID_PAIRS, "kid": MIN_KID_IMAGES}
        groups = {
            "edits": distributions.group(decode_png(row.image) for row in image_set),
            "originals": distributions.group(decode_png(row.original) for row in image_set),
        }
        if reference:
            groups["reference"] = distributions.group(reference.at_size(image_set.manifest.settings.size))
        values = {}
        for heading, metric, first, second in self.columns():
            name = metric + self.suffix
            if second not in groups:
                values[heading] = Value(name, n, blank=NO_REFERENCE)
            elif n < least[metric]:
                values[heading] = Value(name, n, blank=_too_few(heading, least[metric]))
            elif metric == "fid":
                values[heading] = Value(name, n, distributions.fid(groups[first], groups[second]))
            else:
                kid = distributions.kid(groups[first], groups[second], second == "originals")
                values[heading] = Value(name, n, kid.mean, sd=kid.sd)
        return values


def _extractors(options: ExperimentOptions, report: Report) -> list[Extractor]:
    """timm's and the standard one. Adds notes on them to the report."""
    given = Inception.from_file(Path(options.fid_weights).expanduser()) if options.fid_weights else None
    has_reference = options.reference is not None
    report.notes.append(REFERENCE_NOTE if has_reference else HALVES_NOTE)
    extractors = []
    for suffix, pairs, load, text in (
        ("_timm", PAIRS if has_reference else HALVES, Inception.from_timm, TIMM_NOTE),
        ("", PAIRS, lambda: given or Inception.published(), "Standard FID and KID use {}."),
    ):
        try:
            inception = load()
        except (InputError, EnvironmentFailure) as error:
            extractors.append(Extractor(suffix, pairs, None, str(error)))
        else:
            report.notes.append(text.format(inception.description))
            extractors.append(Extractor(suffix, pairs, Distributions(inception), None))
    return extractors


def _row(
    extractors: Sequence[Extractor], image_set: ImageSet, reference: Reference | None
) -> dict[str, Value]:
    return {
        heading: replace(value, set=str(image_set.folder), photos=len(image_set))
        for extractor in extractors
        for heading, value in extractor.values(image_set, reference).items()
    }


def _blank_row(extractors: Sequence[Extractor], reason: str | None = None) -> dict[str, Value]:
    return {heading: value for one in extractors for heading, value in one.blank_values(reason).items()}


def _too_few(heading: str, least: int) -> str:
    return f"{heading.partition(',')[0]} needs at least {least} photos."


def _open_reference(options: ExperimentOptions, classes: Classes) -> PhotoSource | None:
    if options.reference is None:
        return None
    return open_photos(options.reference, classes, options.reference_photos, options.workspace)


def _reference(image_set: ImageSet, options: ExperimentOptions) -> Reference | None:
    if (source := _open_reference(options, image_set.classes)) is None:
        return None
    return Reference.draw(source, ((r.id, r.label, decode_png(r.original)) for r in image_set), options.seed)
