"""Measure how image classifiers hold up against edits that keep a photo's class.

Names load on first use, so that importing the package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from apt_bench.runtime.hub_timeouts import cap_hub_timeouts

if TYPE_CHECKING:
    from apt_bench.benchmark.imageset import ImageSet as ImageSet
    from apt_bench.benchmark.result import Result as Result
    from apt_bench.benchmark.severity import severity_images as severity_images
    from apt_bench.benchmark.sharing.downloading import download as download
    from apt_bench.benchmark.sharing.publishing import publish as publish
    from apt_bench.evaluate.gate import Gate as Gate
    from apt_bench.evaluate.report import measure_set as measure_set
    from apt_bench.evaluate.scoring import score as score
    from apt_bench.finetune.options import FinetuneOptions as FinetuneOptions
    from apt_bench.finetune.run import finetune_model as finetune_model
    from apt_bench.generate.run import make_set as make_set
    from apt_bench.leaderboard.api import Leaderboard as Leaderboard
    from apt_bench.leaderboard.show import SetView as SetView
    from apt_bench.metrics.scores import Scores as Scores
    from apt_bench.models.loading import ModelOptions as ModelOptions
    from apt_bench.models.loading import load_classifier as load_classifier
    from apt_bench.paper.experiments import run_experiment as run_experiment
    from apt_bench.paper.options import ExperimentOptions as ExperimentOptions
    from apt_bench.photos.source import PhotoOptions as PhotoOptions
    from apt_bench.runtime.errors import EnvironmentFailure as EnvironmentFailure
    from apt_bench.runtime.errors import InputError as InputError
    from apt_bench.study.api import Study as Study
    from apt_bench.synth.abs.assessment import assess_abs as assess_abs
    from apt_bench.synth.abs.model import Abs as Abs
    from apt_bench.synth.options import SynthOptions as SynthOptions
    from apt_bench.synth.run import synthesize as synthesize
    from apt_bench.white_box import breaking_distance as breaking_distance

_HOMES = {
    "Abs": "synth.abs.model",
    "EnvironmentFailure": "runtime.errors",
    "ExperimentOptions": "paper.options",
    "FinetuneOptions": "finetune.options",
    "Gate": "evaluate.gate",
    "ImageSet": "benchmark.imageset",
    "InputError": "runtime.errors",
    "Leaderboard": "leaderboard.api",
    "ModelOptions": "models.loading",
    "PhotoOptions": "photos.source",
    "Result": "benchmark.result",
    "Scores": "metrics.scores",
    "SetView": "leaderboard.show",
    "Study": "study.api",
    "SynthOptions": "synth.options",
    "assess_abs": "synth.abs.assessment",
    "breaking_distance": "white_box",
    "download": "benchmark.sharing.downloading",
    "finetune_model": "finetune.run",
    "load_classifier": "models.loading",
    "make_set": "generate.run",
    "measure_set": "evaluate.report",
    "publish": "benchmark.sharing.publishing",
    "run_experiment": "paper.experiments",
    "score": "evaluate.scoring",
    "severity_images": "benchmark.severity",
    "synthesize": "synth.run",
}


__all__ = list(_HOMES)

cap_hub_timeouts()  # here, since timm, transformers and datasets each call the Hub themselves


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("apt-bench")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(_HOMES)
