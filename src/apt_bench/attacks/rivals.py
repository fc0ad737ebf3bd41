"""Far rivals: wrong classes that nobody would take the photo for, so that the error is beyond dispute."""

from contextlib import suppress
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from apt_bench.attacks import losses
from apt_bench.attacks.attack import Sources
from apt_bench.models.classifier import Classifier
from apt_bench.models.matching import SelectedOutputs
from apt_bench.models.representation import Representation
from apt_bench.runtime.errors import InputError

LEAST_CLASSES = 21
"""With fewer, hardly a class is far, and the rivals are simply the likeliest wrong ones."""
MOST_LIKELY = 10
MOST_ALIKE = 10


def near_classes(sources: Sources, clean: Tensor, labels: Tensor) -> Tensor:
    """B x classes: the true class, whatever else a source sees in the photo, and the true one's look-alikes.

    `clean` is B x sources x classes logits.
    """
    classes = clean.shape[-1]
    near = F.one_hot(labels, classes).bool()
    if classes < LEAST_CLASSES:
        return near
    near.scatter_(1, clean.topk(min(MOST_LIKELY, max(5, classes // 10))).indices.flatten(1), True)
    heads = [head for head in map(_class_vectors, sources) if head is not None]
    if heads:
        cosines = torch.stack([head[labels] @ head.T for head in heads]).sum(0)
        near.scatter_(1, cosines.topk(1 + min(MOST_ALIKE, classes // 5)).indices, True)
    return near


def far_rivals(logits: Tensor, near: Tensor) -> Tensor:
    """The likeliest classes that are not `near`, from B x classes logits."""
    return (logits + 2 * losses.LOWEST_LOGIT * near).topk(min(losses.RIVALS, logits.shape[-1] - 1)).indices


@lru_cache(maxsize=16)
def _class_vectors(source: Classifier) -> Tensor | None:
    """Each class's unit row of the last layer. Classes that look alike have rows that point alike."""
    with suppress(InputError):
        rows = Representation.of(source).head.get_parameter("weight").flatten(1)
        for layer in reversed(list(source.network.modules())):
            if isinstance(layer, SelectedOutputs) and int(layer.columns.max()) < len(rows):
                rows = rows[layer.columns]
        if len(rows) == len(source.classes):
            return F.normalize(rows.float())
    return None
