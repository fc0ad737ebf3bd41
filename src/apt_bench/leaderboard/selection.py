"""Reading a few rows of a large set."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from apt_bench.benchmark.errors import InputError
from apt_bench.benchmark.imageset import ImageSet
from apt_bench.benchmark.rows import Row


def rows_at(image_set: ImageSet, positions: Sequence[int]) -> list[Row]:
    """In the order of `positions`. Only the shards that hold them are opened."""
    found: dict[int, Row] = {}
    start = 0
    for shard in image_set.manifest.shards:
        if wanted := {position for position in positions if start <= position < start + shard.rows}:
            rows = islice(image_set.shard_rows(shard), max(wanted) - start + 1)
            found |= {position: row for position, row in enumerate(rows, start) if position in wanted}
        start += shard.rows
    return [found[position] for position in positions]


def column_values(image_set: ImageSet, *columns: str) -> Iterator[dict[str, Any]]:
    """Each row's values, without reading pixels. The shards' digests are not checked."""
    for shard in image_set.manifest.shards:
        try:
            with pq.ParquetFile(image_set.folder / shard.path) as file:
                yield from file.read(list(columns)).to_pylist()
        except (pa.ArrowInvalid, FileNotFoundError):
            raise InputError(
                f"{image_set.folder / shard.path} is missing or damaged. Download or generate the set again."
            ) from None
