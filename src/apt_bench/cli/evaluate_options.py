"""The options of `apt-bench eval`."""

from pathlib import Path
from typing import Annotated, Literal

import typer


def _repeated(flag: str, metavar: str, text: str) -> object:
    return typer.Option(flag, metavar=metavar, help=text, show_default=False)


Sets = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="SET",
        help="A set's name or folder, v1, or OWNER/NAME[@REVISION]. Default: every set in the "
        "workspace, else the bundled sample.",
        show_default=False,
    ),
]
Models = Annotated[
    list[str] | None,
    _repeated(
        "--model",
        "MODEL",
        "A timm name, hf-hub:REPO, local-dir:DIR, transformers:REPO, torchvision:NAME, open-clip:NAME/TAG, "
        "file.py:factory or model.onnx. Repeat it to score several.",
    ),
]
Checkpoints = Annotated[
    list[str] | None, _repeated("--checkpoint", "FILE", "Your weights for the architecture of a --model.")
]
ClassLists = Annotated[
    list[str] | None,
    _repeated("--classes", "FILE|DIR|A,B,C", "A model's classes in output order. Default: its own."),
]
Preprocesses = Annotated[
    list[str] | None,
    _repeated("--preprocess", "SPEC", "A model to copy it from, or keys such as size=224,mean=0.5,std=0.5."),
]
Names = Annotated[list[str] | None, _repeated("--name", "TEXT", "What results call a model.")]
Roster = Annotated[
    bool, typer.Option("--roster", help="Score every reference model that can be reached, and list the rest.")
]
PrecisionChoice = Annotated[
    Literal["fp32", "bf16"], typer.Option(help="bf16 is faster on hardware that has it, and less exact.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print a list with one object per model and set.")]
Results = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Store results here in place of the workspace.")
]
SetMetrics = Annotated[
    bool, typer.Option("--set-metrics/--no-set-metrics", help="Measure each set too: LPIPS, CLIP and FID.")
]
FidWeights = Annotated[
    Path | None, typer.Option(metavar="FILE", help="torch-fidelity's Inception file, in place of a download.")
]
MinAccuracy = Annotated[
    float | None, typer.Option(metavar="X", help="Exit with 1 if accuracy on a set is below this fraction.")
]
MaxSuccessRate = Annotated[
    float | None, typer.Option(metavar="X", help="Exit with 1 if a success rate is above this fraction.")
]
Baselines = Annotated[
    list[str] | None,
    _repeated(
        "--baseline",
        "MODEL|RESULT",
        "Exit with 1 if a paired test finds a model worse than this one. RESULT is a stored result, repeated "
        "for several sets, or a folder that --results filled.",
    ),
]
BaselineCheckpoint = Annotated[
    Path | None, typer.Option(metavar="FILE", help="--checkpoint for a baseline model.")
]
BaselineClasses = Annotated[
    str | None, typer.Option(metavar="FILE|DIR|A,B,C", help="--classes for a baseline model.")
]
BaselinePreprocess = Annotated[
    str | None, typer.Option(metavar="SPEC", help="--preprocess for a baseline model.")
]
Attack = Annotated[
    bool,
    typer.Option(
        "--attack", help="Also make a fresh set for each model, by the options below, and score it."
    ),
]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Let --attack replace its earlier set if the photos have changed.")
]
AllowLowAccuracy = Annotated[
    bool,
    typer.Option("--allow-low-accuracy", help="Let --attack go on although clean accuracy is near chance."),
]
