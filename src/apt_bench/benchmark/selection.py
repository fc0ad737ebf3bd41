"""Reading a few rows of a large set."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.rows import Row
from apt_bench.runtime.errors import InputError


class RowCursor:
    """Rows by position. Moving forwards reads each shard at most once, and never one that is passed over."""

    def __init__(self, image_set: ImageSet) -> None:
        self._set = image_set
        self._starts = [0, *accumulate(shard.rows for shard in image_set.manifest.shards)]
        self._rows: Iterator[Row] = iter(())
        self._ahead = range(0)

    def __getitem__(self, index: int) -> Row:
        if index not in self._ahead:
            number = bisect_right(self._starts, index) - 1
            self._rows = self._set.shard_rows(self._set.manifest.shards[number])
            self._ahead = range(self._starts[number], self._starts[number + 1])
        row = next(islice(self._rows, index - self._ahead.start, None), None)
        if row is None:
            raise miscounted(self._set)
        self._ahead = range(index + 1, self._ahead.stop)
        return row


def rows_at(image_set: ImageSet, positions: Sequence[int]) -> list[Row]:
    """In the order of `positions`. Only the shards that hold them are opened."""
    cursor = RowCursor(image_set)
    found = {position: cursor[position] for position in sorted(set(positions))}
    return [found[position] for position in positions]


def column_values(image_set: ImageSet, *columns: str) -> Iterator[dict[str, Any]]:
    """Each row's values, without reading pixels. The shards' digests are not checked."""
    for shard in image_set.manifest.shards:
        try:
            with pq.ParquetFile(image_set.folder / shard.path) as file:
                yield from file.read(list(columns)).to_pylist()
        except pa.ArrowInvalid, FileNotFoundError:
            raise InputError(
                f"{image_set.folder / shard.path} is missing or damaged. Download or generate the set again."
            ) from None


def miscounted(image_set: ImageSet) -> InputError:
    return InputError(
        f"The shards in {image_set.folder} do not hold the {len(image_set)} rows that its manifest lists. "
        "Download or generate the set again."
    )
