"""Where sets and results live."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.manifest import MANIFEST_FILE
from apt_bench.benchmark.store import ResultStore
from apt_bench.runtime.files import BUNDLED, text_digest, write_atomically

SAMPLE = BUNDLED / "benchmark" / "sample"


@dataclass(frozen=True)
class Workspace:
    root: Path
    named: bool = field(default=False, compare=False, repr=False)
    """Whether the caller chose it, and so expects to find their own sets there."""

    @classmethod
    def at(cls, root: Self | str | Path | None = None) -> Self:
        if not isinstance(root, str | Path | None):
            return root
        folder = root or os.environ.get("APT_BENCH_WORKSPACE") or "apt-runs"
        return cls(Path(folder).expanduser(), named=root is not None)

    @property
    def store(self) -> ResultStore:
        return ResultStore(self.root / "results")

    @property
    def cache(self) -> Path:
        """Holds only what can be computed again."""
        return self.root / "cache"

    def set_folder(self, name: str) -> Path:
        return self.root / "sets" / name

    def set_names(self) -> list[str]:
        """Of the finished ones."""
        return [path.parent.name for path in sorted(self.root.glob(f"sets/*/{MANIFEST_FILE}"))]

    def sets(self) -> list[ImageSet]:
        return [ImageSet.open(self.set_folder(name)) for name in self.set_names()]

    def verified(self, image_set: ImageSet) -> ImageSet:
        """Checks the set against its digest, and decodes its pixels only the first time.

        The manifest holds each shard's SHA-256, so an equal manifest with matching shards is the same set.
        """
        receipt = self.cache / "verified" / text_digest(image_set.manifest.model_dump_json())
        if receipt.is_file():
            for shard in image_set.manifest.shards:
                image_set.checked_path(shard)
            return image_set
        image_set.verify()
        if self.root.is_dir():
            with suppress(OSError):  # a read-only workspace only costs time
                write_atomically(receipt, b"")
        return image_set
