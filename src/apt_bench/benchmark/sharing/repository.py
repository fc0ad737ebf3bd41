"""The layout of published sets, which is the same on the Hub and in a folder.

README.md                          the card, with a config and a section for each set
apt-bench.json                     the index
sets/NAME/manifest.json            or patches.json, whose shards hold patches
sets/NAME/data/*.parquet
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import Field

from apt_bench.benchmark.manifest import MANIFEST_FILE, SET_NAME, Manifest, Shard
from apt_bench.benchmark.result import SetReport
from apt_bench.runtime.errors import InputError
from apt_bench.runtime.files import file_digest
from apt_bench.runtime.records import Digest, Record, StoredRecord

HUB_NAME = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>\S+))?", re.ASCII)
INDEX_FILE = "apt-bench.json"
LICENSE_ID = r"^[a-z0-9][a-z0-9.+-]{0,63}$"

Form = Literal["images", "patches"]
# Under its own name, a manifest of patches is never mistaken for a set that is ready to score.
MANIFEST_FILES: dict[Form, str] = {"images": MANIFEST_FILE, "patches": "patches.json"}


class Listing(Record):
    """What the index says of one set."""

    digest: Digest
    form: Form
    license: Annotated[str, Field(pattern=LICENSE_ID)] | None = None
    report: SetReport | None = None


class Index(StoredRecord):
    sets: dict[Annotated[str, Field(pattern=SET_NAME)], Listing]


def set_path(name: str, file: str) -> str:
    return f"sets/{name}/{file}"


class Repository(Protocol):
    @property
    def name(self) -> str: ...

    def file(self, path: str, *, refresh: bool = False) -> Path:
        """A local copy of one file. `refresh` passes over any cache."""


@dataclass(frozen=True)
class FolderRepository:
    folder: Path

    @property
    def name(self) -> str:
        return str(self.folder)

    def file(self, path: str, *, refresh: bool = False) -> Path:
        if not (self.folder / path).is_file():
            raise InputError(f"{self.folder} has no file {path}. Restore it, or publish the set again.")
        return self.folder / path


@dataclass(frozen=True)
class PublishedSet:
    repository: Repository
    listing: Listing
    manifest: Manifest
    """Its digest is that of the whole set in either form; its shards are the published ones."""

    @property
    def name(self) -> str:
        return self.manifest.name

    def shard_file(self, shard: Shard) -> Path:
        """Checked against the manifest."""
        path = set_path(self.name, shard.path)
        for refresh in (False, True):
            file = self.repository.file(path, refresh=refresh)
            if file_digest(file) == shard.sha256:
                return file
        raise self.fault(f"{shard.path} does not match the digest in the manifest")

    def records(self, columns: list[str] | None = None) -> Iterator[dict[str, Any]]:
        """Streams the rows as they are stored, with their types unchecked."""
        for shard in self.manifest.shards:
            path = self.shard_file(shard)
            try:
                with pq.ParquetFile(path) as file:
                    if file.metadata.num_rows != shard.rows or set(columns or ()) - {
                        *file.schema_arrow.names
                    }:
                        raise self.fault(f"{shard.path} does not hold the rows that the manifest lists")
                    for batch in file.iter_batches(64, columns=columns, use_threads=False):
                        yield from batch.to_pylist()
            except pa.ArrowException, OSError:
                raise self.fault(f"{shard.path} is not valid parquet") from None

    def fault(self, what: str) -> InputError:
        return InputError(
            f"The set {self.name} in {self.repository.name} is damaged: {what}. "
            "Ask its owner to publish it again, or use another revision."
        )


def holds_published_sets(folder: Path) -> bool:
    return (folder / INDEX_FILE).is_file()


def published_sets(repository: Repository) -> list[PublishedSet]:
    """Reads only the index and the manifests. Their patterns keep every path inside the set's folder."""
    sets = []
    for name, listing in Index.load(repository.file(INDEX_FILE)).sets.items():
        manifest = Manifest.load(repository.file(set_path(name, MANIFEST_FILES[listing.form])))
        if (manifest.name, manifest.digest) != (name, listing.digest):
            raise InputError(
                f"The manifest of {name} in {repository.name} describes another set than {INDEX_FILE} does. "
                "Ask its owner to publish it again, or use another revision."
            )
        sets.append(PublishedSet(repository, listing, manifest))
    if not sets:
        raise InputError(f"{repository.name} holds no sets. Publish one to it first.")
    return sets
