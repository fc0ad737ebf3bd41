"""Options that name and describe one model, or several."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from apt_bench.cli.options import OptionGroup
from apt_bench.runtime.errors import InputError

if TYPE_CHECKING:
    from apt_bench.models.loading import ModelOptions

NOT_GIVEN = "-"

CheckpointOption = Annotated[
    Path | None,
    typer.Option(
        "--checkpoint", metavar="FILE", help="Your weights for the architecture that --model names."
    ),
]
ClassesOption = Annotated[
    str | None,
    typer.Option(
        "--classes",
        metavar="FILE|DIR|A,B,C",
        help="The model's classes in output order: a file with one name a line, its training folder, or a "
        "list. Default: the model's own, else ImageNet's.",
    ),
]
PreprocessOption = Annotated[
    str | None,
    typer.Option(
        "--preprocess",
        metavar="SPEC",
        help="A model to copy the preprocessing from, or keys such as size=224,crop=0.875,mean=0.5,std=0.5,"
        "interpolation=bicubic. Default: the model's own.",
    ),
]


def repeated(flag: str, metavar: str, text: str) -> object:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


Checkpoints = Annotated[
    list[str] | None,
    repeated("--checkpoint", "FILE", "Your weights for a --model. One --model may take several."),
]
ClassLists = Annotated[
    list[str] | None,
    repeated(
        "--classes",
        "FILE|DIR|A,B,C",
        "A model's classes in output order: a file with one name a line, its training folder, or a list. "
        "Default: its own, else ImageNet's.",
    ),
]
Preprocesses = Annotated[
    list[str] | None,
    repeated(
        "--preprocess",
        "SPEC",
        "A model to copy the preprocessing from, or keys such as size=224,crop=0.875,mean=0.5,std=0.5. "
        "Default: the model's own.",
    ),
]
Names = Annotated[list[str] | None, repeated("--name", "TEXT", "What sets and results call a model.")]
FidWeights = Annotated[
    Path | None, typer.Option(metavar="FILE", help="torch-fidelity's Inception file, in place of a download.")
]


@dataclass(frozen=True)
class ModelFlags(OptionGroup):
    model: Annotated[
        list[str] | None,
        repeated(
            "--model",
            "MODEL",
            "A timm name, hf-hub:REPO, local-dir:DIR, transformers:REPO, torchvision:NAME, "
            "open-clip:NAME/TAG, file.py:factory or model.onnx. Repeat it for several; the next four options "
            "then go to the models in order, with - for none.",
        ),
    ] = None
    checkpoint: Checkpoints = None
    classes: ClassLists = None
    preprocess: Preprocesses = None
    name: Names = None

    def paired(self, default: str | None = None) -> list[tuple[str, ModelOptions]]:
        """Each model with its options, for `load_classifier`. `default` stands for a missing --model."""
        columns = {option: values for option, values in vars(self).items() if option != "model"}
        return paired_models(self.model or ([default] if default else []), **columns)


def paired_models(models: list[str], **columns: list[str] | None) -> list[tuple[str, ModelOptions]]:
    """The nth value of each option goes to the nth model, unless one value can only be meant for all."""
    given = {option: values for option, values in columns.items() if values}
    checkpoints = given.get("checkpoint", [])
    if len(models) == 1:
        models = models * max(1, len(checkpoints))
    for option, values in given.items():
        if len(values) == 1 and holds_for_all(option, models, checkpoints):
            given[option] = values * len(models)
        elif len(values) != len(models):
            raise InputError(
                f"There are {len(models)} --model and {len(values)} --{option} flags. Give --{option} once "
                f"per --model, in the same order, with `--{option} {NOT_GIVEN}` for a model that takes none."
            )

    from apt_bench.models.loading import ModelOptions

    def options(index: int) -> ModelOptions:
        return ModelOptions(
            **{key: values[index] for key, values in given.items() if values[index] != NOT_GIVEN}
        )

    return [(model, options(index)) for index, model in enumerate(models)]


def holds_for_all(option: str, models: list[str], checkpoints: list[str]) -> bool:
    """Whether an option that is given once is meant for every model.

    A model without a checkpoint brings its own classes and preprocessing, which a value meant for its
    neighbour would silently replace. So does another architecture's preprocessing.
    """
    if not models or len(checkpoints) != len(models) or NOT_GIVEN in checkpoints:
        return False
    return option == "classes" or (option == "preprocess" and len(set(models)) == 1)
