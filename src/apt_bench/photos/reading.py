"""From an image file to the stored square: upright, 8-bit and sRGB."""

import io
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from itertools import product
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError

from apt_bench.photos.pixels import SIZE, Pixels
from apt_bench.runtime.errors import InputError

MAX_PIXELS = 120_000_000
HUGE_PIXELS = 65_000_000
"""A larger JPEG is decoded at a fraction of its size, which moves its pixels by under a level on average."""
# Pillow knows many more, and runs Ghostscript for one of them.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM", "JPEG2000")
SRGB_TOLERANCE = 2
"""Levels. The many profiles called sRGB differ from each other by rounding."""

PhotoFile = Path | bytes | Callable[[], Image.Image]
"""A file, its content, or a function that makes a new image."""


class UnreadablePhoto(InputError):
    """One photo is missing or cannot be decoded. The message goes into manifests, so it names no folder."""


class PixelBudget:
    """Makes threads wait, so that together they decode no more pixels than one photo may have."""

    def __init__(self) -> None:
        self._used, self._changed = 0, threading.Condition()

    @contextmanager
    def holding(self, pixels: int) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._used + pixels <= MAX_PIXELS)
            self._used += pixels
        try:
            yield
        finally:
            with self._changed:
                self._used -= pixels
                self._changed.notify_all()


_BUDGET = PixelBudget()


def read_photo(file: PhotoFile, size: int = SIZE, as_format_1: bool = False) -> Pixels:
    """The upright photo's centre square, resized by Lanczos to size x size x 3.

    A square that has that size already keeps its own pixels. `as_format_1` reads it as sets of that format
    did, for their patches: at full size, without its colour profile, and with 65535 as a deep image's white.
    """
    with _opened(file) as image, _BUDGET.holding(image.width * image.height):
        if image.width * image.height > HUGE_PIXELS and not as_format_1:
            image.draft(None, (4 * size, 4 * size))
        _make_upright(image)
        square = centre_square(image if as_format_1 else _at_own_depth(image, file))
        image.close()  # frees the uncropped pixels before any other copy is made
        if as_format_1:
            square.info.pop("icc_profile", None)
        pixels = np.array(as_rgb(square).resize((size, size), Image.Resampling.LANCZOS))
        square.close()
        return pixels


def photo_side(file: PhotoFile) -> int:
    with _opened(file) as image:
        return min(image.size)


def centre_square(image: Image.Image) -> Image.Image:
    side = min(image.size)
    left, top = (image.width - side) // 2, (image.height - side) // 2
    return image.crop((left, top, left + side, top + side))


@contextmanager
def upright_image(file: PhotoFile) -> Iterator[Image.Image]:
    """The whole image, for `as_rgb`. Any failure becomes `UnreadablePhoto`."""
    with _opened(file) as image:
        _make_upright(image)
        yield _at_own_depth(image, file)


@contextmanager
def _opened(file: PhotoFile) -> Iterator[Image.Image]:
    """Not yet decoded. Content decides the format."""
    made = file() if callable(file) else None  # outside the `try`: a fault in a user's code is no damage
    too_large = f"it has more than the limit of {MAX_PIXELS:,} pixels"
    try:
        with made or _open(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UnreadablePhoto(too_large)
            yield image
    except UnreadablePhoto, MemoryError:
        raise
    except Image.DecompressionBombError:
        raise UnreadablePhoto(too_large) from None
    except UnidentifiedImageError:
        raise UnreadablePhoto(f"it is damaged, or in none of the formats {', '.join(FORMATS)}") from None
    except Exception as error:  # decoders raise whatever damaged data runs into
        if isinstance(error, OSError) and error.strerror:
            raise UnreadablePhoto(f"it cannot be opened ({error.strerror})") from error
        raise UnreadablePhoto(f"it is damaged ({error})") from error


def _open(file: PhotoFile) -> ImageFile.ImageFile:
    assert not callable(file)
    return Image.open(io.BytesIO(file) if isinstance(file, bytes) else file, formats=FORMATS)


def _make_upright(image: Image.Image) -> None:
    image.load()
    # Broken metadata fails in many ways, and leaves the pixels good.
    with suppress(Exception):
        ImageOps.exif_transpose(image, in_place=True)


def _at_own_depth(image: Image.Image, file: PhotoFile) -> Image.Image:
    """Cameras, scanners and scripts save 8-bit and 12-bit values in 16-bit files without scaling them."""
    values = None
    if image.mode.startswith("I"):
        values = np.asarray(image)
    elif image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA") and not callable(file):
        # Of 16-bit colour Pillow keeps the high bytes, which are all below 16 in a 12-bit picture.
        looks_black = not any(any(image.histogram()[start + 16 : start + 256]) for start in (0, 256, 512))
        values = _deep_colours(file, image) if looks_black else None
    if values is None or values.min() < 0 or values.max() > 65535:
        return image
    if values.shape[2:] == (4,):  # transparency may have another depth
        scaled = Image.fromarray(np.dstack([_to_8_bits(values[..., :3]), _to_8_bits(values[..., 3])]))
    else:
        scaled = Image.fromarray(_to_8_bits(values))
    scaled.info["icc_profile"] = image.info.get("icc_profile")
    return scaled


def _deep_colours(file: PhotoFile, high: Image.Image) -> NDArray[np.uint16] | None:
    """Decodes again with the byte order swapped, which gives the low bytes. None for an 8-bit file."""
    with _open(file) as low:
        layouts = [tile.args if isinstance(tile.args, tuple) else (tile.args,) for tile in low.tile]
        if not (deep := re.fullmatch(r"(RGB[AX]?|LA);16([BLN])", str(layouts[0][0]))):
            return None
        swapped = "RGBA" if deep[1] == "LA" else f"{deep[1]};16{'L' if deep[2] == 'B' else 'B'}"
        low.tile = [
            tile._replace(args=(swapped, *args[1:])) for tile, args in zip(low.tile, layouts, strict=True)
        ]
        _make_upright(low)
        # Pillow has no swapped layout for grey with transparency, so those four bytes come as they are.
        low_bytes = np.asarray(low)[..., [1, 1, 1, 3]] if deep[1] == "LA" else np.asarray(low)
    return np.asarray(np.asarray(high, np.uint16) << 8 | low_bytes, np.uint16)


def _to_8_bits(values: NDArray[np.integer]) -> Pixels:
    # Multiples of 257 were scaled up from 8 bits, however dark they are.
    scaled_up = values.max() > 4095 or not (values % 257).any()
    white = 65535 if scaled_up else 255 if values.max() <= 255 else 4095
    return (values.astype(np.float32) * (255 / white)).round().astype(np.uint8)


def as_rgb(image: Image.Image) -> Image.Image:
    """In sRGB, and on white where it is transparent."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips deep greys to white.
        white = 1 if image.mode == "F" else 65535
        values = np.asarray(image, dtype=np.float32)
        if not 0 <= values.min() <= values.max() <= white:
            raise UnreadablePhoto(f"its values lie outside 0 to {white}, so its brightness is unknown")
        image = Image.fromarray((values * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        # The colours under transparent pixels are arbitrary, and no viewer shows them.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if isinstance(profile, bytes) and (transform := _to_srgb(profile)):
        mode = transform.input_mode
        # Editors leave a profile behind when they change the mode. Viewers then ignore it.
        if (mode == "CMYK") == (image.mode == "CMYK") and (mode != "L" or _is_grey(image)):
            image = transform.apply(image if image.mode == mode else image.convert(mode))
            image.info.pop("icc_profile", None)
    return image if image.mode == "RGB" else image.convert("RGB")


def _is_grey(image: Image.Image) -> bool:
    return image.mode == "L" or not np.ptp(np.asarray(image.convert("RGB")), axis=2).any()


@lru_cache(maxsize=16)
def _to_srgb(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """None for a profile that is sRGB in effect, or that is broken."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}[source.profile.xcolor_space.strip()]
        # Without its cache of the last pixel, threads can share a transform.
        transform = ImageCms.buildTransform(
            source, ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except OSError, KeyError, ValueError, ImageCms.PyCMSError:
        return None
    colours = np.array([list(product(range(0, 256, 51), repeat=3))], np.uint8)
    probe = Image.fromarray(colours).convert(mode)
    change = np.asarray(transform.apply(probe), np.int16) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).max() > SRGB_TOLERANCE else None
