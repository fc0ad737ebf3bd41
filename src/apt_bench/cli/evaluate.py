"""`apt-bench eval`."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, get_args

import typer

from apt_bench.cli.attack_options import AttackFlags, RecipeOption
from apt_bench.cli.model_options import NOT_GIVEN, FidWeights, ModelFlags, holds_for_all, repeated
from apt_bench.cli.options import OptionGroup, WorkspaceOption, with_option_groups
from apt_bench.cli.photo_options import PhotoFlags
from apt_bench.runtime.errors import InputError

if TYPE_CHECKING:
    from apt_bench.benchmark.result import Result
    from apt_bench.evaluate.gate import Gate
    from apt_bench.models.loading import ModelOptions

WEIGHT_SUFFIXES = (".pt", ".pth", ".tar", ".ckpt", ".bin", ".safetensors")


def _threshold(what: str) -> object:
    return typer.Option(metavar="X", help=f"Exit with 1 if {what}.")


@dataclass(frozen=True)
class GateFlags(OptionGroup):
    min_accuracy: Annotated[float | None, _threshold("accuracy on the full edits is below this fraction")] = (
        None
    )
    max_success_rate: Annotated[float | None, _threshold("a success rate is above this fraction")] = None
    min_score: Annotated[
        float | None, _threshold("the score over five severities is below this fraction")
    ] = None
    min_breaking_distance: Annotated[
        float | None, _threshold("--attack finds a breaking distance below this")
    ] = None
    baseline: Annotated[
        list[str] | None,
        repeated(
            "--baseline",
            "CHECKPOINT|MODEL|RESULT",
            "Exit with 1 if a paired test finds a model worse than this one. A CHECKPOINT goes into the "
            "same --model. RESULT is a stored result, repeated for several sets, or a --results folder.",
        ),
    ] = None
    baseline_checkpoint: Annotated[
        str | None, typer.Option(metavar="FILE", help="--checkpoint for a baseline model.")
    ] = None
    baseline_classes: Annotated[
        str | None,
        typer.Option(metavar="FILE|DIR|A,B,C", help="--classes for a baseline model, or - for its own."),
    ] = None
    baseline_preprocess: Annotated[
        str | None, typer.Option(metavar="SPEC", help="--preprocess for a baseline model, or - for its own.")
    ] = None

    def gate(self) -> Gate:
        from apt_bench.evaluate.gate import Gate

        return Gate(self.min_accuracy, self.max_success_rate, self.min_score, self.min_breaking_distance)

    def stored_baseline(self) -> list[Path]:
        """Empty where the baseline is a model."""
        from apt_bench.models.from_folder import is_tuned_folder

        paths = [Path(value).expanduser() for value in self.baseline or []]
        if all(
            path.suffix.lower() == ".json" or (path.is_dir() and not is_tuned_folder(path)) for path in paths
        ):
            return paths
        if len(paths) > 1:
            raise InputError("--baseline takes one model, or else stored results only.")
        return []

    def baseline_model(self, models: list[tuple[str, ModelOptions]]) -> tuple[str, ModelOptions] | None:
        """It takes the models' classes and preprocessing where one more --model would."""
        from apt_bench.models.loading import ModelOptions

        given = {"classes": self.baseline_classes, "preprocess": self.baseline_preprocess}
        checkpoint = self.baseline_checkpoint
        if self.stored_baseline() or not (self.baseline or checkpoint):
            _refuse_unused(
                [f"baseline_{key}" for key, value in (given | {"checkpoint": checkpoint}).items() if value],
                "--baseline MODEL",
            )
            return None
        model = self.baseline[0] if self.baseline else None
        if model and model.lower().endswith(WEIGHT_SUFFIXES) and not checkpoint:
            model, checkpoint = None, model
        architectures = [name for name, _ in models]
        if model is None and len(set(architectures)) > 1:
            raise InputError(
                f"Say which model takes it: --baseline MODEL --baseline-checkpoint {checkpoint}."
            )
        options = {"checkpoint": checkpoint}
        for option, value in given.items():
            theirs = {getattr(one, option) for _, one in models}
            shared = checkpoint and holds_for_all(
                option, [*architectures, model or architectures[0]], [checkpoint] * (len(models) + 1)
            )
            if value is None and shared:
                if len(theirs) > 1:
                    raise InputError(f"The models differ in --{option}. Give --baseline-{option} too.")
                [value] = theirs
            elif value is None and option == "preprocess" and any(theirs):
                # A baseline on the wrong preprocessing is weakened, and loses to a worse model.
                raise InputError(
                    "--preprocess may or may not be meant for the baseline too. Give --baseline-preprocess "
                    f"the one that it was trained with, or {NOT_GIVEN} for its own."
                )
            options[option] = None if value == NOT_GIVEN else value
        return model or architectures[0], ModelOptions(**options)

    def assumes_same_preprocessing(self, models: list[tuple[str, ModelOptions]]) -> bool:
        """Whether the baseline is bare weights beside a `finetune` folder, which brings its preprocessing."""
        from apt_bench.models.from_folder import is_tuned_folder

        baseline = self.baseline_model(models)
        checkpoint = baseline and baseline[1].checkpoint
        bare = bool(checkpoint) and not is_tuned_folder(checkpoint) and self.baseline_preprocess is None
        return bare and any(is_tuned_folder(options.checkpoint or name) for name, options in models)


@dataclass(frozen=True)
class FreshSetFlags(AttackFlags):
    recipe: Annotated[str | None, *get_args(RecipeOption)[1:]] = None  # type: ignore[assignment]
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Have --attack discard its earlier edits and make them again.")
    ] = False


@with_option_groups
def command(
    sets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="SET",
            help="A set's name or folder, a release such as v1, or OWNER/NAME[@REVISION]. Default: every "
            "set in the workspace, else the bundled sample. A gate and --attack take only those named.",
            show_default=False,
        ),
    ] = None,
    *,
    models: ModelFlags,
    roster: Annotated[
        bool,
        typer.Option("--roster", help="Score every reference model that can be reached, and list the rest."),
    ] = False,
    severity: Annotated[
        int | None,
        typer.Option(
            min=1, max=5, metavar="K", help="Score this severity and the full edit, 5, in place of all five."
        ),
    ] = None,
    precision: Annotated[
        Literal["fp32", "bf16"], typer.Option(help="bf16 is faster on hardware that has it, and less exact.")
    ] = "fp32",
    json: Annotated[
        bool, typer.Option("--json", help="Print a list with one object per model and set.")
    ] = False,
    results: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Store results here in place of the workspace.")
    ] = None,
    set_metrics: Annotated[
        bool,
        typer.Option("--set-metrics/--no-set-metrics", help="Measure each set too: LPIPS, CLIP and FID."),
    ] = True,
    fid_weights: FidWeights = None,
    rules: GateFlags,
    attack: Annotated[
        bool,
        typer.Option(
            "--attack",
            help="Also make a set for each model, by the options below, and find its breaking distance.",
        ),
    ] = False,
    photos: PhotoFlags,
    edits: FreshSetFlags,
    workspace: WorkspaceOption = None,
) -> None:
    """Score classifiers on sets, store the results, and optionally gate a release on them."""
    if not (models.model or roster):
        raise InputError("Name a classifier with --model, such as --model resnet50, or pass --roster.")
    if roster and (attack or _given(rules)):
        raise InputError("--roster passes over models that it cannot reach, so it cannot gate or attack.")
    if fid_weights and not set_metrics:
        raise InputError("--no-set-metrics leaves out FID. Drop it, or drop --fid-weights.")
    if severity and rules.min_score is not None:
        raise InputError("--min-score needs all five severities. Drop --severity.")
    thresholds = [name for name in _given(rules) if not name.startswith("baseline")]
    if not attack:
        distance = [name for name in thresholds if name == "min_breaking_distance"]
        _refuse_unused([*_given(photos), *_given(edits), *distance], "--attack, which makes a fresh set")

    from apt_bench.benchmark.workspace import Workspace
    from apt_bench.evaluate import output
    from apt_bench.evaluate.report import SetMeasurer
    from apt_bench.evaluate.roster import score_roster
    from apt_bench.evaluate.scoring import Evaluation, Request, open_store
    from apt_bench.runtime.console import note, stderr, worker_rank
    from apt_bench.runtime.markup import terminal_text

    paired, worker = models.paired(), worker_rank()
    stderr.quiet = worker > 0
    request = Request(
        Workspace.at(workspace),
        paired,
        sets or None,
        severity,
        precision,
        results=results,
        gate=rules.gate(),
        baseline_model=rules.baseline_model(paired),
        baseline_results=rules.stored_baseline(),
        same_preprocessing=rules.assumes_same_preprocessing(paired),
        attack=attack,
    )
    measurer = SetMeasurer(
        open_store(request.workspace, results), request.workspace.cache, fid_weights, retry=roster
    )
    evaluation = Evaluation(request)
    if attack:
        from apt_bench import white_box
        from apt_bench.attacks.recipe import parse_params

        # Where only the breaking distance is asked for, the strong edits would be made for nothing.
        usual = white_box.MINIMAL_RECIPE if thresholds == ["min_breaking_distance"] else white_box.FULL_RECIPE
        options = white_box.AttackOptions(
            photos.images,
            edits.recipe or usual,
            parse_params(edits.param or []),
            photos.options(),
            edits.seed,
            edits.overwrite,
            edits.allow_low_accuracy,
        )
        white_box.attack(evaluation, options)
    evaluation.run()
    if roster:
        score_roster(evaluation)
    if set_metrics:
        # Workers start on different sets, and find the others measured.
        start = worker % len(evaluation.sets)
        for image_set in evaluation.sets[start:] + evaluation.sets[:start]:
            evaluation.reports[image_set.manifest.info] = measurer.measure(image_set)
    if worker:
        return
    print(output.as_json(evaluation) if json else output.as_text(evaluation))
    if json:
        for remark in output.remarks(evaluation):
            note(terminal_text(remark))
    if not request.gated:  # whose verdict is its last word
        on_sample = not sets and any(map(output.is_sample, evaluation.sets))
        lines = _release_command(models, roster) if on_sample else _placements(evaluation.results)
        if closing := "\n".join(map(terminal_text, lines)):
            (note if json else print)(f"\n{closing}")
    if not all(check.passed for check in evaluation.checks):
        raise typer.Exit(1)


def _release_command(models: ModelFlags, roster: bool) -> list[str]:
    from apt_bench.benchmark.sharing.releases import newest_release

    if not (release := newest_release()):
        return []
    flags = [
        word for key, values in vars(models).items() for one in values or () for word in (f"--{key}", one)
    ]
    command = shlex.join(["apt-bench", "eval", *flags, *["--roster"] * roster, release])
    return [
        f"For a row on the leaderboard, score the release {release}, which this downloads:",
        f"  {command}",
    ]


def _placements(results: Sequence[Result]) -> list[str]:
    """Where each model would rank, if its sets are on the released board."""
    from apt_bench.leaderboard.api import placement

    by_model = [
        [one for one in results if one.model == model] for model in dict.fromkeys(r.model for r in results)
    ]
    try:
        return [str(found) for own in by_model if (found := placement(own))]
    except InputError as error:  # the scores stand without it
        return [f"The committed results cannot be read, so there is no rank to give. {error}"]


def _given(group: GateFlags | PhotoFlags | AttackFlags) -> list[str]:
    return [field.name for field in fields(group) if getattr(group, field.name) not in (field.default, [])]


def _refuse_unused(names: list[str], needed: str) -> None:
    if names:
        flags = ", ".join(f"--{name.replace('_', '-')}" for name in names)
        raise InputError(f"{flags} would have no effect without {needed}.")
