"""What a set says about itself."""

from pydantic import Field, JsonValue

from apt_bench.benchmark.classes import Classes
from apt_bench.benchmark.files import text_digest
from apt_bench.benchmark.identity import ModelIdentity
from apt_bench.benchmark.records import Digest, Record, StoredRecord

MANIFEST_FILE = "manifest.json"
SAMPLE_PREFIX = "sample-"
SET_NAME = r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,199}$"
"""Valid as a folder and as a Hub config."""


class Network(Record):
    name: str
    weights: Digest


class Settings(Record):
    """Everything but the photos that decides a set's rows. A run resumes only under equal settings."""

    recipe_name: str
    recipe: dict[str, JsonValue]
    seed: int
    source_model: ModelIdentity
    networks: dict[str, Network]
    """The other pretrained networks by role, such as `generator` and `lpips`."""
    classes: Classes

    @property
    def holds_samples(self) -> bool:
        """Whether the originals are a generator's samples, and not photos."""
        return self.recipe.get("method") == "song"

    def photo_id(self, row_id: str) -> str:
        """Of the photo that a row stands for. A real photo's own id may start with the prefix too."""
        return row_id.removeprefix(SAMPLE_PREFIX) if self.holds_samples else row_id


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
    source_model: ModelIdentity


class Manifest(StoredRecord):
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

    @property
    def info(self) -> SetInfo:
        return SetInfo(
            name=self.name,
            digest=self.digest,
            n=self.n,
            classes=text_digest(*self.settings.classes),
            recipe_name=self.settings.recipe_name,
            source_model=self.settings.source_model,
        )
