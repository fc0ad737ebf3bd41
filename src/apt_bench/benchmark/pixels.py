"""Stored images: 8-bit RGB squares, as PNG."""

import hashlib
import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image

SIZE = 256
Pixels = NDArray[np.uint8]
"""256 x 256 x 3."""


def encode_png(pixels: Pixels) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def decode_png(png: bytes) -> Pixels:
    return np.array(Image.open(io.BytesIO(png), formats=["PNG"]))


def pixel_digest(pixels: Pixels) -> str:
    """Independent of the encoder, so it is the same on every machine."""
    return hashlib.sha256(pixels.tobytes()).hexdigest()
