"""Scoring models on sets: `score` in Python, and the same `Evaluation` behind `apt-bench eval`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import get_args

import torch
from torch import nn

from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.manifest import SetInfo
from apt_bench.benchmark.result import BreakingDistances, Circumstances, Result, SetReport
from apt_bench.benchmark.sets import SetSource, choose_sets
from apt_bench.benchmark.severity import FULL, SEVERITIES, check_severity
from apt_bench.benchmark.store import ResultStore, model_key
from apt_bench.benchmark.workspace import Workspace
from apt_bench.evaluate.baseline import baseline_for, load_baseline
from apt_bench.evaluate.evidence import Check, outdated
from apt_bench.evaluate.gate import Gate
from apt_bench.evaluate.held_out import TrainingFolder, refuse_seen_set
from apt_bench.evaluate.prediction import Job, Predictor
from apt_bench.metrics.scores import ENOUGH_PHOTOS, Scores
from apt_bench.models.classifier import Classifier
from apt_bench.models.loading import ModelOptions, load_classifier
from apt_bench.models.masking import masks_gradient
from apt_bench.models.matching import for_classes
from apt_bench.photos.classes import Classes
from apt_bench.photos.source import Photo
from apt_bench.runtime.console import note, worker_rank
from apt_bench.runtime.device import fast_dtype, keep_freed_memory
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.records import Precision

Model = str | nn.Module | Classifier


def score(
    model: Model,
    sets: SetSource | Iterable[SetSource] | None = None,
    *,
    options: ModelOptions | None = None,
    severity: int | None = None,
    precision: Precision = "fp32",
    fresh: bool = False,
    workspace: Workspace | str | Path | None = None,
    results: str | Path | None = None,
) -> list[Result]:
    """One stored result per distinct set, in order. `Scores.of(result)` gives its figures.

    Without `sets`, scores every set in the workspace, or the bundled `sample`. With a `severity`, scores that
    one and the full edit in place of all five. `fresh` reuses no stored result, as for any module or factory.
    `results` is a folder to store into in place of the workspace's.
    """
    models = [(model, options or ModelOptions())]
    request = Request(
        Workspace.at(workspace), models, sets, severity, precision, fresh, results, for_gate=True
    )
    return Evaluation(request).run()


def open_store(workspace: Workspace, results: str | Path | None) -> ResultStore:
    store = workspace.store if results is None else ResultStore(Path(results).expanduser())
    if any(path.is_file() for path in (store.folder, *store.folder.parents)):
        raise InputError(f"Results cannot go to {store.folder}: a file is in the way. Name a folder.")
    return store


class Scorer:
    """A classifier and the sets it will answer on. Everything that can be refused is, before `run`."""

    def __init__(self, classifier: Classifier, precision: Precision, severity: int | None = None) -> None:
        if precision not in get_args(Precision):
            raise InputError(f"There is no precision {precision!r}. Choose fp32 or bf16.")
        if classifier.precision == "bf16" != precision:
            raise InputError(
                f"This copy of {classifier.name} is rounded to bf16. Pass the original for fp32."
            )
        if precision == "bf16" and not (classifier.differentiable or list(classifier.network.parameters())):
            raise InputError(f"{classifier.name} runs in the precision it was exported in. Drop --precision.")
        if severity is not None:
            check_severity(severity)
        self.classifier, self.precision = classifier, precision
        self.severities = SEVERITIES if severity is None else sorted({severity, FULL})
        self.sets: list[ImageSet] = []
        self.own_set: ImageSet | None = None
        """The one among `sets` that `eval --attack` made for this classifier."""
        self.breaking: BreakingDistances | None = None
        """For the rows of `own_set`."""
        self._fitted: dict[Classes, Classifier] = {}

    def add(
        self,
        sets: Sequence[ImageSet],
        required: bool = True,
    ) -> None:
        """Sets that are not `required` are left out if they cannot be scored, as long as one is left.

        A set cannot be scored if it has other classes, or photos that the model was trained on.
        """
        refusals = []
        for image_set in sets:
            try:
                self.fitted(image_set.classes)
                refuse_seen_set(self.classifier, image_set)
            except InputError as error:
                refusals.append((image_set.name, error))
            else:
                if not any(_same(known, image_set) for known in self.sets):
                    self.sets.append(image_set)
        for name, refusal in refusals:
            if required or not self.sets:
                raise InputError(f"Cannot score {name}. {refusal}")
            note(f"Leaving out {name}. {refusal}")

    def fitted(self, classes: Classes) -> Classifier:
        """The classifier with one output for each of a set's classes."""
        if classes not in self._fitted:
            self._fitted[classes] = for_classes(self.classifier, classes)
        return self._fitted[classes]

    def result_path(self, store: ResultStore, image_set: ImageSet) -> Path:
        return store.result_path(image_set.manifest.info, self.classifier.identity, self.precision)

    def run(self, store: ResultStore, cache: Path, fresh: bool = False) -> list[Result]:
        """One result for each of `sets`. Unless `fresh`, a library's model reuses those that are stored."""
        if self.precision == "bf16" and fast_dtype(self.classifier.device) != torch.bfloat16:
            note("This hardware has no native bf16, so fp32 would be faster.")
        keep_freed_memory()
        fresh = fresh or self.classifier.user_code
        predictors = {
            classes: Predictor(
                one if one.precision == self.precision else one.optimized(self.precision), self.severities
            )
            for classes, one in self._fitted.items()
        }
        jobs = [Job(predictors[one.classes], one, self.result_path(store, one)) for one in self.sets]
        results = {} if fresh else {job: result for job in jobs if (result := job.reused())}
        for job, result in results.items():
            note(f"Reusing the stored result of {result.model.name} on {result.set.name}.")
            job.predictor.learn_originals(result)
        for job in jobs:
            if job not in results:
                results[job] = job.run(cache, fresh)
                job.predictor.learn_originals(results[job])  # other workers may have scored part of it
            if self.breaking and self.owns(job.image_set):
                results[job] = results[job].model_copy(update={"breaking": self.breaking})
                results[job].save(job.path)
            if doubt := doubt_about(results[job], job.image_set):
                note(doubt)
        return [results[job] for job in jobs]

    def owns(self, image_set: ImageSet) -> bool:
        return self.own_set is not None and _same(self.own_set, image_set)


@dataclass(frozen=True)
class Request:
    workspace: Workspace
    models: Sequence[tuple[Model, ModelOptions]]
    sets: SetSource | Iterable[SetSource] | None = None
    severity: int | None = None
    precision: Precision = "fp32"
    fresh: bool = False
    results: str | Path | None = None
    gate: Gate = Gate()  # noqa: RUF009 (frozen)
    baseline_model: tuple[Model, ModelOptions] | None = None
    baseline_results: Sequence[Path] = ()
    same_preprocessing: bool = False
    """Whether nothing says how the baseline's weights were trained, but that they are like the models'."""
    attack: bool = False
    """Whether each model will be given a set of its own before `Evaluation.run`."""
    for_gate: bool = False
    """Whether the results may meet a gate that the caller applies later."""

    @property
    def gated(self) -> bool:
        return self.gate != Gate() or bool(self.baseline_model or self.baseline_results)


class Evaluation:
    """Creating one checks every set and loads every model, so that bad input is refused before any work."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.store = open_store(request.workspace, request.results)
        self._stores = request.workspace.store.folder, self.store.folder
        self._refusal: str | None = None
        with self.gate_rule():
            _refuse_for_gate(request)
        stored = {
            path: result for one in request.baseline_results for path, result in load_baseline(one).items()
        }
        self._stored_baseline = list(stored.values())
        unnamed = request.sets is None and request.attack
        self.fixed_sets = [] if unnamed else choose_sets(request.sets, request.workspace)
        self.training_folders: list[TrainingFolder] = []
        """Whose photos are no evidence for a gate."""
        self.scorers, self.baseline = self._load_models()
        with self.gate_rule():
            for folder, image_set in product(self.training_folders, self.fixed_sets):
                folder.refuse_set(image_set)
        if stored:
            self._check_stored_baseline(stored)
        self.results: list[Result] = []
        self.sets: list[ImageSet] = []
        """Those that the models have results on."""
        self.baselines: list[Result | None] = []
        """What each of `results` is compared with."""
        self.checks: Sequence[Check] = ()
        self.reports: dict[SetInfo, SetReport] = {}
        self.left_out: dict[str, str] = {}
        """Why each roster model that has no result could not be scored."""

    @contextmanager
    def gate_rule(self) -> Iterator[None]:
        """Holds a refusal that only a gate calls for. Without one, the results carry it to `Gate.check`."""
        try:
            yield
        except InputError as error:
            if self.request.gated:
                raise
            self._refusal = self._refusal or str(error)

    def run(self) -> list[Result]:
        """Scores every model, and applies the gate."""
        request = self.request
        cache, fresh = request.workspace.cache, request.fresh or request.gated
        baseline = self.baseline.run(self.store, cache, fresh) if self.baseline else self._stored_baseline
        for scorer in self.scorers:
            for result, image_set in zip(scorer.run(self.store, cache, fresh), scorer.sets, strict=True):
                if reason := outdated(result):
                    note(f"Warning: {reason}")
                tested = (request.gated or request.for_gate) and not request.attack
                masked = _masked_source(scorer.classifier, image_set) if tested else None
                result = result.under(Circumstances(self._refusal, masked, self._stores))
                self.add(result, image_set, self._rival(scorer, image_set, baseline))
        # If another worker stopped on the verdict, torchrun would end the first before that one has printed.
        if request.gated and worker_rank() == 0:
            self.checks = request.gate.verdict(zip(self.results, self.baselines, strict=True)).checks
        return self.results

    def add(self, result: Result, image_set: ImageSet, baseline: Result | None = None) -> None:
        self.results.append(result)
        self.baselines.append(baseline)
        if not any(_same(known, image_set) for known in self.sets):
            self.sets.append(image_set)

    def _load_models(self) -> tuple[list[Scorer], Scorer | None]:
        request = self.request
        loaded: list[Classifier] = []
        for model, options in [*request.models, *filter(None, [request.baseline_model])]:
            loaded.append(_told_apart(load_classifier(model, options), loaded, request.gated))
            folder = TrainingFolder.of(loaded[-1])
            if folder and (request.gated or request.for_gate) and folder not in self.training_folders:
                self.training_folders.append(folder)
        models, rivals = loaded[: len(request.models)], loaded[len(request.models) :]
        scorers = [Scorer(one, request.precision, request.severity) for one in dict.fromkeys(models)]
        for scorer in scorers:
            scorer.add(self.fixed_sets, required=request.sets is not None)
        if not rivals:
            return scorers, None
        steps = {one.identity.preprocessing for one in loaded}
        if request.same_preprocessing and len(steps) > 1:
            # A baseline on the wrong preprocessing is weakened, and loses to a worse model.
            raise InputError(
                f"The model brings other preprocessing than {rivals[0].name} would get. Give "
                "--baseline-preprocess the one that the baseline was trained with, or - for its own."
            )
        baseline = Scorer(rivals[0], request.precision, request.severity)
        baseline.add([image_set for scorer in scorers for image_set in scorer.sets])
        return scorers, baseline

    def _check_stored_baseline(self, stored: Mapping[Path, Result]) -> None:
        if self.request.attack and self.request.sets is None:
            raise InputError(
                "A stored baseline has no result on a set that --attack has yet to make. Name the baseline's "
                "SET as well, or give --baseline a model, which is then attacked too."
            )
        files, digests = {path.resolve() for path in stored}, {one.manifest.digest for one in self.fixed_sets}
        for scorer in self.scorers:
            for image_set in scorer.sets:
                baseline_for(image_set.manifest.info, self._stored_baseline)
                if scorer.result_path(self.store, image_set).resolve() in files:
                    # The next run would otherwise compare the model with itself, and pass.
                    self.store = ResultStore(self.request.workspace.root / "candidates")
                    note(f"Storing results in {self.store.folder}, so as not to replace the baseline.")
        for path in self.request.baseline_results:
            results = [result for file, result in stored.items() if file.is_relative_to(path)]
            if not any(result.set.digest in digests for result in results):
                raise InputError(
                    f"--baseline {path} would have no effect: it was scored on {results[0].set.name}. "
                    "Name that SET too, or leave it out."
                )

    def _rival(self, scorer: Scorer, image_set: ImageSet, baseline: Sequence[Result]) -> Result | None:
        """The baseline's result that is the fair match for this model's on this set, if there is any."""
        if not self.baseline:
            fixed = any(_same(image_set, one) for one in self.fixed_sets)
            return baseline_for(image_set.manifest.info, baseline) if baseline and fixed else None
        if scorer.owns(image_set) and self.baseline.own_set:
            image_set = self.baseline.own_set  # each faces the attack that was made for it
        elif any(other.owns(image_set) for other in self.scorers):
            return None
        return next(r for r, one in zip(baseline, self.baseline.sets, strict=True) if _same(one, image_set))


def _same(first: ImageSet, second: ImageSet) -> bool:
    return first.manifest.identity == second.manifest.identity


def _refuse_for_gate(request: Request) -> None:
    if request.severity in SEVERITIES and request.severity != FULL:
        raise InputError(
            f"A gate is on the full edit or on the score, never on severity {request.severity}. "
            "Drop --severity."
        )
    # Its verdict would hang on what lies in the workspace.
    if request.sets is None and not request.attack:
        workspace = request.workspace
        found = ", ".join(workspace.set_names()) or "none"
        raise InputError(f"Name each SET to gate on, or add --attack. Sets in {workspace.root}: {found}.")


def _told_apart(classifier: Classifier, earlier: Sequence[Classifier], gated: bool) -> Classifier:
    """An earlier model named again, or else `classifier` with an identity that no earlier one has."""
    twins = [other for other in earlier if other.identity == classifier.identity]
    if not twins:
        return classifier
    size = classifier.identity.preprocessing.size
    noise = torch.randn(2, 3, size, size, generator=torch.Generator().manual_seed(0))
    # A gate cannot rest on this probe, since a user's code may differ on other images.
    if not (gated and classifier.user_code) and torch.allclose(
        twins[0].score(noise), classifier.score(noise), atol=1e-4
    ):
        return twins[0]
    name = f"{classifier.name}~{len(earlier) + 1}"
    note(f"Two models called {classifier.name} have equal weights but may differ. The later is {name}.")
    return load_classifier(classifier, ModelOptions(name=name))


def doubt_about(result: Result, image_set: ImageSet) -> str | None:
    """A warning with the likely causes, if the clean accuracy is implausible."""
    clean, chance = Scores.of(result).clean_accuracy, 1 / len(image_set.classes)
    source_accuracy = 1 - image_set.manifest.counts.get("skipped", 0) / len(image_set)
    enough = len(image_set) >= ENOUGH_PHOTOS
    if clean.value <= chance + 0.1 * (1 - chance) or (enough and clean.low <= chance):
        finding = f"near chance ({chance:.1%})"
    elif enough and clean.high < source_accuracy / 2:
        finding = f"under half that of the set's source model ({source_accuracy:.1%})"
    else:
        return None
    return (
        f"Warning: the clean accuracy of {result.model.name} on {result.set.name} is {clean.value:.1%}, "
        f"{finding}, so its other figures say little. Likely causes: its outputs are in another class order "
        "(--classes); its preprocessing is wrong, or it normalises twice (--preprocess); its weights are "
        "untrained or the wrong ones (--checkpoint); the set's labels are wrong."
    )


@torch.inference_mode(False)
def _masked_source(classifier: Classifier, image_set: ImageSet) -> str | None:
    """A set that was made with a masked gradient lets its source pass."""
    info = image_set.manifest.info
    is_source = model_key(classifier.identity) in map(model_key, info.sources)
    photos = (Photo(row.id, row.label, file=row.original) for row in image_set)
    if is_source and not info.made_by_attack and masks_gradient(classifier, photos):
        return (
            "The set may have been made with its gradient, which it masks, and then it would only look "
            "robust. Use --attack."
        )
    return None
