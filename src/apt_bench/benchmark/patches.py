"""Patches: an edit's difference from its photo, as WebP, so that a set can be shared without the photos.

A lossless patch can be made from any edit. A lossy one is several times smaller, but *defines* its edit:

    edit, patch = through_lossy_patch(original, edit)    # judge this edit, and store `Row(..., patch=patch)`
"""

import io
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from apt_bench.benchmark.rows import IMAGE_COLUMNS, ROWS_PER_GROUP, Row, row_schema
from apt_bench.photos.classes import Classes
from apt_bench.photos.pixels import Pixels, decode_png, pixel_digest

# Differences wrap around modulo 256. Centring them on grey keeps -1 beside +1 for WebP's predictors.
GREY = np.uint8(128)
PATCH_COLUMNS = {"original_digest": "string", "original_url": "string", "lossy": "bool"}
LOSSY_QUALITY = 90


def make_patch(original: Pixels, image: Pixels) -> bytes | None:
    """None where nothing changed."""
    if np.array_equal(original, image):
        return None
    buffer = io.BytesIO()
    # Higher effort takes five times as long and saves under 1%.
    Image.fromarray(image - original + GREY).save(buffer, "WEBP", lossless=True, quality=25, method=1)
    return buffer.getvalue()


def through_lossy_patch(
    original: Pixels, edit: Pixels, quality: int = LOSSY_QUALITY, max_bytes: int | None = None
) -> tuple[Pixels, bytes | None]:
    """The edit as a lossy patch gives it back, and that patch, which is None where nothing changed.

    The quality is lowered as far as it takes to fit `max_bytes`, or down to about 0.
    """
    if np.array_equal(original, edit):
        return original, None
    difference = Image.fromarray((edit.astype(np.int16) - original + GREY).clip(0, 255).astype(np.uint8))
    for level in range(quality, -1, -2):
        buffer = io.BytesIO()
        difference.save(buffer, "WEBP", quality=level, method=6)
        if max_bytes is None or buffer.tell() <= max_bytes:
            break
    return apply_patch(original, buffer.getvalue(), lossy=True), buffer.getvalue()


def apply_patch(original: Pixels, patch: bytes | None, lossy: bool = False) -> Pixels:
    if patch is None:
        return original
    difference = decode_square(patch, "WEBP", len(original))
    if lossy:  # wrapping around would turn a small error at white into black
        return np.asarray((original.astype(np.int16) + difference - GREY).clip(0, 255), np.uint8)
    return original + difference - GREY


def decode_square(content: bytes, image_format: str, size: int) -> Pixels:
    """For bytes from elsewhere: the size is checked before any pixel is decoded. Raises ValueError."""
    try:
        with Image.open(io.BytesIO(content), formats=[image_format]) as image:
            if (image.size, image.mode) == ((size, size), "RGB"):
                return np.array(image)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"an image is not valid {image_format}") from error
    raise ValueError(f"an image is not {size} x {size} RGB")


def patch_record(row: Row, url: str | None) -> dict[str, Any]:
    """The row without its images. Its own lossy patch is shipped only if that gives its very pixels."""
    original, image = decode_png(row.original), decode_png(row.image)
    lossy = row.patch is not None and np.array_equal(apply_patch(original, row.patch, lossy=True), image)
    return {column: value for column, value in asdict(row).items() if column not in IMAGE_COLUMNS} | {
        "original_digest": pixel_digest(original),
        "original_url": url,
        "patch": row.patch if lossy else make_patch(original, image),
        "lossy": lossy,
    }


def encode_patches(records: Sequence[dict[str, Any]], classes: Classes) -> memoryview:
    sink = pa.BufferOutputStream()
    table = pa.Table.from_pylist(records, _patch_schema(classes))
    pq.write_table(table, sink, row_group_size=ROWS_PER_GROUP, compression="none", use_dictionary=False)
    return memoryview(sink.getvalue())


def _patch_schema(classes: Classes) -> pa.Schema:
    """The schema of rows, with the patch's columns in place of the two images."""
    schema = row_schema(classes)
    metadata = json.loads(schema.metadata[b"huggingface"])
    features = metadata["info"]["features"]
    for column in IMAGE_COLUMNS:
        schema = schema.remove(schema.get_field_index(column))
        del features[column]
    for column, dtype in PATCH_COLUMNS.items():
        schema = schema.append(pa.field(column, pa.type_for_alias(dtype)))
        features[column] = {"dtype": dtype, "_type": "Value"}
    return schema.with_metadata({"huggingface": json.dumps(metadata)})
