"""`apt-bench finetune`."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from apt_bench.cli.attack_options import SeedOption
from apt_bench.cli.model_options import CheckpointOption, ClassesOption, PreprocessOption
from apt_bench.cli.options import WorkspaceOption, with_option_groups
from apt_bench.cli.photo_options import PhotoFlags
from apt_bench.runtime.errors import InputError


@with_option_groups
def command(
    model: Annotated[str, typer.Option(metavar="NAME", help="The classifier to start from.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The new model's folder, which --model loads.")],
    sets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SET]...", help="Sets whose edits and originals to train on."),
    ] = None,
    *,
    photos: PhotoFlags,
    pgd: Annotated[
        str | None,
        typer.Option(
            metavar="RADIUS",
            help="Attack the clean photos on the fly, such as 4/255, and use no stored edit.",
        ),
    ] = None,
    pgd_norm: Annotated[Literal["linf", "l2"] | None, typer.Option(help="Default: linf.")] = None,
    pgd_steps: Annotated[int | None, typer.Option(metavar="N", help="Default: 3.")] = None,
    pgd_warmup: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="The share of the run over which the radius grows. Default: 0."),
    ] = None,
    clean_share: Annotated[
        float | None, typer.Option(metavar="SHARE", help="Clean photos among the examples. Default: 0.5.")
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(metavar="N", help="Passes over the edits. Default: 5.")
    ] = None,
    rate: Annotated[float | None, typer.Option(metavar="R", help="AdamW's peak rate. Default: 3e-5.")] = None,
    batch_size: Annotated[
        int | None, typer.Option(metavar="N", help="Examples in a step, over all workers. Default: 32.")
    ] = None,
    weight_decay: Annotated[float | None, typer.Option(metavar="W", help="Default: 0.")] = None,
    augment: Annotated[bool, typer.Option("--augment", help="Mirror and shift at random.")] = False,
    train_mode: Annotated[
        bool, typer.Option("--train-mode", help="Update batch-norm statistics and use dropout.")
    ] = False,
    precision: Annotated[
        Literal["fp32", "bf16"] | None, typer.Option(help="Default: bf16 where the hardware has it.")
    ] = None,
    at_once: Annotated[
        int | None, typer.Option(metavar="N", help="The most photos in one pass. Lower it to save memory.")
    ] = None,
    seed: SeedOption = 0,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a model or a run with other settings.")
    ] = False,
    checkpoint: CheckpointOption = None,
    classes: ClassesOption = None,
    preprocess: PreprocessOption = None,
    allow_low_accuracy: Annotated[
        bool, typer.Option("--allow-low-accuracy", help="Go on although accuracy on --images is near chance.")
    ] = False,
    workspace: WorkspaceOption = None,
) -> None:
    """Train a classifier on sets mixed with clean photos, or with PGD. The same command resumes."""
    attack = _given(norm=pgd_norm, steps=pgd_steps, warmup=pgd_warmup)
    if attack and pgd is None:
        raise InputError(f"{', '.join(f'--pgd-{key}' for key in attack)} would have no effect without --pgd.")

    from apt_bench.finetune.options import FinetuneOptions, Pgd
    from apt_bench.finetune.run import finetune_model
    from apt_bench.finetune.workers import FirstWorkerFailed
    from apt_bench.models.loading import ModelOptions, load_classifier
    from apt_bench.runtime.console import stderr, worker_rank
    from apt_bench.runtime.markup import terminal_text

    options = FinetuneOptions(
        seed=seed,
        augment=augment,
        train_mode=train_mode,
        pgd=None if pgd is None else Pgd(radius=_radius(pgd), **attack),
        **_given(epochs=epochs, rate=rate, batch_size=batch_size, weight_decay=weight_decay),
        **_given(clean_share=clean_share, precision=precision),
    )
    stderr.quiet = worker_rank() > 0
    try:
        tuned = finetune_model(
            load_classifier(
                model, ModelOptions(checkpoint=checkpoint, classes=classes, preprocess=preprocess)
            ),
            sets or (),
            out=out,
            images=photos.images,
            photos=photos.options(),
            options=options,
            workspace=workspace,
            overwrite=overwrite,
            allow_low_accuracy=allow_low_accuracy,
            at_once=at_once,
        )
    except FirstWorkerFailed:
        return  # if it failed too, torchrun would stop the first worker before that one has printed why
    if worker_rank() == 0:
        print(terminal_text(f"{out}: {tuned.name}, trained on {len(tuned.trained_on):,} photos"))


def _given(**values: object) -> dict[str, Any]:
    """The rest keep the defaults of the Python API."""
    return {key: value for key, value in values.items() if value is not None}


def _radius(text: str) -> float:
    try:
        return float(Fraction(text))
    except ValueError, ZeroDivisionError, OverflowError:
        raise InputError(f"--pgd takes a radius for pixels in [0, 1], such as 4/255, not {text!r}.") from None
