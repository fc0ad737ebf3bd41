"""From a name, a file or a module to a `Classifier`."""

from apt_bench.benchmark.models.loading import ModelOptions, load_classifier
from apt_bench.benchmark.models.matching import for_classes

__all__ = ["ModelOptions", "for_classes", "load_classifier"]
