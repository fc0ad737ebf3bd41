"""The releases that ship with the package, such as `v1`: folders of published sets."""

from pathlib import Path

from apt_bench.benchmark.sharing.repository import (
    INDEX_FILE,
    FolderRepository,
    PublishedSet,
    published_sets,
)
from apt_bench.runtime.files import BUNDLED

RELEASES = BUNDLED / "benchmark"


def release_folders() -> dict[str, Path]:
    return {index.parent.name: index.parent for index in sorted(RELEASES.glob(f"*/{INDEX_FILE}"))}


def newest_release() -> str | None:
    return max(release_folders(), key=release_order, default=None)


def release_order(name: str) -> tuple[int, str]:
    """So that v10 follows v9."""
    return len(name), name


def released() -> list[PublishedSet]:
    return [
        each for folder in release_folders().values() for each in published_sets(FolderRepository(folder))
    ]
