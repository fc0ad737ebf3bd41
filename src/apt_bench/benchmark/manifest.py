"""What a set says about itself."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, JsonValue, NonNegativeFloat, PositiveFloat, computed_field, model_validator

from apt_bench.benchmark.upgrade import UpgradedRecord
from apt_bench.models.identity import ModelIdentity, Side
from apt_bench.photos.classes import Classes
from apt_bench.photos.pixels import SIZE
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.files import text_digest
from apt_bench.runtime.records import Digest, Record

MANIFEST_FILE = "manifest.json"
SAMPLE_PREFIX = "sample-"
SET_NAME = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}$"
"""Valid as a folder and as a Hub config."""

Kind = Literal["edits", "samples"]
"""Whether the originals are photos, or a generator's samples."""
Sources = Annotated[tuple[ModelIdentity, ...], Field(min_length=1)]
"""The classifiers that a set was made to fool. Several are a panel."""


class Network(Record):
    name: str
    weights: Digest


class Budget(Record):
    """What no stored edit exceeds. None is no bound."""

    distance: PositiveFloat | None = None
    local_distance: PositiveFloat | None = None


class Settings(Record):
    """Everything but the photos that decides a set's rows. A run resumes only under equal settings."""

    recipe_name: str
    recipe: dict[str, JsonValue]
    seed: int
    sources: Sources
    networks: dict[str, Network]
    """The other pretrained networks by role, such as `generator` and `lpips`."""
    classes: Classes
    size: Side = SIZE
    """Of the stored squares, in pixels."""
    kind: Kind = "edits"
    budget: Budget = Budget()
    minimal: bool = False
    """Whether the edits stop just past their sources' boundary."""
    lossy: bool = False
    """Whether each edit went through a lossy patch before it was judged."""

    def photo_id(self, row_id: str) -> str:
        """Of the photo that a row stands for. A real photo's own id may start with the prefix too."""
        return row_id.removeprefix(SAMPLE_PREFIX) if self.kind == "samples" else row_id


class Shard(Record):
    path: str = Field(pattern=r"^data/[\w-]+\.parquet$")
    sha256: Digest
    rows: int


class SetInfo(Record):
    """As much of a manifest as a result needs to stand alone."""

    name: str = Field(pattern=SET_NAME)
    digest: Digest
    n: int = Field(ge=1)
    classes: Digest
    """Of the class list. Only sets that share it are ranked together."""
    recipe_name: str
    minimal: bool = False
    sources: Sources
    flagged: tuple[str, ...] = ()
    """The ids of the rows that fail by eye, which rankings leave out."""

    @property
    def source_names(self) -> str:
        return " + ".join(source.name for source in self.sources)

    @property
    def made_by_attack(self) -> bool:
        """`eval --attack` ends the name in the start of the source's digest and a digest of the options."""
        return bool(re.search(f"-{self.sources[0].weights[:8]}-[0-9a-f]{{6}}$", self.name))


class ChecksummedRecord(UpgradedRecord):
    """Its file has a `checksum`, which is computed from the fields and so is not read into one."""

    @model_validator(mode="before")
    @classmethod
    def _without_checksum(cls, record: Any) -> Any:
        return (
            {key: record[key] for key in record if key != "checksum"} if isinstance(record, dict) else record
        )


class Manifest(ChecksummedRecord):
    name: str = Field(pattern=SET_NAME)
    digest: Digest
    """Of the classes and of every row's id, label and pixels, in order."""
    n: int = Field(ge=1)
    counts: dict[str, int]
    """Rows by status."""
    unreadable: dict[str, str]
    """Why each photo that has no row could not be read or edited, by id."""
    shards: tuple[Shard, ...]
    versions: dict[str, str]
    settings: Settings
    photos: Digest | None = None
    """Of every row's photo and label, in order. Format 1 did not record it, nor the seconds."""
    seconds_per_edit: NonNegativeFloat | None = None
    flagged: dict[str, str] = Field(default_factory=dict)
    """Why each row that fails by eye does, by id. It is no part of the digest."""

    @classmethod
    def load(cls, path: str | Path) -> Self:
        manifest, stored = super().load(path), json.loads(Path(path).expanduser().read_bytes())
        if stored.get("checksum", manifest.checksum) != manifest.checksum:
            raise InputError(
                f"The sources or the unreadable photos in {path} were changed after the set was made. "
                "Restore the file, or download or generate the set again."
            )
        return manifest

    @computed_field  # type: ignore[prop-decorator]
    @property
    def checksum(self) -> str:
        """Of what decides a gate or a rank, and cannot be checked against the rows. Format 1 has none."""
        sources = [
            (one.weights, one.variant, one.sketch, one.preprocessing.model_dump_json())
            for one in self.settings.sources
        ]
        return text_digest(sources, sorted(self.unreadable))

    @property
    def identity(self) -> tuple[str, Sources]:
        """A recipe that consults no model gives equal rows for several, which are not fooled alike."""
        return self.digest, self.settings.sources

    @property
    def info(self) -> SetInfo:
        return SetInfo(
            name=self.name,
            digest=self.digest,
            n=self.n,
            classes=text_digest(*self.settings.classes),
            recipe_name=self.settings.recipe_name,
            sources=self.settings.sources,
            minimal=self.settings.minimal,
            flagged=tuple(sorted(self.flagged)),
        )
