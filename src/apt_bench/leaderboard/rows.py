"""What a board keeps of each result, and what it can learn from a set that is at hand."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.likeness import Responses
from apt_bench.benchmark.manifest import Manifest, SetInfo
from apt_bench.benchmark.result import Result
from apt_bench.benchmark.selection import column_values
from apt_bench.benchmark.severity import SEVERITIES
from apt_bench.benchmark.sharing.releases import release_folders
from apt_bench.benchmark.sharing.repository import FolderRepository, published_sets
from apt_bench.benchmark.store import model_key, set_key
from apt_bench.benchmark.workspace import SAMPLE, Workspace
from apt_bench.metrics.scores import Outcomes, Scores
from apt_bench.models.identity import ModelIdentity
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.records import Precision


@dataclass(frozen=True, eq=False, repr=False)
class BoardResult:
    """A result cut down to arrays, so that thousands fit in memory. Flagged rows are left out."""

    model: ModelIdentity
    loaded_as: str
    """The name that loads the model, where `--name` has replaced it."""
    set: SetInfo
    precision: Precision
    local: bool
    """Whether it is the user's own, shown beside committed results."""
    scores: Scores
    rows: Outcomes
    photos_known: bool
    """Whether `rows.photos` go by content."""
    positions: NDArray[np.intp]
    """Of the rows in the set."""
    predictions: dict[int, NDArray[np.int32]]
    """By severity, where 0 is the original."""
    clean_confidences: NDArray[np.float64]
    confidences: NDArray[np.float64]
    """Of the true class, on the full edits."""
    responses: Responses
    breaking_search: tuple[str, float] | None
    """The recipe and the budget of its breaking distances."""

    @classmethod
    def of(cls, result: Result, local: bool = False) -> Self:
        positions = np.flatnonzero(~np.isin(result.ids, result.set.flagged))
        answers = {0: result.clean} | {k: found for k in SEVERITIES if (found := result.at(k))}
        return cls(
            model=result.model,
            loaded_as=result.spec.model if result.spec else result.model.name,
            set=result.set,
            precision=result.precision,
            local=local,
            scores=Scores.of(result),
            rows=Outcomes.of(result),
            photos_known=result.photo_hashes is not None,
            positions=positions,
            predictions={k: np.array(one.predictions, np.int32)[positions] for k, one in answers.items()},
            clean_confidences=np.array(result.clean.confidences)[positions],
            confidences=np.array(result.edited.confidences)[positions],
            responses=Responses.of(result),
            breaking_search=(search.recipe_name, search.budget) if (search := result.breaking) else None,
        )

    @cached_property
    def key(self) -> str:
        return model_key(self.model)


@dataclass(frozen=True, eq=False, repr=False)
class SetAtHand:
    """A set on disk or in a release, read only as far as is asked. A release has no photos."""

    manifest: Manifest
    read: Callable[[str], Iterable[dict[str, Any]]]
    image_set: ImageSet | None = None
    release: str | None = None

    @classmethod
    def of(cls, image_set: ImageSet) -> Self:
        return cls(image_set.manifest, partial(column_values, image_set), image_set)

    def column(self, name: str) -> list[Any]:
        return [record[name] for record in self.read(name)]

    @cached_property
    def photo_hashes(self) -> list[str] | None:
        with suppress(InputError):
            if self.manifest.photos:
                return self.column("photo_hash")
            # Format 1 has no such column. A patch names its original by the digest that the hash starts.
            if self.image_set:
                return [row.photo_hash for row in self.image_set]
            return [digest[:16] for digest in self.column("original_digest")]
        return None


def released_sets() -> dict[str, SetAtHand]:
    """By `set_key`."""
    return {
        set_key(each.manifest.info): SetAtHand(each.manifest, partial(_one, each.records), release=name)
        for name, folder in release_folders().items()
        for each in published_sets(FolderRepository(folder))
    }


def sets_on_this_machine(workspace: Workspace, named: Sequence[ImageSet] = ()) -> dict[str, SetAtHand]:
    """By `set_key`. One that is damaged is passed over, since its results stand without it."""
    found = list(named)
    for folder in (SAMPLE, *map(workspace.set_folder, workspace.set_names())):
        with suppress(InputError):
            found.append(ImageSet.open(folder))
    return {set_key(image_set.manifest.info): SetAtHand.of(image_set) for image_set in found}


def _one(records: Callable[[list[str]], Iterable[dict[str, Any]]], column: str) -> Iterable[dict[str, Any]]:
    return records([column])
